//! Decides whether a period may be closed.

use muster_proto::v1::event::Kind;
use muster_proto::v1::{BillingPeriod, Refusal};
use muster_slurm::refusal::{Code, refuse_with};

use crate::decide::Decision;
use crate::state::State;

/// The event has no figures. They follow from the log up to its entry.
pub(in crate::decide) fn close(state: &State, period: BillingPeriod) -> Result<Decision, Refusal> {
    let checked = state.closed_periods().check_next(period.into(), state.now());
    checked.map_err(|cause| refuse_with(Code::InvalidTime, cause))?;
    Ok(Decision::done(vec![Kind::PeriodClosed(period)]))
}
