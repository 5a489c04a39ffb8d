//! Answers `sreport`. The controller adds up the usage, so that the answer's size does not depend
//! on the number of jobs.

use std::ops::ControlFlow;

use muster_core::facts::Job;
use muster_core::view::report::{ClusterCapacity, PlannedTime, ReservationUsage, UsageTotals};
use muster_core::view::{StepSelection, TimeWindow, report};
use muster_proto::v1::{Answer, UsageQuery, UsageView};
use muster_slurm::units::Time;
use muster_slurm::usage::{Amounts, CPU, Period, add};

use super::context::QueryContext;
use crate::error::RequestError;
use crate::limiter::read_pool;

impl QueryContext {
    pub fn usage(&self, query: UsageQuery) -> Result<Answer, RequestError> {
        let period =
            Period { since: Time(query.since_ms), until: self.now.min(Time(query.until_ms)) };
        let mut changes = self.history.capacities(period, self.position.index)?;
        let mut backlog = PlannedTime::new(period, &changes);
        let mut reserved = ReservationUsage::default();
        let mut totals = self.totals(period, &mut backlog, &mut reserved)?;
        let mut allocated = Amounts::new();
        totals.values().for_each(|used| add(&mut allocated, used, 1));
        let (planned, excess) = backlog.planned_and_excess();
        let [planned, excess] = [planned, excess].map(|seconds| [(CPU.into(), seconds)].into());
        let ClusterCapacity { all: reported, mut down, .. } =
            ClusterCapacity::over(&changes, period);
        let mut unused = reserved.unused(&changes, period, self.state.directory(), &mut totals);
        add(&mut allocated, &unused.allocated, 1);
        report::take(&mut down, &mut unused.down);
        let planned_down = unused.planned_down;
        let size = changes.pop().map(|(_, capacity)| capacity.all).unwrap_or_default();
        let privacy = self.privacy();
        let users = totals.into_iter().filter_map(|(spender, used)| privacy.usage(spender, used));
        let users = users.collect();
        let usage =
            UsageView { reported, down, allocated, size, users, planned, excess, planned_down };
        Ok(Answer { usage: Some(usage), ..self.heading() })
    }

    /// Adds up the usage in a period, and also counts each attempt in `backlog` and `reserved`.
    fn totals(
        &self,
        period: Period,
        backlog: &mut PlannedTime,
        reserved: &mut ReservationUsage,
    ) -> Result<UsageTotals, RequestError> {
        let mut totals = UsageTotals::new();
        let soft_state = self.soft_state();
        let mut viewer = self.viewer(&soft_state);
        let mut count = |job: &Job| {
            if !self.state.has_seen(job) {
                return;
            }
            backlog.count(&self.state, job);
            if job.run().is_some_and(|run| run.started < period.until) {
                let view = viewer.job(job, StepSelection::None);
                reserved.count(&view, period, self.now);
                report::count(&mut totals, self.state.directory(), &view, period, self.now);
            }
        };
        self.state.jobs(..).try_for_each(|job| read_pool::proceed().map(|()| count(job)))?;
        self.history.alive_in(TimeWindow { since: period.since, until: period.until }, |job| {
            count(&job);
            ControlFlow::Continue(())
        })?;
        Ok(totals)
    }
}
