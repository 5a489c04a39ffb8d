//! The scheduler, which chooses the pending job that starts next, and its nodes.
//!
//! A [`Pass`] starts jobs strictly in order, and runs after every change. A [`Plan`] looks ahead on
//! a snapshot to backfill, to preempt and to forecast starts. Both return events, which the caller
//! applies before asking for more.

mod blocked;
mod budget;
mod calendar;
mod completing;
mod depth;
mod known_turns;
mod order;
mod pass;
mod permit;
mod pick;
mod plan;
mod planner;
#[cfg(feature = "planted-faults")]
pub(crate) mod planted;
mod preempt;
mod standing;
mod start;
mod step;
mod together;

use std::time::Duration;

pub use blocked::{BlockCause, BlockedPartition, blocked};
pub use calendar::SLACK;
pub(crate) use completing::{all_wait_since, waiting_partitions};
pub use known_turns::KnownTurns;
use muster_slurm::units::Time;
pub use order::SchedulingOrder;
pub use pass::{Pass, PassMemory, PassProgress};
pub use permit::{PolicyVeto, StartPermit};
pub use plan::{Forecasts, Plan, TrialPlans};
pub use standing::StandingPlan;
pub use start::has_licenses;
pub(crate) use start::starts_jobs;
pub use step::place_step;
pub use together::crowd_each_other;

const REVIEW_MS: i64 = 10_000;

/// The least time between two plans.
pub const PLAN_REST: Duration = Duration::from_millis(20);

/// The time at which an unchanged queue is next looked at, since age and usage move priorities and
/// limits with no event. Reviews follow the log's clock, so that a replay reviews at the same
/// moments.
pub fn next_review(after: Time) -> Time {
    Time((after.0 / REVIEW_MS + 1) * REVIEW_MS)
}
