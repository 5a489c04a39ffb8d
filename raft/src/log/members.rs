//! Changes of leader and membership: handing over, stepping down when the disk is full, and adding
//! and removing members.

use std::collections::BTreeSet;
use std::sync::Arc;

use muster_proto::raft::Member;
use openraft::ChangeMembers;
use openraft::async_runtime::watch::WatchReceiver;
use openraft::errors::ClientWriteError;
use tokio::time::{Instant, sleep, timeout};

use super::status::is_recent;
use super::{Log, Replica};
use crate::entry::{LogId, Membership};
use crate::{ChangeError, Runtime, timing};

impl<R: Runtime> Log<R> {
    /// Passes the lead to the voter that has the most of the log, and waits until another member
    /// leads.
    pub async fn hand_over(&self) -> Result<(), ChangeError> {
        self.replica.hand_over().await
    }

    /// Adds a member as a learner, waits until it has copied the log, and makes it a voter in place
    /// of any member of the same name. After a failure, a second call continues where the first
    /// stopped.
    pub async fn admit(&self, member: Member) -> Result<(), ChangeError> {
        let replica = &self.replica;
        let _alone = replica.admitting.try_lock().or(Err(ChangeError::Busy))?;
        replica.while_leading(replica.leading_term()?, replica.admit(member)).await?
    }

    /// Removes the members with these names, unless the remaining members could not commit. If this
    /// member is named, it only hands over, and the caller must ask the next leader.
    pub async fn dismiss(&self, names: &BTreeSet<String>) -> Result<(), ChangeError> {
        let replica = &self.replica;
        // A new member has its vote a moment before its admission ends.
        let turn = async {
            let alone = replica.admitting.lock().await;
            replica.last_change_applied().await;
            alone
        };
        let _alone = timeout(timing::CHANGE_TURN, turn).await.or(Err(ChangeError::Busy))?;
        replica.while_leading(replica.leading_term()?, replica.dismiss(names)).await?
    }

    /// The name of every member that there has been.
    pub fn names(&self) -> BTreeSet<String> {
        let state = self.replica.store.state();
        let members = state.outline.memberships.iter().flat_map(|(_, past)| past.nodes());
        members.map(|(_, member)| member.name.clone()).collect()
    }
}

impl<R: Runtime> Replica<R> {
    async fn hand_over(&self) -> Result<(), ChangeError> {
        self.leading_term()?;
        self.hand_to(self.successor()).await
    }

    async fn hand_to(&self, successor: Option<Member>) -> Result<(), ChangeError> {
        let successor = successor.ok_or(ChangeError::NoSuccessor)?;
        self.raft.trigger().transfer_leader(successor.id).await.or(Err(ChangeError::NotLeader))?;
        let succeeded = self
            .leadership
            .until(|leadership| leadership.leader.is_some_and(|id| id != self.me.id));
        timeout(timing::CALL, succeeded).await.or(Err(ChangeError::NoAnswer(successor.name)))
    }

    /// Chooses the voter with the most of the log among those that could win an election now. A
    /// transfer cannot be cancelled, so the leader keeps the lead if no voter could win.
    fn successor(&self) -> Option<Member> {
        let membership = self.membership();
        let can_vote = |id| self.can_vote(id);
        let others = membership.voter_ids().filter(|&id| id != self.me.id && can_vote(id));
        let best =
            others.max_by_key(|&id| self.matched(id)).filter(|_| self.is_quorum(can_vote))?;
        membership.get_node(&best).cloned()
    }

    fn can_vote(&self, id: u64) -> bool {
        match id == self.me.id {
            true => !self.store.is_full(),
            false => {
                !self.peers.is_full(id)
                    && is_recent(self.metrics(|now| *now.heartbeat.as_ref()?.get(&id)?))
            }
        }
    }

    /// While its disk is full, a member stands in no election, and gives up the lead if others can
    /// carry on.
    pub async fn yield_while_full(self: Arc<Self>) {
        let keep_yielding = async {
            loop {
                self.leadership.until(|leadership| leadership.disk_full).await;
                self.raft.runtime_config().elect(false);
                while self.leadership.get().disk_full {
                    // Give peers on the same disk time to report that they are full too.
                    sleep(timing::HEARTBEAT + timing::HEARTBEAT_DEADLINE).await;
                    if self.store.is_full() && self.hand_over().await.is_ok() {
                        tracing::warn!("gave up the lead, because the disk is full");
                    }
                }
                self.raft.runtime_config().elect(true);
            }
        };
        tokio::select! {
            biased;
            _ = self.store.stopped() => {}
            () = keep_yielding => {}
        }
    }

