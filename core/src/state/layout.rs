//! The configured nodes and partitions, arranged for looking up.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_proto::v1::{Config, Counted, NodeConfig, PartitionConfig};
use muster_slurm::syntax::weights::Weight;
use muster_slurm::syntax::{hostlist, weights};

use super::Load;

/// A node's place in the configuration. It is never stored, since a new configuration changes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeIndex(pub(crate) usize);

pub struct Partition {
    pub(crate) index: usize,
    pub config: PartitionConfig,
    /// In the order in which they are filled.
    pub nodes: Vec<NodeIndex>,
    pub weights: Vec<Weight>,
    submit_hosts: BTreeSet<String>,
}

impl Partition {
    /// Whether `AllocNodes` lets jobs be submitted on a host, by its full name or its short one.
    pub fn takes_from(&self, host: &str) -> bool {
        self.config.submit_hosts.is_empty()
            || self.submit_hosts.contains(host)
            || host.split_once('.').is_some_and(|(short, _)| self.submit_hosts.contains(short))
    }
}

#[derive(Default)]
pub struct Layout {
    pub(super) recent_lists: super::named::RecentLists,
    config: Arc<Config>,
    nodes: BTreeMap<String, NodeIndex>,
    /// The first node with each `NodeHostname`, by that name in full and without its domain.
    hosts: BTreeMap<String, NodeIndex>,
    capacities: Vec<Load>,
    cpus: u64,
    partitions: Vec<Partition>,
}

impl Layout {
    pub(super) fn new(config: Arc<Config>) -> Self {
        let nodes: BTreeMap<_, _> = config
            .nodes
            .iter()
            .enumerate()
            .map(|(index, node)| (node.name.clone(), NodeIndex(index)))
            .collect();
        let partitions = config.partitions.iter().enumerate().map(|(index, partition)| {
            let mut members: Vec<_> =
                partition.nodes.iter().filter_map(|name| nodes.get(name).copied()).collect();
            members.sort_by_key(|node| (config.nodes[node.0].weight, *node));
            members.dedup();
            let weights = weights::parse(&partition.billing_weights).unwrap_or_default();
            let submit_hosts =
                BTreeSet::from_iter(hostlist::expand(&partition.submit_hosts).unwrap_or_default());
            Partition { index, config: partition.clone(), nodes: members, weights, submit_hosts }
        });
        let mut hosts = BTreeMap::new();
        for (index, node) in config.nodes.iter().enumerate() {
            let names = node.hostname.split('.').take(1).chain([&*node.hostname]);
            for name in names.filter(|name| !name.is_empty()) {
                hosts.entry(name.to_owned()).or_insert(NodeIndex(index));
            }
        }
        let capacities = config.nodes.iter().map(Load::capacity).collect();
        let cpus = config.nodes.iter().map(|node| u64::from(node.cpus)).sum();
        Self {
            partitions: partitions.collect(),
            capacities,
            cpus,
            nodes,
            hosts,
            config,
            recent_lists: Default::default(),
        }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn node(&self, node: NodeIndex) -> &NodeConfig {
        &self.config.nodes[node.0]
    }

    /// All that jobs may have of a node.
    pub fn capacity(&self, node: NodeIndex) -> &Load {
        &self.capacities[node.0]
    }

    /// Of all nodes together.
    pub fn cpus(&self) -> u64 {
        self.cpus
    }

    /// Those of them that the cluster has.
    pub fn licenses(&self, licenses: &[Counted]) -> Load {
        Load::of_licenses(licenses, &self.config.licenses)
    }

    pub fn nodes(&self) -> impl Iterator<Item = (NodeIndex, &NodeConfig)> {
        self.config.nodes.iter().enumerate().map(|(index, node)| (NodeIndex(index), node))
    }

    pub fn find_node(&self, name: &str) -> Option<NodeIndex> {
        self.nodes.get(name).copied()
    }

    /// The node of that name, or else the first with that `NodeHostname`.
    pub fn find_host(&self, name: &str) -> Option<NodeIndex> {
        self.nodes.get(name).or_else(|| self.hosts.get(name)).copied()
    }

    pub fn partitions(&self) -> &[Partition] {
        &self.partitions
    }

    pub fn find_partition(&self, name: &str) -> Option<&Partition> {
        self.partitions.iter().find(|partition| partition.config.name == name)
    }
}
