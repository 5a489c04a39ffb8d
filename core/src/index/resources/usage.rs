//! The resources of one node that are allocated to jobs.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{NodeConfig, Share};
use muster_slurm::shape::{held_cpus, shards};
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
    /// The shards in use, for each GPU that has any.
    shards: BTreeMap<u32, u64>,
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

    pub fn shards_on(&self, gpu: u32) -> u64 {
        self.shards.get(&gpu).copied().unwrap_or(0)
    }

    /// Whether no job has the GPU, or a shard of it.
    pub fn is_idle(&self, gpu: u32) -> bool {
        !self.gpus.contains(&gpu) && !self.shards.contains_key(&gpu)
    }

    pub(super) fn take(
        &mut self,
        job: JobId,
        sharing: NodeSharing,
        share: &Share,
        node: &NodeConfig,
    ) {
        self.jobs.insert(job, (sharing, held_cpus(share).count() as u32));
        self.excluding += u32::from(sharing.excludes_others);
        self.cpus.extend(held_cpus(share));
        self.gpus.extend(&share.gpus);
        if let Some(gpu) = share.shared_gpu {
            *self.shards.entry(gpu).or_default() += shards(share);
        }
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
        for cpu in held_cpus(share) {
            self.cpus.remove(&cpu);
        }
        for gpu in &share.gpus {
            self.gpus.remove(gpu);
        }
        if let Some(gpu) = share.shared_gpu {
            self.shards.insert(gpu, self.shards_on(gpu).saturating_sub(shards(share)));
            self.shards.retain(|_, used| *used > 0);
        }
        self.load.subtract(&ResourceAmounts::of_share(share, node));
        if self.jobs.is_empty() {
            self.load = ResourceAmounts::default();
        }
    }
}
