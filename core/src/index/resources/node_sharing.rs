//! The terms on which a job shares nodes: `ExclusiveUser`, `--exclusive=user` and `MaxCPUsPerNode`.

use muster_slurm::units::Uid;

use super::layout::Partition;
use crate::facts::Job;

/// What decides which other jobs may share a node with a job in a given partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeSharing {
    owner: Uid,
    pub excludes_others: bool,
    /// The partition's index and `MaxCPUsPerNode`, if the partition sets that.
    pub(in crate::index) cap: Option<(usize, u32)>,
}

impl NodeSharing {
    pub fn new(job: &Job, partition: Option<&Partition>) -> Self {
        let by_request = job.spec.resources.as_ref().is_some_and(|asked| asked.exclusive_user);
        Self {
            owner: job.uid(),
            excludes_others: by_request || partition.is_some_and(|it| it.config.exclusive_user),
            cap: partition
                .and_then(|partition| Some((partition.index, partition.config.max_cpus_per_node?))),
        }
    }

    /// Whether the two jobs may not be on one node at once.
    pub fn conflicts_with(self, other: Self) -> bool {
        self.owner != other.owner && (self.excludes_others || other.excludes_others)
    }

    /// Whether the CPUs of both jobs count towards the same `MaxCPUsPerNode`.
    pub(crate) fn shares_cap(self, other: Self) -> bool {
        self.cap == other.cap
    }
}
