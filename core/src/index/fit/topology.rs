//! The layout of a node's declared CPUs and GPUs, as its agent found it or else as the
//! configuration gives it.

use std::ops::Range;

use muster_proto::v1::{Hardware, NodeConfig};
use muster_slurm::config;

use crate::index::resources::IndexedFacts;
use crate::index::resources::node_position::NodePosition;
use crate::index::resources::usage::NodeUsage;

pub(crate) struct NodeTopology<'a> {
    pub node: &'a NodeConfig,
    found: Option<&'a Hardware>,
    /// How many CPUs share a core.
    pub threads: u32,
    /// The runs of CPUs that share a socket and a NUMA node.
    pub domains: Vec<Range<u32>>,
}

impl<'a> NodeTopology<'a> {
    pub fn new(state: &'a IndexedFacts, index: NodePosition) -> Self {
        Self::of(state.layout().node(index), found(state, index))
    }

    pub fn configured(node: &'a NodeConfig) -> Self {
        Self::of(node, None)
    }

    fn of(node: &'a NodeConfig, found: Option<&'a Hardware>) -> Self {
        let sizes: Vec<_> = match found {
            Some(found) => found.domains.iter().map(|size| size / per_cpu(node, found)).collect(),
            None => vec![node.cpus / node.sockets.max(1); node.sockets as usize],
        };
        let mut ends = Vec::from_iter(sizes.iter().scan(0, |end: &mut u32, size| {
            *end = end.saturating_add(*size).min(node.cpus);
            Some(*end)
        }));
        ends.push(node.cpus);
        let domains =
            ends.into_iter().scan(0, |start, end| Some(std::mem::replace(start, end)..end));
        Self { node, found, threads: threads(node, found), domains: domains.collect() }
    }

    pub fn threads(state: &IndexedFacts, index: NodePosition) -> u32 {
        threads(state.layout().node(index), found(state, index))
    }

    /// The CPUs among `cpus` that neither the system nor a job in `usage` has.
    pub fn free_cpus(&self, cpus: Range<u32>, usage: &NodeUsage) -> impl Iterator<Item = u32> {
        cpus.filter(|cpu| !usage.has_cpu(*cpu) && self.node.system_cpus.binary_search(cpu).is_err())
    }

    /// Whether a GPU is known to be near a domain.
    pub fn is_near(&self, gpu: u32, domain: usize) -> bool {
        let in_domain = |cpu| self.domains[domain].contains(cpu);
        match self.node.gpu_devices.get(gpu as usize) {
            Some(device) => device.near_cpus.iter().any(in_domain),
            None => (self.found.and_then(|found| found.gpus.get(gpu as usize)))
                .is_some_and(|found| found.near_domains.contains(&(domain as u32))),
        }
    }
}

fn threads(node: &NodeConfig, found: Option<&Hardware>) -> u32 {
    let threads = found.map(|found| found.threads_per_core / per_cpu(node, found));
    threads.unwrap_or_else(|| config::threads(node)).max(1)
}

/// The hardware that the agent found, if the node's declared CPUs are real CPUs of that machine.
fn found(state: &IndexedFacts, index: NodePosition) -> Option<&Hardware> {
    let node = state.layout().node(index);
    let hardware = state.node(&node.name)?.hardware.as_ref()?;
    (hardware.cpus >= node.cpus && !state.config().config_overrides).then_some(hardware)
}

/// How many of the machine's CPUs make one of the node's.
fn per_cpu(node: &NodeConfig, found: &Hardware) -> u32 {
    let declares_cores = node.cpus.checked_mul(found.threads_per_core) == Some(found.cpus);
    if declares_cores { found.threads_per_core.max(1) } else { 1 }
}
