//! The resources of one node that are allocated to jobs.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{NodeConfig, Share};
use muster_slurm::units::JobId;

use super::amounts::ResourceAmounts;
use super::node_sharing::NodeSharing;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeUsage {
    /// Each job on the node, with its sharing terms and the number of CPUs that it holds.
    jobs: BTreeMap<JobId, (NodeSharing, u32)>,
    /// How many of these jobs share the node with no other user.
    excluding: u32,
    cpus: BTreeSet<u32>,
    gpus: BTreeSet<u32>,
    load: ResourceAmounts,
}

impl NodeUsage {
    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.jobs.keys().copied()
    }

    /// The sharing terms of each job on the node, with the number of CPUs that it holds.
    pub fn job_sharings(&self) -> impl Iterator<Item = (NodeSharing, u32)> {
        self.jobs.values().copied()
    }

    /// Whether a job here shares the node with no other user.
    pub fn excludes_others(&self) -> bool {
        self.excluding > 0
    }

    pub fn load(&self) -> &ResourceAmounts {
        &self.load
    }

    pub fn has_cpu(&self, cpu: u32) -> bool {
        self.cpus.contains(&cpu)
    }

    pub fn gpus(&self) -> &BTreeSet<u32> {
        &self.gpus
    }

    pub(super) fn take(
        &mut self,
        job: JobId,
        sharing: NodeSharing,
        share: &Share,
        node: &NodeConfig,
    ) {
        self.jobs.insert(job, (sharing, share.cpus.len() as u32));
        self.excluding += u32::from(sharing.excludes_others);
        self.cpus.extend(&share.cpus);
        self.gpus.extend(&share.gpus);
        self.load.add(&ResourceAmounts::of_share(share, node));
    }

    pub(super) fn release(
        &mut self,
        job: JobId,
        sharing: NodeSharing,
        share: &Share,
        node: &NodeConfig,
    ) {
        self.jobs.remove(&job);
        self.excluding -= u32::from(sharing.excludes_others);
        for cpu in &share.cpus {
            self.cpus.remove(cpu);
        }
        for gpu in &share.gpus {
            self.gpus.remove(gpu);
        }
        self.load.subtract(&ResourceAmounts::of_share(share, node));
        if self.jobs.is_empty() {
            self.load = ResourceAmounts::default();
        }
    }
}
