//! Lets each user have only so many calls served at once, so that a flood slows its sender alone.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use muster_proto::v1::Refusal;
use muster_raft::Runtime;
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::Uid;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::answer::Failure;
use crate::guard::contain;
use crate::pool::{self, Pool};
use crate::replica::lock;
use crate::service::World;

/// One user's calls, served and waiting, past which more are refused at once.
const CALLS_PER_USER: usize = 1024;
/// The same for calls that wait for something to happen.
const LASTING_PER_USER: usize = 8192;
/// How many users' calls there is room for.
const USERS: usize = 16;

pub struct Turnstile {
    width: usize,
    calls_per_user: usize,
    lanes: Mutex<BTreeMap<Uid, Arc<Semaphore>>>,
    places: Arc<Semaphore>,
    pool: Option<Arc<Pool>>,
}

/// A call's place in its user's lane.
pub struct Place {
    lane: Arc<Semaphore>,
    pool: Option<Arc<Pool>>,
    _counted: OwnedSemaphorePermit,
}

impl Turnstile {
    /// `width` calls of one user are served at once.
    pub fn new(width: usize) -> Self {
        Self::with_room(width, CALLS_PER_USER)
    }

    pub fn lasting(width: usize) -> Self {
        Self::with_room(width, LASTING_PER_USER)
    }

    fn with_room(width: usize, calls_per_user: usize) -> Self {
        let places = Arc::new(Semaphore::new(calls_per_user * USERS));
        Self { width, calls_per_user, lanes: Mutex::default(), places, pool: None }
    }

    /// Has its [work](Place::work) done in the pool, at low priority.
    pub fn pooled(self, pool: &Arc<Pool>) -> Self {
        Self { pool: Some(pool.clone()), ..self }
    }

    pub fn join(&self, user: Uid) -> Result<Place, Refusal> {
        let mut lanes = lock(&self.lanes);
        // Each place holds its lane, so the count of holders is the count of calls.
        if lanes.len() > self.calls_per_user * USERS {
            lanes.retain(|_, lane| Arc::strong_count(lane) > 1);
        }
        let lane = lanes.entry(user).or_insert_with(|| Arc::new(Semaphore::new(self.width)));
        let counted = self
            .places
            .clone()
            .try_acquire_owned()
            .ok()
            .filter(|_| Arc::strong_count(lane) <= self.calls_per_user);
        counted
            .map(|counted| Place { lane: lane.clone(), pool: self.pool.clone(), _counted: counted })
            .ok_or_else(|| refuse(Code::Busy))
    }
}

impl Place {
    /// Does `work` when it is this call's turn.
    pub async fn serve<T>(&self, work: impl Future<Output = T>) -> T {
        self.serve_as(1, work).await
    }

    /// The same, as so many calls.
    pub async fn serve_as<T>(&self, calls: u32, work: impl Future<Output = T>) -> T {
        let _turn = self.lane.acquire_many(calls).await;
        work.await
    }

    /// Does work that blocks. Its thread keeps the turn, and learns if this is dropped.
    pub async fn work<W: World, T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Failure> {
        let (turn, caller) = (self.lane.clone().acquire_owned().await, Arc::new(()));
        let (pool, waits) = (self.pool.clone(), Arc::downgrade(&caller));
        let serve = move || {
            let _turn = turn;
            pool::serve(pool, waits, || contain(work))
        };
        let done =
            if self.pool.is_some() { W::background(serve) } else { W::Runtime::blocking(serve) };
        done.await.or(Err(Failure::Unavailable))?.map_err(|panic| Failure::Refused(panic.into()))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_flood_is_refused_past_the_limit_and_others_are_served() {
        let turnstile = Turnstile::new(1);
        let mut flood: Vec<_> =
            (0..CALLS_PER_USER).map(|_| turnstile.join(Uid(1)).unwrap()).collect();
        assert_eq!(turnstile.join(Uid(1)).err(), Some(refuse(Code::Busy)));

        let mut stuck = Box::pin(flood[0].serve(std::future::pending::<()>()));
        assert_eq!((&mut stuck).now_or_never(), None);
        assert_eq!(flood[1].serve(async {}).now_or_never(), None);
        assert_eq!(turnstile.join(Uid(2)).unwrap().serve(async {}).now_or_never(), Some(()));

        drop(stuck);
        flood.pop();
        assert!(turnstile.join(Uid(1)).is_ok());
    }
}
