//! The audit's model of a partition's guards and defaults, and of who may share a node.

use muster_proto::v1::{Allocation, PartitionConfig};

use super::log::{Audit, Story};
use super::{Verdict, require};

impl Audit {
    fn partition(&self, allocation: &Allocation) -> Option<&PartitionConfig> {
        self.config.partitions.iter().find(|it| it.name == allocation.partition)
    }

    fn excludes_others(&self, story: &Story, allocation: &Allocation) -> bool {
        story.spec.resources.as_ref().is_some_and(|asked| asked.exclusive_user)
            || self.partition(allocation).is_some_and(|it| it.exclusive_user)
    }

    fn bars(&self, partition: &PartitionConfig, story: &Story) -> bool {
        let bars_root = partition.disables_root_jobs.unwrap_or(self.config.disables_root_jobs);
        bars_root && story.owner.uid == 0
            || partition.requires_reservation && story.spec.reservation.is_empty()
    }

    /// A guard may come after the job, as it does at an upgrade.
    pub(super) fn is_barred_everywhere(&self, story: &Story) -> bool {
        let takes_whole_nodes = story.spec.resources.as_ref().is_some_and(|asked| asked.exclusive);
        let mut named =
            self.config.partitions.iter().filter(|it| story.spec.partitions.contains(&it.name));
        named.all(|it| self.bars(it, story) || takes_whole_nodes && it.max_cpus_per_node.is_some())
    }

    /// For a job that is about to start.
    pub(super) fn check_partition(&self, id: u64, allocation: &Allocation) -> Verdict {
        let (story, name) = (&self.jobs[&id], &allocation.partition);
        let Some(partition) = self.partition(allocation) else { return Ok(()) };
        let is_barred = self.bars(partition, story);
        require!(Authority, !is_barred, "job {id} starts in {name}, which bars it");
        let mut sizings = story.spec.sizings.iter().zip(&story.spec.partitions);
        let memory = story.spec.resources.as_ref().and_then(|asked| asked.memory);
        let is_sized = sizings.all(|(sizing, of)| of != name || sizing.memory == memory);
        require!(Resources, is_sized, "job {id} starts in {name} with another partition's memory");

        let mut running = Vec::new();
        for (other, it) in self.jobs.iter().filter(|(other, it)| **other != id && !it.has_ended()) {
            running.extend(it.last().allocation.as_ref().map(|theirs| (other, it, theirs)));
        }
        for share in &allocation.shares {
            let (node, mut cpus) = (&share.node, share.cpus.len());
            for &(other, it, theirs) in &running {
                let Some(held) = theirs.shares.iter().find(|it| it.node == *node) else { continue };
                let may_share = it.owner.uid == story.owner.uid
                    || !self.excludes_others(it, theirs)
                        && !self.excludes_others(story, allocation);
                require!(Resources, may_share, "job {id} starts on {node} beside job {other}");
                if theirs.partition == *name && !self.ledger.is_suspended(*other) {
                    cpus += held.cpus.len();
                }
            }
            let fits = partition.max_cpus_per_node.is_none_or(|most| cpus <= most as usize);
            require!(Resources, fits, "job {id} gives {name} {cpus} CPUs of {node}");
        }
        Ok(())
    }
}
