//! The TRES that `PriorityWeightTRES` names, and how much of each a partition has.

use muster_proto::v1::Config;
use muster_slurm::syntax::gres::GPU;
use muster_slurm::syntax::weights::{self, BillingRule, PriorityWeight, Weight, price};
use muster_slurm::tres::{MILLION, Tres};

use super::node_position::NodePosition;

pub struct WeightedTres {
    pub weight: PriorityWeight,
    pub in_partition: u128,
}

/// `prices` is the partition's `TRESBillingWeights`. Every partition has all of the cluster's licences.
pub(super) fn of_partition(
    config: &Config,
    nodes: &[NodePosition],
    prices: &[Weight],
) -> Vec<WeightedTres> {
    let mut weights = weights::of_priority(&config.tres_weights).unwrap_or_default();
    weights.retain(|_, it| it.weight.billionths > 0);
    if weights.is_empty() {
        return Vec::new();
    }
    let mut all = Tres::default();
    for node in nodes.iter().map(|node| &config.nodes[node.0]) {
        let cpus = u64::from(node.cpus).saturating_sub(node.system_cpus.len() as u64);
        all.add(&Tres::of_job(cpus, node.memory_mib, 1));
        node.gpus.iter().for_each(|it| all.add_gres(GPU, &it.model, it.count.into()));
        let others = node.resources.iter().flat_map(|resource| &resource.has);
        others.for_each(|it| all.add_gres(&it.name, &it.model, it.count));
    }
    all.set("billing", price(prices, BillingRule::of(config), &all) / MILLION);
    config.licenses.iter().for_each(|it| all.set(&format!("license/{}", it.name), it.count.into()));
    let each = weights.into_iter();
    each.map(|(name, weight)| WeightedTres { weight, in_partition: all.get(&name) }).collect()
}
