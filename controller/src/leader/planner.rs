//! Makes backfill plans off the leader's thread, one at a time, so that none holds up a commit.

use std::marker::PhantomData;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use muster_core::schedule::{PLAN_REST, Plan};
use muster_raft::Runtime;
use tokio::time::Instant;

use super::desk::Desk;
use crate::guard::contain;
use crate::meter::Meter;

/// After a plan, the next waits this many times as long as it took, up to a limit.
const REST: u32 = 9;
const LONGEST_REST: Duration = Duration::from_secs(10);

pub struct Planner<R> {
    /// Since when, and the plan to come.
    working: Option<(Instant, BoxFuture<'static, Option<Plan>>)>,
    rested: Instant,
    runtime: PhantomData<fn() -> R>,
}

impl<R: Runtime> Planner<R> {
    pub fn new() -> Self {
        Self { working: None, rested: Instant::now(), runtime: PhantomData }
    }

    /// Begins a plan if one is wanted. If it is too soon for that, returns when to come back.
    pub fn tend(&mut self, desk: &mut Desk) -> Option<Instant> {
        (self.working.is_none() && desk.wants_plan()).then_some(())?;
        if Instant::now() < self.rested {
            return Some(self.rested);
        }
        let planning = desk.planning();
        let plan = R::blocking(|| contain(planning)).map(|plan| plan.ok()?.ok());
        self.working = Some((Instant::now(), plan.boxed()));
        None
    }

    /// `None` if the planner met a bug. Safe to cancel.
    pub async fn finished(&mut self, meter: &Meter) -> Option<Plan> {
        let Some((began, plan)) = &mut self.working else { return std::future::pending().await };
        let plan = plan.await;
        meter.planned(began.elapsed());
        let least = if plan.is_some() { PLAN_REST } else { LONGEST_REST };
        self.rested = Instant::now() + (began.elapsed() * REST).clamp(least, LONGEST_REST);
        self.working = None;
        plan
    }
}
