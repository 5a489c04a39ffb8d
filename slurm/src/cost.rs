//! Counts the work that the current thread does, so that work can be paged and checked without a
//! clock.
//!
//! Code that loops over an input calls [`charge`], and a [`CostGauge`] reads the total since its
//! start. The same input always has the same cost.

use std::cell::Cell;

/// An amount of counted work. One unit takes about 10 ns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost(pub u64);

/// The leader's budget for each of: one page of a command, one round's inputs, and one round's
/// scheduling.
pub const SLICE: Cost = Cost(500_000);

/// The kinds of work that grow with an input, each with its cost.
#[derive(Clone, Copy)]
pub enum Work {
    /// Passing over an array's index, a rank, or eight bytes.
    Item = 1,
    /// Trying a node for a job, or reading an index's entry.
    Glance = 5,
    /// Parsing or looking up a name, an id or a condition.
    Name = 20,
    /// Changing an index's entry, or working out a group's priority.
    Entry = 50,
    /// Deciding or applying an event, or filing a job.
    Job = 200,
}

thread_local!(static SPENT: Cell<u64> = const { Cell::new(0) });

pub fn charge(work: Work, times: usize) {
    SPENT.set(SPENT.get() + work as u64 * times as u64);
}

/// Measures the cost that this thread has been charged since [`start`](Self::start).
#[derive(Clone, Copy)]
pub struct CostGauge(u64);

impl CostGauge {
    pub fn start() -> Self {
        Self(SPENT.get())
    }

    pub fn read(self) -> Cost {
        Cost(SPENT.get() - self.0)
    }
}

impl std::ops::Add for Cost {
    type Output = Self;

    fn add(self, more: Self) -> Self {
        Self(self.0 + more.0)
    }
}
