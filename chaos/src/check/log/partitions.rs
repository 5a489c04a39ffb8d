//! Checks a partition's restrictions and defaults, and which users may share a node.

use muster_proto::v1::{Allocation, JobSpec, PartitionConfig};

use super::job::LoggedJob;
use super::model::LogModel;
use crate::check::{RuleResult, require};

impl LogModel {
    fn partition(&self, allocation: &Allocation) -> Option<&PartitionConfig> {
        self.config.partitions.iter().find(|it| it.name == allocation.partition)
    }

    fn excludes_others(&self, logged_job: &LoggedJob, allocation: &Allocation) -> bool {
        logged_job.spec.resources.as_ref().is_some_and(|asked| asked.exclusive_user)
            || self.partition(allocation).is_some_and(|it| it.exclusive_user)
    }

    fn bars(&self, partition: &PartitionConfig, logged_job: &LoggedJob) -> bool {
        let bars_root = partition.disables_root_jobs.unwrap_or(self.config.disables_root_jobs);
        bars_root && logged_job.owner.uid == 0
            || partition.requires_reservation && logged_job.spec.reservation.is_empty()
    }

    /// Whether every partition of a job refuses it. A restriction may come into force after the
    /// submission, as at an upgrade.
    pub(super) fn is_barred_everywhere(&self, logged_job: &LoggedJob) -> bool {
        let takes_whole_nodes = logged_job
            .spec
            .resources
            .as_ref()
            .is_some_and(|asked| asked.exclusive || asked.system_cores.is_some());
        let mut named = self
            .config
            .partitions
            .iter()
            .filter(|it| logged_job.spec.partitions.contains(&it.name));
        named.all(|partition| {
            self.bars(partition, logged_job)
                || takes_whole_nodes && partition.max_cpus_per_node.is_some()
        })
    }

    /// Whether the job's time limit is within the `MaxTime` of one of its partitions.
    pub(super) fn allows_its_time(&self, spec: &JobSpec) -> bool {
        let mut named =
            self.config.partitions.iter().filter(|it| spec.partitions.contains(&it.name));
        named.any(|partition| spec.time_limit_minutes() <= partition.max_time_minutes)
    }

    /// Checks a job that is about to start.
    pub(super) fn check_partition(&self, id: u64, allocation: &Allocation) -> RuleResult {
        let logged_job = &self.jobs[&id];
        let name = &allocation.partition;
        let Some(partition) = self.partition(allocation) else { return Ok(()) };
        let is_barred = self.bars(partition, logged_job);
        require!(Authority, !is_barred, "job {id} starts in {name}, which bars it");
        let mut sizings = logged_job.spec.sizings.iter().zip(&logged_job.spec.partitions);
        let memory = logged_job.spec.resources.as_ref().and_then(|asked| asked.memory);
        let is_sized = sizings.all(|(sizing, of)| of != name || sizing.memory == memory);
        require!(Resources, is_sized, "job {id} starts in {name} with another partition's memory");

        let mut running = Vec::new();
        for (other, it) in self.jobs.iter().filter(|(other, it)| **other != id && !it.has_ended()) {
            running.extend(
                it.last().allocation.as_ref().map(|other_allocation| (other, it, other_allocation)),
            );
        }
        for share in &allocation.shares {
            let node = &share.node;
            let mut cpus = share.cpus.len() + share.system_cpus.len();
            for &(other, it, other_allocation) in &running {
                let Some(held) = other_allocation.shares.iter().find(|it| it.node == *node) else {
                    continue;
                };
                let may_share = it.owner.uid == logged_job.owner.uid
                    || !self.excludes_others(it, other_allocation)
                        && !self.excludes_others(logged_job, allocation);
                require!(Resources, may_share, "job {id} starts on {node} beside job {other}");
                if other_allocation.partition == *name && !self.ledger.is_suspended(*other) {
                    cpus += held.cpus.len() + held.system_cpus.len();
                }
            }
            let fits = partition.max_cpus_per_node.is_none_or(|most| cpus <= most as usize);
            require!(Resources, fits, "job {id} gives {name} {cpus} CPUs of {node}");
        }
        Ok(())
    }
}
