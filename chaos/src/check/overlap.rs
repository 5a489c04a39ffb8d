//! An attempt whose node was given up for its silence does not run on beside its successor.

use std::collections::BTreeMap;

use muster_proto::v1::UnitId;

use super::{Verdict, require};

/// A job, an attempt and a node.
type Part = (u64, u32, String);

#[derive(Default)]
pub struct Overlap {
    /// The units that have not been told to end, by their step.
    parts: BTreeMap<Part, BTreeMap<Option<u32>, Unit>>,
    /// The timeout of the last lease that reached each node.
    leases: BTreeMap<String, u32>,
    /// Whether the log began in format 1, so that a node may have been cut off before its first lease.
    pub began_without_leases: bool,
}

#[derive(Default)]
struct Unit {
    is_frozen: bool,
    is_given_up: bool,
}

impl Overlap {
    pub fn leased(&mut self, node: &str, timeout_s: u32) {
        self.leases.insert(node.to_owned(), timeout_s);
    }

    /// Returns whether that is a change.
    pub fn frozen(&mut self, node: &str, id: UnitId, is_frozen: bool) -> Verdict<bool> {
        let units = self.parts.entry((id.job, id.attempt, node.to_owned())).or_default();
        let unit = units.entry(id.step).or_default();
        require!(NoOverlap, is_frozen || !unit.is_given_up, "{id:?} thaws on {node}, given up");
        Ok(std::mem::replace(&mut unit.is_frozen, is_frozen) != is_frozen)
    }

    pub fn ended(&mut self, node: &str, id: UnitId) {
        let part = (id.job, id.attempt, node.to_owned());
        self.parts.entry(part).and_modify(|units| _ = units.remove(&id.step));
    }

    /// The leader has given up a node under this `SlurmdTimeout`. `is_promised` says which jobs had to be
    /// frozen by then. None had if the node never heard of the upgrade, or that the timeout was lowered.
    pub fn given_up(
        &mut self,
        node: &str,
        timeout_s: u32,
        is_promised: impl Fn(u64) -> bool,
    ) -> Verdict {
        if self.leases.get(node).map_or(self.began_without_leases, |&held_s| held_s > timeout_s) {
            return Ok(());
        }
        for ((job, attempt, _), units) in self.parts.iter_mut().filter(|(part, _)| part.2 == node) {
            for unit in units.values_mut().filter(|_| is_promised(*job)) {
                require!(NoOverlap, unit.is_frozen, "{job}.{attempt} runs on {node}, given up");
                unit.is_given_up = true;
            }
        }
        Ok(())
    }
}
