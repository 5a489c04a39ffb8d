//! A cluster's switches or blocks as one tree, with the nodes below each.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::topology::Kind;
use muster_proto::v1::{Config, Topology};

use crate::config::{ensure, name};
use crate::limits::{NETWORK_GROUPS, NETWORK_MEMBERSHIPS};
use crate::syntax::hostlist;

/// The most levels of switches.
const LEVELS: usize = 16;
/// `max_switch_wait`, unless it is given.
const MAX_SWITCH_WAIT_S: u32 = 300;

/// A switch or a block.
#[derive(Clone, Debug)]
pub struct Branch {
    pub name: String,
    /// 0 for a leaf, which has nodes of its own.
    pub level: usize,
    /// Indexes among the configuration's nodes, ascending.
    pub nodes: Vec<usize>,
    /// The indexes of the leaves at or below this branch, ascending.
    pub leaves: Vec<usize>,
}

/// The branches are in the order of the file. After the blocks come their unions, one level for
/// each of the larger `BlockSizes`, and last the union of all blocks.
#[derive(Clone, Debug, Default)]
pub struct Network {
    pub kind: Kind,
    pub branches: Vec<Branch>,
    /// For blocks, the nodes that a job may have within one branch of each level.
    pub block_sizes: Vec<u32>,
}

pub fn max_switch_wait_s(config: &Config) -> u32 {
    config.topology.as_ref().and_then(|it| it.max_switch_wait_s).unwrap_or(MAX_SWITCH_WAIT_S)
}

impl Network {
    /// Names in `Nodes` that are not nodes are skipped, as in Slurm.
    pub fn new(config: &Config) -> Result<Self, String> {
        let Some(topology) = config.topology.as_ref().filter(|it| it.kind() != Kind::Flat) else {
            return Ok(Self::default());
        };
        let groups = &topology.groups;
        ensure!(!groups.is_empty(), "TopologyPlugin needs a topology.conf that is not empty");
        ensure!(
            groups.len() <= NETWORK_GROUPS,
            "there are over {NETWORK_GROUPS} switches or blocks"
        );
        let mut builder = NetworkBuilder::default();
        let indexes: BTreeMap<_, _> = config.nodes.iter().map(|it| &*it.name).zip(0..).collect();
        for (index, group) in groups.iter().enumerate() {
            let label = name(&group.name).map_err(|it| format!("{:?}: {it}", group.name))?;
            ensure!(builder.names.insert(label, index).is_none(), "{label} is declared twice");
            ensure!(
                group.switches.is_empty()
                    || group.nodes.is_empty() && topology.kind() == Kind::Tree,
                "{label} has Switches, which only a switch without Nodes may have"
            );
            let names = builder.expand(&group.nodes)?;
            let nodes =
                BTreeSet::from_iter(names.iter().filter_map(|it| indexes.get(&**it)).copied());
            let nodes = nodes.into_iter().collect();
            builder.branches.push(Branch {
                name: label.into(),
                level: 0,
                nodes,
                leaves: vec![index],
            });
        }
        let block_sizes = match topology.kind() {
            Kind::Block => builder.join_blocks(topology, config)?,
            Kind::Tree | Kind::Flat => builder.join_switches(topology).map(|()| Vec::new())?,
        };
        Ok(Self { kind: topology.kind(), branches: builder.branches, block_sizes })
    }

    /// The names of the switches above a node, from the top, or of its block. Switches of one level
    /// are folded into a host list.
    pub fn path(&self, node: usize) -> Vec<String> {
        let mut levels = BTreeMap::<usize, Vec<&str>>::new();
        let named = self.branches.iter().filter(|it| self.kind == Kind::Tree || it.level == 0);
        for branch in named.filter(|branch| branch.nodes.binary_search(&node).is_ok()) {
            levels.entry(branch.level).or_default().push(&branch.name);
        }
        levels.into_values().rev().map(hostlist::fold).collect()
    }
}

#[derive(Default)]
struct NetworkBuilder<'a> {
    names: BTreeMap<&'a str, usize>,
    branches: Vec<Branch>,
    memberships: usize,
}

