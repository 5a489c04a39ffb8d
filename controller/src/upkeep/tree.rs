//! Keeps the tree of the log's events close behind the log, so that a new leader can sign at once.

use std::time::Duration;

use muster_raft::StateMachine;
use tokio::time::sleep;
use tracing::warn;

use super::periodic::RETRY;
use crate::controller::Controller;
use crate::platform::Platform;

const PAUSE: Duration = Duration::from_millis(500);

impl<P: Platform> Controller<P> {
    pub(crate) async fn grow_tree(&self) -> ! {
        let mut followed = None;
        loop {
            sleep(PAUSE).await;
            let news = Some((self.replica.applied(), self.peers_trees()));
            if news == followed {
                continue;
            }
            match self.read_tree(|_| Ok(())).await {
                Ok(()) => followed = news,
                Err(error) => {
                    warn!("cannot make receipts or sign checkpoints: {error}");
                    sleep(RETRY).await;
                }
            }
        }
    }
}
