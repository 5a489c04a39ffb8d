//! Whether a job could ever run. One that no node can hold is refused; one that is only beyond its
//! partition's limits waits for them to change, unless `EnforcePartLimits` says otherwise.

use muster_proto::v1::partition_config::State as PartitionState;
use muster_proto::v1::{JobSpec, PartitionLimits, Refusal, Resources, User};

use crate::access::{Act, permit};
use crate::refusal::{Code, refuse, refuse_with};
use crate::schedule::{Demand, Obstacle, could_hold, obstacle};
use crate::state::{Layout, Partition, State};
use crate::syntax::hostlist;

pub(super) fn admit(
    state: &State,
    user: &User,
    spec: &JobSpec,
    partitions: &[&Partition],
) -> Result<(), Refusal> {
    let layout = state.layout();
    spec.resources.iter().try_for_each(|asked| check_named_nodes(asked, layout))?;
    if partitions.iter().any(|partition| partition.config.root_only) {
        permit(state, user, Act::UseRootOnlyPartition, None)?;
    }
    let verdicts: Vec<_> =
        partitions.iter().map(|partition| admit_to(spec, partition, layout)).collect();
    let needs_all = layout.config().partition_limits() == PartitionLimits::All;
    if !needs_all && verdicts.iter().any(Result::is_ok) {
        Ok(())
    } else {
        verdicts.into_iter().collect()
    }
}

fn check_named_nodes(asked: &Resources, layout: &Layout) -> Result<(), Refusal> {
    let expand = |hosts| {
        hostlist::expand(hosts)
            .map_err(|error| refuse_with(Code::InvalidNodeName, error.to_string()))
    };
    let (required, mut excluded) = (expand(&asked.required_nodes)?, expand(&asked.excluded_nodes)?);
    excluded.sort();
    let unknown = required.iter().chain(&excluded).any(|name| layout.find_node(name).is_none());
    let contradictory = required.iter().any(|name| excluded.binary_search(name).is_ok());
    if unknown || contradictory { Err(refuse(Code::InvalidNodeName)) } else { Ok(()) }
}

fn admit_to(spec: &JobSpec, partition: &Partition, layout: &Layout) -> Result<(), Refusal> {
    if matches!(partition.config.state(), PartitionState::Drain | PartitionState::Inactive) {
        return Err(refuse(Code::PartitionClosed));
    }
    let demand = Demand::new(spec, &partition.config, layout);
    let Some(obstacle) = obstacle(spec, &demand, partition, layout) else { return Ok(()) };
    let nodes = || partition.nodes.iter().map(|node| layout.node(*node));
    let least = demand.least();
    if nodes().all(|node| u64::from(node.cpus) < least.cpus) {
        return Err(refuse_with(Code::NoSuchNodes, "CPU count per node can not be satisfied"));
    }
    if nodes().all(|node| node.memory_mib < demand.memory_for(1, 1, 1).0) {
        return Err(refuse_with(Code::NoSuchNodes, "Memory specification can not be satisfied"));
    }
    if demand.min_nodes > demand.max_nodes || !nodes().any(|node| could_hold(&demand, node)) {
        return Err(refuse(Code::NoSuchNodes));
    }
    let code = match obstacle {
        Obstacle::TimeLimit => Code::InvalidTimeLimit,
        Obstacle::NodeLimit => Code::InvalidNodeCount,
        Obstacle::Size if demand.min_nodes as usize > partition.nodes.len() => {
            Code::InvalidNodeCount
        }
        Obstacle::Size
            if u64::from(demand.totals().cpus) > nodes().map(|node| u64::from(node.cpus)).sum() =>
        {
            Code::TooManyCpus
        }
        Obstacle::Size => return Err(refuse(Code::NoSuchNodes)),
    };
    if layout.config().partition_limits() == PartitionLimits::Wait {
        Ok(())
    } else {
        Err(refuse(code))
    }
}