    async fn admit(&self, member: Member) -> Result<(), ChangeError> {
        if member.name == self.me.name && member != self.me {
            return Err(ChangeError::ReplacesLeader(member.name));
        }
        let before = self.membership();
        if before.get_node(&member.id) != Some(&member) {
            if self
                .store
                .state()
                .outline
                .memberships
                .iter()
                .any(|(_, past)| past.get_node(&member.id).is_some())
            {
                return Err(ChangeError::IdUsed(member.id));
            }
            self.change(ChangeMembers::AddNodes([(member.id, member.clone())].into())).await?;
        }

        let namesakes =
            before.nodes().filter(|(_, other)| other.name == member.name && other.id != member.id);
        let namesakes: BTreeSet<u64> = namesakes.map(|(&id, _)| id).collect();
        let mut voters =
            before.get_joint_config().last().map(|voters| voters - &namesakes).unwrap_or_default();
        voters.insert(member.id);
        let mut after = before.clone();
        if *before.get_joint_config() != [voters.clone()] {
            self.catch_up(&member).await?;
            after = self.change(ChangeMembers::ReplaceAllVoters(voters)).await?;
        }
        // Learners of this name are left from admissions that never finished.
        self.finish(&after, &namesakes).await
    }

    async fn dismiss(&self, names: &BTreeSet<String>) -> Result<(), ChangeError> {
        let mut membership = self.membership();
        let named = membership.nodes().filter(|(_, member)| names.contains(&member.name));
        let ids: BTreeSet<u64> = named.map(|(&id, _)| id).collect();
        let voters =
            membership.get_joint_config().last().map(|voters| voters - &ids).unwrap_or_default();
        if 2 * voters.iter().filter(|&&id| self.can_vote(id)).count() <= voters.len() {
            return Err(ChangeError::NoQuorumLeft);
        }
        if ids.contains(&self.me.id) {
            let successor = voters.into_iter().filter(|&id| self.can_vote(id));
            let successor = successor.max_by_key(|&id| self.matched(id));
            let successor = successor.and_then(|id| membership.get_node(&id).cloned());
            return self.hand_to(successor).await.and(Err(ChangeError::NotLeader));
        }
        if *membership.get_joint_config() != [voters.clone()] {
            membership = self.change(ChangeMembers::ReplaceAllVoters(voters)).await?;
        }
        self.finish(&membership, &ids).await
    }

    /// Removes the learners among `leaving`, and waits until the last change of membership is
    /// applied.
    async fn finish(&self, now: &Membership, leaving: &BTreeSet<u64>) -> Result<(), ChangeError> {
        let learners: BTreeSet<u64> =
            now.non_write_voter_ids().filter(|id| leaving.contains(id)).collect();
        if !learners.is_empty() {
            self.change(ChangeMembers::RemoveNodes(learners)).await?;
        }
        // A repeated call may find every change made but not yet committed, so wait for the commit.
        self.last_change_applied().await;
        Ok(())
    }

    async fn last_change_applied(&self) {
        let last = self.store.state().outline.memberships.last().map_or(0, |(id, _)| id.index);
        self.has_applied(last).await;
    }

    /// Commits a change, and returns the membership that it leads to.
    async fn change(&self, change: ChangeMembers<u64, Member>) -> Result<Membership, ChangeError> {
        match self.raft.change_membership(change, false).await {
            Ok(written) => Ok(written.membership.unwrap_or_else(|| self.membership())),
            Err(error) => match error.api_error() {
                Some(ClientWriteError::ChangeMembershipError(_)) => Err(ChangeError::Busy),
                _ => Err(ChangeError::NotLeader),
            },
        }
    }

    /// Waits until the member has every entry that is committed now. Fails if the member stops
    /// making progress.
    async fn catch_up(&self, member: &Member) -> Result<(), ChangeError> {
        let goal = *self.store.committed.get();
        let mut metrics = self.raft.metrics();
        let mut matched = self.matched(member.id);
        let mut progressed = Instant::now();
        while matched.map(|id| id.index) < goal {
            metrics.changed().await.or(Err(ChangeError::NotLeader))?;
            if self.matched(member.id) != matched {
                matched = self.matched(member.id);
                progressed = Instant::now();
            } else if progressed.elapsed() > timing::CATCH_UP_STALL {
                return Err(ChangeError::NoAnswer(member.name.clone()));
            }
        }
        Ok(())
    }

    pub(super) fn membership(&self) -> Membership {
        self.metrics(|metrics| metrics.membership_config.membership().clone())
    }

    /// The last entry that a member is known to share with this leader.
    fn matched(&self, id: u64) -> Option<LogId> {
        self.metrics(|metrics| *metrics.replication.as_ref()?.get(&id)?)
    }
}
