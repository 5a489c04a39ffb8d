//! The events that take a node out of service or return it.

use muster_proto::v1::event::Kind;
use muster_proto::v1::{NodeChanged, Outage};
use muster_slurm::limits::NAME_BYTES;

use crate::state::State;

/// Drains a node that has reported a fault, unless the node is drained already.
pub fn drain_for_fault(state: &State, node: &str, mut reason: String) -> Vec<Kind> {
    reason.truncate(reason.floor_char_boundary(NAME_BYTES));
    let before = state.outage(node).cloned().unwrap_or_default();
    let by = String::new();
    let since_ms = state.now().0;
    let outage = Outage { drained: true, unfit: false, reason, by, since_ms, ..before };
    Vec::from_iter((!before.drained || before.unfit).then(|| node_changed(node, Some(outage))))
}

pub(super) fn node_changed(node: &str, outage: Option<Outage>) -> Kind {
    Kind::NodeChanged(NodeChanged { node: node.to_owned(), outage })
}
