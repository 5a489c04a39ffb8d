//! The audit's record of closed periods, and of what each user has used by its own count.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use muster_proto::v1::{Allocation, BillingPeriod, JobSpec, User};

use super::job::LoggedSize;
use super::model::LogModel;
use crate::check::{RuleResult, require};

/// CPU seconds, by an account and a user who is in it or below it. No figure is 0.
pub type CpuSeconds = BTreeMap<(String, String), i64>;

pub struct LoggedPeriod {
    pub period: BillingPeriod,
    /// The entry that closed it.
    pub index: u64,
    /// As of the end of that entry.
    pub used: CpuSeconds,
}

/// An attempt that has started, at one size. A running one ends at the time of the last batch.
struct Run<'a> {
    owner: &'a User,
    spec: &'a JobSpec,
    allocation: &'a Allocation,
    lasted_ms: Range<i64>,
    paused_ms: i64,
}

impl Run<'_> {
    /// Paused time is spread evenly over the run.
    fn cpu_seconds(&self, period: BillingPeriod) -> i64 {
        let (start, end) = (self.lasted_ms.start / 1000, self.lasted_ms.end / 1000);
        let elapsed = ((self.lasted_ms.end - self.paused_ms) / 1000 - start).max(0);
        let ran_by = |time_ms: i64| {
            (elapsed * ((time_ms / 1000).clamp(start, end) - start)).checked_div(end - start)
        };
        let seconds = ran_by(period.end_ms).zip(ran_by(period.start_ms)).map_or(0, |(a, b)| a - b);
        seconds * self.allocation.shares.iter().map(|share| share.cpus.len() as i64).sum::<i64>()
    }
}

impl LogModel {
    pub(super) fn close_period(&mut self, period: BillingPeriod) -> RuleResult {
        let follows = self.periods.last().is_none_or(|last| last.period.end_ms == period.start_ms);
        let has_ended = period.start_ms < period.end_ms && period.end_ms <= self.time_ms;
        require!(Statements, follows && has_ended, "{period:?} is closed at {}", self.time_ms);
        self.periods.push(LoggedPeriod { period, index: self.index, used: CpuSeconds::new() });
        Ok(())
    }

    /// Call this at the end of each batch.
    pub(super) fn fix_closed_periods(&mut self) {
        let first = self.periods.partition_point(|closed| closed.index < self.index);
        for number in first..self.periods.len() {
            self.periods[number].used = self.cpu_seconds(self.periods[number].period);
        }
    }

    /// What was used in a period, by all that the log has so far.
    pub fn cpu_seconds(&self, period: BillingPeriod) -> CpuSeconds {
        let mut used = CpuSeconds::new();
        for run in self.runs() {
            let association = self.accounts.associations.get(&run.spec.association);
            let user =
                association.map(|it| &it.user).filter(|it| !["", "root"].contains(&it.as_str()));
            let above = self.accounts.lineage(run.spec.association).map(|it| &*it.account);
            for account in BTreeSet::from_iter(above.chain([&*run.spec.account, "root"])) {
                let key = (account.to_owned(), user.unwrap_or(&run.owner.name).clone());
                *used.entry(key).or_default() += run.cpu_seconds(period);
            }
        }
        used.retain(|_, seconds| *seconds != 0);
        used
    }

    fn runs(&self) -> impl Iterator<Item = Run<'_>> {
        let attempts =
            self.jobs.values().flat_map(|job| job.attempts.iter().map(move |it| (job, it)));
        let own =
            attempts.filter(|(_, attempt)| !attempt.is_credited).flat_map(|(job, attempt)| {
                let end_ms = attempt.end.as_ref().map_or(self.time_ms, |end| end.end_ms);
                attempt.sizes(end_ms).into_iter().map(
                    |LoggedSize { allocation, lasted_ms, paused_ms }| Run {
                        owner: &job.owner,
                        spec: &job.spec,
                        allocation,
                        lasted_ms,
                        paused_ms,
                    },
                )
            });
        own.chain(self.imported.iter().filter_map(|job| {
            Some(Run {
                owner: job.owner.as_ref()?,
                spec: job.spec.as_ref()?,
                allocation: job.allocation.as_ref()?,
                lasted_ms: job.start_ms?..job.end_ms,
                paused_ms: job.suspended_ms as i64,
            })
        }))
    }
}
