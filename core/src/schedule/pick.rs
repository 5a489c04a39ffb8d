//! Chooses the CPUs and GPUs for a portion: whole cores, near the GPUs, and in as few NUMA domains as
//! possible unless the job wants them spread.

use std::cmp::Reverse;
use std::collections::VecDeque;

use muster_proto::v1::selection::Unit;
use muster_proto::v1::{Counted, Share};
use muster_slurm::config::threads;
use muster_slurm::syntax::gres::SHARD;

use crate::index::{
    JobDemand, NodePortion, NodeTopology, NodeUsage, gpu_groups, shards, socket_size,
};
use crate::state::State;

/// The node must have the portion's load free.
pub(super) fn pick(state: &State, demand: &JobDemand, portion: &NodePortion) -> Share {
    let NodePortion { node, tasks, load } = portion;
    let config = state.layout().node(*node);
    let usage = state.usage(*node);
    let topology = NodeTopology::new(state, *node);
    let free =
        topology.domains.iter().map(|domain| topology.free_cpus(domain.clone(), usage).collect());
    let picker = SharePicker { demand, portion, usage, free: free.collect(), topology: &topology };
    let gpus = picker.gpus();
    // The fullest GPU goes first, which leaves others whole.
    let holding =
        shards::free(config, usage).filter(|(_, free)| (1..=*free).contains(&demand.shards()));
    let shared_gpu = holding.min_by_key(|(_, free)| *free).map(|(gpu, _)| gpu);
    let shared_gpu = shared_gpu.filter(|_| gpus.is_empty());
    let mut cpus = picker.cpus(&Vec::from_iter(gpus.iter().copied().chain(shared_gpu)));
    cpus.sort_unstable();
    let system_cpus = take_system_cores(demand, &topology, &mut cpus);

    let taken = config.resources.iter().zip(load.counts.iter().skip(config.gpus.len()));
    let counted = taken
        .filter(|(_, count)| **count > 0)
        .filter_map(|(resource, count)| Some(Counted { count: *count, ..resource.has.clone()? }))
        .filter(|counted| counted.name != SHARD || gpus.is_empty() || config.shards.is_empty());
    let counted = counted.collect();
    let held = cpus.len() as u32;
    let idle_threads = held - demand.cores.on(threads(config), 1).visible(held);
    Share {
        node: config.name.clone(),
        cpus,
        gpus,
        memory_mib: load.memory.0,
        tasks: *tasks,
        counted,
        idle_threads,
        system_cpus,
        shared_gpu,
    }
}

struct SharePicker<'a> {
    demand: &'a JobDemand,
    portion: &'a NodePortion,
    usage: &'a NodeUsage,
    topology: &'a NodeTopology<'a>,
    /// The free CPUs of each domain.
    free: Vec<Vec<u32>>,
}

