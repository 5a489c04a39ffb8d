//! Why a job could not start in a partition even if it had the partition to itself.

use super::{Demand, fits_idle};
use crate::state::{Partition, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    TimeLimit,
    NodeLimit,
    /// The partition's nodes are too few or too small, or lack the features.
    Size,
    /// The cluster has too few.
    Licenses,
}

impl Obstacle {
    /// The pending reason.
    pub fn reason(self, demand: &Demand) -> &'static str {
        match self {
            Self::TimeLimit => "PartitionTimeLimit",
            Self::NodeLimit => "PartitionNodeLimit",
            Self::Size if demand.constraint != Default::default() => "BadConstraints",
            Self::Size => "PartitionConfig",
            Self::Licenses => "Licenses",
        }
    }
}

pub fn obstacle(demand: &Demand, partition: &Partition, state: &State) -> Option<Obstacle> {
    let (fewest, most) = demand.node_limits;
    if demand.min_nodes as usize > partition.nodes.len() {
        Some(Obstacle::Size)
    } else if demand.min_nodes > most || demand.max_nodes < fewest {
        Some(Obstacle::NodeLimit)
    } else if demand.time_limit > demand.longest {
        Some(Obstacle::TimeLimit)
    } else if !state.layout().licenses(&state.config().licenses).covers(&demand.licenses) {
        Some(Obstacle::Licenses)
    } else {
        (!fits_idle(demand, partition, state, |_| true)).then_some(Obstacle::Size)
    }
}
