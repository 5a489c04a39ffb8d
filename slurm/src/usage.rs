//! Amounts of resources over a period, as `sreport` counts them.

use std::collections::BTreeMap;

use muster_proto::v1::{BillingPeriod, TaskPeaks};

use crate::units::Time;

pub const CPU: &str = "cpu";
/// In mebibytes.
pub const MEMORY: &str = "mem";
pub const NODE: &str = "node";
/// In millionths.
pub const BILLING: &str = "billing";
pub const GPU: &str = "gres/gpu";
/// A count of attempts, which is not multiplied by seconds.
pub const JOBS: &str = "jobs";

/// Whether goodput is counted for a resource: CPUs, GPUs, or the GPUs of one model.
pub fn has_goodput(tres: &str) -> bool {
    tres == CPU || tres.split(':').next() == Some(GPU)
}

/// Amounts by the name of the resource: those above, `gres/NAME[:TYPE]` and `license/NAME`.
pub type Amounts = BTreeMap<String, u64>;

/// The period from `since` up to `until`. Times count in whole seconds, as `sacct` shows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Period {
    pub since: Time,
    pub until: Time,
}

impl Period {
    /// The part that is also in `other`. If there is none, it does not end after it begins.
    pub fn within(self, other: Self) -> Self {
        Self { since: self.since.max(other.since), until: self.until.min(other.until) }
    }

    /// Says why this cannot be the period of a statement, if it cannot.
    pub fn check(self) -> Result<(), &'static str> {
        match (self.since.0, self.until.0) {
            (..0, _) => Err("a period cannot begin before 1970"),
            (since, until) if until <= since => Err("a period must end after it begins"),
            (since, until) if since % 1000 + until % 1000 > 0 => {
                Err("a period begins and ends at whole seconds")
            }
            _ => Ok(()),
        }
    }
}

impl From<BillingPeriod> for Period {
    fn from(period: BillingPeriod) -> Self {
        Self { since: Time(period.start_ms), until: Time(period.end_ms) }
    }
}

impl From<Period> for BillingPeriod {
    fn from(period: Period) -> Self {
        Self { start_ms: period.since.0, end_ms: period.until.0 }
    }
}

pub fn add(total: &mut Amounts, amounts: &Amounts, times: u64) {
    for (name, amount) in amounts {
        let sum = total.entry(name.clone()).or_default();
        *sum = sum.saturating_add(amount.saturating_mul(times));
    }
}

/// Combines a figure of two nodes' tasks. It is unknown unless both nodes measured it.
pub fn add_peaks(sum: Option<TaskPeaks>, more: Option<TaskPeaks>) -> Option<TaskPeaks> {
    let (sum, more) = sum.zip(more)?;
    Some(TaskPeaks {
        total_bytes: sum.total_bytes.saturating_add(more.total_bytes),
        tasks: sum.tasks.saturating_add(more.tasks),
        ..if more.max_bytes > sum.max_bytes { more } else { sum }
    })
}
