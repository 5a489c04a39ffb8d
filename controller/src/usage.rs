//! Answers `sreport`. The sums are made here, so that no number of jobs is too many for an answer.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use muster_core::report::{self, Amounts, Period, Supply, Totals};
use muster_core::state::Job;
use muster_core::units::Time;
use muster_core::view::{Steps, Window};
use muster_proto::v1::{Answer, UsageQuery, UsageView, UserUsage};

use crate::answer::{Failure, Reading};

impl Reading {
    pub fn usage(&self, query: UsageQuery) -> Result<Answer, Failure> {
        let period =
            Period { since: Time(query.since_ms), until: self.now.min(Time(query.until_ms)) };
        let (totals, mut allocated) = (self.totals(period)?, Amounts::new());
        totals.values().for_each(|used| report::add(&mut allocated, used, 1));
        let mut changes = self.history.supplies(period, self.position.index)?;
        let Supply { all: reported, down } = Supply::over(&changes, period);
        let size = changes.pop().map(|(_, supply)| supply.all).unwrap_or_default();
        let sight = self.sight();
        let seen =
            totals.into_iter().filter(|((account, user), _)| sight.sees_usage(account, user));
        let users = seen.map(|((account, user), used)| UserUsage { account, user, used });
        let usage = UsageView { reported, down, allocated, size, users: users.collect() };
        Ok(Answer { usage: Some(usage), ..self.heading() })
    }

    fn totals(&self, period: Period) -> Result<Totals, Failure> {
        let (mut totals, mut seen, outlook) = (Totals::new(), BTreeSet::new(), self.outlook());
        let mut viewer = self.viewer(&outlook);
        let mut count = |job: &Job| {
            let has_run = job.run().is_some_and(|run| run.started < period.until);
            if has_run && self.state.has_seen(job) && seen.insert(job.attempt) {
                report::count(&mut totals, &viewer.job(job, Steps::None), period, self.now);
            }
        };
        self.state.jobs(..).for_each(|job| count(job));
        self.history.alive_in(Window { since: period.since, until: period.until }, |job| {
            count(&job);
            ControlFlow::Continue(())
        })?;
        Ok(totals)
    }
}
