//! Chooses a job's nodes by where they lie: next to each other, under few switches, or in one block.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use muster_proto::v1::topology::Kind;
use muster_proto::v1::{Config, Resources};
use muster_slurm::cost::{Work, charge};
use muster_slurm::network::Branch;

use super::demand::JobDemand;
use super::fill::{fill, fill_in_order};
use super::offer::NodeOffer;
use crate::index::resources::layout::ClusterLayout;
use crate::index::resources::node_position::NodePosition;

/// What a job's nodes must have in common. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Arrangement {
    /// The kind of topology that the job is placed by.
    pub network: Kind,
    pub contiguous: bool,
    /// The nodes come in groups of this many, each within a block.
    pub segment: Option<u32>,
    /// The most leaf switches, for as long as the job waits for so few.
    pub leaves: Option<u32>,
}

impl Arrangement {
    pub(super) fn new(config: &Config, asked: &Resources) -> Self {
        let topology = config.topology.as_ref();
        let network = topology.filter(|it| !it.is_optional || asked.switches.is_some());
        let network = network.map_or(Kind::Flat, |topology| topology.kind());
        let segment = asked.segment.filter(|_| network == Kind::Block);
        Self { network, contiguous: asked.contiguous, segment, leaves: None }
    }
}

/// The offers of the nodes that a job must have and of those that it may have, in the order in which
/// nodes are filled.
pub(super) struct NodeArranger<'a> {
    pub demand: &'a JobDemand,
    pub layout: &'a ClusterLayout,
    pub required: &'a [NodeOffer],
    pub others: &'a [NodeOffer],
}

