//! Answers `sreport`. The controller adds up the usage, so that the answer's size does not depend
//! on the number of jobs.

use std::io;
use std::ops::ControlFlow;

use muster_core::facts::Job;
use muster_core::view::report::{
    ClusterCapacity, PlannedTime, ReservationOccurrences, ReservationUsage, UsageTotals,
};
use muster_core::view::{StepSelection, TimeWindow, add_remarks, report};
use muster_proto::v1::{Answer, JobView, UsageQuery, UsageView};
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
        self.each_attempt(period, &mut backlog, |job| {
            if has_remarks && job.end_ms.is_some() {
                add_remarks(job, self.history.remarks_on(JobId(job.id), self.state.remarks())?);
            }
            reserved.count(job, period, self.now);
            occurrences.count(job, period, self.now);
            report::count(&mut totals, self.state.directory(), job, query, period, self.now);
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

    /// Counts each attempt of a period in `backlog`, and passes those that ran to `take`.
    fn each_attempt(
        &self,
        period: Period,
        backlog: &mut PlannedTime,
        mut take: impl FnMut(&mut JobView) -> io::Result<()>,
    ) -> Result<(), RequestError> {
        let soft_state = self.soft_state();
        let mut viewer = self.viewer(&soft_state);
        let mut count = |job: &Job| {
            if !self.state.has_seen(job) {
                return Ok(());
            }
            backlog.count(&self.state, job);
            let has_run = job.run().is_some_and(|run| run.started < period.until);
            if has_run { take(&mut viewer.job(job, StepSelection::None)) } else { Ok(()) }
        };
        self.state.jobs(..).try_for_each(|job| read_pool::proceed().and_then(|()| count(job)))?;
        let mut counted = Ok(());
        self.history.alive_in(TimeWindow { since: period.since, until: period.until }, |job| {
            counted = count(&job);
            if counted.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        counted?;
        Ok(())
    }
}
