//! The status of each condition that a live job waits for, kept up to date as other jobs start and
//! end. A change costs only the conditions that name the changed job, and a waiting job is filed
//! again only if the status of its whole dependency changes.

use std::collections::BTreeSet;

use imbl::OrdMap;
use muster_proto::v1::Condition;
use muster_slurm::cost::{Work, charge};
use muster_slurm::limits::PAIRED_JOBS;
use muster_slurm::units::{JobId, Time};

use super::judge::{ConditionStatus, judge};
use crate::facts::{AwaitedStatus, DependencyId, Facts, Job, JobDependency, pairs_tasks};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ConditionIndex {
    /// `aftercorr` conditions of arrays differ from task to task, so they stay open here and are
    /// not counted.
    statuses: OrdMap<ConditionKey, ConditionStatus>,
    counts: OrdMap<DependencyId, ConditionCounts>,
    /// How many of a dependency's conditions become met at each time.
    met: OrdMap<(DependencyId, Time), u32>,
    /// The status of each awaited job or array when its conditions were last judged.
    awaited_statuses: OrdMap<JobId, AwaitedStatus>,
}

/// One condition of one dependency.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct ConditionKey {
    job: JobId,
    subject: AwaitedTasks,
    of: DependencyId,
    kind: i32,
    delay_minutes: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum AwaitedTasks {
    Whole,
    Task(u32),
    Counterparts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct ConditionCounts {
    any: bool,
    open: u32,
    failed: u32,
}

impl ConditionKey {
    fn all(awaited: &JobDependency) -> impl Iterator<Item = Self> {
        awaited.conditions.iter().filter(|condition| condition.job != 0).map(|condition| {
            let is_paired = !awaited.paired.is_empty() && pairs_tasks(condition);
            let subject = match condition.task {
                Some(task) => AwaitedTasks::Task(task),
                None if is_paired => AwaitedTasks::Counterparts,
                None => AwaitedTasks::Whole,
            };
            let Condition { job, kind, delay_minutes, .. } = *condition;
            Self { job: JobId(job), subject, of: awaited.id, kind, delay_minutes }
        })
    }

    fn judge(self, state: &Facts) -> ConditionStatus {
        let Self { job, kind, delay_minutes, .. } = self;
        let task = match self.subject {
            AwaitedTasks::Whole => None,
            AwaitedTasks::Task(task) => Some(task),
            AwaitedTasks::Counterparts => return ConditionStatus::Open,
        };
        judge(&Condition { job: job.0, task, kind, delay_minutes }, state.awaited_status(job, task))
    }
}

impl ConditionIndex {
    /// How many conditions name a job or an array.
    pub fn conditions_on(&self, job: JobId) -> usize {
        self.keys(job, AwaitedTasks::Whole, AwaitedTasks::Counterparts).count()
    }

    /// The jobs that wait for this job task by task, with `aftercorr`.
    fn paired_with(&self, facts: &Facts, job: JobId) -> impl Iterator<Item = JobId> {
        let keys = self.keys(job, AwaitedTasks::Counterparts, AwaitedTasks::Counterparts);
        keys.flat_map(|key| facts.dependents().holders(key.of)).inspect(|_| charge(Work::Glance, 1))
    }

    /// Whether the limit on arrays that wait for this job by `aftercorr` has been reached.
    pub fn is_fully_paired(&self, facts: &Facts, job: JobId) -> bool {
        self.paired_with(facts, job).count() >= PAIRED_JOBS
    }

    /// The combined status of the conditions that are the same for every task, other than
    /// `singleton`.
    pub(crate) fn status(&self, id: DependencyId) -> ConditionStatus {
        let ConditionCounts { any, open, failed } =
            self.counts.get(&id).copied().unwrap_or_default();
        let met = self.met.range((id, Time(i64::MIN))..=(id, Time(i64::MAX)));
        let mut times = met.map(|((_, time), _)| *time);
        match any {
            true if let Some(first) = times.next() => ConditionStatus::Met(first),
            false if failed > 0 => ConditionStatus::Failed,
            _ if open > 0 => ConditionStatus::Open,
            true => ConditionStatus::Failed,
            false => ConditionStatus::Met(times.next_back().unwrap_or_default()),
        }
    }

    fn keys(
        &self,
        job: JobId,
        first: AwaitedTasks,
        last: AwaitedTasks,
    ) -> impl Iterator<Item = ConditionKey> {
        let from = ConditionKey {
            job,
            subject: first,
            of: DependencyId::FIRST,
            kind: i32::MIN,
            delay_minutes: 0,
        };
        let keys = self.statuses.range(from..).map(|(key, _)| *key);
        keys.take_while(move |key| key.job == job && key.subject <= last)
    }

    /// `None` removes the condition.
    fn set(&mut self, key: ConditionKey, status: Option<ConditionStatus>) {
        charge(Work::Entry, 1);
        let old = match status {
            Some(status) => self.statuses.insert(key, status),
            None => self.statuses.remove(&key),
        };
        if key.subject != AwaitedTasks::Counterparts {
            old.into_iter().for_each(|old| self.count(key.of, old, -1));
            status.into_iter().for_each(|new| self.count(key.of, new, 1));
        }
    }

    fn count(&mut self, id: DependencyId, status: ConditionStatus, more: i32) {
        let count = match status {
            ConditionStatus::Met(time) => self.met.entry((id, time)).or_default(),
            ConditionStatus::Open => &mut self.counts[&id].open,
            ConditionStatus::Failed => &mut self.counts[&id].failed,
        };
        *count = count.saturating_add_signed(more);
        if let (ConditionStatus::Met(time), 0) = (status, *count) {
            self.met.remove(&(id, time));
        }
    }

    /// Begins to follow a job's dependency, unless another part of its array already has it.
    pub fn add(&mut self, facts: &Facts, dependency: &JobDependency) {
        if self.counts.contains_key(&dependency.id) {
            return;
        }
        let counts = ConditionCounts { any: dependency.any, ..ConditionCounts::default() };
        self.counts.insert(dependency.id, counts);
        for key in ConditionKey::all(dependency) {
            self.set(key, Some(key.judge(facts)));
            self.awaited_statuses
                .entry(key.job)
                .or_insert_with(|| facts.awaited_status(key.job, None));
        }
    }

    /// Stops following a dependency, unless some live job still has it.
    pub fn forget(&mut self, facts: &Facts, dependency: &JobDependency) {
        if facts.dependents().has_holders(dependency.id) {
            return;
        }
        for key in ConditionKey::all(dependency) {
            self.set(key, None);
            if !facts.dependents().is_awaited(key.job) {
                self.awaited_statuses.remove(&key.job);
            }
        }
        self.counts.remove(&dependency.id);
    }

    /// Judges again the conditions that name a job that has just started, ended or been revived. Returns
    /// the waiting jobs whose place in the queues may have changed.
    pub fn rejudge(
        &mut self,
        facts: &Facts,
        job: &Job,
        has_started: bool,
        is_queued: impl Fn(JobId) -> bool,
    ) -> BTreeSet<JobId> {
        let mut affected = BTreeSet::new();
        let submitted_id = job.submitted_id();
        let Some(&before) = self.awaited_statuses.get(&submitted_id) else { return affected };
        let awaited_status = facts.awaited_status(submitted_id, None);
        let tasks = job.part.as_ref().map(|part| &part.tasks);

        let mut keys = Vec::new();
        if awaited_status != before {
            keys.extend(self.keys(submitted_id, AwaitedTasks::Whole, AwaitedTasks::Whole));
        }
        if let Some((first, last)) = tasks.and_then(|tasks| tasks.first().zip(tasks.last())) {
            keys.extend(self.keys(
                submitted_id,
                AwaitedTasks::Task(first),
                AwaitedTasks::Task(last),
            ));
        }
        if !has_started {
            // A job that waits by `aftercorr` is affected if it has one of these tasks or the whole array has
            // changed. A queued job is always affected, since any task's end moves its eligible time.
            let changed_tasks = tasks.filter(|_| awaited_status == before);
            affected.extend(self.paired_with(facts, submitted_id).filter(|id| {
                let both = changed_tasks.zip(facts.job(*id).and_then(|job| job.part.as_ref()));
                both.is_none_or(|(tasks, part)| part.tasks.common(tasks).next().is_some())
                    || is_queued(*id)
            }));
        }
        self.awaited_statuses.insert(submitted_id, awaited_status);
        for key in keys {
            let before = self.status(key.of);
            self.set(key, Some(key.judge(facts)));
            if self.status(key.of) != before {
                affected.extend(facts.dependents().holders(key.of));
            }
        }
        affected
    }
}
