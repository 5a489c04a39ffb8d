//! How an array has fared, or a job that has ended. The state keeps a tally while any of its array is
//! live or any job waits for it, so a dependency never needs the history again once it is accepted.

use imbl::OrdMap;
use muster_proto::v1::{self, JobState};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Time};
use serde::{Deserialize, Serialize};

use super::{Job, State};

/// A job that is no array counts as one task with index 0.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub is_array: bool,
    pub tasks: TaskSet,
    /// Between its first two indexes.
    pub step: u32,
    /// The most tasks that may run at once, or 0.
    pub throttle: u32,
    /// Those that have started, or ended without.
    begun: TaskSet,
    pub ended: TaskSet,
    /// Those that ended in any other state than COMPLETED.
    pub failed: TaskSet,
    latest: Times,
    /// Of the tasks that a dependency has named. One that was named late has the latest times of then.
    named: OrdMap<u32, Times>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Times {
    begun: Time,
    ended: Time,
}

/// What a dependency can ask of a job, an array or a task.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fate {
    pub begun: Option<Time>,
    pub ended: Option<Time>,
    /// Only once it has ended.
    pub failed: bool,
}

impl Tally {
    pub(super) fn of_array(tasks: TaskSet, throttle: u32) -> Self {
        let step = tasks.iter().nth(1).zip(tasks.first()).map_or(1, |(next, first)| next - first);
        Self { is_array: true, tasks, step, throttle, ..Self::default() }
    }

    /// Of a job that has ended and is no array.
    pub fn of_ended(job: &Job) -> Self {
        let mut tally = Self { tasks: TaskSet::of(0), ..Self::default() };
        if let Some(end) = job.end() {
            tally.begin(&TaskSet::of(0), job.run().map_or(end.at, |run| run.started));
            tally.end(&TaskSet::of(0), end.state, end.at);
        }
        tally
    }

    pub fn has_begun(&self) -> bool {
        !self.begun.is_empty()
    }

    pub fn is_over(&self) -> bool {
        self.ended.len() == self.tasks.len()
    }

    /// Keeps this task's own times from now on.
    pub(super) fn name(&mut self, task: u32) {
        self.named.entry(task).or_insert(self.latest);
    }

    fn named_among(&self, tasks: &TaskSet) -> Vec<u32> {
        let span = tasks.first().unwrap_or(0)..=tasks.last().unwrap_or(0);
        self.named.range(span).map(|(task, _)| *task).filter(|task| tasks.contains(*task)).collect()
    }

    pub(super) fn begin(&mut self, tasks: &TaskSet, at: Time) {
        for task in self.named_among(tasks).into_iter().filter(|task| !self.begun.contains(*task)) {
            self.named[&task].begun = at;
        }
        let before = self.begun.len();
        self.begun.add(tasks);
        if self.begun.len() > before {
            self.latest.begun = at;
        }
    }

    pub(super) fn end(&mut self, tasks: &TaskSet, state: JobState, at: Time) {
        self.begin(tasks, at);
        self.ended.add(tasks);
        if state != JobState::Completed {
            self.failed.add(tasks);
        }
        self.named_among(tasks).into_iter().for_each(|task| self.named[&task].ended = at);
        self.latest.ended = self.latest.ended.max(at);
    }

    pub(super) fn revive(&mut self, tasks: &TaskSet) {
        self.ended.remove(tasks);
        self.failed.remove(tasks);
    }

    /// Of one task, or of all together.
    fn fate(&self, task: Option<u32>) -> Fate {
        self.fate_at(task, task.and_then(|task| self.named.get(&task)).unwrap_or(&self.latest))
    }

    /// Of one task, with the array's latest times.
    pub fn fate_of_counterpart(&self, task: u32) -> Fate {
        self.fate_at(Some(task), &self.latest)
    }

    fn fate_at(&self, task: Option<u32>, times: &Times) -> Fate {
        let covers =
            |set: &TaskSet| task.map_or(set.len() == self.tasks.len(), |it| set.contains(it));
        let failed = task.map_or(!self.failed.is_empty(), |task| self.failed.contains(task));
        let ended = covers(&self.ended).then_some(times.ended);
        Fate {
            begun: covers(&self.begun).then_some(times.begun),
            ended,
            failed: failed && ended.is_some(),
        }
    }

    /// For one that is over.
    pub fn to_message(&self, job: JobId) -> v1::Tally {
        v1::Tally {
            job: job.0,
            is_array: self.is_array,
            tasks: self.tasks.ranges(),
            failed: self.failed.ranges(),
            start_ms: self.latest.begun.0,
            end_ms: self.latest.ended.0,
            throttle: self.throttle,
        }
    }

    pub(super) fn from_message(past: &v1::Tally) -> Option<Self> {
        let tasks = TaskSet::from_ranges(&past.tasks)?;
        Some(Self {
            is_array: past.is_array,
            begun: tasks.clone(),
            ended: tasks.clone(),
            failed: TaskSet::from_ranges(&past.failed)?,
            latest: Times { begun: Time(past.start_ms), ended: Time(past.end_ms) },
            ..Self::of_array(tasks, past.throttle)
        })
    }
}

impl State {
    pub fn tally(&self, job: JobId) -> Option<&Tally> {
        self.facts.tallies.get(&job)
    }

    pub fn array(&self, job: JobId) -> Option<&Tally> {
        self.tally(job).filter(|tally| tally.is_array)
    }

    /// Of something that a live job waits for.
    pub fn fate(&self, job: JobId, task: Option<u32>) -> Fate {
        let of_live = |job: &Job| {
            let earlier = (job.attempt.number > 0).then_some(job.submitted);
            Fate { begun: earlier.or(job.run().map(|run| run.started)), ..Fate::default() }
        };
        let tallied = self.tally(job).map(|tally| tally.fate(task));
        tallied.or_else(|| self.job(job).map(|job| of_live(job))).unwrap_or_default()
    }
}
