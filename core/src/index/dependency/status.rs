//! Works out whether a job's whole dependency is met, and for which tasks of an array.

use muster_proto::v1::Condition;
use muster_proto::v1::condition::Kind;
use muster_slurm::cost::{Work, charge};
use muster_slurm::syntax::dependency::format;
use muster_slurm::units::{JobId, Time};

use super::DependencyIndex;
use super::judge::{ConditionStatus, judge};
use crate::facts::{ArrayOutcome, AwaitedStatus, Facts, Job, JobDependency, pairs_tasks};

/// When a pending job began to wait only for resources.
#[derive(Clone, Copy, Debug)]
pub struct Eligibility {
    pub since: Time,
    /// For an array, the task that is to start.
    pub task: Option<u32>,
}

/// From when the dependency is met, and for which task of an array. `None` if it is not met.
pub(crate) fn dependency_met(
    state: &Facts,
    index: &DependencyIndex,
    job: &Job,
) -> Option<Eligibility> {
    let Some(awaited) = &job.dependency else {
        return Some(Eligibility { since: job.submitted, task: first_task(job) });
    };
    let mut status = shared_status(index, job, awaited);
    let mut task = first_task(job);
    if let Some(part) = job.part.as_ref().filter(|_| is_by_task(job)) {
        let pairs = pairs(state, awaited);
        let is_met = matches!(status, ConditionStatus::Met(_));
        let ready = match (awaited.any, is_met) {
            (true, true) => task?,
            (true, false) => part.tasks.first_in(|at| union(&pairs, |pair| pair.met(at)))?,
            (false, true) => part.tasks.first_in(|at| !union(&pairs, |pair| !pair.met(at)))?,
            (false, false) => return None,
        };
        status = pairs.iter().fold(status, |sum, pair| sum.join(pair.status(ready), awaited.any));
        task = Some(ready);
    }
    let ConditionStatus::Met(since) = status else { return None };
    Some(Eligibility { since: since.max(job.submitted), task })
}

/// Whether the dependency can be met for none of the job's tasks.
pub(crate) fn is_never_satisfied(state: &Facts, index: &DependencyIndex, job: &Job) -> bool {
    let Some(awaited) = &job.dependency else { return false };
    let has_failed = shared_status(index, job, awaited) == ConditionStatus::Failed;
    let is_by_task = is_by_task(job) && has_failed == awaited.any;
    let Some(part) = job.part.as_ref().filter(|_| is_by_task) else { return has_failed };
    let pairs = pairs(state, awaited);
    let hopeful = |at| match awaited.any {
        true => union(&pairs, |pair| !pair.failed(at)),
        false => !union(&pairs, |pair| pair.failed(at)),
    };
    part.tasks.first_in(hopeful).is_none()
}

/// What the job still waits for, as Slurm shows it.
pub(crate) fn describe_dependency(state: &Facts, index: &DependencyIndex, job: &Job) -> String {
    let Some(dependency) = &job.dependency else { return String::new() };
    let left =
        Vec::from_iter(unmet_conditions(state, index, job).map(|(condition, has_failed)| {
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
pub(crate) fn unmet_conditions<'a>(
    state: &'a Facts,
    index: &'a DependencyIndex,
    job: &'a Job,
) -> impl Iterator<Item = (&'a Condition, bool)> {
    let conditions = job.dependency.iter().flat_map(|dependency| &dependency.conditions);
    conditions.filter_map(|condition| {
        let other = JobId(condition.job);
        let status = match first_task(job).filter(|_| pairs_tasks(condition)) {
            Some(task) => CorrespondingArray::new(state, other).status(task),
            None if condition.kind() == Kind::Singleton => singleton_status(index, job),
            None => judge(condition, state.awaited_status(other, condition.task)),
        };
        match status {
            ConditionStatus::Met(time) if time <= state.now() => None,
            status => Some((condition, status == ConditionStatus::Failed)),
        }
    })
}

/// Whether the dependency may be met for some of the job's tasks and not for others.
pub(crate) fn is_by_task(job: &Job) -> bool {
    job.dependency.as_ref().is_some_and(|awaited| !awaited.paired.is_empty())
}

fn first_task(job: &Job) -> Option<u32> {
    job.part.as_ref()?.tasks.first()
}

/// The combined status of the conditions that are the same for every task.
fn shared_status(index: &DependencyIndex, job: &Job, awaited: &JobDependency) -> ConditionStatus {
    let status = index.conditions.status(awaited.id);
    if awaited.is_singleton {
        status.join(singleton_status(index, job), awaited.any)
    } else {
        status
    }
}

/// A singleton array takes its turn as a whole.
fn singleton_status(index: &DependencyIndex, job: &Job) -> ConditionStatus {
    let is_first = index.singletons.first_with_name(job) == Some(job.submitted_id());
    if is_first { ConditionStatus::Met(job.submitted) } else { ConditionStatus::Open }
}

/// A job or array that another array waits for by `aftercorr`. A task with no counterpart waits for
/// the whole array to succeed. Tasks are judged 64 at a time, as the bits of a word.
struct CorrespondingArray<'a> {
    array: Option<&'a ArrayOutcome>,
    whole: ConditionStatus,
}

fn pairs<'a>(state: &'a Facts, awaited: &JobDependency) -> Vec<CorrespondingArray<'a>> {
    charge(Work::Name, awaited.paired.len());
    awaited.paired.iter().map(|job| CorrespondingArray::new(state, *job)).collect()
}

fn union(pairs: &[CorrespondingArray], word: impl Fn(&CorrespondingArray) -> u64) -> u64 {
    let add = |sum: u64, pair| Some(sum | word(pair)).filter(|sum| *sum != u64::MAX);
    pairs.iter().try_fold(0, add).unwrap_or(u64::MAX)
}

fn judge_pair(awaited_status: AwaitedStatus) -> ConditionStatus {
    judge(&Condition { kind: Kind::AfterCorr.into(), ..Condition::default() }, awaited_status)
}

impl<'a> CorrespondingArray<'a> {
    fn new(state: &'a Facts, job: JobId) -> Self {
        Self { array: state.array(job), whole: judge_pair(state.awaited_status(job, None)) }
    }

    fn status(&self, task: u32) -> ConditionStatus {
        let array = self.array.filter(|array| array.tasks.contains(task));
        array.map_or(self.whole, |array| judge_pair(array.status_of_task(task)))
    }

    fn met(&self, at: u32) -> u64 {
        match (self.whole, self.array) {
            (ConditionStatus::Met(_), _) => u64::MAX,
            (_, Some(array)) => array.ended.word(at) & !array.failed.word(at),
            (_, None) => 0,
        }
    }

    fn failed(&self, at: u32) -> u64 {
        match (self.whole, self.array) {
            (ConditionStatus::Failed, Some(array)) => array.failed.word(at) | !array.tasks.word(at),
            (ConditionStatus::Failed, None) => u64::MAX,
            (_, array) => array.map_or(0, |array| array.failed.word(at)),
        }
    }
}
