//! Folds the update of one partition.

use std::sync::Arc;

use muster_proto::v1::PartitionConfig;

use super::fields::{Result, need};
use crate::facts::Facts;
use crate::facts::change::FactsChange;

impl Facts {
    pub(super) fn update_partition(&mut self, new: &PartitionConfig) -> Result<FactsChange> {
        let partitions = &mut Arc::make_mut(&mut self.config).partitions;
        let index = need(partitions.iter().position(|old| old.name == new.name), "partition")?;
        partitions.iter_mut().for_each(|other| other.is_default &= !new.is_default);
        let old = std::mem::replace(&mut partitions[index], new.clone());
        let limits = |it: &PartitionConfig| (it.min_nodes, it.max_nodes, it.max_time_minutes);
        let has_new_limits = limits(&old) != limits(new);
        Ok(if indexed_settings(old) != indexed_settings(new.clone()) {
            FactsChange::Rules
        } else if has_new_limits {
            FactsChange::PartitionLimits(index)
        } else {
            FactsChange::PartitionPolicy
        })
    }
}

/// Clears the size limits, and the settings that are read only when a job is submitted, ordered,
/// started or preempted.
fn indexed_settings(partition: PartitionConfig) -> PartitionConfig {
    PartitionConfig {
        min_nodes: 0,
        max_nodes: None,
        max_time_minutes: 0,
        is_default: false,
        state: 0,
        hidden: false,
        priority_tier: 0,
        priority_factor: 0,
        preempt_mode: 0,
        grace_s: 0,
        over_time_minutes: None,
        idle_gpu_warn_s: 0,
        idle_gpu_cancel_s: 0,
        root_only: false,
        requires_reservation: false,
        disables_root_jobs: None,
        allow_accounts: Vec::new(),
        deny_accounts: Vec::new(),
        allow_groups: Vec::new(),
        allow_qos: Vec::new(),
        deny_qos: Vec::new(),
        ..partition
    }
}
