//! Whether a job's dependency is met. It is worked out from how the others have fared, never stored.

use std::time::Duration;

use muster_proto::v1::Condition;
use muster_proto::v1::condition::Kind;

use super::Ready;
use crate::state::{Job, State};
use crate::syntax::dependency::format;
use crate::units::{JobId, Time};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    /// From this time on, which may be ahead.
    Met(Time),
    Open,
    Failed,
}

/// From when it is met, and for an array for which task. `None` until other jobs have done more.
pub(super) fn met(state: &State, job: &Job) -> Option<Ready> {
    let Some(dependency) = &job.dependency else {
        return Some(Ready { since: job.submitted, task: first_task(job) });
    };
    let for_task = |task| {
        // The jobs that are named last tend to end last, so a long list is seldom read far.
        let conditions = dependency.conditions.iter().rev();
        let mut times = conditions.map(|condition| match judge(state, job, task, condition) {
            Verdict::Met(time) => Some(time),
            Verdict::Open | Verdict::Failed => None,
        });
        let since = match dependency.any {
            true => times.flatten().min(),
            false => times.try_fold(job.submitted, |latest, time| Some(latest.max(time?))),
        };
        since.map(|since| Ready { since, task })
    };
    for_task(first_task(job)).or_else(|| hopefuls(state, job).map(Some).find_map(for_task))
}

/// Whether it can be met for none of the job's tasks.
pub fn is_hopeless(state: &State, job: &Job) -> bool {
    let Some(dependency) = &job.dependency else { return false };
    let has_failed = |task| {
        let mut failures =
            dependency.conditions.iter().map(|it| judge(state, job, task, it) == Verdict::Failed);
        if dependency.any { failures.all(|failed| failed) } else { failures.any(|failed| failed) }
    };
    match job.part.as_ref().filter(|_| is_by_task(job)) {
        Some(part) => part.tasks.iter().map(Some).all(has_failed),
        None => has_failed(None),
    }
}

/// What the job still waits for, as Slurm shows it.
pub fn describe(state: &State, job: &Job) -> String {
    let Some(dependency) = &job.dependency else { return String::new() };
    let left = Vec::from_iter(unmet(state, job).map(|(condition, has_failed)| {
        let text = format(condition, state.array(JobId(condition.job)).is_some());
        text + if has_failed { "(failed)" } else { "(unfulfilled)" }
    }));
    match dependency.any {
        true if left.len() < dependency.conditions.len() => String::new(),
        true => left.join("?"),
        false => left.join(","),
    }
}

/// The conditions that are not yet met, each with whether it never can be.
pub fn unmet<'a>(state: &'a State, job: &'a Job) -> impl Iterator<Item = (&'a Condition, bool)> {
    let conditions = job.dependency.iter().flat_map(|dependency| &dependency.conditions);
    conditions.filter_map(|condition| match judge(state, job, first_task(job), condition) {
        Verdict::Met(time) if time <= state.now() => None,
        verdict => Some((condition, verdict == Verdict::Failed)),
    })
}

/// Whether the job's tasks may stand differently from one another.
pub(super) fn is_by_task(job: &Job) -> bool {
    correspondents(job).next().is_some()
}

fn correspondents(job: &Job) -> impl Iterator<Item = JobId> {
    let conditions = job.part.as_ref().and(job.dependency.as_ref()).into_iter();
    let paired = conditions.flat_map(|it| &it.conditions).filter(|it| it.kind() == Kind::AfterCorr);
    paired.map(|condition| JobId(condition.job))
}

fn first_task(job: &Job) -> Option<u32> {
    job.part.as_ref()?.tasks.first()
}

/// The job's tasks whose counterparts have ended.
fn hopefuls<'a>(state: &'a State, job: &'a Job) -> impl Iterator<Item = u32> {
    let arrays = correspondents(job).filter_map(|id| state.array(id));
    arrays.flat_map(|array| {
        let own = job.part.iter().map(|part| &part.tasks);
        own.flat_map(|own| own.common(if array.is_over() { own } else { &array.ended }))
    })
}

fn judge(state: &State, job: &Job, task: Option<u32>, condition: &Condition) -> Verdict {
    let other = JobId(condition.job);
    // A task with no counterpart waits for the whole of the other to succeed.
    let has_counterpart = |task: &u32| {
        condition.kind() == Kind::AfterCorr
            && state.array(other).is_some_and(|array| array.tasks.contains(*task))
    };
    let fate = state.fate(other, condition.task.or(task.filter(has_counterpart)));
    let once_ended = |is_met| match fate.ended {
        Some(time) if is_met => Verdict::Met(time),
        Some(_) => Verdict::Failed,
        None => Verdict::Open,
    };
    match condition.kind() {
        Kind::After => {
            let delay = Duration::from_mins(condition.delay_minutes.into());
            fate.begun.map_or(Verdict::Open, |begun| Verdict::Met(begun + delay))
        }
        Kind::AfterAny => once_ended(true),
        Kind::AfterOk | Kind::AfterCorr => once_ended(!fate.failed),
        Kind::AfterNotOk => once_ended(fate.failed),
        Kind::Singleton if has_its_turn(state, job) => Verdict::Met(job.submitted),
        Kind::Singleton => Verdict::Open,
    }
}

/// An array takes its turn as a whole.
fn has_its_turn(state: &State, job: &Job) -> bool {
    state.kin().first_namesake(job) == Some(job.family())
}
