//! Decides which of a node's reports of GPU errors are logged.

use std::time::Duration;

use muster_proto::v1::GpuError;
use muster_proto::v1::event::Kind;
use muster_slurm::units::Attempt;
use muster_slurm::xid;

use crate::facts::RecentGpuErrors;
use crate::state::State;

/// A node logs at most `RecentGpuErrors::KEPT` errors in this time.
const PERIOD: Duration = Duration::from_mins(10);
const UUID_BYTES: usize = 96;

/// Programs can raise errors at will, so theirs stop at half the limit. The rest is kept for errors
/// that may tell of a failing GPU.
pub fn gpu_error(state: &State, node: &str, mut error: GpuError) -> Vec<Kind> {
    error.uuid.truncate(error.uuid.floor_char_boundary(UUID_BYTES));
    let most = RecentGpuErrors::KEPT / if xid::is_a_fault(error.xid) { 1 } else { 2 };
    let recent = state.node(node).map(|known| &known.gpu_errors);
    let is_left_out = |recent: &RecentGpuErrors| {
        recent.has(&error) || recent.logged_after(state.now() - PERIOD) >= most
    };
    if state.layout().find_node(node).is_none() || recent.is_some_and(is_left_out) {
        return Vec::new();
    }
    let attempt = error.attempt.filter(|id| may_have_run_on(state, (*id).into(), node));
    let count = error.count.max(1);
    vec![Kind::GpuError(GpuError { node: node.to_owned(), attempt, count, ..error })]
}

/// The nodes of an attempt that has ended are only in the history.
fn may_have_run_on(state: &State, attempt: Attempt, node: &str) -> bool {
    match state.job(attempt.job).filter(|job| job.attempt <= attempt) {
        Some(_) => state.live(attempt.into()).is_some_and(|live| live.place_of(node).is_some()),
        None => state.has_issued(attempt.job),
    }
}
