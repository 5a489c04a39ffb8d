//! Works out a job's TRES, as limits count them, and what the job is billed for them.

use muster_proto::v1::{Charge, Counted, JobSpec};
use muster_slurm::syntax::gres::{GPU, SHARD};
use muster_slurm::syntax::weights::{BillingRule, price};
use muster_slurm::tres::{MILLION, Tres};

use crate::facts::Facts;
use crate::index::{JobDemand, NodePortion, NodePosition, Partition};
use crate::state::State;

/// A job's resources: the least that it asks for, or what a placement would give it.
#[derive(Clone, Debug)]
pub struct JobBill {
    pub tres: Tres,
    /// The largest amount of each TRES on any one node.
    pub per_node: Tres,
    /// Empty until the job is placed.
    pub nodes: Vec<NodePosition>,
    pub billing_millionths: u64,
    usage_factor_millionths: u64,
}

impl JobBill {
    pub fn least(
        state: &State,
        spec: &JobSpec,
        demand: &JobDemand,
        partition: Option<&Partition>,
    ) -> Self {
        let totals = demand.totals();
        let nodes = u64::from(demand.min_nodes.max(1));
        let mut tres = Tres::of_job(totals.cpus.into(), totals.memory_mib, nodes);
        tres.add_gres(GPU, &demand.gpu_model, totals.gpus.into());
        for (name, model, each) in &demand.counted {
            tres.add_gres(name, model, each.saturating_mul(nodes));
        }
        let per_node = tres.scaled(1, demand.max_nodes.max(1).into());
        Self::new(state, spec, partition, tres, per_node)
    }

    /// A placed job pays for all that it blocks, such as the rest of a core or of an exclusive
    /// node.
    pub fn placed(
        state: &State,
        spec: &JobSpec,
        partition: &Partition,
        portions: &[NodePortion],
    ) -> Self {
        let mut tres = Tres::default();
        let mut per_node = Tres::default();
        for NodePortion { node, load, .. } in portions {
            let node = state.layout().node(*node);
            let mut here = Tres::of_job(load.cpus.into(), load.memory.0, 1);
            let others =
                node.resources.iter().flat_map(|it| &it.has).map(|it| (&*it.name, &it.model));
            let kinds = node.gpus.iter().map(|group| (GPU, &group.model)).chain(others);
            // A whole GPU blocks its shards, and is billed as a GPU alone.
            let has_gpus = (0..node.gpus.len()).any(|group| load.count(group) > 0);
            kinds
                .zip(&load.counts)
                .filter(|((name, _), _)| *name != SHARD || !has_gpus)
                .for_each(|((name, model), taken)| here.add_gres(name, model, *taken));
            tres.add(&here);
            per_node.raise(&here);
        }
        tres.set("", 1);
        let nodes = portions.iter().map(|portion| portion.node).collect();
        Self { nodes, ..Self::new(state, spec, Some(partition), tres, per_node) }
    }

    fn new(
        state: &State,
        spec: &JobSpec,
        partition: Option<&Partition>,
        mut tres: Tres,
        per_node: Tres,
    ) -> Self {
        for Counted { name, count, .. } in &spec.licenses {
            tres.set(&format!("license/{name}"), (*count).into());
        }
        let billing_millionths = billing(state, partition, &tres).try_into().unwrap_or(u64::MAX);
        tres.set("billing", u128::from(billing_millionths) / MILLION);
        let factor =
            state.directory().qos.get(&spec.qos).and_then(|qos| qos.usage_factor_millionths);
        Self {
            tres,
            per_node,
            nodes: Vec::new(),
            billing_millionths,
            usage_factor_millionths: factor.unwrap_or(MILLION as u64),
        }
    }

    /// What the job would be charged each millisecond, in millionths.
    pub fn rate(&self) -> Tres {
        self.plain_rate().scaled(self.usage_factor_millionths.into(), MILLION)
    }

    /// As [`rate`](Self::rate), without the usage factor.
    pub fn plain_rate(&self) -> Tres {
        let mut exact = self.tres.scaled(MILLION, 1);
        exact.set("billing", self.billing_millionths.into());
        exact
    }

    pub fn charge(&self, partition: &Partition) -> Charge {
        Charge {
            billing_millionths: self.billing_millionths,
            usage_factor_millionths: self.usage_factor_millionths,
            partition_qos: partition.config.qos.clone(),
            named: self.tres.named().map(|(name, count)| (name.to_owned(), count as u64)).collect(),
        }
    }
}

pub fn billing(state: &Facts, partition: Option<&Partition>, tres: &Tres) -> u128 {
    price(partition.map_or(&[], |it| &it.weights), BillingRule::of(state.config()), tres)
}
