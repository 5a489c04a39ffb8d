//! The nodes' power states by position, for the scheduler and for power saving.

use imbl::{OrdMap, OrdSet};
use muster_proto::v1::NodePower;
use muster_proto::v1::node_power::{Phase, Wish};

use super::node_position::NodePosition;
use crate::facts::Facts;

#[derive(Clone, Default, PartialEq)]
pub struct PowerIndex {
    /// A node that has never been powered down, or asked to reboot, is left out.
    states: OrdMap<NodePosition, NodePower>,
    powered_down: OrdSet<NodePosition>,
    unsettled: OrdSet<NodePosition>,
}

impl PowerIndex {
    pub(super) fn new(facts: &Facts) -> Self {
        let mut index = Self::default();
        (0..facts.config().nodes.len()).for_each(|node| index.follow(facts, NodePosition(node)));
        index
    }

    pub(super) fn follow(&mut self, facts: &Facts, node: NodePosition) {
        let known = facts.node(&facts.config().nodes[node.0].name).map(|known| &known.power);
        match known.filter(|power| **power != NodePower::default()) {
            Some(power) => self.states.insert(node, power.clone()),
            None => self.states.remove(&node),
        };
        match self.phase(node) {
            Phase::PoweredDown => self.powered_down.insert(node),
            _ => self.powered_down.remove(&node),
        };
        match known.is_some_and(|power| (power.phase(), power.wish()) != (Phase::On, Wish::None)) {
            true => self.unsettled.insert(node),
            false => self.unsettled.remove(&node),
        };
    }

    /// The nodes that are not on, or that have a wish, in their order.
    pub fn unsettled(&self) -> impl Iterator<Item = NodePosition> {
        self.unsettled.iter().copied()
    }

    pub fn is_empty(&self) -> bool {
        self.states.is_empty()
    }

    pub fn of(&self, node: NodePosition) -> NodePower {
        self.states.get(&node).cloned().unwrap_or_default()
    }

    pub fn phase(&self, node: NodePosition) -> Phase {
        self.states.get(&node).map_or(Phase::On, NodePower::phase)
    }

    /// The nodes in their order, except that those which are powered down come last.
    pub fn awake_first<'a>(
        &'a self,
        nodes: &'a [NodePosition],
    ) -> impl Iterator<Item = &'a NodePosition> {
        let is_any_down = !self.powered_down.is_empty();
        let is_down = move |node: &&NodePosition| is_any_down && self.powered_down.contains(*node);
        let again = if is_any_down { nodes } else { &[] };
        nodes.iter().filter(move |node| !is_down(node)).chain(again.iter().filter(is_down))
    }
}

impl super::IndexedFacts {
    /// Whether a job may be put on a node. One that is on must be `ready`, which its agent decides.
    pub fn takes_jobs(&self, node: NodePosition, ready: impl FnOnce(&str) -> bool) -> bool {
        !self.has_outage(node)
            && match self.power().phase(node) {
                Phase::On => ready(&self.layout().node(node).name),
                Phase::PoweredDown | Phase::PoweringUp => {
                    muster_slurm::power::saving(self.config()).is_some()
                }
                Phase::PoweringDown | Phase::Rebooting => false,
            }
    }

    /// Whether a host is expected to answer. One that is no node always is.
    pub fn is_on(&self, name: &str) -> bool {
        let node = || self.layout().find_node(name);
        self.power().is_empty() || node().is_none_or(|node| self.power().phase(node) == Phase::On)
    }
}
