//! What a query is answered from.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use muster_core::facts::Job;
use muster_core::policy::access::{Permission, permit};
use muster_core::policy::privacy::PrivacyFilter;
use muster_core::state::State;
use muster_core::view::{SoftState, ViewBuilder};
use muster_proto::v1::{Answer, Head, User};
use muster_raft::Position;
use muster_slurm::private_texts;
use muster_slurm::units::{JobId, Time, Uid};

use super::texts::TextReader;
use crate::limiter::read_pool::{MemoryClaim, ReadPool};
use crate::replica::{HistoryIndex, ReplicaView};

/// Everything that one query may look at: a state, its history, and who asks.
///
/// Call `begin` with the query. If that returns a [`JobPageCursor`], call `page` until the cursor
/// is empty. Pass every answer through `redacted` before a user sees it. The methods block.
pub struct QueryContext {
    pub position: Position,
    pub state: State,
    pub history: HistoryIndex,
    /// What the leader knows outside the log. It is `None` for a past moment.
    pub soft_state: Option<SoftState>,
    pub now: Time,
    pub user: User,
    /// The current state, which decides the user's rights even for a past moment.
    pub current: State,
    /// The pool whose memory budget limits the answer, if any.
    pub pool: Option<Arc<ReadPool>>,
    /// Where mail addresses are read. Without it, they stay withheld.
    pub texts: Option<TextReader>,
}

impl QueryContext {
    /// Makes the context of a past moment, with no soft state and no memory limit.
    pub fn new(
        ReplicaView { position, state, history }: ReplicaView,
        now: Time,
        user: User,
        current: State,
    ) -> Self {
        Self {
            position,
            state,
            history,
            soft_state: None,
            now,
            user,
            current,
            pool: None,
            texts: None,
        }
    }

    pub fn heading(&self) -> Answer {
        Answer {
            index: self.position.index,
            now_ms: self.now.0,
            cluster_name: self.state.config().cluster_name.clone(),
            ..Answer::default()
        }
    }

    /// Returns the head of the log at this state, unsigned.
    pub fn head(&self) -> Head {
        let Answer { index, now_ms: time_ms, cluster_name: cluster, .. } = self.heading();
        let hash = hex::encode(self.position.hash);
        let epoch = self.state.epoch();
        Head { cluster, epoch, index, hash, time_ms, ..Head::default() }
    }

    pub fn may_verify(&self) -> bool {
        permit(&self.current, &self.user, Permission::Audit, None).is_ok()
    }

    pub fn soft_state(&self) -> SoftState {
        self.soft_state.clone().unwrap_or_else(|| SoftState::assumed(&self.state))
    }

    pub fn viewer<'a>(&'a self, soft_state: &'a SoftState) -> ViewBuilder<'a> {
        ViewBuilder::new(&self.state, soft_state, self.now)
    }

    pub fn privacy(&self) -> PrivacyFilter<'_> {
        PrivacyFilter::new(&self.state, &self.current, &self.user)
    }

    pub fn claim(&self) -> MemoryClaim {
        self.pool.as_ref().map(|pool| pool.claim(Uid(self.user.uid))).unwrap_or_default()
    }

    pub fn last_attempt(&self, id: JobId) -> io::Result<Option<Arc<Job>>> {
        match self.state.job(id) {
            Some(job) => Ok(Some(job.clone())),
            None => self.history.last_attempt(id, &self.state),
        }
    }

    /// Finds a live or ended job. A job that cannot be read counts as hidden.
    pub fn find(&self, id: JobId) -> Option<Arc<Job>> {
        self.last_attempt(id).ok().flatten()
    }

    pub fn redacted(&self, mut answer: Answer) -> io::Result<Answer> {
        let privacy = self.privacy();
        answer.jobs.iter_mut().for_each(|job| privacy.redact_job(job, |id| self.find(id)));
        if let Some(texts) = &self.texts {
            for spec in answer.jobs.iter_mut().flat_map(|job| &mut job.spec) {
                private_texts::restore(spec, |name| texts.read(name));
            }
            texts.check()?;
        }
        answer.config.iter_mut().for_each(|config| privacy.redact_config(config));
        let outages = answer.nodes.iter_mut().flat_map(|node| &mut node.outage);
        outages.for_each(|outage| privacy.redact_outage(outage));
        if answer.nodes.iter().any(|node| !node.reservation.is_empty()) {
            let visible = BTreeSet::from_iter(privacy.reservations().into_iter().map(|it| it.name));
            let hidden = answer.nodes.iter_mut().filter(|it| !visible.contains(&it.reservation));
            hidden.for_each(|node| node.reservation.clear());
        }
        Ok(answer)
    }
}