impl NodeArranger<'_> {
    /// `anywhere` are the nodes that the job would get if their places did not matter.
    pub fn arrange(&self, anywhere: &[NodeOffer]) -> Option<Vec<NodeOffer>> {
        let narrowest = JobDemand { spreads: false, ..self.demand.clone() };
        let widest = JobDemand { min_nodes: anywhere.len() as u32, ..narrowest.clone() };
        let demands = self.demand.spreads.then_some(&widest).into_iter().chain([&narrowest]);
        // As in Slurm, a low weight goes before a good place.
        let weight = |offer: &NodeOffer| self.layout.node(offer.node).weight;
        let heaviest = |offers: &[NodeOffer]| offers.iter().map(weight).max();
        let mut limits = vec![heaviest(anywhere), heaviest(self.others).max(heaviest(anywhere))];
        limits.dedup();
        demands.flat_map(|demand| limits.iter().map(move |limit| (demand, *limit))).find_map(
            |(demand, limit)| {
                let others = self.others.partition_point(|offer| Some(weight(offer)) <= limit);
                let arranger = NodeArranger { demand, others: &self.others[..others], ..*self };
                if demand.arrangement.contiguous {
                    arranger.in_a_row()
                } else {
                    arranger.in_a_branch()
                }
            },
        )
    }

    fn fill(&self, others: &[&NodeOffer]) -> Option<Vec<NodeOffer>> {
        charge(Work::Item, others.len());
        fill(self.demand, self.layout, self.required, || others.iter().copied().cloned())
    }

    /// The first nodes that follow each other in the configuration.
    fn in_a_row(&self) -> Option<Vec<NodeOffer>> {
        let mut offers = Vec::from_iter(self.required.iter().chain(self.others));
        offers.sort_by_key(|offer| offer.node);
        let is_other =
            |offer: &&NodeOffer| self.demand.required.binary_search(&offer.node).is_err();
        let is_a_row = |chosen: &Vec<NodeOffer>| {
            let places = chosen.iter().map(|offer| offer.node.0);
            places.clone().max() < places.min().map(|first| first + chosen.len())
        };
        let rows = offers.chunk_by(|one, next| one.node.0 + 1 == next.node.0);
        let mut tails = rows.flat_map(|row| {
            let tails = (0..row.len()).map(|first| &row[first..]);
            tails.take_while(|tail| self.might_hold(tail))
        });
        let Arrangement { network, leaves, .. } = self.demand.arrangement;
        let is_in_a_branch = |row: &Vec<NodeOffer>| {
            network != Kind::Block && leaves.is_none()
                || NodeArranger { required: row, others: &[], ..*self }.in_a_branch().is_some()
        };
        tails.find_map(|tail| {
            let others = tail.iter().copied().filter(is_other).inspect(|_| charge(Work::Item, 1));
            let required = self.required.to_vec();
            let chosen = fill_in_order(self.demand, self.layout, required, &mut others.cloned());
            chosen.filter(is_a_row).filter(is_in_a_branch)
        })
    }

    /// Whether the offers are enough in number and in tasks. It reads no more of them than it must.
    fn might_hold(&self, offers: &[&NodeOffer]) -> bool {
        let mut left = offers.iter().scan(self.demand.tasks.unwrap_or(0), |left, offer| {
            *left = left.saturating_sub(offer.tasks);
            Some(*left)
        });
        offers.len() >= self.demand.min_nodes as usize && left.any(|left| left == 0)
    }

    /// Nodes of the lowest branch that can hold the job. Within a level, the branch with the fewest
    /// nodes to spare is tried first.
    fn in_a_branch(&self) -> Option<Vec<NodeOffer>> {
        let network = self.layout.network();
        let size = self.fill(&Vec::from_iter(self.others))?.len() as u32;
        let (levels, most_leaves) = match self.demand.arrangement {
            Arrangement { network: Kind::Block, segment: Some(_), .. } => (0..=usize::MAX, None),
            Arrangement { network: Kind::Block, .. } => {
                let level = network.block_sizes.partition_point(|most| *most < size);
                (level..=level, network.block_sizes.first().map(|each| size.div_ceil(*each)))
            }
            Arrangement { leaves, .. } => (0..=usize::MAX, leaves),
        };
        let mut ranks = vec![None; self.layout.config().nodes.len()];
        self.others.iter().enumerate().for_each(|(rank, offer)| ranks[offer.node.0] = Some(rank));
        let has_required = |branch: &&Branch| {
            self.required.iter().all(|offer| branch.nodes.binary_search(&offer.node.0).is_ok())
        };
        let branches = network.branches.iter().filter(|branch| levels.contains(&branch.level));
        let mut branches = Vec::from_iter(branches.filter(has_required).map(|branch| {
            charge(Work::Item, 1 + branch.nodes.len() / 8);
            (branch, Vec::from_iter(branch.nodes.iter().filter_map(|node| ranks[*node])))
        }));
        branches.sort_by_key(|(branch, ranks)| (branch.level, ranks.len()));
        branches.into_iter().find_map(|(branch, mut ranks)| {
            (self.required.len() + ranks.len() >= self.demand.min_nodes as usize).then_some(())?;
            ranks.sort_unstable();
            let leaf = |node: NodePosition| self.layout.leaf_of(node).filter(|_| branch.level > 0);
            let offers = ranks.iter().map(|rank| &self.others[*rank]);
            let chosen = self.fill(&self.by_leaves(offers, size as usize, leaf))?;
            let mut counts = BTreeMap::<_, u32>::new();
            chosen.iter().for_each(|offer| *counts.entry(leaf(offer.node)).or_default() += 1);
            let segment = self.demand.arrangement.segment.filter(|segment| *segment < size);
            let is_sound = most_leaves.is_none_or(|most| counts.len() <= most as usize)
                && match segment {
                    Some(segment) => counts.values().all(|count| count.is_multiple_of(segment)),
                    None => self.demand.arrangement.segment.is_none() || counts.len() == 1,
                };
            is_sound.then_some(chosen)
        })
    }

    /// Orders offers so that `size` nodes lie under few leaves. The leaves of the required nodes come
    /// first, then the fullest, and the last nodes come from the leaf that they fit most tightly.
    fn by_leaves<'b>(
        &self,
        offers: impl Iterator<Item = &'b NodeOffer>,
        size: usize,
        leaf: impl Fn(NodePosition) -> Option<usize>,
    ) -> Vec<&'b NodeOffer> {
        let mut leaves = BTreeMap::<_, (usize, Vec<_>)>::new();
        self.required.iter().for_each(|offer| leaves.entry(leaf(offer.node)).or_default().0 += 1);
        offers.for_each(|offer| leaves.entry(leaf(offer.node)).or_default().1.push(offer));
        let mut leaves = Vec::from_iter(leaves.into_values());
        let segment = self.demand.arrangement.segment.unwrap_or(1).clamp(1, size as u32) as usize;
        for (required, offers) in &mut leaves {
            offers.truncate(offers.len().saturating_sub((*required + offers.len()) % segment));
        }
        leaves.sort_by_key(|(required, offers)| (*required == 0, Reverse(offers.len())));
        let mut left = size.saturating_sub(self.required.len());
        for next in 0..leaves.len() {
            let (required, offers) = &leaves[next];
            if *required == 0 && offers.len() >= left {
                let holding = leaves[next..].partition_point(|(_, offers)| offers.len() >= left);
                leaves[next..next + holding].sort_by_key(|(_, offers)| offers.len());
                break;
            }
            left = left.saturating_sub(offers.len());
        }
        leaves.into_iter().flat_map(|(_, offers)| offers).collect()
    }
}
