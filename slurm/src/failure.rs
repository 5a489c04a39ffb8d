//! Tells a first failure from those that follow it: among a step's tasks, and a job's components.

use muster_proto::v1::stop::Cause;
use muster_proto::v1::{FailedTask, Stop};

use crate::syntax::signal;

const SIGPIPE: u32 = 13;

/// The least key is that of the first failure. Within one millisecond, a crash comes before the
/// exits and broken pipes with which its peers react.
pub fn order(task: &FailedTask) -> (i64, bool, u32) {
    (task.time_ms, [0, SIGPIPE, signal::TERM].contains(&task.signal), task.rank)
}

/// Whether a component of a heterogeneous job was stopped because another lost a node.
pub fn follows_lost_component(stop: &Stop) -> bool {
    matches!(stop.cause(), Cause::Cancelled | Cause::Requeued) && !stop.node.is_empty()
}
