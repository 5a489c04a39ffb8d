//! What is allocated of one node.

use std::collections::BTreeSet;

use muster_proto::v1::{NodeConfig, Share};

use crate::units::{JobId, Mib};

#[derive(Clone, Default)]
pub struct Usage {
    jobs: BTreeSet<JobId>,
    cpus: BTreeSet<u32>,
    gpus: BTreeSet<u32>,
    memory: Mib,
}

impl Usage {
    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.jobs.iter().copied()
    }

    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn cpu_count(&self) -> u32 {
        self.cpus.len() as u32
    }

    pub fn gpus(&self) -> impl Iterator<Item = u32> {
        self.gpus.iter().copied()
    }

    pub fn memory(&self) -> Mib {
        self.memory
    }

    pub fn free_cpus(&self, node: &NodeConfig) -> impl Iterator<Item = u32> {
        (0..node.cpus).filter(|cpu| !self.cpus.contains(cpu))
    }

    /// The free GPUs of a model, or of any if it is empty.
    pub fn free_gpus(&self, node: &NodeConfig, model: &str) -> impl Iterator<Item = u32> {
        let models = node
            .gpus
            .iter()
            .flat_map(|group| std::iter::repeat_n(&group.model, group.count as usize));
        let wanted = (0..)
            .zip(models)
            .filter(move |(_, has)| model.is_empty() || has.eq_ignore_ascii_case(model));
        wanted.map(|(gpu, _)| gpu).filter(|gpu| !self.gpus.contains(gpu))
    }

    /// Whether a node of this size has all that is allocated.
    pub fn fits(&self, node: &NodeConfig) -> bool {
        let gpus = node.gpus.iter().map(|group| group.count).sum();
        self.cpus.last() < Some(&node.cpus)
            && self.gpus.last() < Some(&gpus)
            && self.memory.0 <= node.memory_mib
    }

    pub(super) fn take(&mut self, job: JobId, share: &Share) {
        self.jobs.insert(job);
        self.cpus.extend(&share.cpus);
        self.gpus.extend(&share.gpus);
        self.memory.0 += share.memory_mib;
    }

    pub(super) fn release(&mut self, job: JobId, share: &Share) {
        self.jobs.remove(&job);
        for cpu in &share.cpus {
            self.cpus.remove(cpu);
        }
        for gpu in &share.gpus {
            self.gpus.remove(gpu);
        }
        self.memory.0 -= share.memory_mib;
    }
}
