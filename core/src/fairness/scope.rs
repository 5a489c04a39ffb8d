//! What an audit is asked about, and how it names a job.

use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;

use muster_proto::v1::User;
use muster_slurm::syntax::array;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Time};

use crate::facts::Job;
use crate::state::State;

/// How many waiting parts of a named array are followed.
const PARTS: usize = 16;
/// An array's tasks are left out of its name if they take more characters than this.
const TASKS_SHOWN: usize = 32;

pub struct AuditScope {
    pub period: RangeInclusive<Time>,
    /// Jobs, arrays or some tasks of arrays. Empty for all.
    pub jobs: Vec<(JobId, Option<TaskSet>)>,
    /// Names or uids, which select overrides. Empty for all.
    pub users: Vec<String>,
    pub judges_starts: bool,
    pub lists_overrides: bool,
}

impl Default for AuditScope {
    fn default() -> Self {
        Self {
            period: Time(0)..=Time::FOR_EVER,
            jobs: Vec::new(),
            users: Vec::new(),
            judges_starts: true,
            lists_overrides: true,
        }
    }
}

impl AuditScope {
    pub(super) fn has_job(&self, job: &Job) -> bool {
        let is_named = |(id, tasks): &(JobId, Option<TaskSet>)| match (tasks, &job.part) {
            (None, _) => [job.id(), job.submitted_id()].contains(id),
            (Some(tasks), Some(part)) if part.array == *id => {
                let mut others = part.tasks.clone();
                others.remove(tasks);
                others.len() < part.tasks.len()
            }
            (Some(_), _) => false,
        };
        self.jobs.is_empty() || self.jobs.iter().any(is_named)
    }

    pub(super) fn has_user(&self, user: &User) -> bool {
        let is_named = |name: &String| *name == user.name || *name == user.uid.to_string();
        self.users.is_empty() || self.users.iter().any(is_named)
    }

    /// The named jobs that are pending.
    pub(super) fn pending<'a>(&'a self, state: &'a State) -> impl Iterator<Item = &'a Arc<Job>> {
        self.jobs.iter().flat_map(move |(id, _)| {
            let parts = state.array_parts().pending_parts(*id).filter(move |part| part != id);
            let jobs = [*id].into_iter().chain(parts).filter_map(|id| state.job(id));
            jobs.filter(|job| job.is_pending() && self.has_job(job)).take(PARTS)
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedJob {
    /// As users write it, such as 12, 12_3 or `12_[4-9]`.
    pub id: String,
    pub user: String,
}

impl From<&Job> for NamedJob {
    fn from(job: &Job) -> Self {
        let id = match job.part.as_ref().map(|part| (part.array, array::format(&part.tasks))) {
            None => job.id().to_string(),
            Some((array, task)) if job.task_count() == 1 => format!("{array}_{task}"),
            Some((array, tasks)) if tasks.len() <= TASKS_SHOWN => format!("{array}_[{tasks}]"),
            Some((array, _)) => array.to_string(),
        };
        Self { id, user: user_name(&job.owner) }
    }
}

impl fmt::Display for NamedJob {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "job {} of {}", self.id, self.user)
    }
}

pub(super) fn user_name(user: &User) -> String {
    if user.name.is_empty() { user.uid.to_string() } else { user.name.clone() }
}
