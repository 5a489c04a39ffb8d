//! Implements `ReconfigFlags`, which carries the running partitions over into a new configuration.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{Config, PartitionConfig};

/// Applies the `ReconfigFlags` of `new`. As in Slurm, a kept value wins over the file, whether it
/// came from `scontrol update` or from the earlier file.
pub fn keep_partitions(old: &Config, new: &mut Config) {
    if new.keeps_partition_info {
        return keep_all(old, new);
    }
    if new.keeps_partition_state {
        let states = BTreeMap::from_iter(
            old.partitions.iter().map(|partition| (&partition.name, partition.state)),
        );
        for partition in &mut new.partitions {
            partition.state = *states.get(&partition.name).unwrap_or(&partition.state);
        }
    }
}

fn keep_all(old: &Config, new: &mut Config) {
    if old.partitions.iter().any(|partition| partition.is_default) {
        new.partitions.iter_mut().for_each(|partition| partition.is_default = false);
    }
    for before in &old.partitions {
        let members = BTreeSet::from_iter(&before.nodes);
        let names = new.nodes.iter().map(|node| &node.name);
        let nodes = names.filter(|name| members.contains(name)).cloned().collect();
        let mut kept = PartitionConfig { nodes, ..before.clone() };
        let Some(given) = new.partitions.iter_mut().find(|given| given.name == before.name) else {
            new.partitions.push(kept);
            continue;
        };
        // A partition with `Nodes=ALL` gains the new nodes.
        if before.nodes.len() == old.nodes.len() && given.nodes.len() == new.nodes.len() {
            kept.nodes.clone_from(&given.nodes);
        }
        // The old configuration was stored in format 1, which could not hold these fields.
        if old.ignored.is_none() {
            kept.exclusive_user |= given.exclusive_user;
            kept.requires_reservation |= given.requires_reservation;
            kept.disables_root_jobs = kept.disables_root_jobs.or(given.disables_root_jobs);
            kept.max_cpus_per_node = kept.max_cpus_per_node.or(given.max_cpus_per_node);
            if kept.submit_hosts.is_empty() {
                kept.submit_hosts.clone_from(&given.submit_hosts);
            }
        }
        *given = kept;
    }
}
