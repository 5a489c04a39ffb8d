//! Works out how much of a job one node could take with the resources that it has free.

use muster_proto::v1::NodeConfig;
use muster_proto::v1::selection::Unit;
use muster_slurm::config::threads;
use muster_slurm::limits::NODE_CPUS;
use muster_slurm::units::Mib;

use super::cores::CoreUse;
use super::deal::largest;
use super::demand::{GpuDemand, JobDemand, MemoryDemand, is_model};
use super::sharing::whole_cores;
use super::sockets::narrow_as_idle;
use super::topology::NodeTopology;
use crate::index::resources::IndexedFacts;
use crate::index::resources::amounts::ResourceAmounts;
use crate::index::resources::layout::ClusterLayout;
use crate::index::resources::node_position::NodePosition;
use crate::index::resources::shards;
use crate::index::resources::usage::NodeUsage;

#[derive(Clone)]
pub(crate) struct NodeOffer {
    pub node: NodePosition,
    room: ResourceAmounts,
    pub cores: CoreUse,
    /// The fewest and the most tasks.
    pub least_tasks: u32,
    pub tasks: u32,
    /// How many of the GPUs that were requested per job (`--gpus`) the node could supply.
    pub job_gpus: u32,
}

/// A job's part of one node as amounts, before particular CPUs and GPUs are chosen.
#[derive(Clone, Debug)]
pub struct NodePortion {
    pub node: NodePosition,
    pub tasks: u32,
    pub load: ResourceAmounts,
}

impl NodeOffer {
    pub fn new(
        demand: &JobDemand,
        layout: &ClusterLayout,
        node: NodePosition,
        mut room: ResourceAmounts,
    ) -> Option<Self> {
        let config = layout.node(node);
        let capacity = layout.capacity(node);
        if let Some(most) = demand.max_cpus_per_node {
            room.cpus = room.cpus.min(whole_cores(most, config));
        }
        if room.cpus == 0 || !is_suitable(demand, config) {
            return None;
        }
        let threads = threads(config).max(1);
        let cores = demand.cores.on(threads, demand.cpus_per_task);
        let memory_limit = memory_limit(demand, capacity);
        let lacks_the_whole = || !room.covers(&whole(demand, config, capacity, cores));
        if demand.whole_nodes && lacks_the_whole()
            || demand.memory == MemoryDemand::All && room.memory < memory_limit
        {
            return None;
        }
        room.cpus = room.cpus.checked_sub(demand.sockets.system_cores.checked_mul(threads)?)?;
        narrow_as_idle(demand, config, &mut room);
        if !config.shards.is_empty() {
            shards::narrow(config, &NodeUsage::default(), &mut room);
        }
        draw_counted(demand, config, &room, &mut vec![0; capacity.counts.len()])?;
        let free_gpus: u64 = demand.gpu_groups(config).map(|group| room.count(group)).sum();
        let for_memory = cpus_for_memory(demand, capacity);
        let granule = demand.cores.granule(config, threads);
        let fits = |tasks, job_gpus| {
            let need = demand.need(tasks, job_gpus);
            let held = cores.held(demand.with_cpus(tasks), need.cpus.max(for_memory));
            let visible = || cores.visible(round_up(held, granule, &room)).into();
            held <= room.cpus.into()
                && need.gpus <= free_gpus
                && demand.memory_for(1, visible(), need.gpus) <= room.memory.min(memory_limit)
        };
        let (least_tasks, most) = match demand.task_nodes.get(&node) {
            Some(tasks) => (*tasks, *tasks),
            None if demand.task_nodes.is_empty() => demand.tasks_per_node,
            None => return None,
        };
        let most = most.min(demand.sockets.most_tasks(config)).min(NODE_CPUS);
        (least_tasks <= most && fits(least_tasks, 1)).then_some(())?;
        // Tasks and GPUs never compete: a share's CPUs are the greater of their needs, not the sum.
        let tasks = match (largest(least_tasks, most, |tasks| fits(tasks, 1)), demand.gpus) {
            (tasks, GpuDemand::SharedBy(each)) => (tasks - tasks % each).max(least_tasks),
            (tasks, _) => tasks,
        };
        let job_gpus = largest(0, demand.job_gpus(), |gpus| fits(least_tasks, gpus));
        Some(Self { node, room, cores, least_tasks, tasks, job_gpus })
    }

    /// The free CPUs that tasks could be planned on.
    pub(super) fn usable_cpus(&self) -> u32 {
        self.cores.usable_among(self.room.cpus)
    }