impl NetworkBuilder<'_> {
    fn spend(&mut self, memberships: usize) -> Result<(), String> {
        self.memberships += memberships;
        ensure!(
            self.memberships <= NETWORK_MEMBERSHIPS,
            "the switches or blocks have over {NETWORK_MEMBERSHIPS} members in all"
        );
        Ok(())
    }

    fn expand(&mut self, list: &str) -> Result<Vec<String>, String> {
        let names = hostlist::expand(list).map_err(|error| error.to_string())?;
        self.spend(names.len()).and(Ok(names))
    }

    fn union(&mut self, name: String, level: usize, parts: &[usize]) -> Result<Branch, String> {
        let size =
            |part: &usize| self.branches[*part].nodes.len() + self.branches[*part].leaves.len();
        self.spend(parts.iter().map(size).sum())?;
        let all = |of: fn(&Branch) -> &Vec<usize>| {
            let members = parts.iter().flat_map(|part| of(&self.branches[*part])).copied();
            Vec::from_iter(BTreeSet::from_iter(members))
        };
        Ok(Branch { name, level, nodes: all(|it| &it.nodes), leaves: all(|it| &it.leaves) })
    }

    /// Each round joins the switches whose children were all joined in earlier rounds.
    fn join_switches(&mut self, topology: &Topology) -> Result<(), String> {
        let mut open = BTreeMap::new();
        for (index, group) in topology.groups.iter().enumerate() {
            let children = self.expand(&group.switches)?.into_iter().map(|child| {
                let unknown =
                    || format!("switch {} has {child:?}, which is not a switch", group.name);
                self.names.get(&*child).copied().ok_or_else(unknown)
            });
            let children = children.collect::<Result<Vec<_>, _>>()?;
            open.extend((!children.is_empty()).then_some((index, children)));
        }
        for level in 1..LEVELS {
            let waiting = BTreeSet::from_iter(open.keys().copied());
            let is_ready =
                |_: &usize, below: &mut Vec<_>| !below.iter().any(|it| waiting.contains(it));
            for (index, children) in Vec::from_iter(open.extract_if(.., is_ready)) {
                self.branches[index] =
                    self.union(self.branches[index].name.clone(), level, &children)?;
            }
        }
        open.keys().next().map_or(Ok(()), |index| {
            let name = &self.branches[*index].name;
            Err(format!(
                "switch {name} is in or above a loop, or above {LEVELS} levels of switches"
            ))
        })
    }

    /// Without `BlockSizes`, the smallest block gives the first size, and each level doubles it.
    fn join_blocks(&mut self, topology: &Topology, config: &Config) -> Result<Vec<u32>, String> {
        let blocks = Vec::from_iter(0..self.branches.len());
        let mut seen = BTreeSet::new();
        if let Some(node) =
            self.branches.iter().flat_map(|it| &it.nodes).find(|it| !seen.insert(**it))
        {
            return Err(format!("node {} is in two blocks", config.nodes[*node].name));
        }
        let mut sizes = topology.block_sizes.clone();
        if sizes.is_empty() {
            let least = self.branches.iter().map(|it| it.nodes.len()).filter(|it| *it > 0).min();
            sizes.extend(
                (0..=blocks.len().ilog2()).map(|level| (least.unwrap_or(1) as u32) << level),
            );
        }
        let doubles = |a: &u32, b: &u32| a < b && b.is_multiple_of(*a) && (b / a).is_power_of_two();
        ensure!(
            sizes[0] > 0 && sizes.is_sorted_by(doubles),
            "each of BlockSizes must be a power of two times the one before"
        );
        let widths = sizes[1..].iter().map(|size| (size / sizes[0]) as usize);
        for (width, level) in Vec::from_iter(widths.chain([blocks.len()]).zip(1..)) {
            for parts in blocks.chunks(width) {
                let name = hostlist::fold(parts.iter().map(|part| &self.branches[*part].name));
                let union = self.union(name, level, parts)?;
                self.branches.push(union);
            }
        }
        Ok(sizes)
    }
}
