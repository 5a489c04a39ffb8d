//! `CompleteWait`: no job starts just after another was told to stop, so that its nodes come free
//! together.

use std::collections::BTreeSet;

use muster_slurm::cost::{Work, charge};
use muster_slurm::units::Time;

use crate::index::Partition;
use crate::state::State;

/// Since when every partition has waited, if that is so.
pub(crate) fn all_wait_since(state: &State) -> Option<Time> {
    let (since, _) = state.completing().next()?;
    (!state.config().scheduler.is_some_and(|it| it.waits_by_partition)).then_some(since)
}

/// The indexes of the partitions that start no job now. With `reduce_completing_frag`, they are
/// only those that share a node with the partition of a completing job.
pub(crate) fn waiting_partitions(state: &State) -> Vec<usize> {
    let layout = state.layout();
    if state.completing().next().is_none() {
        return Vec::new();
    } else if all_wait_since(state).is_some() {
        return Vec::from_iter(0..layout.partitions().len());
    }
    let jobs = state.completing().filter_map(|(_, id)| state.job(id));
    let names = BTreeSet::from_iter(jobs.flat_map(|job| job.partitions()));
    let mut is_shared = vec![false; state.config().nodes.len()];
    for partition in names.into_iter().filter_map(|name| layout.find_partition(name)) {
        partition.nodes.iter().for_each(|node| is_shared[node.0] = true);
    }
    let overlaps = |partition: &&Partition| {
        charge(Work::Item, partition.nodes.len() / 8);
        partition.nodes.iter().any(|node| is_shared[node.0])
    };
    layout.partitions().iter().filter(overlaps).map(|partition| partition.index).collect()
}
