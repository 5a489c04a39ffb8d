//! Answers `sreport`. The controller adds up the usage, so that the answer's size does not depend
//! on the number of jobs.

use std::ops::ControlFlow;

use muster_core::facts::Job;
use muster_core::view::report::{
    ClusterCapacity, PlannedTime, ReservationOccurrences, ReservationUsage, UsageTotals,
};
use muster_core::view::{StepSelection, TimeWindow, add_remarks, report};
use muster_proto::v1::{Answer, UsageQuery, UsageView};
use muster_slurm::shrink;
use muster_slurm::units::{JobId, Time};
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
        let mut occurrences = ReservationOccurrences::new(&changes, period);
        let mut totals = UsageTotals::new();
        let has_remarks = query.by_wckey && self.state.remarks() > 0;
        let soft_state = self.soft_state();
        let mut viewer = self.viewer(&soft_state);
        self.each_alive(period, |job| {
            backlog.count(&self.state, job);
            if job.run().is_none_or(|run| run.started >= period.until) {
                return Ok(());
            }
            let job = &mut viewer.job(job, StepSelection::None);
            if has_remarks && job.end_ms.is_some() {
                add_remarks(job, self.history.remarks_on(JobId(job.id), self.state.remarks())?);
            }
            for record in shrink::records(job) {
                reserved.count(&record, period, self.now);
                occurrences.count(&record, period, self.now);
                report::count(
                    &mut totals,
                    self.state.directory(),
                    &record,
                    query,
                    period,
                    self.now,
                );
            }
            Ok(())
        })?;
        let mut allocated = Amounts::new();
        totals.values().for_each(|used| add(&mut allocated, used, 1));
        let (planned, excess) = backlog.planned_and_excess();
        let [planned, excess] = [planned, excess].map(|seconds| [(CPU.into(), seconds)].into());
        let ClusterCapacity { all: reported, mut down, powered_down: mut planned_down, .. } =
            ClusterCapacity::over(&changes, period);
        let mut unused = reserved.unused(&changes, period, self.state.directory(), &mut totals);
        add(&mut allocated, &unused.allocated, 1);
        report::take(&mut down, &mut unused.down);
        add(&mut planned_down, &unused.planned_down, 1);
        let size = changes.pop().map(|(_, capacity)| capacity.all).unwrap_or_default();
        let privacy = self.privacy();
        let users = totals.into_iter().filter_map(|(spender, used)| privacy.usage(spender, used));
        let users = users.collect();
        let reservations =
            if privacy.sees_every_reservation() { occurrences.into_uses() } else { Vec::new() };
        let usage = UsageView {
            reported,
            down,
            allocated,
            size,
            users,
            planned,
            excess,
            planned_down,
            reservations,
            has_closed_time: !self.state.closed_periods().overlapping(period).is_empty(),
        };
        Ok(Answer { usage: Some(usage), ..self.heading() })
    }

    /// Visits the live attempts, and those that have ended and were alive in a period.
    pub(super) fn each_alive(
        &self,
        period: Period,
        mut visit: impl FnMut(&Job) -> Result<(), RequestError>,
    ) -> Result<(), RequestError> {
        for job in self.state.jobs(..) {
            read_pool::proceed()?;
            visit(job)?;
        }
        let mut visited = Ok(());
        self.history.alive_in(TimeWindow { since: period.since, until: period.until }, |job| {
            if self.state.has_seen(&job) {
                visited = visit(&job);
            }
            if visited.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        visited
    }
}
