//! Checks heterogeneous jobs: their components are submitted, start and stop together.

use std::ops::Range;

use muster_proto::v1::event::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Batch, Component, JobState, Transaction};

use super::job::{LIVE, LoggedJob};
use super::model::LogModel;
use crate::check::{RuleResult, require};

impl LoggedJob {
    /// The ids of all components of the job's heterogeneous job, or none for any other job.
    pub fn component_ids(&self) -> Range<u64> {
        self.spec.component.map_or(0..0, |it| it.first..it.first + u64::from(it.count))
    }

    pub fn is_later_component(&self) -> bool {
        self.spec.component.is_some_and(|it| it.offset > 0)
    }
}

pub(super) fn events(transaction: &Transaction) -> impl Iterator<Item = &Kind> {
    transaction.events.iter().flat_map(|event| &event.kind)
}

impl LogModel {
    /// All components of a job's heterogeneous job, itself included, or none for any other job.
    pub(super) fn components(&self, logged_job: &LoggedJob) -> impl Iterator<Item = &LoggedJob> {
        self.jobs.range(logged_job.component_ids()).map(|(_, component)| component)
    }

    /// Checks a transaction that has been applied. It submits one job or all components of one, and
    /// starts all components of a job or none.
    pub(super) fn check_together(&self, transaction: &Transaction) -> RuleResult {
        let mut submitted = Vec::new();
        let mut started = Vec::new();
        for event in events(transaction) {
            match event {
                Kind::JobSubmitted(it) => submitted.push(it.job),
                Kind::JobStarted(it) => started.extend(it.attempt.map(|attempt| attempt.job)),
                _ => {}
            }
        }
        let count = submitted.len() as u32;
        for (offset, id) in (0..).zip(&submitted) {
            let first = submitted[0];
            let due = (count > 1).then_some(Component { first, offset, count });
            let given = self.jobs[id].spec.component;
            let is_placed = given == due && *id == first + u64::from(offset);
            require!(ExactlyOnce, is_placed, "job {id} is {given:?} among {submitted:?}");
        }
        for id in &started {
            let left = self.jobs[id].component_ids().find(|other| !started.contains(other));
            require!(Together, left.is_none(), "job {id} starts without its component {left:?}");
        }
        Ok(())
    }

    /// Checks a batch that has been applied. No component runs on once the first has ended, or once
    /// another was requeued, preempted or lost. None waits once another has ended for good.
    pub(super) fn check_followed(&self, batch: &Batch) -> RuleResult {
        for event in batch.transactions.iter().flat_map(events) {
            let Kind::JobEnded(ended) = event else { continue };
            let id = ended.attempt.unwrap_or_default();
            let logged_job = &self.jobs[&id.job];
            let ends_all = !logged_job.is_later_component()
                || ended.requeue
                || matches!(ended.state(), JobState::NodeFail | JobState::Preempted);
            let runs_on = self.components(logged_job).any(|other| {
                let attempt = other.attempts.get(id.attempt as usize);
                attempt.is_some_and(|attempt| LIVE[1..3].contains(&attempt.state()))
            });
            require!(Together, !(ends_all && runs_on), "a component runs on after {ended:?}");
            let any = |is: fn(&LoggedJob) -> bool| self.components(logged_job).any(is);
            let is_left = any(LoggedJob::has_ended) && any(|it| it.state() == JobState::Pending);
            require!(Together, !is_left, "a component waits in vain after {ended:?}");
        }
        Ok(())
    }

    /// Whether another component has ended for this cause, which the job then shares.
    pub(super) fn shares_cause(&self, logged_job: &LoggedJob, cause: Option<Cause>) -> bool {
        let mut stops =
            self.components(logged_job).flat_map(|it| it.last().end.as_ref()?.stop.as_ref());
        stops.any(|stop| Some(stop.cause()) == cause)
    }
}
