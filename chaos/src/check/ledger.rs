//! Who holds which part of each node.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{Allocation, Config, Share};

use super::{Verdict, require};

/// For each node, the share of each job.
#[derive(Default)]
pub struct Ledger(BTreeMap<String, BTreeMap<u64, Share>>);

impl Ledger {
    pub fn give(&mut self, job: u64, allocation: &Allocation, config: &Config) -> Verdict {
        require!(Resources, !allocation.shares.is_empty(), "job {job} starts on no node");
        for share in &allocation.shares {
            let node = &share.node;
            let before = self.0.entry(node.clone()).or_default().insert(job, share.clone());
            require!(Resources, before.is_none(), "job {job} has two shares of {node}");
            require!(Resources, !share.cpus.is_empty(), "job {job} has no CPU on {node}");
            self.check_node(node, config)?;
        }
        Ok(())
    }

    pub fn release(&mut self, job: u64, allocation: &Allocation) {
        for share in &allocation.shares {
            self.0.get_mut(&share.node).map(|shares| shares.remove(&job));
        }
    }

    pub fn check(&self, config: &Config) -> Verdict {
        self.0.keys().try_for_each(|node| self.check_node(node, config))
    }

    fn check_node(&self, node: &str, config: &Config) -> Verdict {
        let size = config.nodes.iter().find(|size| size.name == node).cloned().unwrap_or_default();
        let gpus = size.gpus.iter().map(|group| group.count).sum();
        let (mut taken, mut memory) = (BTreeSet::new(), 0);
        for (job, share) in &self.0[node] {
            for (unit, indexes, count) in
                [("CPU", &share.cpus, size.cpus), ("GPU", &share.gpus, gpus)]
            {
                for &index in indexes {
                    let held = || format!("job {job} holds {unit} {index} of {node}");
                    require!(Resources, index < count, "{}, which has {count}", held());
                    require!(Resources, taken.insert((unit, index)), "{}, as does another", held());
                }
            }
            memory += share.memory_mib;
        }
        let fits = !config.memory_is_allocated || memory <= size.memory_mib;
        require!(Resources, fits, "{memory} MiB are given of {node}'s {}", size.memory_mib);
        Ok(())
    }
}
