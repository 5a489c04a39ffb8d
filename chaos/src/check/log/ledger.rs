//! Tracks which job holds which CPUs, GPUs, shards, memory and licences, and checks that none is given
//! twice.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{Allocation, Config, Counted, JobSpec, Share};

use crate::check::{RuleResult, require};

const SHARD: &str = "shard";

#[derive(Default)]
pub struct ResourceLedger {
    /// For each node, the share of each job.
    shares: BTreeMap<String, BTreeMap<u64, Share>>,
    /// Suspended jobs hold no CPUs.
    suspended: BTreeSet<u64>,
    licenses: BTreeMap<u64, Vec<Counted>>,
}

impl ResourceLedger {
    pub fn give(
        &mut self,
        job: u64,
        spec: &JobSpec,
        allocation: &Allocation,
        config: &Config,
    ) -> RuleResult {
        require!(Resources, !allocation.shares.is_empty(), "job {job} starts on no node");
        for share in &allocation.shares {
            let node = &share.node;
            let before = self.shares.entry(node.clone()).or_default().insert(job, share.clone());
            require!(Resources, before.is_none(), "job {job} has two shares of {node}");
            require!(Resources, !share.cpus.is_empty(), "job {job} has no CPU on {node}");
            let size =
                config.nodes.iter().find(|size| size.name == *node).cloned().unwrap_or_default();
            let is_clear = share.cpus.iter().all(|cpu| !size.system_cpus.contains(cpu));
            require!(Resources, is_clear, "job {job} has a CPU that {node} keeps for its system");
            let asked = spec.resources.iter().flat_map(|asked| &asked.counted);
            // A GPU that is held whole stands for all its shards.
            let of_gpus =
                share.gpus.iter().flat_map(|gpu| size.shards.get(*gpu as usize)).sum::<u32>();
            let is_served = asked.clone().all(|it| {
                total(&share.counted, it) >= it.count
                    || it.name == SHARD && u64::from(of_gpus) >= it.count
            });
            require!(Resources, is_served, "job {job} has {:?} on {node}", share.counted);
            let has_gpu = shards(share) > 0 && !size.shards.is_empty();
            let gpu = share.shared_gpu;
            require!(
                Resources,
                has_gpu == gpu.is_some(),
                "job {job} has shards on {gpu:?} of {node}"
            );
            self.check_node(node, config)?;
        }
        self.licenses.insert(job, spec.licenses.clone());
        for license in &spec.licenses {
            let given = total(self.licenses.values().flatten(), license);
            let fits = given <= total(&config.licenses, license);
            require!(Resources, fits, "{given} of the licence {} are given", license.name);
        }
        Ok(())
    }

    pub fn suspend(&mut self, job: u64, is_suspended: bool, config: &Config) -> RuleResult {
        _ = if is_suspended { self.suspended.insert(job) } else { self.suspended.remove(&job) };
        self.check(config)
    }

    pub fn is_suspended(&self, job: u64) -> bool {
        self.suspended.contains(&job)
    }

    pub fn cpus_held(&self, node: &str) -> i64 {
        let shares = self.shares.get(node).into_iter().flatten();
        let held = shares.filter(|(job, _)| !self.suspended.contains(job));
        held.map(|(_, share)| (share.cpus.len() + share.system_cpus.len()) as i64).sum()
    }

    pub fn release(&mut self, job: u64, allocation: &Allocation) {
        self.suspended.remove(&job);
        self.licenses.remove(&job);
        self.release_shares(job, &allocation.shares);
    }

    pub fn release_shares(&mut self, job: u64, shares: &[Share]) {
        for share in shares {
            self.shares.get_mut(&share.node).map(|shares| shares.remove(&job));
        }
    }

    pub fn check(&self, config: &Config) -> RuleResult {
        self.shares.keys().try_for_each(|node| self.check_node(node, config))
    }

    fn check_node(&self, node: &str, config: &Config) -> RuleResult {
        let size = config.nodes.iter().find(|size| size.name == node).cloned().unwrap_or_default();
        let gpus = size.gpus.iter().map(|group| group.count).sum();
        let mut taken = BTreeSet::new();
        let mut memory = 0;
        for (job, share) in &self.shares[node] {
            let cpus = [&share.cpus[..], &share.system_cpus].concat();
            let cpus = if self.suspended.contains(job) { &[] } else { &cpus[..] };
            for (unit, indexes, count) in [("CPU", cpus, size.cpus), ("GPU", &share.gpus, gpus)] {
                for &index in indexes {
                    let held = || format!("job {job} holds {unit} {index} of {node}");
                    require!(Resources, index < count, "{}, which has {count}", held());
                    require!(Resources, taken.insert((unit, index)), "{}, as does another", held());
                }
            }
            memory += share.memory_mib;
        }
        let mut shared = BTreeMap::<u32, u64>::new();
        for (job, share) in &self.shares[node] {
            let Some(gpu) = share.shared_gpu else { continue };
            let held = format!("job {job} holds shards of GPU {gpu} of {node}");
            require!(Resources, !taken.contains(&("GPU", gpu)), "{held}, which is held whole");
            let given =
                *shared.entry(gpu).and_modify(|sum| *sum += shards(share)).or_insert(shards(share));
            let all = size.shards.get(gpu as usize).copied().unwrap_or(0);
            require!(Resources, given <= all.into(), "{held}, and {given} of {all} are given");
        }
        let fits =
            !config.memory_is_allocated || memory + size.system_memory_mib <= size.memory_mib;
        require!(Resources, fits, "{memory} MiB are given of {node}'s {}", size.memory_mib);
        let given = self.shares[node].values().flat_map(|share| &share.counted);
        for kind in given.clone() {
            let fits = total(given.clone(), kind)
                <= total(size.resources.iter().flat_map(|it| &it.has), kind);
            require!(Resources, fits, "more {} is given than {node} has", kind.name);
        }
        Ok(())
    }
}

fn shards(share: &Share) -> u64 {
    share.counted.iter().filter(|it| it.name == SHARD).map(|it| it.count).sum()
}

fn total<'a>(counted: impl IntoIterator<Item = &'a Counted>, kind: &Counted) -> u64 {
    counted.into_iter().filter(|it| it.name == kind.name).map(|it| it.count).sum()
}