impl SharePicker<'_> {
    fn wanted_cpus(&self) -> usize {
        self.portion.load.cpus as usize
    }

    fn is_near(&self, gpu: u32, domain: usize) -> bool {
        self.demand.sockets.near_gpus != Some(false) && self.topology.is_near(gpu, domain)
    }

    /// Each group's idle GPUs, with how many of them are wanted.
    fn choices(&self) -> impl Iterator<Item = (Vec<u32>, usize)> {
        let groups = gpu_groups(self.topology.node).zip(&self.portion.load.counts);
        groups.filter(|(_, wanted)| **wanted > 0).map(|(group, wanted)| {
            (group.filter(|gpu| self.usage.is_idle(*gpu)).collect(), *wanted as usize)
        })
    }

    /// The GPUs come from the job's home domain, or from each domain in turn if its CPUs will.
    fn gpus(&self) -> Vec<u32> {
        let domains = 0..self.free.len();
        let gpus_near = |domain: usize| -> usize {
            let near =
                |idle: Vec<u32>| idle.iter().filter(|gpu| self.is_near(**gpu, domain)).count();
            self.choices().map(|(idle, wanted)| wanted.min(near(idle))).sum()
        };
        let must_be_near = self.demand.sockets.near_gpus == Some(true);
        let home = domains.clone().min_by_key(|domain| {
            let (is_small, slack) = fit(self.free[*domain].len(), self.wanted_cpus());
            let near = gpus_near(*domain);
            (must_be_near && (is_small || near == 0), Reverse(near), is_small, slack)
        });
        let is_home_small = home.is_some_and(|home| self.free[home].len() < self.wanted_cpus());
        let spreads = self.demand.sockets.spreads == Some(true) || must_be_near && is_home_small;
        let mut gpus = Vec::new();
        for (mut idle, wanted) in self.choices() {
            let mut turns = vec![0; self.free.len()];
            idle.sort_by_cached_key(|gpu| {
                match domains.clone().find(|it| self.is_near(*gpu, *it)) {
                    Some(domain) if spreads => {
                        turns[domain] += 1;
                        (
                            self.free[domain].is_empty(),
                            turns[domain],
                            Reverse(self.free[domain].len()),
                        )
                    }
                    _ => (!home.is_some_and(|home| self.is_near(*gpu, home)), 0, Reverse(0)),
                }
            });
            gpus.extend(idle.into_iter().take(wanted));
        }
        gpus.sort_unstable();
        gpus
    }

    fn cpus(self, gpus: &[u32]) -> Vec<u32> {
        let is_far = |domain| !gpus.iter().any(|gpu| self.is_near(*gpu, domain));
        let far = Vec::from_iter((0..self.free.len()).map(is_far));
        let rules = self.demand.sockets;
        let size = socket_size(self.topology.node) as usize;
        let cores = self.demand.cores.on(self.topology.threads, self.demand.cpus_per_task);
        match rules.spreads {
            _ if self.demand.cores.unit == Unit::Socket => self.by_sockets(&far, size),
            Some(true) => self.by_sockets(&far, cores.held_by_task() as usize),
            _ if rules.cores > 1 => self.by_sockets(&far, size),
            Some(false) | None => self.by_domains(&far),
        }
    }

    fn by_domains(mut self, far: &[bool]) -> Vec<u32> {
        let mut cpus = Vec::new();
        while let left @ 1.. = self.wanted_cpus() - cpus.len() {
            let open = (0..self.free.len()).filter(|it| !self.free[*it].is_empty());
            let best =
                open.min_by_key(|domain| (far[*domain], fit(self.free[*domain].len(), left)));
            let Some(domain) = best.map(|domain| std::mem::take(&mut self.free[domain])) else {
                break;
            };
            cpus.extend(whole_cores_first(self.topology, &domain).take(left));
        }
        cpus
    }

    /// Takes `turn` CPUs from each socket in turn. Sockets that break the job's rules are a last
    /// resort.
    fn by_sockets(self, far: &[bool], turn: usize) -> Vec<u32> {
        let rules = self.demand.sockets;
        let size = socket_size(self.topology.node);
        let is_far = |cpu: &u32| {
            self.topology.domains.iter().zip(far).any(|(domain, far)| *far && domain.contains(cpu))
        };
        let free = self.free.concat();
        let mut sockets =
            Vec::from_iter(free.chunk_by(|a, b| a / size == b / size).map(|socket| {
                let is_far = socket.iter().all(is_far);
                let is_barred = is_far && rules.near_gpus == Some(true)
                    || (socket.len() as u32).div_ceil(self.topology.threads) < rules.cores;
                (is_barred, is_far, VecDeque::from_iter(whole_cores_first(self.topology, socket)))
            }));
        sockets.sort_by_key(|(is_barred, is_far, cpus)| (*is_barred, *is_far, Reverse(cpus.len())));
        let mut cpus = Vec::new();
        for alike in sockets.chunk_by_mut(|a, b| a.0 == b.0) {
            while cpus.len() < self.wanted_cpus() && alike.iter().any(|(.., it)| !it.is_empty()) {
                for (.., socket) in alike.iter_mut() {
                    let taken = turn.min(socket.len()).min(self.wanted_cpus() - cpus.len());
                    cpus.extend(socket.drain(..taken));
                }
            }
        }
        cpus
    }
}

/// A key whose lowest value is the tightest domain that holds all that is wanted, or else the
/// domain with the most room.
fn fit(free: usize, wanted: usize) -> (bool, usize) {
    (free < wanted, free.abs_diff(wanted))
}

/// A core that lacks a thread, which the system or another job has, goes last.
fn whole_cores_first(topology: &NodeTopology, cpus: &[u32]) -> impl Iterator<Item = u32> {
    let mut cores =
        Vec::from_iter(cpus.chunk_by(|a, b| a / topology.threads == b / topology.threads));
    cores.sort_by_key(|core| Reverse(core.len()));
    cores.into_iter().flatten().copied()
}

/// Removes the cores of `--core-spec` from a whole node's CPUs. As in Slurm, they are the highest
/// core of each socket in turn, from the highest socket.
fn take_system_cores(demand: &JobDemand, topology: &NodeTopology, cpus: &mut Vec<u32>) -> Vec<u32> {
    let threads = threads(topology.node).max(1);
    let wanted = (demand.sockets.system_cores * threads) as usize;
    if wanted == 0 {
        return Vec::new();
    }
    let size = socket_size(topology.node);
    cpus.sort_by_key(|cpu| (cpu % size / threads, *cpu));
    let mut taken = cpus.split_off(cpus.len().saturating_sub(wanted));
    cpus.sort_unstable();
    taken.sort_unstable();
    taken
}
