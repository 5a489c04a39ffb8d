//! Whether a job's dependency is met. It is worked out from how the others have fared, never stored.

use std::time::Duration;

use muster_proto::v1::Condition;
use muster_proto::v1::condition::Kind;
use muster_slurm::cost::{Work, charge};
use muster_slurm::syntax::dependency::format;
use muster_slurm::units::{JobId, Time};

use super::Ready;
use crate::state::{Awaited, Fate, Job, State, Tally, pairs_tasks};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// From this time on, which may be ahead.
    Met(Time),
    Open,
    Failed,
}

impl Verdict {
    /// On two conditions, of which one is enough if `any`.
    fn join(self, other: Self, any: bool) -> Self {
        use Verdict::{Failed, Met, Open};
        match (self, other) {
            (Met(a), Met(b)) => Met(if any { a.min(b) } else { a.max(b) }),
            (Met(time), _) | (_, Met(time)) if any => Met(time),
            (Failed, Failed) => Failed,
            (Failed, _) | (_, Failed) if !any => Failed,
            _ => Open,
        }
    }
}

/// `fate` is that of what the condition names.
pub(crate) fn judge(condition: &Condition, fate: Fate) -> Verdict {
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
        Kind::Singleton => Verdict::Open,
    }
}

/// From when it is met, and for an array for which task. `None` until other jobs have done more.
pub(super) fn met(state: &State, job: &Job) -> Option<Ready> {
    let Some(awaited) = &job.dependency else {
        return Some(Ready { since: job.submitted, task: first_task(job) });
    };
    let (mut verdict, mut task) = (shared_verdict(state, job, awaited), first_task(job));
    if let Some(part) = job.part.as_ref().filter(|_| is_by_task(job)) {
        let (pairs, is_met) = (pairs(state, awaited), matches!(verdict, Verdict::Met(_)));
        let ready = match (awaited.any, is_met) {
            (true, true) => task?,
            (true, false) => part.tasks.first_in(|at| union(&pairs, |pair| pair.met(at)))?,
            (false, true) => part.tasks.first_in(|at| !union(&pairs, |pair| !pair.met(at)))?,
            (false, false) => return None,
        };
        verdict = pairs.iter().fold(verdict, |sum, it| sum.join(it.verdict(ready), awaited.any));
        task = Some(ready);
    }
    let Verdict::Met(since) = verdict else { return None };
    Some(Ready { since: since.max(job.submitted), task })
}

/// Whether it can be met for none of the job's tasks.
pub fn is_hopeless(state: &State, job: &Job) -> bool {
    let Some(awaited) = &job.dependency else { return false };
    let has_failed = shared_verdict(state, job, awaited) == Verdict::Failed;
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
    conditions.filter_map(|condition| {
        let other = JobId(condition.job);
        let verdict = match first_task(job).filter(|_| pairs_tasks(condition)) {
            Some(task) => Pair::new(state, other).verdict(task),
            None if condition.kind() == Kind::Singleton => turn(state, job),
            None => judge(condition, state.fate(other, condition.task)),
        };
        match verdict {
            Verdict::Met(time) if time <= state.now() => None,
            verdict => Some((condition, verdict == Verdict::Failed)),
        }
    })
}

/// Whether the job's tasks may stand differently from one another.
pub(super) fn is_by_task(job: &Job) -> bool {
    job.dependency.as_ref().is_some_and(|awaited| !awaited.paired.is_empty())
}

fn first_task(job: &Job) -> Option<u32> {
    job.part.as_ref()?.tasks.first()
}

/// On the conditions that are the same for every task.
fn shared_verdict(state: &State, job: &Job, awaited: &Awaited) -> Verdict {
    let verdict = state.dependents().verdict(awaited.id);
    if awaited.is_singleton { verdict.join(turn(state, job), awaited.any) } else { verdict }
}

/// A singleton array takes its turn as a whole.
fn turn(state: &State, job: &Job) -> Verdict {
    let is_first = state.kin().first_namesake(job) == Some(job.family());
    if is_first { Verdict::Met(job.submitted) } else { Verdict::Open }
}

/// What an array waits for by `aftercorr`. A task with no counterpart waits for all of it to succeed.
/// Tasks are judged 64 at a time, as the bits of a word.
struct Pair<'a> {
    array: Option<&'a Tally>,
    whole: Verdict,
}

fn pairs<'a>(state: &'a State, awaited: &Awaited) -> Vec<Pair<'a>> {
    charge(Work::Name, awaited.paired.len());
    awaited.paired.iter().map(|job| Pair::new(state, *job)).collect()
}

fn union(pairs: &[Pair], word: impl Fn(&Pair) -> u64) -> u64 {
    let add = |sum: u64, pair| Some(sum | word(pair)).filter(|sum| *sum != u64::MAX);
    pairs.iter().try_fold(0, add).unwrap_or(u64::MAX)
}

fn judge_pair(fate: Fate) -> Verdict {
    judge(&Condition { kind: Kind::AfterCorr.into(), ..Condition::default() }, fate)
}

impl<'a> Pair<'a> {
    fn new(state: &'a State, job: JobId) -> Self {
        Self { array: state.array(job), whole: judge_pair(state.fate(job, None)) }
    }

    fn verdict(&self, task: u32) -> Verdict {
        let array = self.array.filter(|array| array.tasks.contains(task));
        array.map_or(self.whole, |array| judge_pair(array.fate_of_counterpart(task)))
    }

    fn met(&self, at: u32) -> u64 {
        match (self.whole, self.array) {
            (Verdict::Met(_), _) => u64::MAX,
            (_, Some(array)) => array.ended.word(at) & !array.failed.word(at),
            (_, None) => 0,
        }
    }

    fn failed(&self, at: u32) -> u64 {
        match (self.whole, self.array) {
            (Verdict::Failed, Some(array)) => array.failed.word(at) | !array.tasks.word(at),
            (Verdict::Failed, None) => u64::MAX,
            (_, array) => array.map_or(0, |array| array.failed.word(at)),
        }
    }
}
