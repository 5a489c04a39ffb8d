//! Chooses the CPUs and GPUs for a portion: whole cores, in as few NUMA domains as possible, near
//! the GPUs.

use std::cmp::Reverse;

use muster_proto::v1::{Counted, Share};

use crate::index::{NodePortion, NodeTopology, gpu_groups};
use crate::state::State;

/// The node must have the portion's load free.
pub(super) fn pick(state: &State, NodePortion { node, tasks, load }: &NodePortion) -> Share {
    let config = state.layout().node(*node);
    let usage = state.usage(*node);
    let topology = NodeTopology::new(state, *node);
    let is_free =
        |cpu: &u32| !usage.has_cpu(*cpu) && config.system_cpus.binary_search(cpu).is_err();
    let free: Vec<Vec<u32>> =
        topology.domains.iter().map(|domain| domain.clone().filter(is_free).collect()).collect();

    // Choose the job's home domain, by the GPUs near it and then by the free CPUs in it.
    let free_gpus = |group: std::ops::Range<u32>| group.filter(|gpu| !usage.gpus().contains(gpu));
    let gpus_near = |domain: usize| -> u64 {
        let near = |group| free_gpus(group).filter(|gpu| topology.is_near(*gpu, domain)).count();
        gpu_groups(config)
            .zip(&load.counts)
            .map(|(group, wanted)| *wanted.min(&(near(group) as u64)))
            .sum()
    };
    let home = (0..free.len()).min_by_key(|domain| {
        (Reverse(gpus_near(*domain)), fit(free[*domain].len(), load.cpus as usize))
    });

    let mut gpus = Vec::new();
    for (group, wanted) in gpu_groups(config).zip(&load.counts) {
        let mut choice: Vec<_> = free_gpus(group).collect();
        choice.sort_by_key(|gpu| !home.is_some_and(|home| topology.is_near(*gpu, home)));
        gpus.extend(choice.into_iter().take(*wanted as usize));
    }
    gpus.sort();

    let taken = config.resources.iter().zip(load.counts.iter().skip(config.gpus.len()));
    let counted = taken
        .filter(|(_, count)| **count > 0)
        .filter_map(|(resource, count)| Some(Counted { count: *count, ..resource.has.clone()? }));
    Share {
        node: config.name.clone(),
        cpus: cpus(&topology, free, &gpus, load.cpus as usize),
        gpus,
        memory_mib: load.memory.0,
        tasks: *tasks,
        counted: counted.collect(),
    }
}

/// A key whose lowest value is the tightest domain that holds all that is wanted, or else the
/// domain with the most room.
fn fit(free: usize, wanted: usize) -> (bool, usize) {
    (free < wanted, free.abs_diff(wanted))
}

fn cpus(topology: &NodeTopology, mut free: Vec<Vec<u32>>, gpus: &[u32], wanted: usize) -> Vec<u32> {
    let is_far = |domain: usize| !gpus.iter().any(|gpu| topology.is_near(*gpu, domain));
    let mut cpus = Vec::new();
    while cpus.len() < wanted {
        let left = wanted - cpus.len();
        let open = (0..free.len()).filter(|it| !free[*it].is_empty());
        let best = open.min_by_key(|domain| (is_far(*domain), fit(free[*domain].len(), left)));
        let Some(domain) = best.map(|domain| std::mem::take(&mut free[domain])) else { break };
        // A core with a thread that is reserved for the system goes last.
        let mut cores =
            Vec::from_iter(domain.chunk_by(|a, b| a / topology.threads == b / topology.threads));
        cores.sort_by_key(|core| Reverse(core.len()));
        cpus.extend(cores.into_iter().flatten().take(left));
    }
    cpus.sort();
    cpus
}
