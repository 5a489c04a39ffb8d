//! Lowers a node's room to the CPUs that lie where a job wants them: on enough sockets, or near its
//! GPUs.

use std::cmp::Reverse;

use muster_proto::v1::{Config, Hint, NodeConfig, Resources};
use muster_slurm::syntax::distribution::{CpuOrder, Distribution};

use super::cores::socket_size;
use super::demand::JobDemand;
use super::topology::NodeTopology;
use crate::index::resources::amounts::{ResourceAmounts, gpu_groups};
use crate::index::resources::usage::NodeUsage;

/// A job's options for the sockets of each of its nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SocketRules {
    /// The fewest sockets that have `cores` free cores each.
    pub sockets: u32,
    pub cores: u32,
    pub tasks_per_socket: Option<u32>,
    /// `--gres-flags`, or `ENFORCE_BINDING_GRES`. Unset, CPUs near the GPUs are only preferred.
    pub near_gpus: Option<bool>,
    /// Whether the job asked for its cores to be spread over the sockets, or for them not to be.
    pub spreads: Option<bool>,
    /// `--core-spec`.
    pub system_cores: u32,
}

impl SocketRules {
    pub(super) fn new(config: &Config, asked: &Resources, distribution: Distribution) -> Self {
        let is_enforced = config.selection.is_some_and(|selection| selection.near_gpus);
        let fills_sockets = config.binding.is_some_and(|binding| binding.fills_sockets);
        let needs_several = asked.sockets_per_node > Some(1) || asked.tasks_per_socket.is_some();
        let spreads = match distribution.socket_order() {
            _ if needs_several => Some(true),
            Some(order) => Some(order != CpuOrder::Block),
            None if asked.hint() == Hint::MemoryBound => Some(true),
            None => fills_sockets.then_some(false),
        };
        Self {
            sockets: asked.sockets_per_node.unwrap_or(1),
            cores: asked.cores_per_socket.unwrap_or(1),
            tasks_per_socket: asked.tasks_per_socket,
            near_gpus: asked
                .near_gpus
                .or(is_enforced.then_some(true))
                .filter(|_| asked.gpus.is_some()),
            spreads,
            system_cores: asked.system_cores.unwrap_or(0),
        }
    }

    /// Whether it matters which of a node's CPUs are free, and not just how many.
    pub(super) fn are_particular(self) -> bool {
        self.sockets > 1
            || self.cores > 1
            || self.tasks_per_socket.is_some()
            || self.near_gpus == Some(true)
    }

    pub(super) fn most_tasks(self, node: &NodeConfig) -> u32 {
        self.tasks_per_socket.map_or(u32::MAX, |most| most.saturating_mul(node.sockets.max(1)))
    }
}

/// How many of the CPUs that `usage` leaves free the job could take.
pub(super) fn reachable_cpus(
    demand: &JobDemand,
    topology: &NodeTopology,
    usage: &NodeUsage,
) -> u32 {
    let rules = demand.sockets;
    let node = topology.node;
    let cores = demand.cores.on(topology.threads, demand.cpus_per_task);
    let most = rules.tasks_per_socket.map_or(u64::MAX, |tasks| cores.held(tasks, 0));
    let most = most.min(node.cpus.into()).next_multiple_of(topology.threads.into()) as u32;
    let size = socket_size(node);
    let sockets = (0..node.sockets.max(1)).map(|socket| socket * size..(socket + 1) * size);
    let free = sockets.map(|socket| topology.free_cpus(socket, usage).count() as u32);
    let open = Vec::from_iter(free.filter(|free| free.div_ceil(topology.threads) >= rules.cores));
    let on_sockets = open.iter().map(|free| most.min(*free)).sum::<u32>();
    match rules.near_gpus {
        _ if open.len() < rules.sockets as usize => 0,
        Some(true) => on_sockets.min(cpus_near_gpus(demand, topology, usage)),
        Some(false) | None => on_sockets,
    }
}

/// The most free CPUs near as many free GPUs as the job could take. A GPU whose place is unknown is
/// near all CPUs.
fn cpus_near_gpus(demand: &JobDemand, topology: &NodeTopology, usage: &NodeUsage) -> u32 {
    let groups = Vec::from_iter(gpu_groups(topology.node));
    let suitable = demand.gpu_groups(topology.node).flat_map(|group| groups[group].clone());
    let free = |domain: &usize| {
        topology.free_cpus(topology.domains[*domain].clone(), usage).count() as u32
    };
    let neighbourhood = |gpu| {
        let all = 0..topology.domains.len();
        let near = Vec::from_iter(all.clone().filter(|domain| topology.is_near(gpu, *domain)));
        if near.is_empty() { all.collect() } else { near }
    };
    let mut places = Vec::from_iter(suitable.filter(|gpu| usage.is_idle(*gpu)).map(neighbourhood));
    places
        .sort_by_cached_key(|place| (Reverse(place.iter().map(free).sum::<u32>()), place.clone()));
    places.dedup();
    places.truncate(demand.need(demand.tasks_per_node.1, demand.job_gpus()).gpus as usize);
    let mut domains = places.concat();
    domains.sort_unstable();
    domains.dedup();
    domains.iter().map(free).sum()
}

/// Applies the job's rules to a node's room, as if no CPU of the node were taken.
pub(super) fn narrow_as_idle(demand: &JobDemand, node: &NodeConfig, room: &mut ResourceAmounts) {
    if demand.sockets.are_particular() && !demand.whole_nodes {
        let idle = NodeUsage::default();
        room.cpus = room.cpus.min(reachable_cpus(demand, &NodeTopology::configured(node), &idle));
    }
}
