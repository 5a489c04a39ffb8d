//! Limits how many of each user's calls are served at once, so that a flood slows only its sender.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use muster_proto::v1::Refusal;
use muster_raft::Runtime;
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::Uid;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::read_pool;
use super::read_pool::ReadPool;
use crate::error::RequestError;
use crate::lock::lock;
use crate::panic_guard::contain;
use crate::platform::Platform;

/// The most calls that one user may have, served and waiting. More are refused at once.
const CALLS_PER_USER: usize = 1024;
/// The same limit for calls that wait for something to happen.
const LASTING_PER_USER: usize = 8192;
/// The limit for all users together is this many times the limit for one.
const USERS: usize = 16;

/// Gives each user a queue of bounded length. Call [`admit`](Self::admit) for each call, and do the
/// work through the returned [`CallSlot`].
pub struct PerUserLimiter {
    width: usize,
    calls_per_user: usize,
    per_user: Mutex<BTreeMap<Uid, Arc<Semaphore>>>,
    slots: Arc<Semaphore>,
    pool: Option<Arc<ReadPool>>,
}

/// One admitted call. It counts against its user's limit until it is dropped.
pub struct CallSlot {
    turns: Arc<Semaphore>,
    pool: Option<Arc<ReadPool>>,
    _counted: OwnedSemaphorePermit,
}

impl PerUserLimiter {
    /// Makes a limiter that serves `width` calls of one user at once.
    pub fn new(width: usize) -> Self {
        Self::with_room(width, CALLS_PER_USER)
    }

    /// Makes a limiter with longer queues, for calls that wait for something to happen.
    pub fn lasting(width: usize) -> Self {
        Self::with_room(width, LASTING_PER_USER)
    }

    fn with_room(width: usize, calls_per_user: usize) -> Self {
        let slots = Arc::new(Semaphore::new(calls_per_user * USERS));
        Self { width, calls_per_user, per_user: Mutex::default(), slots, pool: None }
    }

    /// Makes [`CallSlot::run_blocking`] take turns in `pool`, at low priority.
    pub fn pooled(self, pool: &Arc<ReadPool>) -> Self {
        Self { pool: Some(pool.clone()), ..self }
    }

    pub fn admit(&self, user: Uid) -> Result<CallSlot, Refusal> {
        let mut per_user = lock(&self.per_user);
        // Each slot holds its user's semaphore, so the semaphore's other references count the
        // user's calls.
        if per_user.len() > self.calls_per_user * USERS {
            per_user.retain(|_, turns| Arc::strong_count(turns) > 1);
        }
        let turns = per_user.entry(user).or_insert_with(|| Arc::new(Semaphore::new(self.width)));
        let counted = self
            .slots
            .clone()
            .try_acquire_owned()
            .ok()
            .filter(|_| Arc::strong_count(turns) <= self.calls_per_user);
        counted
            .map(|counted| CallSlot {
                turns: turns.clone(),
                pool: self.pool.clone(),
                _counted: counted,
            })
            .ok_or_else(|| refuse(Code::Busy))
    }
}

impl CallSlot {
    /// Runs `work` when it is this call's turn.
    pub async fn serve<T>(&self, work: impl Future<Output = T>) -> T {
        self.serve_as(1, work).await
    }

    /// Like [`serve`](Self::serve), but the work counts as so many calls.
    pub async fn serve_as<T>(&self, calls: u32, work: impl Future<Output = T>) -> T {
        let _turn = self.turns.acquire_many(calls).await;
        work.await
    }

    /// Runs blocking work on another thread when it is this call's turn. If the future is dropped,
    /// the thread keeps the turn, and its next [`read_pool::proceed`] fails.
    pub async fn run_blocking<P: Platform, T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, RequestError> {
        let turn = self.turns.clone().acquire_owned().await;
        let caller = Arc::new(());
        let pool = self.pool.clone();
        let waits = Arc::downgrade(&caller);
        let serve = move || {
            let _turn = turn;
            read_pool::serve(pool, waits, || contain(work))
        };
        let done =
            if self.pool.is_some() { P::background(serve) } else { P::Runtime::blocking(serve) };
        done.await
            .or(Err(RequestError::Unavailable))?
            .map_err(|panic| RequestError::Refused(panic.into()))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_flood_is_refused_past_the_limit_and_others_are_served() {
        let limiter = PerUserLimiter::new(1);
        let mut flood: Vec<_> =
            (0..CALLS_PER_USER).map(|_| limiter.admit(Uid(1)).unwrap()).collect();
        assert_eq!(limiter.admit(Uid(1)).err(), Some(refuse(Code::Busy)));

        let mut stuck = Box::pin(flood[0].serve(std::future::pending::<()>()));
        assert_eq!((&mut stuck).now_or_never(), None);
        assert_eq!(flood[1].serve(async {}).now_or_never(), None);
        assert_eq!(limiter.admit(Uid(2)).unwrap().serve(async {}).now_or_never(), Some(()));

        drop(stuck);
        flood.pop();
        assert!(limiter.admit(Uid(1)).is_ok());
    }
}
