//! Answers `sreport`. The sums are made here, so that no number of jobs is too many for an answer.

use std::ops::ControlFlow;

use muster_core::report;
use muster_core::report::{Backlog, ReservedUse, Supply, Totals};
use muster_core::state::Job;
use muster_core::view::{Steps, Window};
use muster_proto::v1::{Answer, UsageQuery, UsageView};
use muster_slurm::units::Time;
use muster_slurm::usage::{Amounts, CPU, Period, add};

use crate::answer::{Failure, Reading};

impl Reading {
    pub fn usage(&self, query: UsageQuery) -> Result<Answer, Failure> {
        let period =
            Period { since: Time(query.since_ms), until: self.now.min(Time(query.until_ms)) };
        let mut changes = self.history.supplies(period, self.position.index)?;
        let mut backlog = Backlog::new(period, &changes);
        let mut reserved = ReservedUse::default();
        let mut totals = self.totals(period, &mut backlog, &mut reserved)?;
        let mut allocated = Amounts::new();
        totals.values().for_each(|used| add(&mut allocated, used, 1));
        let (planned, excess) = backlog.planned_and_excess();
        let [planned, excess] = [planned, excess].map(|seconds| [(CPU.into(), seconds)].into());
        let Supply { all: reported, mut down, .. } = Supply::over(&changes, period);
        let mut unused = reserved.unused(&changes, period, self.state.directory(), &mut totals);
        add(&mut allocated, &unused.allocated, 1);
        report::take(&mut down, &mut unused.down);
        let planned_down = unused.planned_down;
        let size = changes.pop().map(|(_, supply)| supply.all).unwrap_or_default();
        let sight = self.sight();
        let users = totals.into_iter().filter_map(|(spender, used)| sight.usage(spender, used));
        let users = users.collect();
        let usage =
            UsageView { reported, down, allocated, size, users, planned, excess, planned_down };
        Ok(Answer { usage: Some(usage), ..self.heading() })
    }

    /// Also adds each attempt to `backlog` and `reserved`.
    fn totals(
        &self,
        period: Period,
        backlog: &mut Backlog,
        reserved: &mut ReservedUse,
    ) -> Result<Totals, Failure> {
        let (mut totals, outlook) = (Totals::new(), self.outlook());
        let mut viewer = self.viewer(&outlook);
        let mut count = |job: &Job| {
            if !self.state.has_seen(job) {
                return;
            }
            backlog.count(&self.state, job);
            if job.run().is_some_and(|run| run.started < period.until) {
                let view = viewer.job(job, Steps::None);
                reserved.count(&view, period, self.now);
                report::count(&mut totals, self.state.directory(), &view, period, self.now);
            }
        };
        self.state.jobs(..).try_for_each(|job| crate::pool::proceed().map(|()| count(job)))?;
        self.history.alive_in(Window { since: period.since, until: period.until }, |job| {
            count(&job);
            ControlFlow::Continue(())
        })?;
        Ok(totals)
    }
}