    /// `tasks` and `job_gpus` must not exceed the offer.
    pub fn take(
        &self,
        demand: &JobDemand,
        state: &IndexedFacts,
        tasks: u32,
        job_gpus: u32,
    ) -> NodePortion {
        let config = state.layout().node(self.node);
        let capacity = state.layout().capacity(self.node);
        let mut load = if demand.whole_nodes {
            whole(demand, config, capacity, self.cores)
        } else {
            let need = demand.need(tasks, job_gpus);
            let cpus = need.cpus.max(cpus_for_memory(demand, capacity));
            let held = self.cores.held(demand.with_cpus(tasks), cpus);
            let cores = held.div_ceil(self.cores.threads.into());
            let granule = demand.cores.granule(config, NodeTopology::threads(state, self.node));
            // Slurm deals the cores of single-threaded tasks to the sockets in turn.
            let takes_sockets_in_turn = demand.cores.unit == Unit::Socket
                && demand.cpus_per_task == 1
                && demand.sockets.spreads != Some(false);
            let held = if takes_sockets_in_turn { cores * u64::from(granule) } else { held };
            let cpus = round_up(held, granule, &self.room);
            let on_sockets = demand.gpus_per_socket.map(|each| cores * u64::from(each));
            let gpus = need.gpus.min(on_sockets.unwrap_or(u64::MAX));
            let mut counts = vec![0; capacity.counts.len()];
            draw(gpus, demand.gpu_groups(config), &self.room, &mut counts);
            // The offer assumed the configured threads per core, and the machine may have more.
            let asked = demand.memory_for(1, self.cores.visible(cpus).into(), gpus);
            let memory = memory(demand, asked.min(self.room.memory), capacity);
            ResourceAmounts { cpus, memory, counts }
        };
        draw_counted(demand, config, &self.room, &mut load.counts);
        shards::charge_gpus(config, &mut load.counts);
        NodePortion { node: self.node, tasks, load }
    }
}

/// Rounds CPUs up to a multiple of `granule`, but not beyond `room`.
fn round_up(cpus: u64, granule: u32, room: &ResourceAmounts) -> u32 {
    cpus.next_multiple_of(granule.into()).min(room.cpus.into()) as u32
}

/// The CPUs that `MaxMemPerCPU` calls for, if the job takes all of a node's memory.
fn cpus_for_memory(demand: &JobDemand, capacity: &ResourceAmounts) -> u64 {
    let max = demand.max_memory_per_cpu.filter(|_| demand.memory == MemoryDemand::All);
    max.map_or(0, |max| capacity.memory.0.div_ceil(max.0))
}

fn is_suitable(demand: &JobDemand, node: &NodeConfig) -> bool {
    // A node without `RealMemory` has 1 MiB, which says nothing of its size.
    let is_too_small = matches!(demand.memory, MemoryDemand::Uncounted(asked) if (2..asked.0).contains(&node.memory_mib));
    let wants_more = |asked: u32, has: u32| asked > has.max(1);
    let lacks_shards = || demand.shards() > node.shards.iter().copied().max().unwrap_or(0).into();
    !is_too_small
        && !wants_more(demand.sockets.sockets, node.sockets)
        && !wants_more(demand.sockets.cores, node.cores_per_socket)
        && !wants_more(demand.cores.threads_per_core.unwrap_or(1), node.threads_per_core)
        && (node.shards.is_empty() || !lacks_shards())
        && demand.tmp_disk.0 <= node.tmp_disk_mib
        && demand.constraint.each.as_ref().is_none_or(|test| test.passes(&node.features))
}

/// What an exclusive job takes: every CPU and GPU, and the memory that it asked for with those.
fn whole(
    demand: &JobDemand,
    node: &NodeConfig,
    capacity: &ResourceAmounts,
    cores: CoreUse,
) -> ResourceAmounts {
    let mut counts = capacity.counts.clone();
    counts[node.gpus.len()..].fill(0);
    let for_system = demand.sockets.system_cores.saturating_mul(cores.threads);
    let visible = cores.visible(capacity.cpus.saturating_sub(for_system));
    let asked = demand.memory_for(1, visible.into(), counts.iter().sum());
    ResourceAmounts { cpus: capacity.cpus, memory: memory(demand, asked, capacity), counts }
}

fn memory(demand: &JobDemand, asked: Mib, capacity: &ResourceAmounts) -> Mib {
    let limit = memory_limit(demand, capacity);
    if demand.memory == MemoryDemand::All { limit } else { asked.min(limit) }
}

fn memory_limit(demand: &JobDemand, capacity: &ResourceAmounts) -> Mib {
    demand.max_memory_per_node.map_or(capacity.memory, |max| max.min(capacity.memory))
}

/// Adds the job's other generic resources to `counts`. `None` if `room` has too few.
fn draw_counted(
    demand: &JobDemand,
    node: &NodeConfig,
    room: &ResourceAmounts,
    counts: &mut [u64],
) -> Option<()> {
    demand.counted.iter().try_for_each(|(name, model, wanted)| {
        let kinds = (node.gpus.len()..).zip(&node.resources).filter(|(_, resource)| {
            resource
                .has
                .as_ref()
                .is_some_and(|has| has.name == *name && is_model(model, &has.model))
        });
        let (shared, own): (Vec<_>, Vec<_>) = kinds.partition(|(_, resource)| resource.is_shared);
        let is_met = shared.iter().any(|(kind, _)| room.count(*kind) >= *wanted)
            || draw(*wanted, own.iter().map(|(kind, _)| *kind), room, counts);
        is_met.then_some(())
    })
}

/// Takes from each kind in turn, and returns whether the total reached `wanted`.
fn draw(
    mut wanted: u64,
    kinds: impl Iterator<Item = usize>,
    room: &ResourceAmounts,
    counts: &mut [u64],
) -> bool {
    for kind in kinds {
        let taken = wanted.min(room.count(kind) - counts[kind]);
        counts[kind] += taken;
        wanted -= taken;
    }
    wanted == 0
}
