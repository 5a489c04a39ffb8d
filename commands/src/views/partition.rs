//! The settings of a partition that `sinfo` and `scontrol` show.

use muster_proto::v1::{Answer, PartitionConfig, PreemptMode, PreemptType};

/// Fills in each partition's effective `PreemptMode` and `DisableRootJobs`, which it may inherit
/// from the cluster.
pub(crate) fn with_inherited_settings(mut answer: Answer) -> Answer {
    let Some(config) = &mut answer.config else { return answer };
    let kind = config.preempt_type();
    let inherited = config.preempt_mode();
    for partition in &mut config.partitions {
        partition.disables_root_jobs.get_or_insert(config.disables_root_jobs);
        partition.set_preempt_mode(match (kind, partition.preempt_mode(), inherited) {
            (PreemptType::None, ..) => PreemptMode::Off,
            (_, PreemptMode::Cluster, PreemptMode::Cluster) => PreemptMode::Requeue,
            (_, PreemptMode::Cluster, mode) | (_, mode, _) => mode,
        });
    }
    answer
}

pub(crate) fn preempt_mode(partition: &PartitionConfig) -> &'static str {
    partition.preempt_mode().as_str_name().trim_start_matches("PREEMPT_MODE_")
}
