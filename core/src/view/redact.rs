//! Takes out of a job's record, events and orders what they say of another job that `PrivateData`
//! hides: which job preempted it, and which array holds a task that it waits for. The reason for
//! which a node is drained may name a job too.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{Condition, Diagnostics, JobSpec, JobView, LoggedEvent, Outage, order};
use muster_slurm::syntax::dependency;
use muster_slurm::units::{JobId, Unit};

use super::Sight;
use crate::schedule::dependency::unmet;
use crate::state::{Job, State};

/// How `decide::ended` begins the reason for which it drains a node.
const LAUNCH_FAILED: &str = "Job launch failed";

impl Sight<'_> {
    /// `find` gives a job that is live or has ended.
    pub fn redact_job(&self, view: &mut JobView, find: impl Fn(JobId) -> Option<Arc<Job>>) {
        if !self.hidden.jobs {
            return;
        }
        let of_steps = view.steps.iter_mut().flat_map(|step| &mut step.stop);
        let stops = view.stop.iter_mut().chain(of_steps).map(|stop| &mut stop.by_job);
        stops.chain([&mut view.preempted_by]).for_each(|id| self.redact_id(id, &find));
        if let Some(job) = self.state.job(JobId(view.id)).filter(|_| !view.dependency.is_empty()) {
            let any = job.dependency.as_ref().is_some_and(|dependency| dependency.any);
            let left = self.unmet(job).into_iter().map(|(condition, has_failed)| {
                let id = JobId(condition.job);
                let is_array = self.state.array(id).is_some() && self.sees_family(id);
                dependency::format(&condition, is_array)
                    + if has_failed { "(failed)" } else { "(unfulfilled)" }
            });
            view.dependency = Vec::from_iter(left).join(if any { "?" } else { "," });
        }
    }

    /// `find` gives a job that is live or has ended.
    pub fn redact_event(&self, logged: &mut LoggedEvent, find: impl Fn(JobId) -> Option<Arc<Job>>) {
        let kind = logged.event.as_mut().and_then(|event| event.kind.as_mut());
        let (preemptor, dependency) = match kind.filter(|_| self.hidden.jobs) {
            Some(Kind::JobPreempted(it)) => (Some(&mut it.by), None),
            Some(Kind::Stopping(it)) => (it.stop.as_mut().map(|stop| &mut stop.by_job), None),
            Some(Kind::JobEnded(it)) => (it.stop.as_mut().map(|stop| &mut stop.by_job), None),
            Some(Kind::JobSubmitted(it)) => (None, it.dependency.as_mut().zip(it.spec.as_ref())),
            Some(Kind::JobUpdated(it)) => (None, it.dependency.as_mut().zip(it.spec.as_ref())),
            Some(Kind::NodeChanged(it)) => {
                return it.outage.iter_mut().for_each(|outage| self.redact_outage(outage));
            }
            _ => return,
        };
        if let Some(id) = preemptor {
            self.redact_id(id, &find);
        }
        if let Some((resolved, spec)) = dependency {
            *resolved = dependency::parse(&spec.dependency).unwrap_or_default();
        }
    }

    /// The cause of a failed launch has paths with the job's id in them.
    pub fn redact_outage(&self, outage: &mut Outage) {
        if self.hidden.jobs && outage.reason.starts_with(LAUNCH_FAILED) {
            outage.reason.truncate(LAUNCH_FAILED.len());
        }
    }

    /// Leaves the reader's own calls among those that are counted by user.
    pub fn redact_diagnostics(&self, figures: &mut Diagnostics) {
        figures.callers.retain(|uid, _| !self.hidden.jobs || *uid == self.user.uid);
    }

    /// The conditions that a job still waits for, each with whether it has failed. One on a hidden
    /// job has the id that was typed, and not that job's array and index.
    pub(super) fn unmet(&self, job: &Job) -> Vec<(Condition, bool)> {
        let mut typed = BTreeMap::new();
        if let Some(resolved) = job.dependency.as_ref().filter(|_| self.hidden.jobs) {
            let parsed = dependency::parse(&job.spec.dependency).unwrap_or_default();
            for (resolved, parsed) in resolved.conditions.iter().zip(parsed.conditions) {
                if !self.sees_family(JobId(resolved.job)) {
                    typed.insert((resolved.job, resolved.task), (parsed.job, parsed.task));
                }
            }
        }
        let shown = unmet(self.state, job).map(|(condition, has_failed)| {
            let named = (condition.job, condition.task);
            let (job, task) = typed.get(&named).copied().unwrap_or(named);
            (Condition { job, task, ..*condition }, has_failed)
        });
        shown.collect()
    }

    fn sees_family(&self, id: JobId) -> bool {
        let member = self.state.kin().parts(id).next().unwrap_or(id);
        self.state.job(member).is_some_and(|job| self.sees_job(job))
    }

    fn redact_id(&self, id: &mut u64, find: impl Fn(JobId) -> Option<Arc<Job>>) {
        if *id != 0 && self.hidden.jobs && !find(JobId(*id)).is_some_and(|job| self.sees_job(&job))
        {
            *id = 0;
        }
    }
}

/// What a node is told reaches the job's environment and output, so it is what the owner may see.
pub fn redact_order(state: &State, order: &mut order::Kind) {
    match order {
        order::Kind::Launch(launch) => launch.spec.iter_mut().for_each(as_its_owner_named_it),
        order::Kind::Stop(order) => {
            let job = order.unit.and_then(|unit| state.job(Unit::from(unit).attempt.job));
            let owner = job.map(|job| Sight::new(state, state, &job.owner));
            match (&mut order.stop, owner) {
                (Some(stop), Some(owner)) => {
                    owner.redact_id(&mut stop.by_job, |id| state.job(id).cloned())
                }
                (Some(stop), None) => stop.by_job = 0,
                (None, _) => {}
            }
        }
        _ => {}
    }
}

/// Undoes a renaming by somebody else, for those who make paths of the name.
pub fn as_its_owner_named_it(spec: &mut JobSpec) {
    if let Some(name) = spec.owners_name.take() {
        spec.name = name;
    }
}
