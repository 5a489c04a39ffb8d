//! Collects changes of nodes' power states into few events.

use muster_proto::v1::event::Kind;
use muster_proto::v1::{NodePower, NodesPowered};

/// Nodes that get the same state share an event.
#[derive(Default)]
pub(super) struct PowerChanges(Vec<NodesPowered>);

/// How many of the latest events a node may join. One step gives its nodes few different states.
const OPEN_EVENTS: usize = 16;

impl PowerChanges {
    pub fn set(&mut self, node: &str, power: NodePower) {
        let power = Some(power);
        match self.0.iter_mut().rev().take(OPEN_EVENTS).find(|event| event.power == power) {
            Some(event) => event.nodes.push(node.to_owned()),
            None => self.0.push(NodesPowered { nodes: vec![node.to_owned()], power }),
        }
    }

    pub fn into_events(self) -> impl Iterator<Item = Kind> {
        self.0.into_iter().map(Kind::NodesPowered)
    }
}
