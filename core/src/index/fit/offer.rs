//! Works out how much of a job one node could take with the resources that it has free.

use muster_proto::v1::NodeConfig;
use muster_slurm::config::threads;
use muster_slurm::units::Mib;

use super::demand::{GpuDemand, JobDemand, MemoryDemand, NodeNeed};
use super::sharing::whole_cores;
use super::topology::NodeTopology;
use crate::index::resources::IndexedFacts;
use crate::index::resources::amounts::ResourceAmounts;
use crate::index::resources::layout::ClusterLayout;
use crate::index::resources::node_position::NodePosition;

#[derive(Clone)]
pub(crate) struct NodeOffer {
    pub node: NodePosition,
    room: ResourceAmounts,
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
        let memory_limit = memory_limit(demand, capacity);
        let lacks_the_whole = || !room.covers(&whole(demand, config, capacity));
        if demand.whole_nodes && lacks_the_whole()
            || demand.memory == MemoryDemand::All && room.memory < memory_limit
        {
            return None;
        }
        draw_counted(demand, config, &room, &mut vec![0; capacity.counts.len()])?;
        let free_gpus: u64 = gpu_groups(demand, config).map(|group| room.count(group)).sum();
        let for_memory = cpus_for_memory(demand, capacity);
        let threads = threads(config).max(1);
        let fits = |need: NodeNeed| {
            let cpus = need.cpus.max(for_memory);
            let given = || in_cores(cpus, threads, &room).into();
            cpus <= room.cpus.into()
                && need.gpus <= free_gpus
                && demand.memory_for(1, given(), need.gpus) <= room.memory.min(memory_limit)
        };
        // Tasks and GPUs never compete: a share's CPUs are the greater of their needs, not the sum.
        let (least, most) = demand.tasks_per_node;
        let tasks = (least..=most).take_while(|tasks| fits(demand.need(*tasks, 1))).last()?;
        let job_gpus = match demand.gpus {
            GpuDemand::InAll(count) => {
                (1..=count).take_while(|gpus| fits(demand.need(least, *gpus))).last()?
            }
            GpuDemand::OnEachNode(_) | GpuDemand::ForEachTask(_) => 0,
        };
        Some(Self { node, room, tasks, job_gpus })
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
            whole(demand, config, capacity)
        } else {
            let need = demand.need(tasks, job_gpus);
            let mut counts = vec![0; capacity.counts.len()];
            draw(need.gpus, gpu_groups(demand, config), &self.room, &mut counts);
            let cpus = need.cpus.max(cpus_for_memory(demand, capacity));
            let cpus = in_cores(cpus, NodeTopology::threads(state, self.node), &self.room);
            // The offer assumed the configured threads per core, and the machine may have more.
            let asked = demand.memory_for(1, cpus.into(), need.gpus).min(self.room.memory);
            ResourceAmounts { cpus, memory: memory(demand, asked, capacity), counts }
        };
        draw_counted(demand, config, &self.room, &mut load.counts);
        NodePortion { node: self.node, tasks, load }
    }
}

/// Rounds CPUs up to whole cores, but not beyond `room`.
fn in_cores(cpus: u64, threads: u32, room: &ResourceAmounts) -> u32 {
    cpus.next_multiple_of(threads.into()).min(room.cpus.into()) as u32
}

/// The CPUs that `MaxMemPerCPU` calls for, if the job takes all of a node's memory.
fn cpus_for_memory(demand: &JobDemand, capacity: &ResourceAmounts) -> u64 {
    let max = demand.max_memory_per_cpu.filter(|_| demand.memory == MemoryDemand::All);
    max.map_or(0, |max| capacity.memory.0.div_ceil(max.0))
}

fn is_suitable(demand: &JobDemand, node: &NodeConfig) -> bool {
    // A node without `RealMemory` has 1 MiB, which says nothing of its size.
    let is_too_small = matches!(demand.memory, MemoryDemand::Uncounted(asked) if (2..asked.0).contains(&node.memory_mib));
    !is_too_small
        && demand.tmp_disk.0 <= node.tmp_disk_mib
        && demand.constraint.each.as_ref().is_none_or(|test| test.passes(&node.features))
}

/// What an exclusive job takes: every CPU and GPU, and the memory that it asked for with those.
fn whole(demand: &JobDemand, node: &NodeConfig, capacity: &ResourceAmounts) -> ResourceAmounts {
    let mut counts = capacity.counts.clone();
    counts[node.gpus.len()..].fill(0);
    let asked = demand.memory_for(1, capacity.cpus.into(), counts.iter().sum());
    ResourceAmounts { cpus: capacity.cpus, memory: memory(demand, asked, capacity), counts }
}

fn memory(demand: &JobDemand, asked: Mib, capacity: &ResourceAmounts) -> Mib {
    let limit = memory_limit(demand, capacity);
    if demand.memory == MemoryDemand::All { limit } else { asked.min(limit) }
}

fn memory_limit(demand: &JobDemand, capacity: &ResourceAmounts) -> Mib {
    demand.max_memory_per_node.map_or(capacity.memory, |max| max.min(capacity.memory))
}

fn is_model(wanted: &str, model: &str) -> bool {
    wanted.is_empty() || model.eq_ignore_ascii_case(wanted)
}

/// The positions in [`ResourceAmounts::counts`] of the GPU groups that suit the job.
fn gpu_groups(demand: &JobDemand, node: &NodeConfig) -> impl Iterator<Item = usize> {
    (0..node.gpus.len()).filter(|group| is_model(&demand.gpu_model, &node.gpus[*group].model))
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
