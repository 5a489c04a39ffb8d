//! Removes references to jobs that `PrivateData` hides from another job's view and orders: the job
//! that preempted it, and the array of a task that it waits for. A drained node's reason may name a
//! job too.

use std::collections::BTreeMap;
use std::sync::Arc;

use muster_proto::v1::{Condition, Diagnostics, JobSpec, JobView, Outage, order};
use muster_slurm::syntax::dependency;
use muster_slurm::units::{JobId, Unit};

use crate::facts::Job;
use crate::policy::privacy::PrivacyFilter;
use crate::state::State;

/// The start of the reason for which `decide::ended` drains a node.
const LAUNCH_FAILED: &str = "Job launch failed";

impl PrivacyFilter<'_> {
    /// `find` looks up a live or ended job.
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
                let is_array = self.state.array(id).is_some() && self.sees_job_or_array(id);
                dependency::format(&condition, is_array)
                    + if has_failed { "(failed)" } else { "(unfulfilled)" }
            });
            view.dependency = Vec::from_iter(left).join(if any { "?" } else { "," });
        }
    }

    /// Removes the cause of a failed launch, whose paths may contain the job's id.
    pub fn redact_outage(&self, outage: &mut Outage) {
        if self.hidden.jobs && outage.reason.starts_with(LAUNCH_FAILED) {
            outage.reason.truncate(LAUNCH_FAILED.len());
        }
    }

    /// Keeps only the reader's own entry in the counts of calls by user, if jobs are private.
    pub fn redact_diagnostics(&self, figures: &mut Diagnostics) {
        figures.callers.retain(|uid, _| !self.hidden.jobs || *uid == self.user.uid);
    }

    /// The conditions that a job still waits for, each with whether it has failed. A condition on a
    /// hidden job shows the id that was typed, and not that job's array and index.
    pub(super) fn unmet(&self, job: &Job) -> Vec<(Condition, bool)> {
        let mut typed = BTreeMap::new();
        if let Some(resolved) = job.dependency.as_ref().filter(|_| self.hidden.jobs) {
            let parsed = dependency::parse(&job.spec.dependency).unwrap_or_default();
            for (resolved, parsed) in resolved.conditions.iter().zip(parsed.conditions) {
                if !self.sees_job_or_array(JobId(resolved.job)) {
                    typed.insert((resolved.job, resolved.task), (parsed.job, parsed.task));
                }
            }
        }
        let shown = self.state.unmet(job).map(|(condition, has_failed)| {
            let named = (condition.job, condition.task);
            let (job, task) = typed.get(&named).copied().unwrap_or(named);
            (Condition { job, task, ..*condition }, has_failed)
        });
        shown.collect()
    }

    fn sees_job_or_array(&self, id: JobId) -> bool {
        let member = self.state.array_parts().parts(id).next().unwrap_or(id);
        self.state.job(member).is_some_and(|job| self.sees_job(job))
    }

    pub(super) fn redact_id(&self, id: &mut u64, find: impl Fn(JobId) -> Option<Arc<Job>>) {
        if *id != 0 && self.hidden.jobs && !find(JobId(*id)).is_some_and(|job| self.sees_job(&job))
        {
            *id = 0;
        }
    }
}

/// An order reaches the job's environment and output, so it may hold only what the job's owner may
/// see.
pub fn redact_order(state: &State, order: &mut order::Kind) {
    match order {
        order::Kind::Launch(launch) => launch.spec.iter_mut().for_each(as_its_owner_named_it),
        order::Kind::Stop(order) => {
            let job = order.unit.and_then(|unit| state.job(Unit::from(unit).attempt.job));
            let owner = job.map(|job| PrivacyFilter::new(state, state, &job.owner));
            match (&mut order.stop, owner) {
                (Some(stop), Some(owner)) => {
                    owner.redact_id(&mut stop.by_job, |id| state.job(id).cloned())
                }
                (Some(stop), None) => stop.by_job = 0,
                (None, _) => {}
            }
        }
        order::Kind::Welcome(_)
        | order::Kind::Signal(_)
        | order::Kind::Terms(_)
        | order::Kind::Forget(_)
        | order::Kind::Reboot(_)
        | order::Kind::Lease(_) => {}
    }
}

/// Restores the name that the owner gave, if somebody else renamed the job. Use this wherever the
/// name goes into a path.
pub fn as_its_owner_named_it(spec: &mut JobSpec) {
    if let Some(name) = spec.owners_name.take() {
        spec.name = name;
    }
}
