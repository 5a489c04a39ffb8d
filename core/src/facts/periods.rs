//! The periods that have been closed. Each begins where the one before it ends.

use std::ops::Range;
use std::sync::Arc;

use muster_proto::v1::BillingPeriod;
use muster_slurm::limits::CLOSED_PERIODS;
use muster_slurm::units::Time;
use muster_slurm::usage::Period;
use serde::{Deserialize, Serialize};

use super::{ApplyError, Facts};

/// Periods are numbered from 0, in the order of their times, which is also that of their closing.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ClosedPeriods(Arc<Vec<(Time, Time)>>);

impl ClosedPeriods {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Panics unless `number` is below the count.
    pub fn period(&self, number: usize) -> Period {
        let (since, until) = self.0[number];
        Period { since, until }
    }

    /// All the time that is closed.
    pub fn span(&self) -> Option<Period> {
        Some(Period { since: self.0.first()?.0, until: self.0.last()?.1 })
    }

    /// The numbers of the periods that share time with `span`.
    pub fn overlapping(&self, span: Period) -> Range<usize> {
        self.0.partition_point(|(_, until)| *until <= span.since)
            ..self.0.partition_point(|(since, _)| *since < span.until)
    }

    /// The start of the period, closed or open, that has the last moment before `end`.
    pub fn start_before(&self, end: Time) -> Time {
        let begun = &self.0[..self.0.partition_point(|(since, _)| *since < end)];
        begun.last().map_or(Time(0), |&(since, until)| if until < end { until } else { since })
    }

    /// Whether an attempt from `start` to `end` counts in a closed period.
    pub fn cover(&self, start: Time, end: Time) -> bool {
        self.span().is_some_and(|span| start < span.until && span.since <= end)
    }

    /// Says why `new` cannot be the next period to close, if it cannot.
    pub fn check_next(&self, new: Period, now: Time) -> Result<(), &'static str> {
        let next = self.span().map_or(new.since, |span| span.until);
        let faults = [
            (new.since < next, "it begins before the last closed period ends"),
            (new.since > next, "it leaves a gap after the last closed period"),
            (new.until > now, "it has not ended"),
            (self.count() >= CLOSED_PERIODS, "the log has as many closed periods as it can hold"),
        ];
        new.check()?;
        faults.iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, cause)| Err(cause))
    }

    pub fn close(&mut self, new: Period, now: Time) -> Result<(), &'static str> {
        self.check_next(new, now)?;
        Arc::make_mut(&mut self.0).push((new.since, new.until));
        Ok(())
    }
}

impl Facts {
    pub fn closed_periods(&self) -> &ClosedPeriods {
        &self.closed_periods
    }

    pub(super) fn close_period(&mut self, period: BillingPeriod) -> Result<(), ApplyError> {
        self.closed_periods.close(period.into(), self.now).map_err(ApplyError::Unclosable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn period(since_s: i64, until_s: i64) -> Period {
        Period { since: Time(since_s * 1000), until: Time(until_s * 1000) }
    }

    #[test]
    fn a_period_closes_once_after_its_end_and_next_to_the_last() {
        let now = Time(100_000);
        let mut closed = ClosedPeriods::default();
        closed.close(period(10, 20), now).unwrap();
        let split = Period { until: Time(30_500), ..period(20, 30) };
        for (bad, cause) in [
            (period(10, 20), "begins before"),
            (period(0, 10), "begins before"),
            (period(19, 30), "begins before"),
            (period(21, 30), "gap"),
            (period(20, 20), "must end after"),
            (period(20, 101), "has not ended"),
            (split, "whole seconds"),
        ] {
            assert!(closed.close(bad, now).unwrap_err().contains(cause), "{bad:?}");
        }
        closed.close(period(20, 100), now).unwrap();
        let overlapping = |since, until| closed.overlapping(period(since, until));
        assert_eq!(
            [overlapping(0, 10), overlapping(0, 20), overlapping(19, 21)],
            [0..0, 0..1, 0..2]
        );
        assert!(overlapping(100, 200).is_empty());
        let starts = [10, 15, 20, 100, 101].map(|end| closed.start_before(Time(end * 1000)).0);
        assert_eq!(starts, [0, 10_000, 10_000, 20_000, 100_000]);
    }
}
