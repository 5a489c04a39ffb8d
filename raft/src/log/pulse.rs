//! What a member sends unasked: a leader's heartbeats, and calls that keep its connections open.

use std::sync::Arc;

use tokio::select;
use tokio::time::sleep;

use super::Replica;
use crate::{Runtime, timing};

impl<R: Runtime> Replica<R> {
    /// Runs until the member stops.
    pub(super) async fn pulse(self: Arc<Self>) {
        select! {
            biased;
            _ = self.store.stopped() => {}
            never = self.send_heartbeats() => never,
            never = self.keep_connected() => never,
        }
    }

    /// openraft has one setting for both the pace of heartbeats and their deadline, so it is given
    /// the deadline and the pace is kept here.
    async fn send_heartbeats(&self) -> ! {
        loop {
            self.standing.until(|standing| standing.leading_term().is_some()).await;
            let _ = self.raft.trigger().heartbeat().await;
            sleep(timing::HEARTBEAT).await;
        }
    }

    /// Followers say nothing to each other until an election, which has no time for a handshake.
    async fn keep_connected(&self) -> ! {
        loop {
            let membership = self.metrics(|metrics| metrics.membership_config.clone());
            for (_, member) in membership.nodes().filter(|(id, _)| **id != self.me.id) {
                self.peers.keep_open(member);
            }
            sleep(timing::KEEP_OPEN).await;
        }
    }
}
