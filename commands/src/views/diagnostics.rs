//! The figures that `sdiag` derives from the leader's counts.

use muster_proto::v1::{Diagnostics, JobState, Timing};

/// How many attempts ended in each way.
pub struct EndedCounts {
    pub completed: u64,
    pub cancelled: u64,
    pub preempted: u64,
    pub requeued: u64,
    /// All the others.
    pub failed: u64,
}

impl EndedCounts {
    pub fn of(figures: &Diagnostics) -> Self {
        let ended = |state: JobState| figures.ended.get(&state.into()).copied().unwrap_or(0);
        let [completed, cancelled, preempted, requeued] =
            [JobState::Completed, JobState::Cancelled, JobState::Preempted, JobState::Requeued]
                .map(ended);
        let failed =
            figures.ended.values().sum::<u64>() - completed - cancelled - preempted - requeued;
        Self { completed, cancelled, preempted, requeued, failed }
    }
}

pub fn mean_us(timing: &Timing) -> u64 {
    timing.total_us.checked_div(timing.count).unwrap_or(0)
}

pub fn passes_per_minute(figures: &Diagnostics, now_ms: i64) -> u64 {
    let minutes = ((now_ms - figures.since_ms) / 60_000).max(1).unsigned_abs();
    figures.passes.unwrap_or_default().count / minutes
}
