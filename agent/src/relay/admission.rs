//! Bounds on connections and calls, so that one user's flood slows that user alone.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use muster_slurm::units::Uid;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Calls in flight to the leader.
const ACTIVE_PER_USER: usize = 64;
const ACTIVE_IN_TOTAL: usize = 512;
/// Calls that wait for their turn.
const WAITING_PER_USER: usize = 1024;
const WAITING_IN_TOTAL: usize = 16_384;
/// Calls that last: those that watch a job, and those to one node's part of a step.
pub const LASTING_PER_USER: usize = 8192;
/// This exceeds a user's limit on calls, so that a call over that limit can still get an
/// explanation.
const CONNECTIONS_PER_USER: usize = 2048;
/// The memory for one user's messages at each [`MessageStage`]. A larger message takes all of it.
const MESSAGE_BYTES_PER_USER: usize = 32 << 20;

#[derive(Clone, Copy)]
pub enum MessageStage {
    Encoded,
    Decoded,
}

#[derive(Clone)]
struct CallQuota {
    calls: Arc<Semaphore>,
    active: Arc<Semaphore>,
}

impl CallQuota {
    fn new(active: usize, waiting: usize) -> Self {
        let permits = |count| Arc::new(Semaphore::new(count));
        Self { calls: permits(active + waiting), active: permits(active) }
    }
}

#[derive(Clone)]
struct UserQuota {
    quota: CallQuota,
    lasting: Arc<Semaphore>,
    connections: Arc<Semaphore>,
    /// One semaphore of bytes for each [`MessageStage`].
    memory: [Arc<Semaphore>; 2],
}

impl UserQuota {
    /// Every permit keeps its semaphore alive, and every caller in a queue holds a permit.
    fn is_used(&self) -> bool {
        [&self.quota.calls, &self.lasting, &self.connections]
            .iter()
            .any(|it| Arc::strong_count(it) > 1)
    }
}

/// Hands out permits for connections and calls, within limits for each user and for the host.
pub struct RelayLimiter {
    total: CallQuota,
    users: Mutex<HashMap<Uid, UserQuota>>,
}

/// Permission for one call to proceed, held until this value is dropped.
pub struct CallPermit {
    _permits: [OwnedSemaphorePermit; 4],
    memory: [Arc<Semaphore>; 2],
    taken: Mutex<Vec<OwnedSemaphorePermit>>,
}

impl CallPermit {
    /// Waits until the user's other calls leave `bytes` free, and holds them as long as this
    /// permit.
    pub async fn take_memory(&self, stage: MessageStage, bytes: usize) {
        let room = self.memory[stage as usize].clone();
        let taken = room.acquire_many_owned(bytes.min(MESSAGE_BYTES_PER_USER) as u32).await;
        self.taken.lock().unwrap_or_else(PoisonError::into_inner).extend(taken);
    }
}

impl Default for RelayLimiter {
    fn default() -> Self {
        Self { total: CallQuota::new(ACTIVE_IN_TOTAL, WAITING_IN_TOTAL), users: Mutex::default() }
    }
}

impl RelayLimiter {
    pub fn connect(&self, uid: Uid) -> Option<OwnedSemaphorePermit> {
        self.user(uid).connections.try_acquire_owned().ok()
    }

    /// Returns the permit that a long-lived call holds instead of a `CallPermit`, so that it keeps
    /// no other call waiting.
    pub fn lasting_permit(&self, uid: Uid) -> Option<OwnedSemaphorePermit> {
        self.user(uid).lasting.try_acquire_owned().ok()
    }

    /// Waits for a permit. Returns `None` at once if the queue is full.
    pub async fn admit(&self, uid: Uid) -> Option<CallPermit> {
        let UserQuota { quota: own, memory, .. } = self.user(uid);
        let total = self.total.clone();
        let _permits = [
            own.calls.try_acquire_owned().ok()?,
            total.calls.try_acquire_owned().ok()?,
            // A call waits in its user's queue first, so that one user's backlog is never ahead of
            // other users.
            own.active.acquire_owned().await.ok()?,
            total.active.acquire_owned().await.ok()?,
        ];
        Some(CallPermit { _permits, memory, taken: Mutex::default() })
    }

    fn user(&self, uid: Uid) -> UserQuota {
        let mut users = self.users.lock().unwrap_or_else(PoisonError::into_inner);
        if !users.contains_key(&uid) {
            users.retain(|_, user| user.is_used());
        }
        let fresh = || UserQuota {
            quota: CallQuota::new(ACTIVE_PER_USER, WAITING_PER_USER),
            lasting: Arc::new(Semaphore::new(LASTING_PER_USER)),
            connections: Arc::new(Semaphore::new(CONNECTIONS_PER_USER)),
            memory: std::array::from_fn(|_| Arc::new(Semaphore::new(MESSAGE_BYTES_PER_USER))),
        };
        users.entry(uid).or_insert_with(fresh).clone()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_flood_waits_then_is_refused_and_holds_up_nobody_else() {
        let admission = RelayLimiter::default();
        let at_once = |uid| admission.admit(Uid(uid)).now_or_never();
        let mut active: Vec<_> =
            (0..ACTIVE_PER_USER).map(|_| at_once(1).unwrap().unwrap()).collect();
        let mut waiting: Vec<_> =
            (0..WAITING_PER_USER).map(|_| Box::pin(admission.admit(Uid(1)))).collect();
        assert!(waiting.iter_mut().all(|call| call.now_or_never().is_none()));

        assert!(matches!(at_once(2), Some(Some(_))));
        assert!(matches!(at_once(1), Some(None)));
        active.pop();
        assert!(matches!(waiting.remove(0).now_or_never(), Some(Some(_))));
    }

    #[test]
    fn connections_are_counted_by_user_and_idle_users_are_dropped() {
        let admission = RelayLimiter::default();
        let held: Vec<_> = std::iter::from_fn(|| admission.connect(Uid(1))).collect();
        assert_eq!(held.len(), CONNECTIONS_PER_USER);
        assert!(admission.connect(Uid(2)).is_some());
        assert!(admission.connect(Uid(1)).is_none());
        drop(held);
        admission.connect(Uid(3));
        assert_eq!(admission.users.lock().unwrap().len(), 1);
    }
}
