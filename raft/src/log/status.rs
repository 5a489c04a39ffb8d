//! A member's status, and the task that wakes waiters when the status changes.

use std::sync::Arc;

use muster_proto::raft::Member;
use openraft::async_runtime::watch::{WatchReceiver, WatchSender};
use openraft::errors::Fatal;
use openraft::metrics::SerdeInstant;
use openraft::{Instant, RaftMetrics, ServerState, TokioInstant};
use tokio::time::sleep;

use super::Replica;
use crate::entry::LogId;
use crate::runtime::OpenraftTypes;
use crate::{Error, Runtime, timing};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemberRole {
    Leader,
    /// A member that has stopped also has this role.
    #[default]
    Follower,
    Candidate,
    /// A learner copies the log, and has no vote.
    Learner,
}

/// What a member knows of itself and its cluster. An index is 0 if there is no such entry yet.
/// Entry 0 names the founders, so no record has that index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MemberStatus {
    pub me: Member,
    pub role: MemberRole,
    pub term: u64,
    /// The last winner of an election that this member knows of. That leader may have died since.
    pub leader: Option<Member>,
    /// Voters and learners, by id.
    pub members: Vec<Member>,
    /// The ids of the members that vote.
    pub voters: Vec<u64>,
    /// Whether the committed membership gives this member a vote and has no other member of the
    /// same name. Until then, a quorum may still need the member that this one replaces.
    pub admitted: bool,
    pub last_index: u64,
    pub committed: u64,
    pub applied: u64,
    /// The term of the last entry applied. Once this equals `term`, a leader has applied all
    /// earlier terms.
    pub applied_term: u64,
    pub disk_full: bool,
    /// Whether this member leads and a quorum has answered it lately. This is only a hint;
    /// `Log::confirm_lead` gives certainty.
    pub quorum: bool,
}

/// The part of the status that changes seldom, and wakes waiters when it does.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Leadership {
    pub role: MemberRole,
    pub term: u64,
    pub leader: Option<u64>,
    membership: Option<LogId>,
    applied_term: u64,
    pub disk_full: bool,
    quorum: bool,
}

impl Leadership {
    pub fn leading_term(&self) -> Option<u64> {
        (self.role == MemberRole::Leader).then_some(self.term)
    }
}

pub fn is_recent(answered: Option<SerdeInstant<TokioInstant>>) -> bool {
    answered.is_some_and(|answered| answered.into_inner().elapsed() < timing::LEASE)
}

impl<R: Runtime> Replica<R> {
    pub fn metrics<T>(&self, look: impl FnOnce(&RaftMetrics<OpenraftTypes<R>>) -> T) -> T {
        look(&self.raft.metrics().borrow_watched())
    }

    /// Whether the voters that pass a test are enough to commit.
    pub fn is_quorum(&self, passes: impl Fn(u64) -> bool) -> bool {
        let membership = self.metrics(|metrics| metrics.membership_config.clone());
        let mut sets = membership.get_joint_config().iter();
        sets.all(|voters| 2 * voters.iter().filter(|&&id| passes(id)).count() > voters.len())
    }

    pub fn status(&self) -> MemberStatus {
        // Publish first, so that a caller who sees this member lead is not then refused because of
        // a stale value.
        let leadership = self.publish_leadership();
        let applied = self.applied.get().unwrap_or_default();
        let committed = self.store.committed.get().unwrap_or(0);
        let last_index = self.store.state().outline.length.saturating_sub(1);
        let membership = self.metrics(|metrics| metrics.membership_config.clone());
        MemberStatus {
            me: self.me.clone(),
            role: leadership.role,
            term: leadership.term,
            leader: leadership.leader.and_then(|id| membership.get_node(&id).cloned()),
            members: membership.nodes().map(|(_, member)| member.clone()).collect(),
            voters: membership.voter_ids().collect(),
            admitted: self.is_admitted(committed),
            last_index,
            committed,
            applied: applied.index,
            applied_term: leadership.applied_term,
            disk_full: leadership.disk_full,
            quorum: leadership.quorum,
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

    /// Recomputes and publishes the leadership. Both happen under one lock, so that an older value
    /// never replaces a newer.
    pub fn publish_leadership(&self) -> Leadership {
        let mut now = Leadership::default();
        self.leadership.send_if_modified(|published| {
            now = self.current_leadership();
            std::mem::replace(published, now) != now
        });
        now
    }

    fn current_leadership(&self) -> Leadership {
        let disk_full = self.store.is_full();
        let running = !self.store.is_stopped();
        let applied_term = self.applied.get().map_or(0, |applied| applied.term);
        self.metrics(|metrics| {
            let role = match metrics.state {
                ServerState::Leader if running => MemberRole::Leader,
                ServerState::Candidate if running => MemberRole::Candidate,
                ServerState::Learner if running => MemberRole::Learner,
                _ => MemberRole::Follower,
            };
            let alone = metrics.membership_config.voter_ids().eq([self.me.id]);
            Leadership {
                role,
                term: metrics.current_term,
                leader: metrics
                    .current_leader
                    .filter(|&id| running && (id != self.me.id || role == MemberRole::Leader)),
                membership: *metrics.membership_config.log_id(),
                applied_term,
                disk_full,
                quorum: role == MemberRole::Leader
                    && (alone || is_recent(metrics.last_quorum_acked)),
            }
        })
    }

    /// Keeps the published leadership current, and stops Raft and the store together.
    pub async fn track_leadership(self: Arc<Self>) {
        let mut metrics = self.raft.metrics();
        let mut progress = self.store.progress.subscribe();
        let mut applied = self.applied.subscribe();
        while !self.store.is_stopped() {
            let has_quorum = self.publish_leadership().quorum;
            let core_is_gone = tokio::select! {
                biased;
                changed = metrics.changed() => changed.is_err(),
                _ = progress.changed() => false,
                _ = applied.changed() => false,
                // Nothing reports that a lease has run out.
                () = sleep(timing::LEASE), if has_quorum => false,
            };
            match self.metrics(|metrics| metrics.running_state.clone()) {
                Err(Fatal::Stopped) => self.store.stop(Error::ShutDown),
                Err(fatal) => self.store.stop(Error::internal(fatal)),
                Ok(()) if core_is_gone => self.store.stop(Error::internal("Raft's core panicked")),
                Ok(()) => {}
            }
        }
        self.publish_leadership();
        self.halt_raft().await;
    }
}
