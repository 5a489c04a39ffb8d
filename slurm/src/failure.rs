//! Orders the failed tasks of a step, on a node and between nodes alike.

use muster_proto::v1::FailedTask;

use crate::syntax::signal;

const SIGPIPE: u32 = 13;

/// The least key is that of the first failure. Within one millisecond, a crash comes before the
/// exits and broken pipes with which its peers react.
pub fn order(task: &FailedTask) -> (i64, bool, u32) {
    (task.time_ms, [0, SIGPIPE, signal::TERM].contains(&task.signal), task.rank)
}
