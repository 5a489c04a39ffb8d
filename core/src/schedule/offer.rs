//! How much of a job one node could take, in the room that it has.

use muster_proto::v1::NodeConfig;
use muster_slurm::config::threads;
use muster_slurm::units::Mib;

use super::Topology;
use super::demand::{Demand, Gpus, Memory, Need};
use super::tenancy::whole_cores;
use crate::state::{Layout, Load, NodeIndex, State};

#[derive(Clone)]
pub(super) struct Offer {
    pub node: NodeIndex,
    room: Load,
    pub tasks: u32,
    /// Of the GPUs that were asked for per job.
    pub job_gpus: u32,
}

/// A job's part of one node, before it is said which CPUs and GPUs.
#[derive(Clone, Debug)]
pub struct Portion {
    pub node: NodeIndex,
    pub tasks: u32,
    pub load: Load,
}

impl Offer {
    pub fn new(demand: &Demand, layout: &Layout, node: NodeIndex, mut room: Load) -> Option<Self> {
        let (config, capacity) = (layout.node(node), layout.capacity(node));
        if let Some(most) = demand.max_cpus_per_node {
            room.cpus = room.cpus.min(whole_cores(most, config));
        }
        if room.cpus == 0 || !is_suitable(demand, config) {
            return None;
        }
        let memory_limit = memory_limit(demand, capacity);
        let lacks_the_whole = || !room.covers(&whole(demand, config, capacity));
        if demand.whole_nodes && lacks_the_whole()
            || demand.memory == Memory::All && room.memory < memory_limit
        {
            return None;
        }
        draw_counted(demand, config, &room, &mut vec![0; capacity.counts.len()])?;
        let free_gpus: u64 = gpu_groups(demand, config).map(|group| room.count(group)).sum();
        let (for_memory, threads) = (cpus_for_memory(demand, capacity), threads(config).max(1));
        let fits = |need: Need| {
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
            Gpus::InAll(count) => {
                (1..=count).take_while(|gpus| fits(demand.need(least, *gpus))).last()?
            }
            Gpus::OnEachNode(_) | Gpus::ForEachTask(_) => 0,
        };
        Some(Self { node, room, tasks, job_gpus })
    }

    /// `tasks` and `job_gpus` are within what is offered.
    pub fn take(&self, demand: &Demand, state: &State, tasks: u32, job_gpus: u32) -> Portion {
        let (config, capacity) =
            (state.layout().node(self.node), state.layout().capacity(self.node));
        let mut load = if demand.whole_nodes {
            whole(demand, config, capacity)
        } else {
            let (need, mut counts) = (demand.need(tasks, job_gpus), vec![0; capacity.counts.len()]);
            draw(need.gpus, gpu_groups(demand, config), &self.room, &mut counts);
            let cpus = need.cpus.max(cpus_for_memory(demand, capacity));
            let cpus = in_cores(cpus, Topology::threads(state, self.node), &self.room);
            // The offer went by the node's line, and the machine may have more threads to a core.
            let asked = demand.memory_for(1, cpus.into(), need.gpus).min(self.room.memory);
            Load { cpus, memory: memory(demand, asked, capacity), counts }
        };
        draw_counted(demand, config, &self.room, &mut load.counts);
        Portion { node: self.node, tasks, load }
    }
}

/// So many CPUs as whole cores, as far as the room goes.
fn in_cores(cpus: u64, threads: u32, room: &Load) -> u32 {
    cpus.next_multiple_of(threads.into()).min(room.cpus.into()) as u32
}

/// The CPUs that `MaxMemPerCPU` calls for, if the job takes all of a node's memory.
fn cpus_for_memory(demand: &Demand, capacity: &Load) -> u64 {
    let max = demand.max_memory_per_cpu.filter(|_| demand.memory == Memory::All);
    max.map_or(0, |max| capacity.memory.0.div_ceil(max.0))
}

fn is_suitable(demand: &Demand, node: &NodeConfig) -> bool {
    // A node without `RealMemory` has 1 MiB, which says nothing of its size.
    let is_too_small = matches!(demand.memory, Memory::Uncounted(asked) if (2..asked.0).contains(&node.memory_mib));
    !is_too_small
        && demand.tmp_disk.0 <= node.tmp_disk_mib
        && demand.constraint.each.as_ref().is_none_or(|test| test.passes(&node.features))
}

/// What an exclusive job takes: every CPU and GPU, and the memory that it asked for with those.
fn whole(demand: &Demand, node: &NodeConfig, capacity: &Load) -> Load {
    let mut counts = capacity.counts.clone();
    counts[node.gpus.len()..].fill(0);
    let asked = demand.memory_for(1, capacity.cpus.into(), counts.iter().sum());
    Load { cpus: capacity.cpus, memory: memory(demand, asked, capacity), counts }
}

fn memory(demand: &Demand, asked: Mib, capacity: &Load) -> Mib {
    let limit = memory_limit(demand, capacity);
    if demand.memory == Memory::All { limit } else { asked.min(limit) }
}

fn memory_limit(demand: &Demand, capacity: &Load) -> Mib {
    demand.max_memory_per_node.map_or(capacity.memory, |max| max.min(capacity.memory))
}

fn is_model(wanted: &str, model: &str) -> bool {
    wanted.is_empty() || model.eq_ignore_ascii_case(wanted)
}

/// The places in [`Load::counts`] of the GPUs that would do.
fn gpu_groups(demand: &Demand, node: &NodeConfig) -> impl Iterator<Item = usize> {
    (0..node.gpus.len()).filter(|group| is_model(&demand.gpu_model, &node.gpus[*group].model))
}

/// Adds the job's other resources to `counts`. `None` if the room has too few.
fn draw_counted(demand: &Demand, node: &NodeConfig, room: &Load, counts: &mut [u64]) -> Option<()> {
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

/// Takes from each kind in turn, and tells whether that made up `wanted`.
fn draw(
    mut wanted: u64,
    kinds: impl Iterator<Item = usize>,
    room: &Load,
    counts: &mut [u64],
) -> bool {
    for kind in kinds {
        let taken = wanted.min(room.count(kind) - counts[kind]);
        counts[kind] += taken;
        wanted -= taken;
    }
    wanted == 0
}
