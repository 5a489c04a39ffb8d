//! Periodic messages: the leader's heartbeats, and the calls that keep a member's connections open.

use std::sync::Arc;

use tokio::select;
use tokio::time::sleep;

use super::Replica;
use crate::{Runtime, timing};

impl<R: Runtime> Replica<R> {
    /// Runs until the member stops.
    pub(super) async fn send_periodic_messages(self: Arc<Self>) {
        select! {
            biased;
            _ = self.store.stopped() => {}
            never = self.send_heartbeats() => never,
            never = self.keep_connected() => never,
        }
    }

    /// openraft has one setting for both the interval and the deadline of heartbeats. That setting
    /// holds the deadline, and this loop keeps the interval.
    async fn send_heartbeats(&self) -> ! {
        loop {
            self.leadership.until(|leadership| leadership.leading_term().is_some()).await;
            let _ = self.raft.trigger().heartbeat().await;
            sleep(timing::HEARTBEAT).await;
        }
    }

    /// Keeps connections open, because followers exchange nothing until an election, which has no
    /// time for a handshake.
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
