//! What is allocated of one node.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{NodeConfig, Share};
use muster_slurm::units::JobId;

use super::Load;
use crate::schedule::Tenant;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    /// Each with the CPUs that it holds.
    jobs: BTreeMap<JobId, (Tenant, u32)>,
    /// How many of them share the node with no other user.
    excluding: u32,
    cpus: BTreeSet<u32>,
    gpus: BTreeSet<u32>,
    load: Load,
}

impl Usage {
    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.jobs.keys().copied()
    }

    /// Each job, with the CPUs that it holds.
    pub fn tenants(&self) -> impl Iterator<Item = (Tenant, u32)> {
        self.jobs.values().copied()
    }

    /// Whether a job here shares the node with no other user.
    pub fn excludes_others(&self) -> bool {
        self.excluding > 0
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

    pub(super) fn take(&mut self, job: JobId, tenant: Tenant, share: &Share, node: &NodeConfig) {
        self.jobs.insert(job, (tenant, share.cpus.len() as u32));
        self.excluding += u32::from(tenant.excludes_others);
        self.cpus.extend(&share.cpus);
        self.gpus.extend(&share.gpus);
        self.load.add(&Load::of_share(share, node));
    }

    pub(super) fn release(&mut self, job: JobId, tenant: Tenant, share: &Share, node: &NodeConfig) {
        self.jobs.remove(&job);
        self.excluding -= u32::from(tenant.excludes_others);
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
