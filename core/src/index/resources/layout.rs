//! The configured nodes and partitions, arranged for looking up.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, PoisonError};

use muster_proto::v1::{Config, Counted, NodeConfig, PartitionConfig, PowerTimes};
use muster_slurm::lists::LONG_BYTES;
use muster_slurm::network::Network;
use muster_slurm::power::{self, NodeTimes};
use muster_slurm::syntax::weights::Weight;
use muster_slurm::syntax::{hostlist, weights};

use super::amounts::ResourceAmounts;
use super::host_list::{Resolved, ResolvedHostList, ResolvedHostListCache};
use super::node_position::NodePosition;
use super::summary::{NodeSummaries, NodeSummary};
use super::weighted_tres::{self, WeightedTres};

pub struct Partition {
    pub(crate) index: usize,
    pub config: PartitionConfig,
    /// The nodes, in the order in which they are filled.
    pub nodes: Vec<NodePosition>,
    pub weights: Vec<Weight>,
    pub weighted_tres: Vec<WeightedTres>,
    /// The most CPUs that one of the nodes has.
    pub widest: u32,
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

/// The nodes, partitions and licences of one configuration, with lookups by name. It is built again
/// for each new configuration.
#[derive(Default)]
pub struct ClusterLayout {
    recent_lists: ResolvedHostListCache,
    config: Arc<Config>,
    nodes: HashMap<String, NodePosition>,
    /// The first node with each `NodeHostname`, by that name in full and without its domain.
    hosts: HashMap<String, NodePosition>,
    capacities: Vec<ResourceAmounts>,
    sizes: NodeSummaries,
    cpus: u64,
    partitions: Vec<Partition>,
    network: Network,
    /// Indexed by node: its block, or the first of its leaf switches.
    leaves: Vec<Option<usize>>,
    /// Indexed by node: the longest times that its partitions give. Empty if none gives any.
    power_times: Vec<PowerTimes>,
}

impl ClusterLayout {
    pub(super) fn new(config: Arc<Config>) -> Self {
        let nodes: HashMap<_, _> = config
            .nodes
            .iter()
            .enumerate()
            .map(|(index, node)| (node.name.clone(), NodePosition(index)))
            .collect();
        let partitions = config.partitions.iter().enumerate().map(|(index, partition)| {
            let mut members: Vec<_> =
                partition.nodes.iter().filter_map(|name| nodes.get(name).copied()).collect();
            members.sort_by_key(|node| (config.nodes[node.0].weight, *node));
            members.dedup();
            let weights = weights::parse(&partition.billing_weights).unwrap_or_default();
            let submit_hosts =
                BTreeSet::from_iter(hostlist::expand(&partition.submit_hosts).unwrap_or_default());
            let widest = members.iter().map(|node| config.nodes[node.0].cpus).max().unwrap_or(0);
            Partition {
                index,
                config: partition.clone(),
                weighted_tres: weighted_tres::of_partition(&config, &members, &weights),
                nodes: members,
                weights,
                widest,
                submit_hosts,
            }
        });
        let mut hosts = HashMap::new();
        for (index, node) in config.nodes.iter().enumerate() {
            let names = node.hostname.split('.').take(1).chain([&*node.hostname]);
            for name in names.filter(|name| !name.is_empty()) {
                hosts.entry(name.to_owned()).or_insert(NodePosition(index));
            }
        }
        let capacities = Vec::from_iter(config.nodes.iter().map(ResourceAmounts::capacity));
        let idle = |(node, all)| NodeSummary::new(node, all, &ResourceAmounts::default());
        let sizes = Vec::from_iter(config.nodes.iter().zip(&capacities).map(idle));
        let cpus = config.nodes.iter().map(|node| u64::from(node.cpus)).sum();
        let network = Network::new(&config).unwrap_or_default();
        let mut leaves = vec![None; config.nodes.len()];
        for (index, leaf) in network.branches.iter().enumerate().filter(|(_, it)| it.level == 0) {
            leaf.nodes.iter().for_each(|node| _ = leaves[*node].get_or_insert(index));
        }
        let partitions = Vec::from_iter(partitions);
        let mut power_times = Vec::new();
        for (partition, times) in partitions.iter().filter_map(|it| Some((it, it.config.power?))) {
            power_times.resize(config.nodes.len(), PowerTimes::default());
            for node in &partition.nodes {
                power_times[node.0] = power::longest(power_times[node.0], times);
            }
        }
        Self {
            network,
            leaves,
            power_times,
            partitions,
            capacities,
            sizes: NodeSummaries::new(&sizes),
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

    pub fn node(&self, node: NodePosition) -> &NodeConfig {
        &self.config.nodes[node.0]
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    /// The index among the network's branches of a node's block or leaf switch.
    pub fn leaf_of(&self, node: NodePosition) -> Option<usize> {
        self.leaves[node.0]
    }

    pub fn power_times(&self, node: NodePosition) -> NodeTimes {
        let cluster = self.config.power.as_ref().and_then(|power| power.times).unwrap_or_default();
        NodeTimes::new(cluster, self.power_times.get(node.0).copied().unwrap_or_default())
    }

    /// All that jobs may have of a node.
    pub fn capacity(&self, node: NodePosition) -> &ResourceAmounts {
        &self.capacities[node.0]
    }

    /// The summaries of the nodes when they are idle.
    pub fn sizes(&self) -> &NodeSummaries {
        &self.sizes
    }

    /// The CPUs of all nodes together.
    pub fn cpus(&self) -> u64 {
        self.cpus
    }

    /// The amounts of these licences. Licences that the cluster does not have are left out.
    pub fn licenses(&self, licenses: &[Counted]) -> ResourceAmounts {
        ResourceAmounts::of_licenses(licenses, &self.config.licenses)
    }

    pub fn nodes(&self) -> impl Iterator<Item = (NodePosition, &NodeConfig)> {
        self.config.nodes.iter().enumerate().map(|(index, node)| (NodePosition(index), node))
    }

    pub fn find_node(&self, name: &str) -> Option<NodePosition> {
        self.nodes.get(name).copied()
    }

    /// The node of that name, or else the first with that `NodeHostname`.
    pub fn find_host(&self, name: &str) -> Option<NodePosition> {
        self.nodes.get(name).or_else(|| self.hosts.get(name)).copied()
    }

    pub fn partitions(&self) -> &[Partition] {
        &self.partitions
    }

    /// By partition: the index of one that stands for its pool. Partitions that share nodes form a pool.
    pub(crate) fn pools(&self) -> Vec<usize> {
        let mut pools = Vec::from_iter(0..self.partitions.len());
        let mut first_with = vec![None; self.config.nodes.len()];
        for partition in &self.partitions {
            for node in &partition.nodes {
                let first: usize = *first_with[node.0].get_or_insert(partition.index);
                let (joined, pool) = (pools[partition.index], pools[first]);
                if joined != pool {
                    pools.iter_mut().filter(|it| **it == joined).for_each(|it| *it = pool);
                }
            }
        }
        pools
    }

    pub fn find_partition(&self, name: &str) -> Option<&Partition> {
        self.partitions.iter().find(|partition| partition.config.name == name)
    }

    pub fn resolve(&self, list: &str) -> Resolved {
        if !list.contains(['[', ',']) {
            return self.resolve_uncached(list);
        }
        let recent = || self.recent_lists.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, known)) = recent().find(|(text, _)| text == list) {
            return known.clone();
        }
        let resolved = self.resolve_uncached(list);
        recent().insert((list.to_owned(), resolved.clone()));
        resolved
    }

    fn resolve_uncached(&self, list: &str) -> Resolved {
        let mut named = ResolvedHostList::default();
        for name in hostlist::expand(list)? {
            match self.find_node(&name) {
                Some(node) => named.nodes.push(node),
                None => _ = named.unknown.get_or_insert(name),
            }
        }
        let typed = named.nodes.len();
        named.nodes.sort();
        named.nodes.dedup();
        named.has_repeats = named.nodes.len() < typed;
        Ok(Arc::new(named))
    }

    /// Folds a list of existing nodes that is long or repeats itself. Names that end in a letter do not fold,
    /// so a list that would grow long is kept.
    pub fn normalise(&self, list: &mut String) {
        let should_fold = |named: &ResolvedHostList| named.has_repeats || list.len() > LONG_BYTES;
        if let Some(named) =
            self.resolve(list).ok().filter(|it| it.unknown.is_none() && should_fold(it))
        {
            let folded = hostlist::fold(named.nodes.iter().map(|node| &self.node(*node).name));
            if folded.len() <= list.len().max(LONG_BYTES) {
                *list = folded;
            }
        }
    }
}
