//! A partition's `MinNodes`, `MaxNodes` and `MaxTime`, as they apply to a job under its QOS.

use muster_proto::v1::qos::Flag;
use muster_proto::v1::{PartitionConfig, Qos};
use muster_slurm::associations::has_flag;
use muster_slurm::units::Minutes;

const LIFTING_FLAGS: [Flag; 3] =
    [Flag::PartitionMinNodes, Flag::PartitionMaxNodes, Flag::PartitionTimeLimit];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SizeLimits {
    pub min_nodes: u32,
    pub max_nodes: u32,
    pub max_time: Minutes,
    /// Which of the three the QOS lifts.
    lifted: [bool; 3],
}

impl SizeLimits {
    pub(super) fn new(partition: &PartitionConfig, qos: Option<&Qos>) -> Self {
        Self::with_lifted(
            partition,
            LIFTING_FLAGS.map(|it| qos.is_some_and(|qos| has_flag(qos, it))),
        )
    }

    /// The limits under the same QOS, after the partition has changed.
    pub(in crate::index) fn renewed(self, partition: &PartitionConfig) -> Self {
        Self::with_lifted(partition, self.lifted)
    }

    fn with_lifted(partition: &PartitionConfig, lifted: [bool; 3]) -> Self {
        let [lifts_min, lifts_max, lifts_time] = lifted;
        Self {
            min_nodes: if lifts_min { 0 } else { partition.min_nodes },
            max_nodes: partition.max_nodes.filter(|_| !lifts_max).unwrap_or(u32::MAX),
            max_time: match lifts_time {
                true => Minutes::UNLIMITED,
                false => Minutes(partition.max_time_minutes),
            },
            lifted,
        }
    }
}
