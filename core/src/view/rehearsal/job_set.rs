//! Sets of jobs as users name them. An array's task gets a job id only when it is split off, so it may
//! have different ids in the two branches. Its array and its index are the same in both.

use std::collections::BTreeMap;

use muster_slurm::tasks::TaskSet;
use muster_slurm::units::JobId;

use crate::facts::Job;
use crate::policy::privacy::PrivacyFilter;

/// One job, or some tasks of one array.
#[derive(Clone)]
pub(super) struct NamedJob {
    /// The job's id, or the array's.
    pub id: JobId,
    /// The parts of one array may be in different accounts, so a coordinator may see only some.
    pub is_hidden: bool,
    pub tasks: Option<TaskSet>,
}

impl NamedJob {
    pub fn new(job: &Job, privacy: &PrivacyFilter) -> Self {
        let tasks = job.part.as_ref().map(|part| part.tasks.clone());
        Self { id: job.submitted_id(), is_hidden: !privacy.sees_job(job), tasks }
    }

    pub fn count(&self) -> u32 {
        self.tasks.as_ref().map_or(1, TaskSet::len)
    }

    /// Adds the tasks of another part of the same array.
    pub fn add(&mut self, other: &Self) {
        if let (Some(own), Some(other)) = (&mut self.tasks, &other.tasks) {
            own.add(other);
        }
    }
}

#[derive(Default)]
pub(super) struct JobSet(BTreeMap<(JobId, bool), NamedJob>);

impl JobSet {
    pub fn insert(&mut self, job: NamedJob) {
        self.0.entry((job.id, job.is_hidden)).and_modify(|known| known.add(&job)).or_insert(job);
    }

    pub fn iter(&self) -> impl Iterator<Item = &NamedJob> {
        self.0.values()
    }

    /// Divides a job into what is in this set, and what is not.
    pub fn divide(&self, job: NamedJob) -> (Option<NamedJob>, Option<NamedJob>) {
        let Some(known) = self.0.get(&(job.id, job.is_hidden)) else { return (None, Some(job)) };
        let (Some(known), Some(tasks)) = (&known.tasks, &job.tasks) else {
            return (Some(job), None);
        };
        let inside = TaskSet::from_iter(tasks.common(known));
        let mut outside = tasks.clone();
        outside.remove(&inside);
        let part =
            |tasks: TaskSet| (!tasks.is_empty()).then_some(NamedJob { tasks: Some(tasks), ..job });
        (part(inside), part(outside))
    }
}
