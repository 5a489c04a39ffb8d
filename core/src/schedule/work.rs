//! What a plan has cost. It is counted and not timed, so that the same state always gives the same plan.

use std::cell::Cell;

/// About half a second's, on a cluster of any size. A plan that outlasted its slack could not be acted on.
const BUDGET: u64 = 50_000_000;

/// Each with its weight, which `muster-bench readings` checks.
#[derive(Clone, Copy)]
pub(super) enum Chore {
    /// Ruling out a node at a glance, or reading one edge of its claims.
    Glance = 1,
    /// Asking whether a node could ever do, or sorting one time among others.
    Sift = 3,
    /// Fetching a node's claims, which on a large cluster are in no cache.
    Fetch = 12,
    /// Entering a node, a running job or a group of waiting ones.
    Enter = 100,
}

#[derive(Default)]
pub(super) struct Work(Cell<u64>);

impl Work {
    pub fn count(&self, chore: Chore, times: usize) {
        self.0.update(|work| work + chore as u64 * times as u64);
    }

    pub fn is_spent(&self) -> bool {
        self.0.get() > BUDGET
    }
}
