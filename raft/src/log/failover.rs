//! What makes an election quick: connections that are already open, and followers that notice when
//! the leader's process has ended.
//!
//! A closed connection is only a hint, since anything on the path may reset one. The follower dials
//! again, and gives the leader up only if that is refused. It then asks for pre-votes, which a
//! member that still has its leader refuses.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use muster_proto::raft::Member;
use openraft::raft::TransferLeaderRequest;
use tokio::select;
use tokio::time::{Instant, sleep, sleep_until};

use super::Replica;
use super::status::{Leadership, MemberRole};
use crate::entry::{LeaderId, Vote};
use crate::{Runtime, timing};

/// How many times a follower asks for pre-votes before it leaves that to the election timer.
const CANVASSES: u32 = 2;

impl<R: Runtime> Replica<R> {
    /// Runs until the member stops.
    pub(super) async fn stand_by(self: Arc<Self>) {
        select! {
            biased;
            _ = self.store.stopped() => {}
            never = self.keep_connected() => never,
            never = self.watch_leaders() => never,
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

    async fn watch_leaders(&self) -> ! {
        loop {
            let leader_id = self.leadership.find(followed).await;
            let replace_when_gone = async {
                while let Some(leader) = self.membership().get_node(&leader_id.voted_for) {
                    self.until_gone(leader).await;
                    self.stand_in_place_of(leader_id).await;
                    sleep(timing::KEEP_OPEN).await;
                }
                std::future::pending().await
            };
            select! {
                biased;
                () = self.leadership.until(|now| followed(now) != Some(leader_id)) => {}
                () = replace_when_gone => {}
            }
        }
    }

    /// Waits until the member's host refuses a connection.
    async fn until_gone(&self, member: &Member) {
        let mut pause = Duration::ZERO;
        loop {
            let began = Instant::now();
            match self.peers.hold(member).await {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => return,
                _ if began.elapsed() >= timing::HEARTBEAT => pause = Duration::ZERO,
                // A process that is ending may close its listener last.
                _ => pause = (pause * 2).clamp(Duration::from_millis(1), timing::HEARTBEAT),
            }
            sleep_until(began + pause).await;
        }
    }

    /// Ends the leader's lease on this member, and asks for pre-votes when its turn comes.
    async fn stand_in_place_of(&self, leader_id: LeaderId) {
        let leader = leader_id.voted_for;
        self.peers.lose_leader();
        // A transfer to another member only ends the lease. It does nothing if the vote has changed.
        let vote = Vote { leader_id, committed: true };
        let _ =
            self.raft.handle_transfer_leader(TransferLeaderRequest::new(vote, leader, None)).await;

        // The greatest id goes first, as it does when two members ask at once.
        let rivals = Vec::from_iter(self.membership().voter_ids().filter(|&id| id != leader));
        let ahead = rivals.iter().filter(|&&id| id > self.me.id).count();
        sleep(timing::NOTICE + timing::STAGGER * ahead as u32).await;
        for _ in 0..CANVASSES {
            if !self.store.is_full() {
                let _ = self.raft.trigger().elect(true).await;
            }
            sleep(timing::STAGGER * rivals.len() as u32).await;
        }
    }
}

/// The leader that a voter follows.
fn followed(now: &Leadership) -> Option<LeaderId> {
    let voted_for = now.leader.filter(|_| now.role == MemberRole::Follower)?;
    Some(LeaderId { term: now.term, voted_for })
}
