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
}

#[derive(Default)]
struct Unit {
    is_frozen: bool,
    is_given_up: bool,
}

impl Overlap {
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

    /// The leader has given up a node. `is_promised` says which jobs had to be frozen by then.
    pub fn given_up(&mut self, node: &str, is_promised: impl Fn(u64) -> bool) -> Verdict {
        for ((job, attempt, _), units) in self.parts.iter_mut().filter(|(part, _)| part.2 == node) {
            for unit in units.values_mut().filter(|_| is_promised(*job)) {
                require!(NoOverlap, unit.is_frozen, "{job}.{attempt} runs on {node}, given up");
                unit.is_given_up = true;
            }
        }
        Ok(())
    }
}
