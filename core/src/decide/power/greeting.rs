//! Decides whether a node's greeting shows that it has powered up or rebooted.

use muster_proto::v1::event::Kind;
use muster_proto::v1::node_power::{Phase, Wish};
use muster_proto::v1::reboot_terms::NextState;
use muster_proto::v1::{Hello, NodePower, NodesPowered, Outage};

use super::wishes::power_of;
use crate::decide::outage::node_changed;
use crate::state::State;

/// An agent that was there before its node was powered down proves nothing, since the node may be
/// about to go. A reboot is over only with a new incarnation.
pub(in crate::decide) fn on_greeting(
    state: &State,
    node: &str,
    hello: &Hello,
    is_new_incarnation: bool,
) -> Vec<Kind> {
    let before = power_of(state, node);
    let outage = match before.phase() {
        Phase::PoweredDown | Phase::PoweringUp if is_new_incarnation || hello.is_first => None,
        Phase::Rebooting if is_new_incarnation => Some(after_reboot(state, node, &before)),
        _ => return Vec::new(),
    };
    let wish = if before.wish() == Wish::PowerUp { Wish::None } else { before.wish() };
    let power = NodePower { since_ms: state.now().0, wish: wish.into(), ..NodePower::default() };
    let powered = Kind::NodesPowered(NodesPowered { nodes: vec![node.into()], power: Some(power) });
    [powered].into_iter().chain(outage.map(|outage| node_changed(node, outage))).collect()
}

fn after_reboot(state: &State, node: &str, power: &NodePower) -> Option<Outage> {
    let terms = power.reboot.clone().unwrap_or_default();
    let outage = state.outage(node)?.clone();
    match terms.next_state() {
        NextState::Resume => None,
        NextState::Down => {
            Some(Outage { reason: format!("{} : reboot complete", outage.reason), ..outage })
        }
        NextState::Keep => {
            outage.drained.then_some(Outage { down: false, reason: terms.reason, ..outage })
        }
    }
}
