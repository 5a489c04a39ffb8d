//! Notes when a node comes back from repair, since what failed on it earlier no longer counts against it.

use muster_proto::v1::{NodeChanged, Outage};

use crate::facts::Facts;

impl Facts {
    /// Call this before the change is applied. A node was in repair if a person had taken it out of service,
    /// or if it was out of service as a suspect. A node that only crashed and came back keeps its record.
    pub(super) fn note_repair(&mut self, NodeChanged { node, outage }: &NodeChanged) {
        let returns_if_heard = self.config.return_to_service;
        let awaits_a_person =
            |it: &Outage| it.drained && !it.unfit || it.down && !(it.silent && returns_if_heard);
        let was_in_repair = self.outage(node).is_some_and(|old| {
            awaits_a_person(old) && (!old.by.is_empty() || self.suspects.contains(node))
        });
        if was_in_repair && !outage.as_ref().is_some_and(awaits_a_person) {
            self.nodes.entry(node.clone()).or_default().repaired = Some(self.now);
            self.suspects.remove(node);
        }
    }
}
