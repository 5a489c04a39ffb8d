//! Which tasks of an array have started, ended and failed. The facts keep an outcome while any part
//! of the array is live or any job waits for it, so an accepted dependency never needs the history
//! again.

use imbl::OrdMap;
use muster_proto::v1;
use muster_proto::v1::JobState;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Time};
use serde::{Deserialize, Serialize};

/// The progress of an array's tasks. An ended job that is not an array counts as one task with
/// index 0.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ArrayOutcome {
    pub is_array: bool,
    pub tasks: TaskSet,
    /// The difference between the first two indexes.
    pub step: u32,
    /// The most tasks that may run at once, or 0 for no limit.
    pub throttle: u32,
    /// The tasks that have started, or have ended without starting.
    pub(in crate::facts) begun: TaskSet,
    pub ended: TaskSet,
    /// The tasks that ended in any state but COMPLETED.
    pub failed: TaskSet,
    pub(in crate::facts) latest: StartAndEnd,
    /// The times of each task that a dependency has named. A task starts out with the array's
    /// latest times at the moment that it is first named.
    pub(in crate::facts) named: OrdMap<u32, StartAndEnd>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(in crate::facts) struct StartAndEnd {
    pub(in crate::facts) begun: Time,
    pub(in crate::facts) ended: Time,
}

/// What a dependency needs to know about the job, array or task that it names.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AwaitedStatus {
    pub begun: Option<Time>,
    pub ended: Option<Time>,
    /// False until `ended` is set.
    pub failed: bool,
}

impl ArrayOutcome {
    pub(in crate::facts) fn of_array(tasks: TaskSet, throttle: u32) -> Self {
        let step = tasks.iter().nth(1).zip(tasks.first()).map_or(1, |(next, first)| next - first);
        Self { is_array: true, tasks, step, throttle, ..Self::default() }
    }

    pub(in crate::facts) fn of_single_job() -> Self {
        Self { tasks: TaskSet::of(0), ..Self::default() }
    }

    pub fn has_begun(&self) -> bool {
        !self.begun.is_empty()
    }

    /// Those of these tasks that have neither started nor ended.
    pub fn unbegun(&self, mut tasks: TaskSet) -> TaskSet {
        tasks.remove(&tasks.common(&self.begun).collect());
        tasks
    }

    pub fn is_over(&self) -> bool {
        self.ended.len() == self.tasks.len()
    }

    /// Keeps this task's own times from now on.
    pub(in crate::facts) fn name(&mut self, task: u32) {
        self.named.entry(task).or_insert(self.latest);
    }

    fn named_among(&self, tasks: &TaskSet) -> Vec<u32> {
        let span = tasks.first().unwrap_or(0)..=tasks.last().unwrap_or(0);
        self.named.range(span).map(|(task, _)| *task).filter(|task| tasks.contains(*task)).collect()
    }

    pub(in crate::facts) fn begin(&mut self, tasks: &TaskSet, at: Time) {
        for task in self.named_among(tasks).into_iter().filter(|task| !self.begun.contains(*task)) {
            self.named[&task].begun = at;
        }
        let before = self.begun.len();
        self.begun.add(tasks);
        if self.begun.len() > before {
            self.latest.begun = at;
        }
    }

    pub(in crate::facts) fn end(&mut self, tasks: &TaskSet, state: JobState, at: Time) {
        self.begin(tasks, at);
        self.ended.add(tasks);
        if state != JobState::Completed {
            self.failed.add(tasks);
        }
        self.named_among(tasks).into_iter().for_each(|task| self.named[&task].ended = at);
        self.latest.ended = self.latest.ended.max(at);
    }

    pub(in crate::facts) fn revive(&mut self, tasks: &TaskSet) {
        self.ended.remove(tasks);
        self.failed.remove(tasks);
    }

    /// The status of one task, or with `None` of the whole array.
    pub(in crate::facts) fn awaited_status(&self, task: Option<u32>) -> AwaitedStatus {
        self.status_at(task, task.and_then(|task| self.named.get(&task)).unwrap_or(&self.latest))
    }

    /// The status of one task, with the array's latest times in place of the task's own.
    pub fn status_of_task(&self, task: u32) -> AwaitedStatus {
        self.status_at(Some(task), &self.latest)
    }

    fn status_at(&self, task: Option<u32>, times: &StartAndEnd) -> AwaitedStatus {
        let covers =
            |set: &TaskSet| task.map_or(set.len() == self.tasks.len(), |it| set.contains(it));
        let failed = task.map_or(!self.failed.is_empty(), |task| self.failed.contains(task));
        let ended = covers(&self.ended).then_some(times.ended);
        AwaitedStatus {
            begun: covers(&self.begun).then_some(times.begun),
            ended,
            failed: failed && ended.is_some(),
        }
    }

    /// The form in which an event carries the outcome. The array must have ended.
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

    pub(in crate::facts) fn from_message(past: &v1::Tally) -> Option<Self> {
        let tasks = TaskSet::from_ranges(&past.tasks)?;
        Some(Self {
            is_array: past.is_array,
            begun: tasks.clone(),
            ended: tasks.clone(),
            failed: TaskSet::from_ranges(&past.failed)?,
            latest: StartAndEnd { begun: Time(past.start_ms), ended: Time(past.end_ms) },
            ..Self::of_array(tasks, past.throttle)
        })
    }
}
