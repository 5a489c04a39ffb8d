//! Lets each user have only so many calls served at once, so that a flood slows its sender alone.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use muster_core::refusal::{Code, refuse};
use muster_core::units::Uid;
use muster_proto::v1::Refusal;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::replica::lock;

/// The calls, served and waiting, past which more are refused at once.
const CALLS_PER_USER: usize = 1024;
const CALLS: usize = 16_384;

pub struct Turnstile {
    width: usize,
    lanes: Mutex<BTreeMap<Uid, Arc<Semaphore>>>,
    places: Arc<Semaphore>,
}

/// A call's place in its user's lane.
pub struct Place {
    lane: Arc<Semaphore>,
    _counted: OwnedSemaphorePermit,
}

impl Turnstile {
    /// `width` calls of one user are served at once.
    pub fn new(width: usize) -> Self {
        Self { width, lanes: Mutex::default(), places: Arc::new(Semaphore::new(CALLS)) }
    }

    pub fn join(&self, user: Uid) -> Result<Place, Refusal> {
        let mut lanes = lock(&self.lanes);
        // Each place holds its lane, so the count of holders is the count of calls.
        if lanes.len() > CALLS {
            lanes.retain(|_, lane| Arc::strong_count(lane) > 1);
        }
        let lane = lanes.entry(user).or_insert_with(|| Arc::new(Semaphore::new(self.width)));
        let counted = self
            .places
            .clone()
            .try_acquire_owned()
            .ok()
            .filter(|_| Arc::strong_count(lane) <= CALLS_PER_USER);
        counted
            .map(|counted| Place { lane: lane.clone(), _counted: counted })
            .ok_or_else(|| refuse(Code::Busy))
    }
}

impl Place {
    /// Does `work` when it is this call's turn.
    pub async fn serve<T>(&self, work: impl Future<Output = T>) -> T {
        let _turn = self.lane.acquire().await;
        work.await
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
