//! Why a job could not start in a partition even if it had the partition to itself.

use super::demand::JobDemand;
use super::place::fits_idle;
use super::size_limits::SizeLimits;
use crate::index::resources::IndexedFacts;
use crate::index::resources::layout::Partition;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PartitionObstacle {
    TimeLimit,
    NodeLimit,
    /// The partition's nodes are too few or too small, or lack the features.
    Size,
    /// The cluster has too few licences.
    Licenses,
}

impl PartitionObstacle {
    /// The pending reason.
    pub fn reason(self, demand: &JobDemand) -> &'static str {
        match self {
            Self::TimeLimit => "PartitionTimeLimit",
            Self::NodeLimit => "PartitionNodeLimit",
            Self::Size if demand.constraint != Default::default() => "BadConstraints",
            Self::Size => "PartitionConfig",
            Self::Licenses => "Licenses",
        }
    }
}

pub fn obstacle(
    demand: &JobDemand,
    partition: &Partition,
    state: &IndexedFacts,
) -> Option<PartitionObstacle> {
    let SizeLimits { min_nodes: fewest, max_nodes: most, .. } = demand.limits;
    if demand.min_nodes as usize > partition.nodes.len() {
        Some(PartitionObstacle::Size)
    } else if demand.min_nodes > most || demand.max_nodes < fewest {
        Some(PartitionObstacle::NodeLimit)
    } else if demand.time_limit > demand.limits.max_time {
        Some(PartitionObstacle::TimeLimit)
    } else if !state.layout().licenses(&state.config().licenses).covers(&demand.licenses) {
        Some(PartitionObstacle::Licenses)
    } else {
        (!fits_idle(demand, partition, state, |_| true)).then_some(PartitionObstacle::Size)
    }
}
