//! What is allocated of one node.

use std::collections::BTreeSet;

use muster_proto::v1::{NodeConfig, Share};

use super::Load;
use crate::units::JobId;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    jobs: BTreeSet<JobId>,
    cpus: BTreeSet<u32>,
    gpus: BTreeSet<u32>,
    load: Load,
}

impl Usage {
    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.jobs.iter().copied()
    }

    pub fn load(&self) -> &Load {
        &self.load
    }

    pub fn has_cpu(&self, cpu: u32) -> bool {
        self.cpus.contains(&cpu)
    }

    pub fn gpus(&self) -> &BTreeSet<u32> {
        &self.gpus
    }

    pub(super) fn take(&mut self, job: JobId, share: &Share, node: &NodeConfig) {
        self.jobs.insert(job);
        self.cpus.extend(&share.cpus);
        self.gpus.extend(&share.gpus);
        self.load.add(&Load::of_share(share, node));
    }

    pub(super) fn release(&mut self, job: JobId, share: &Share, node: &NodeConfig) {
        self.jobs.remove(&job);
        for cpu in &share.cpus {
            self.cpus.remove(cpu);
        }
        for gpu in &share.gpus {
            self.gpus.remove(gpu);
        }
        self.load.subtract(&Load::of_share(share, node));
        if self.jobs.is_empty() {
            self.load = Load::default();
        }
    }
}
