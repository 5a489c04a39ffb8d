//! A job's dependency as the state keeps it: once, for all the tasks of an array.

use std::collections::BTreeSet;

use muster_proto::v1::Condition;
use muster_proto::v1::condition::Kind;
use muster_slurm::units::{Attempt, JobId};
use serde::{Deserialize, Serialize};

/// The attempt that was given the dependency, and its revision then.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AwaitedId(pub(super) Attempt, pub(super) u64);

impl AwaitedId {
    pub(super) const FIRST: Self = Self(Attempt { job: JobId(0), number: 0 }, 0);
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Awaited {
    pub id: AwaitedId,
    /// Whether one condition is enough.
    pub any: bool,
    pub conditions: Vec<Condition>,
    /// For an array, the jobs whose tasks its own wait for one by one.
    pub paired: BTreeSet<JobId>,
    pub is_singleton: bool,
}

impl Awaited {
    pub(super) fn new(id: AwaitedId, any: bool, conditions: &[Condition], of_array: bool) -> Self {
        let paired = conditions.iter().filter(|condition| of_array && pairs_tasks(condition));
        Self {
            id,
            any,
            conditions: conditions.into(),
            paired: paired.map(|condition| JobId(condition.job)).collect(),
            is_singleton: conditions.iter().any(|condition| condition.kind() == Kind::Singleton),
        }
    }

    /// The jobs and arrays that it names.
    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.conditions.iter().filter(|it| it.job != 0).map(|it| JobId(it.job))
    }
}

/// Whether, of an array, each task would wait for the other's task with its index.
pub fn pairs_tasks(condition: &Condition) -> bool {
    condition.kind() == Kind::AfterCorr && condition.task.is_none()
}
