//! Counts the work that a plan has done. The work is not timed, so the same state always gives the
//! same plan.

use std::cell::Cell;

/// About half a second of work, on a cluster of any size. A plan that took longer than `SLACK`
/// could not be acted on.
const BUDGET: u64 = 50_000_000;

/// After a plan of this much work, the planner rests for about 50 ms.
const COSTLY: u64 = BUDGET / 100;

/// The kinds of work, each with its weight. `muster-bench readings` checks the weights.
#[derive(Clone, Copy)]
pub(super) enum PlanWork {
    /// Ruling out a node by a cheap test, or reading one edge of its claims.
    Read = 1,
    /// Checking whether a node could ever hold the job, or sorting one time among others.
    Filter = 3,
    /// Fetching a node's claims, which on a large cluster are in no cache.
    Fetch = 12,
    /// Adding a node, a running job or a group of waiting jobs to the plan.
    Enter = 100,
}

#[derive(Default)]
pub(super) struct PlanBudget(Cell<u64>);

impl PlanBudget {
    pub fn count(&self, kind: PlanWork, times: usize) {
        self.0.update(|work| work + kind as u64 * times as u64);
    }

    /// Whether a job would have to wait noticeably for the next plan.
    pub fn is_costly(&self) -> bool {
        self.0.get() > COSTLY
    }

    pub fn is_spent(&self) -> bool {
        self.0.get() > BUDGET
    }
}
