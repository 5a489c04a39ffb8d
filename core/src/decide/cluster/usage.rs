//! Decides when usage decays, and when `PriorityUsageResetPeriod` clears it.

use std::collections::BTreeMap;

use muster_proto::v1::event::Kind;
use muster_proto::v1::usage_reset::Period;
use muster_proto::v1::{Config, FairShareSample, UsageDecayed};
use muster_slurm::tres::BILLION;
use muster_slurm::units::{Minutes, Time};
use muster_slurm::usage_period;

use crate::index::priority_flags;
use crate::policy::decay::remainder;
use crate::policy::priority::Priorities;
use crate::state::State;

/// One event each period decays all usage, by the time that has really passed. A reset is a decay
/// to nothing.
pub(in crate::decide) fn decay(state: &State) -> Option<UsageDecayed> {
    let now = state.now();
    state.next_decay().filter(|due| *due <= now)?;
    let last = state.meters().last_decay()?;
    let is_reset = usage_period::next_start(state.config(), last).is_some_and(|due| due <= now);
    let factor_billionths = match state.config().priorities.unwrap_or_default().half_life_minutes {
        _ if is_reset => 0,
        0 => BILLION as u64,
        half_life => remainder(now.since(last), Minutes(half_life).horizon()),
    };
    Some(UsageDecayed { factor_billionths, fair_shares: samples(state) })
}

/// The reset that follows a file with `PriorityUsageResetPeriod=NOW`.
pub(super) fn reset_for(state: &State, new: &Config) -> Option<Kind> {
    new.usage_reset.as_ref().filter(|reset| reset.period() == Period::Now)?;
    Some(Kind::UsageDecayed(UsageDecayed { factor_billionths: 0, fair_shares: samples(state) }))
}

fn samples(state: &State) -> Vec<FairShareSample> {
    if !priority_flags(state.config()).incr_only {
        return Vec::new();
    }
    let mut oldest = BTreeMap::<u32, Time>::new();
    let groups = state.layout().partitions().iter().flat_map(|it| state.queue(it).groups());
    for first in groups.filter_map(|(_, ranks)| state.job(ranks.get_min()?.job)) {
        let known = oldest.entry(first.spec.association).or_insert(first.submitted);
        *known = first.submitted.min(*known);
    }
    let priorities = Priorities::new(state.now());
    let sample = |(association, oldest): (u32, Time)| FairShareSample {
        association,
        factor_billionths: priorities.fair_share(state, association),
        oldest_ms: oldest.0,
    };
    oldest.into_iter().map(sample).collect()
}
