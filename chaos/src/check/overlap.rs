//! Checks that an attempt on a node that was marked down for silence does not run beside the requeued
//! attempt.

use std::collections::BTreeMap;

use muster_proto::v1::UnitId;

use super::{RuleResult, require};

/// A job, an attempt and a node.
type AttemptOnNode = (u64, u32, String);

#[derive(Default)]
pub struct OverlapChecker {
    /// The units that have not been told to end, by their step.
    parts: BTreeMap<AttemptOnNode, BTreeMap<Option<u32>, FreezeState>>,
    /// The timeout of the last lease that reached each node.
    leases: BTreeMap<String, u32>,
    /// Whether the log began in format 1, so that a node may have been cut off before its first lease.
    pub began_without_leases: bool,
}

#[derive(Default)]
struct FreezeState {
    is_frozen: bool,
    is_given_up: bool,
}

impl OverlapChecker {
    pub fn leased(&mut self, node: &str, timeout_s: u32) {
        self.leases.insert(node.to_owned(), timeout_s);
    }

    /// Records whether a unit is frozen, and returns whether that has changed.
    pub fn frozen(&mut self, node: &str, id: UnitId, is_frozen: bool) -> RuleResult<bool> {
        let units = self.parts.entry((id.job, id.attempt, node.to_owned())).or_default();
        let unit = units.entry(id.step).or_default();
        require!(NoOverlap, is_frozen || !unit.is_given_up, "{id:?} thaws on {node}, given up");
        Ok(std::mem::replace(&mut unit.is_frozen, is_frozen) != is_frozen)
    }

    pub fn ended(&mut self, node: &str, id: UnitId) {
        let part = (id.job, id.attempt, node.to_owned());
        self.parts.entry(part).and_modify(|units| _ = units.remove(&id.step));
    }

    /// Checks a node that the leader has marked down under this `SlurmdTimeout`. `is_promised` says
    /// which jobs must be frozen by now. No job must be if the node never heard of the upgrade, or that
    /// the timeout was lowered.
    pub fn given_up(
        &mut self,
        node: &str,
        timeout_s: u32,
        is_promised: impl Fn(u64) -> bool,
    ) -> RuleResult {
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
