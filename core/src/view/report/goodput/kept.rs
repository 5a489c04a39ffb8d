//! What is kept for jobs with `--requeue=expedite`. The history has it at each change.

use std::collections::BTreeMap;

use muster_slurm::usage::{Amounts, CPU, add};

use super::gpus_of;
use crate::index::{IndexedFacts, gpu_groups};

/// The CPUs and GPUs of the kept nodes that are in service and that no job holds.
pub fn kept_for_expedited(state: &IndexedFacts) -> Amounts {
    let layout = state.layout();
    let nodes = state.expedited().kept_nodes().filter_map(|name| layout.find_node(name));
    let mut cpus = 0;
    let mut gpus_by_model = BTreeMap::<&str, u32>::new();
    for node in nodes.filter(|node| !state.has_outage(*node)) {
        let (config, usage) = (layout.node(node), state.usage(node));
        cpus += u64::from(layout.capacity(node).cpus.saturating_sub(usage.load().cpus));
        for (group, indexes) in config.gpus.iter().zip(gpu_groups(config)) {
            let idle = indexes.filter(|gpu| usage.is_idle(*gpu)).count();
            *gpus_by_model.entry(&group.model).or_default() += idle as u32;
        }
    }
    let mut kept = Amounts::from_iter((cpus > 0).then(|| (CPU.into(), cpus)));
    gpus_by_model.into_iter().for_each(|(model, count)| add(&mut kept, &gpus_of(model, count), 1));
    kept
}
