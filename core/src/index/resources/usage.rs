//! The resources of one node that are allocated to jobs.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{NodeConfig, Share};
use muster_slurm::limits::NODE_CPUS;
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
    /// One bit for each CPU that is held. The last word is never 0.
    cpus: Vec<u64>,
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
        let (word, bit) = bit_of(cpu);
        self.cpus.get(word).is_some_and(|word| word & bit != 0)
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
        for (word, bit) in held_cpus(share).map(bit_of) {
            self.cpus.resize(self.cpus.len().max(word + 1), 0);
            self.cpus[word] |= bit;
        }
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
        for (word, bit) in held_cpus(share).map(bit_of) {
            self.cpus.get_mut(word).into_iter().for_each(|word| *word &= !bit);
        }
        while self.cpus.pop_if(|word| *word == 0).is_some() {}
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

/// The word and the bit that stand for a CPU. A copied log may name any CPU, so those that no node can
/// have share one bit.
fn bit_of(cpu: u32) -> (usize, u64) {
    let cpu = cpu.min(NODE_CPUS);
    ((cpu / u64::BITS) as usize, 1 << (cpu % u64::BITS))
}
