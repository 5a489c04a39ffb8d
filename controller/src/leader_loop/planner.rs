//! Makes backfill plans off the leader's thread, one at a time, so that none holds up a commit.

use std::marker::PhantomData;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use muster_core::schedule::{PLAN_REST, Plan};
use muster_raft::Runtime;
use tokio::time::Instant;

use crate::leader::state::LeaderState;
use crate::leader::stats::LeaderStats;
use crate::panic_guard::contain;

/// After a plan, the next waits this many times as long as that plan took, up to `LONGEST_REST`.
const REST: u32 = 9;
const LONGEST_REST: Duration = Duration::from_secs(10);

pub struct BackgroundPlanner<R> {
    /// The plan that is being made, and when it was begun.
    working: Option<(Instant, BoxFuture<'static, Option<Plan>>)>,
    rested: Instant,
    runtime: PhantomData<fn() -> R>,
}

impl<R: Runtime> BackgroundPlanner<R> {
    pub fn new() -> Self {
        Self { working: None, rested: Instant::now(), runtime: PhantomData }
    }

    /// Begins a plan if the leader wants one. If it is too soon for that, returns when to call
    /// again.
    pub fn start_if_due(&mut self, leader: &mut LeaderState) -> Option<Instant> {
        (self.working.is_none() && leader.wants_plan()).then_some(())?;
        if Instant::now() < self.rested {
            return Some(self.rested);
        }
        let planning = leader.start_plan();
        let plan = R::blocking(|| contain(planning)).map(|plan| plan.ok()?.ok());
        self.working = Some((Instant::now(), plan.boxed()));
        None
    }

    /// Waits for the plan that is being made. Returns `None` if the planner panicked. The future is
    /// safe to cancel.
    pub async fn finished(&mut self, stats: &LeaderStats) -> Option<Plan> {
        let Some((began, plan)) = &mut self.working else { return std::future::pending().await };
        let plan = plan.await;
        stats.planned(began.elapsed());
        let least = if plan.is_some() { PLAN_REST } else { LONGEST_REST };
        self.rested = Instant::now() + (began.elapsed() * REST).clamp(least, LONGEST_REST);
        self.working = None;
        plan
    }
}
