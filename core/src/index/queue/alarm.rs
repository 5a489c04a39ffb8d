//! When the leader next has to act on a job with no event to prompt it, and what it has to do then.

use std::time::Duration;

use muster_proto::v1::{MailType, expedite_lapsed};
use muster_slurm::units::Time;

use super::lapse::next_lapse;
use crate::facts::{Job, JobRun};
use crate::index::dependency::DependencyIndex;
use crate::index::dependency::status::is_never_satisfied;
use crate::index::fit::sizing;
use crate::index::resources::IndexedFacts;

/// A job gets this long to set its traps before a warning, or half its time limit if that is less.
const WARNING_DELAY: Duration = Duration::from_secs(30);

/// The mail milestones, each with its percentage of the time limit.
const FRACTIONS: [(MailType, u32); 3] =
    [(MailType::TimeLimit50, 50), (MailType::TimeLimit80, 80), (MailType::TimeLimit90, 90)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobAlarm {
    /// The job asked for a signal before its time limit.
    Warning,
    /// The job was preempted, and its grace time is over.
    Preempted,
    /// The job can no longer finish by its deadline.
    Deadline,
    /// The job's dependency can never be met, and `--kill-on-invalid-dep` or its default applies.
    NeverSatisfied,
    /// The job was requeued from a magnetic reservation, which it had not named.
    Unreserved,
    /// The job was told to stop while it was configuring, so no node will report its end.
    Unlaunched,
    /// The job is expedited, and loses its kept nodes or its place.
    Lapse(expedite_lapsed::Cause),
    /// The job asked for mail at this point.
    Milestone(MailType),
}

/// The job's next alarm. A mail goes before another alarm at the same time, since that alarm may
/// end the job.
pub(crate) fn alarm(
    state: &IndexedFacts,
    dependencies: &DependencyIndex,
    job: &Job,
) -> Option<(Time, JobAlarm)> {
    let mail = next_milestone(state, dependencies, job)
        .map(|(time, kind)| (time, JobAlarm::Milestone(kind)));
    let lapse = next_lapse(state, job).map(|(time, cause)| (time, JobAlarm::Lapse(cause)));
    mail.into_iter()
        .chain(intervention(state, dependencies, job))
        .chain(lapse)
        .min_by_key(|(time, _)| *time)
}

fn intervention(
    state: &IndexedFacts,
    dependencies: &DependencyIndex,
    job: &Job,
) -> Option<(Time, JobAlarm)> {
    if let Some(run) = job.running() {
        if let Some(since) = run.stopping_since.filter(|_| run.setup.is_some()) {
            return Some((since, JobAlarm::Unlaunched));
        }
        let displaced = run.preemption.filter(|_| run.progress.stop.is_none());
        let displaced = displaced.map(|preemption| (preemption.grace_end, JobAlarm::Preempted));
        return warning(state, job, run).into_iter().chain(displaced).min_by_key(|(time, _)| *time);
    }
    if job.spec.is_drawn_in {
        return Some((job.submitted, JobAlarm::Unreserved));
    }
    let by_default = state.config().kill_on_invalid_dependency;
    if job.spec.kill_on_invalid_dependency.unwrap_or(by_default)
        && is_never_satisfied(state, dependencies, job)
    {
        return Some((job.submitted, JobAlarm::NeverSatisfied));
    }
    let deadline = Time(job.spec.deadline_ms?);
    let partitions = job.partitions().iter().filter_map(|it| state.layout().find_partition(it));
    let least = partitions.map(|it| sizing::least_time(&job.spec, &it.config)).min();
    let last_start = deadline - least.unwrap_or(job.time_limit()).duration().unwrap_or_default();
    Some((last_start + Duration::from_millis(1), JobAlarm::Deadline))
}

fn warning(state: &IndexedFacts, job: &Job, run: &JobRun) -> Option<(Time, JobAlarm)> {
    let lead = Duration::from_secs(job.spec.warning?.lead_s.into());
    let earliest = run.started + WARNING_DELAY.min(job.time_limit().duration()? / 2);
    let time = earliest.max(job.expiry(state.now())? - lead);
    (!run.was_warned && !run.suspension.is_on && run.setup.is_none())
        .then_some((time, JobAlarm::Warning))
}

/// The next moment that a job wants mail about, and that no other event would mark.
fn next_milestone(
    state: &IndexedFacts,
    dependencies: &DependencyIndex,
    job: &Job,
) -> Option<(Time, MailType)> {
    let is_awaited = |kind| job.wants_mail(kind) && !state.outbox().has_passed(job.id(), kind);
    let Some(run) = job.running() else {
        let is_due =
            is_awaited(MailType::InvalidDepend) && is_never_satisfied(state, dependencies, job);
        return is_due.then_some((job.submitted, MailType::InvalidDepend));
    };
    let (kind, percent) = FRACTIONS.into_iter().find(|(kind, _)| is_awaited(*kind))?;
    let left = job.time_limit().duration()? * (100 - percent) / 100;
    (!run.suspension.is_on && run.setup.is_none())
        .then_some((job.expiry(state.now())? - left, kind))
}
