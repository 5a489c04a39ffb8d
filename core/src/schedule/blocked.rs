//! Checks whether a job could ever start under the current rules.

use muster_proto::v1::JobSpec;
use muster_slurm::units::Uid;

use super::permit::{PolicyVeto, StartPermit};
use crate::index::{
    JobDemand, NodePosition, Partition, PartitionObstacle, candidates, obstacle, place,
};
use crate::state::State;

/// What would keep a job out of a partition even if no other job ran, or ever had.
#[derive(Clone, Copy)]
pub enum BlockCause<'a> {
    Obstacle(PartitionObstacle),
    Veto(PolicyVeto<'a>),
}

pub struct BlockedPartition<'a> {
    pub partition: &'a Partition,
    pub demand: JobDemand,
    pub blocker: BlockCause<'a>,
}

impl BlockedPartition<'_> {
    pub fn reason(&self) -> String {
        match self.blocker {
            BlockCause::Obstacle(obstacle) => obstacle.reason(&self.demand).to_owned(),
            BlockCause::Veto(veto) => veto.reason(),
        }
    }
}

/// What blocks the job in each of its partitions. `None` if the job could start in any of them.
pub fn blocked<'a>(
    state: &'a State,
    owner: Uid,
    spec: &'a JobSpec,
) -> Option<Vec<BlockedPartition<'a>>> {
    let partitions = spec.partitions.iter().filter_map(|name| state.layout().find_partition(name));
    let each = partitions.map(|partition| {
        let demand = JobDemand::new(spec, &partition.config, state);
        let blocker = match obstacle(&demand, partition, state) {
            Some(obstacle) => BlockCause::Obstacle(obstacle),
            None => BlockCause::Veto(veto(state, owner, spec, &demand, partition)?),
        };
        Some(BlockedPartition { partition, demand, blocker })
    });
    each.collect()
}

/// A limit that the job breaks on the first nodes proves that it is blocked only if all candidate
/// nodes have the same size.
fn veto<'a>(
    state: &'a State,
    owner: Uid,
    spec: &'a JobSpec,
    demand: &JobDemand,
    partition: &'a Partition,
) -> Option<PolicyVeto<'a>> {
    let permit = match StartPermit::alone(state, owner, spec, demand, partition) {
        Ok(permit) => Some(permit).filter(StartPermit::has_limits)?,
        Err(veto) => return Some(veto),
    };
    let size = |node: NodePosition| state.layout().capacity(node);
    let on_idle = |demand: &JobDemand| place(demand, partition, state, |it| Some(size(it).clone()));
    let veto = permit.place(demand, on_idle).err()?;
    let nodes = candidates(demand, partition, state);
    nodes.windows(2).all(|pair| size(pair[0]) == size(pair[1])).then_some(veto)
}
