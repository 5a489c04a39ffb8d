//! Why a job could not start in a partition even if it had the partition to itself.

use muster_proto::v1::JobSpec;

use super::{Demand, Room, place};
use crate::state::{Layout, Partition};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Obstacle {
    TimeLimit,
    NodeLimit,
    /// The partition's nodes are too few or too small.
    Size,
}

pub fn obstacle(
    spec: &JobSpec,
    demand: &Demand,
    partition: &Partition,
    layout: &Layout,
) -> Option<Obstacle> {
    let limits = &partition.config;
    if demand.min_nodes as usize > partition.nodes.len() {
        Some(Obstacle::Size)
    } else if limits.max_nodes.is_some_and(|max| demand.min_nodes > max)
        || demand.max_nodes < limits.min_nodes
    {
        Some(Obstacle::NodeLimit)
    } else if spec.time_limit_minutes() > limits.max_time_minutes {
        Some(Obstacle::TimeLimit)
    } else {
        place(demand, partition, layout, |_| Some(Room::Whole)).is_none().then_some(Obstacle::Size)
    }
}
