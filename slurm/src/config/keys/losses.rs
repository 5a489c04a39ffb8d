//! Explanations that several tables share for settings that are not built.

use muster_proto::v1::PreemptType;

use crate::config::table::unbuilt::FinalSettings;

pub const LEAST_LOADED: &str = "jobs would be packed onto nodes, not spread over the least loaded";
pub const SUSPENSION: &str = "no job would be suspended to make room for another";
pub const TOPOLOGY: &str = "the cluster has one topology, in topology.conf";

pub fn never_preempts(settings: FinalSettings, _: &str) -> bool {
    settings.config.preempt_type() == PreemptType::None
}
