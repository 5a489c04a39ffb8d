//! Checks the priority that the scheduler logged with a start.

use std::time::Duration;

use super::recent::{MEMORY, RecentStates};
use super::start::Start;
use crate::fairness::exception::Cause;
use crate::index::priority_weights;
use crate::policy::priority::{Priorities, shown};
use crate::state::State;

/// The logged figure must be within those that the job had in the last seconds. `due` is the present one.
/// If that is from older fair shares, the figures may differ by all that fair share can give.
pub fn false_priority(
    state: &State,
    start: &Start,
    (due, has_present_shares): (i64, bool),
    recent: &RecentStates,
) -> Option<Cause> {
    let logged = start.logged_priority.filter(|_| start.job.spec.component.is_none())?;
    let weights = priority_weights(state.config()).unwrap_or_default();
    // A figure may join the present age with an earlier fair share.
    let full_age = Duration::from_mins(weights.max_age_minutes.into()).max(MEMORY);
    let for_age = (u64::from(weights.age) * MEMORY.as_secs()).div_ceil(full_age.as_secs());
    let is_exact = has_present_shares && !recent.has_gaps(state.now(), MEMORY);
    let leeway = for_age.cast_signed() + if is_exact { 0 } else { weights.fair_share.into() };
    let earlier = recent.moments(state.now(), MEMORY).filter_map(|moment| {
        Some(start.turn(&moment, &Priorities::new(moment.now()))?.turn.score.0)
    });
    let (mut least, mut most) = (due, due);
    let is_true = [due].into_iter().chain(earlier).any(|score| {
        (least, most) = (least.min(score), most.max(score));
        (shown(least - leeway)..=shown(most + leeway)).contains(&logged)
    });
    (!is_true).then(|| Cause::FalsePriority { logged, due: shown(due) })
}
