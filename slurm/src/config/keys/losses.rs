//! Explanations that several tables share for settings that are not built.

use muster_proto::v1::PreemptType;

use crate::config::table::unbuilt::FinalSettings;

pub const BINDING: &str = "tasks are not bound within their job's CPUs";
pub const GPU_DEFAULTS: &str = "a job's CPUs and memory do not follow from its GPUs";
pub const LEAST_LOADED: &str = "jobs would be packed onto nodes, not spread over the least loaded";
pub const OVER_TIME: &str = "jobs end at their time limit";
pub const POWER: &str = "nodes are never powered up or down";
pub const SUSPENSION: &str = "no job would be suspended to make room for another";
pub const TOPOLOGY: &str = "nodes are chosen without regard to the network";
pub const WHOLE_SOCKETS: &str = "jobs get whole cores, not whole sockets";

pub fn never_preempts(settings: FinalSettings, _: &str) -> bool {
    settings.config.preempt_type() == PreemptType::None
}
