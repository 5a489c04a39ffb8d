//! A job's dependency as the facts keep it. All tasks of an array share one copy.

use std::collections::BTreeSet;

use muster_proto::v1::Condition;
use muster_proto::v1::condition::Kind;
use muster_slurm::units::{Attempt, JobId};
use serde::{Deserialize, Serialize};

/// The attempt that was given the dependency, and the job's revision at that moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DependencyId(pub(in crate::facts) Attempt, pub(in crate::facts) u64);

impl DependencyId {
    pub(crate) const FIRST: Self = Self(Attempt { job: JobId(0), number: 0 }, 0);
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JobDependency {
    pub id: DependencyId,
    /// Whether one condition is enough.
    pub any: bool,
    pub conditions: Vec<Condition>,
    /// For an array, the jobs that it waits for task by task, with `aftercorr`.
    pub paired: BTreeSet<JobId>,
    pub is_singleton: bool,
}

impl JobDependency {
    pub(in crate::facts) fn new(
        id: DependencyId,
        any: bool,
        conditions: &[Condition],
        of_array: bool,
    ) -> Self {
        let paired = conditions.iter().filter(|condition| of_array && pairs_tasks(condition));
        Self {
            id,
            any,
            conditions: conditions.into(),
            paired: paired.map(|condition| JobId(condition.job)).collect(),
            is_singleton: conditions.iter().any(|condition| condition.kind() == Kind::Singleton),
        }
    }

    /// The jobs and arrays that the conditions name.
    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.conditions.iter().filter(|it| it.job != 0).map(|it| JobId(it.job))
    }
}

/// Whether the condition makes each task of an array wait for the task with the same index in the
/// named array.
pub fn pairs_tasks(condition: &Condition) -> bool {
    condition.kind() == Kind::AfterCorr && condition.task.is_none()
}
