//! What a member knows of itself, and the task that tells waiters when it changes.

use std::sync::Arc;

use muster_proto::raft::Member;
use openraft::async_runtime::watch::{WatchReceiver, WatchSender};
use openraft::errors::Fatal;
use openraft::metrics::SerdeInstant;
use openraft::{Instant, RaftMetrics, ServerState, TokioInstant};

use super::Replica;
use crate::entry::LogId;
use crate::runtime::Types;
use crate::{Error, Runtime, timing};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    Leader,
    /// Also the role of a member that has stopped.
    #[default]
    Follower,
    Candidate,
    /// Copies the log, and has no vote.
    Learner,
}

/// Indexes are 0 where there is no such entry yet. Entry 0 names the founders, so no record has
/// that index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    pub me: Member,
    pub role: Role,
    pub term: u64,
    /// Who last won an election, as far as this member knows. It may have died since.
    pub leader: Option<Member>,
    /// Voters and learners, by id.
    pub members: Vec<Member>,
    /// The ids of the members that vote.
    pub voters: Vec<u64>,
    /// The committed membership gives this member a vote, and has no other of its name. Until then a quorum may
    /// still need the member that it replaces.
    pub admitted: bool,
    pub last_index: u64,
    pub committed: u64,
    pub applied: u64,
    /// The term of the last entry applied. Once that is its own term, a leader has applied all
    /// earlier terms.
    pub applied_term: u64,
    pub disk_full: bool,
    /// This member leads, and a quorum has answered it lately. A hint, not a fence.
    pub quorum: bool,
}

/// The part of the status that changes seldom, and wakes waiters when it does.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Standing {
    pub role: Role,
    pub term: u64,
    pub leader: Option<u64>,
    membership: Option<LogId>,
    applied_term: u64,
    pub disk_full: bool,
    quorum: bool,
}

impl Standing {
    pub fn leading_term(&self) -> Option<u64> {
        (self.role == Role::Leader).then_some(self.term)
    }
}

pub fn is_recent(answered: Option<SerdeInstant<TokioInstant>>) -> bool {
    answered.is_some_and(|answered| answered.into_inner().elapsed() < timing::LEASE)
}

impl<R: Runtime> Replica<R> {
    pub fn metrics<T>(&self, look: impl FnOnce(&RaftMetrics<Types<R>>) -> T) -> T {
        look(&self.raft.metrics().borrow_watched())
    }

    /// Whether the voters that pass a test are enough to commit.
    pub fn is_quorum(&self, passes: impl Fn(u64) -> bool) -> bool {
        let membership = self.metrics(|metrics| metrics.membership_config.clone());
        let mut sets = membership.get_joint_config().iter();
        sets.all(|voters| 2 * voters.iter().filter(|&&id| passes(id)).count() > voters.len())
    }

    pub fn status(&self) -> Status {
        // Published first, so that a caller who sees itself lead is not then refused by a stale
        // standing.
        let standing = self.publish_standing();
        let applied = self.applied.get().unwrap_or_default();
        let committed = self.store.committed.get().unwrap_or(0);
        let last_index = self.store.state().outline.length.saturating_sub(1);
        let membership = self.metrics(|metrics| metrics.membership_config.clone());
        Status {
            me: self.me.clone(),
            role: standing.role,
            term: standing.term,
            leader: standing.leader.and_then(|id| membership.get_node(&id).cloned()),
            members: membership.nodes().map(|(_, member)| member.clone()).collect(),
            voters: membership.voter_ids().collect(),
            admitted: self.is_admitted(committed),
            last_index,
            committed,
            applied: applied.index,
            applied_term: standing.applied_term,
            disk_full: standing.disk_full,
            quorum: standing.quorum,
        }
    }

    fn is_admitted(&self, committed: u64) -> bool {
        let state = self.store.state();
        let settled = state.outline.memberships.iter().rfind(|(id, _)| id.index <= committed);
        settled.is_some_and(|(_, membership)| {
            let named = membership.nodes().filter(|(_, member)| member.name == self.me.name);
            named.count() == 1 && membership.voter_ids().any(|id| id == self.me.id)
        })
    }

    /// Takes the standing afresh, under the lock that publishes it, so that an older one never
    /// replaces a newer.
    pub fn publish_standing(&self) -> Standing {
        let mut now = Standing::default();
        self.standing.send_if_modified(|published| {
            now = self.current_standing();
            std::mem::replace(published, now) != now
        });
        now
    }

    fn current_standing(&self) -> Standing {
        let (disk_full, running) = (self.store.is_full(), !self.store.is_stopped());
        let applied_term = self.applied.get().map_or(0, |applied| applied.term);
        self.metrics(|metrics| {
            let role = match metrics.state {
                ServerState::Leader if running => Role::Leader,
                ServerState::Candidate if running => Role::Candidate,
                ServerState::Learner if running => Role::Learner,
                _ => Role::Follower,
            };
            let alone = metrics.membership_config.voter_ids().eq([self.me.id]);
            Standing {
                role,
                term: metrics.current_term,
                leader: metrics
                    .current_leader
                    .filter(|&id| running && (id != self.me.id || role == Role::Leader)),
                membership: *metrics.membership_config.log_id(),
                applied_term,
                disk_full,
                quorum: role == Role::Leader && (alone || is_recent(metrics.last_quorum_acked)),
            }
        })
    }

    /// Keeps the standing current, and sees that Raft and the store stop together.
    pub async fn track_standing(self: Arc<Self>) {
        let mut metrics = self.raft.metrics();
        let (mut progress, mut applied) =
            (self.store.progress.subscribe(), self.applied.subscribe());
        while !self.store.is_stopped() {
            self.publish_standing();
            // The core reports on every tick, so a lease that runs out is noticed too.
            let core_is_gone = tokio::select! {
                biased;
                changed = metrics.changed() => changed.is_err(),
                _ = progress.changed() => false,
                _ = applied.changed() => false,
            };
            match self.metrics(|metrics| metrics.running_state.clone()) {
                Err(Fatal::Stopped) => self.store.stop(Error::ShutDown),
                Err(fatal) => self.store.stop(Error::internal(fatal)),
                Ok(()) if core_is_gone => self.store.stop(Error::internal("Raft's core panicked")),
                Ok(()) => {}
            }
        }
        self.publish_standing();
        self.halt_raft().await;
    }
}
