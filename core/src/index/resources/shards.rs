//! Shards are parts of a GPU. A GPU serves either one job as a whole, or any number by its shards.
//!
//! In [`ResourceAmounts`], a whole GPU also counts for its shards, so that bookings of one kind keep
//! the other kind away.

use std::ops::Range;

use muster_proto::v1::NodeConfig;
use muster_slurm::syntax::gres::SHARD;

use super::amounts::{ResourceAmounts, gpu_groups};
use super::usage::NodeUsage;

/// The position of the node's shards in [`ResourceAmounts::counts`], if it has any.
pub fn position(node: &NodeConfig) -> Option<usize> {
    (!node.shards.is_empty()).then_some(())?;
    let mut names = node.resources.iter().map(|it| it.has.as_ref().map(|has| &*has.name));
    Some(node.gpus.len() + names.position(|name| name == Some(SHARD))?)
}

/// The shards that each GPU of a group counts for.
fn weight(node: &NodeConfig, group: Range<u32>) -> u64 {
    group.map(|gpu| node.shards.get(gpu as usize).copied().unwrap_or(0)).min().unwrap_or(0).into()
}

/// Adds the shards of the whole GPUs in a load.
pub fn charge_gpus(node: &NodeConfig, counts: &mut [u64]) {
    if let Some(shards) = position(node) {
        let groups = gpu_groups(node).zip(&*counts);
        let of_gpus: u64 = groups.map(|(group, count)| count * weight(node, group)).sum();
        counts[shards] = counts[shards].max(of_gpus);
    }
}

/// Lowers a node's room to what a job could take beside the jobs in `usage`: the GPUs that are not
/// shared, and the shards of one GPU.
pub fn narrow(node: &NodeConfig, usage: &NodeUsage, room: &mut ResourceAmounts) {
    let Some(shards) = position(node) else { return };
    for (index, group) in gpu_groups(node).enumerate() {
        let idle = group.clone().filter(|gpu| usage.is_idle(*gpu)).count() as u64;
        let covered = room.count(shards).checked_div(weight(node, group)).unwrap_or(u64::MAX);
        room.counts[index] = room.count(index).min(idle).min(covered);
    }
}

/// The shards that are free on each GPU.
pub fn free(node: &NodeConfig, usage: &NodeUsage) -> impl Iterator<Item = (u32, u64)> {
    let gpus = (0..).zip(&node.shards).filter(|(gpu, _)| !usage.gpus().contains(gpu));
    gpus.map(|(gpu, all)| (gpu, u64::from(*all).saturating_sub(usage.shards_on(gpu))))
}
