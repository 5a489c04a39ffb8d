//! Whether each job that still waits is able to start, and for which jobs the commands change that.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use muster_proto::v1::affected_jobs::Effect;
use muster_proto::v1::partition_config::State as PartitionState;
use muster_slurm::units::JobId;

use super::RehearsalHost;
use super::branch::Branch;
use super::job_set::JobSet;
use super::report::RehearsalReport;
use crate::facts::Job;
use crate::index::JobVariant;
use crate::policy::priority::Priorities;
use crate::schedule::blocked;
use crate::state::State;
use crate::view::reason::PendingReasons;

/// What keeps a pending job from starting. Each text is a pending reason.
enum Prospect {
    /// Only running jobs, and the jobs ahead of it.
    InLine,
    /// Something that may pass, such as a limit on running jobs, a dependency or a hold.
    HeldBack(String),
    /// Something that stays until the job or the rules are changed.
    Stuck(Rc<str>),
}

/// A branch that has settled, with the prospect of each of its pending jobs.
pub(super) struct Prospects<'a, H> {
    pub branch: &'a Branch<'a, H>,
    pub priorities: Priorities,
    by_job: BTreeMap<JobId, Prospect>,
}

impl<'a, H: RehearsalHost> Prospects<'a, H> {
    pub fn of(branch: &'a Branch<'a, H>) -> Result<Self, H::Error> {
        let state = &branch.state;
        let mut reasons = PendingReasons::new(state, &branch.soft_state.presence, state.now());
        let mut barriers = HashMap::new();
        let mut by_job = BTreeMap::new();
        for job in state.jobs(..).filter(|job| job.is_pending()) {
            branch.host.proceed()?;
            let barrier = match state.is_never_satisfied(job) {
                true => Some("DependencyNeverSatisfied".into()),
                false => barriers
                    .entry((job.uid(), Arc::as_ptr(&job.spec)))
                    .or_insert_with(|| lasting_barrier(state, job))
                    .clone(),
            };
            let prospect = barrier.map(Prospect::Stuck).unwrap_or_else(|| match reasons.of(job) {
                reason if matches!(&*reason, "" | "None" | "Priority" | "Resources") => {
                    Prospect::InLine
                }
                reason => Prospect::HeldBack(reason),
            });
            by_job.insert(job.id(), prospect);
        }
        Ok(Self { branch, priorities: reasons.cache.priorities, by_job })
    }

    pub fn is_stuck(&self, job: JobId) -> bool {
        matches!(self.by_job.get(&job), Some(Prospect::Stuck(_)))
    }
}

/// Why the rules keep a job from ever starting. A hold or a dependency hides this from `squeue`.
fn lasting_barrier(state: &State, job: &Job) -> Option<Rc<str>> {
    let closure = |name: &String| match state.layout().find_partition(name)?.config.state() {
        PartitionState::Down => Some("PartitionDown"),
        PartitionState::Inactive => Some("PartitionInactive"),
        _ => None,
    };
    if let Some(closures) = job.partitions().iter().map(closure).collect::<Option<Vec<_>>>() {
        return closures.first().map(|reason| Rc::from(*reason));
    }
    let barrier = |variant: &JobVariant| {
        let spec = variant.spec(&job.spec);
        Some(blocked(state, job.uid(), &spec)?.first()?.reason())
    };
    let barriers: Option<Vec<_>> = JobVariant::all(state, job).iter().map(barrier).collect();
    barriers?.into_iter().next().map(Rc::from)
}

/// Reports the waiting jobs that would stop being able to start, or become able to.
pub(super) fn compare<H: RehearsalHost>(
    before: &Prospects<H>,
    after: &Prospects<H>,
    report: &mut RehearsalReport,
) -> Result<(), H::Error> {
    let none = JobSet::default();
    let about_to_start = before.branch.started().unwrap_or(&none);
    let branch = after.branch;
    for (id, prospect) in &after.by_job {
        branch.host.proceed()?;
        // A pending job keeps its id when tasks are split from it. One that is pending only here was
        // preempted, and is reported as that.
        let was_pending = branch.privacy.state.job(*id).is_some_and(|job| job.is_pending());
        let Some(job) = branch.state.job(*id).filter(|_| was_pending) else { continue };
        let (starting, waiting) = about_to_start.divide(branch.name(job));
        if let Some(job) = starting {
            match prospect {
                Prospect::InLine => report.add(Effect::Delayed, "", job),
                Prospect::HeldBack(reason) => report.add(Effect::Blocked, reason, job),
                Prospect::Stuck(reason) => report.add(Effect::Blocked, reason, job),
            }
        }
        let change = before.by_job.get(id).and_then(|earlier| change(earlier, prospect));
        if let Some((job, (effect, detail))) = waiting.zip(change) {
            report.add(effect, detail, job);
        }
    }
    Ok(())
}

fn change<'a>(before: &Prospect, after: &'a Prospect) -> Option<(Effect, &'a str)> {
    use Prospect::{HeldBack, InLine, Stuck};
    match (before, after) {
        (InLine, InLine) | (HeldBack(_), HeldBack(_)) | (Stuck(_), Stuck(_)) => None,
        (_, Stuck(reason)) => Some((Effect::Blocked, reason)),
        (InLine, HeldBack(reason)) => Some((Effect::Blocked, reason)),
        (Stuck(_), HeldBack(reason)) => Some((Effect::Unblocked, reason)),
        (_, InLine) => Some((Effect::Unblocked, "")),
    }
}
