//! The layout of a node's declared CPUs and GPUs, as its agent found it or else as the
//! configuration gives it.

use std::ops::Range;

use muster_proto::v1::{Hardware, NodeConfig};
use muster_slurm::config;

use crate::index::resources::IndexedFacts;
use crate::index::resources::node_position::NodePosition;

pub(crate) struct NodeTopology<'a> {
    node: &'a NodeConfig,
    found: Option<&'a Hardware>,
    /// How many CPUs share a core.
    pub threads: u32,
    /// The runs of CPUs that share a socket and a NUMA node.
    pub domains: Vec<Range<u32>>,
}

impl<'a> NodeTopology<'a> {
    pub fn new(state: &'a IndexedFacts, index: NodePosition) -> Self {
        let node = state.layout().node(index);
        let found = found(state, index);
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
        Self { node, found, threads: Self::threads(state, index), domains: domains.collect() }
    }

    pub fn threads(state: &IndexedFacts, index: NodePosition) -> u32 {
        let node = state.layout().node(index);
        match found(state, index) {
            Some(found) => (found.threads_per_core / per_cpu(node, found)).max(1),
            None => config::threads(node),
        }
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
