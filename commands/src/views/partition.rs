//! The settings of a partition that `sinfo` and `scontrol` show.

use std::collections::BTreeMap;

use muster_proto::v1::{Answer, PartitionConfig, PreemptMode, PreemptType};

use super::node::DisplayedNode;
use super::tres::DisplayedTres;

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

/// `DefCpuPerGPU` and `DefMemPerGPU`, as `JobDefaults` lists them.
pub(crate) fn job_defaults(partition: &PartitionConfig) -> String {
    let defaults = partition.gpu_defaults.unwrap_or_default();
    let all = [("DefCpuPerGPU", defaults.cpus.into()), ("DefMemPerGPU", defaults.memory_mib)];
    let given = all.into_iter().filter(|(_, value): &(_, u64)| *value > 0);
    Vec::from_iter(given.map(|(key, value)| format!("{key}={value}"))).join(",")
}

/// Sums the resources of partitions' nodes.
pub(crate) struct PartitionSizes<'a>(BTreeMap<&'a str, DisplayedNode<'a>>);

impl<'a> PartitionSizes<'a> {
    pub fn new(answer: &'a Answer) -> Self {
        Self(
            DisplayedNode::all(answer).into_iter().map(|node| (&*node.config.name, node)).collect(),
        )
    }

    pub fn of(&self, partition: &PartitionConfig) -> DisplayedTres {
        let members = partition.nodes.iter().filter_map(|name| self.0.get(&**name));
        let tres: DisplayedTres =
            members.map(|node| DisplayedTres { nodes: 1, ..node.configured() }).sum();
        let rule = self.0.values().next().map(|node| node.billing_rule).unwrap_or_default();
        DisplayedTres { billing: tres.cost(partition, rule), ..tres }
    }
}
