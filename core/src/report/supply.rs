//! What the cluster has to offer, and how much of that is out of service.

use std::sync::Arc;

use imbl::OrdMap;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Batch, Counted, NodeConfig};
use muster_slurm::syntax::gres;
use muster_slurm::tres::Tres;
use muster_slurm::units::Time;

use super::{Amounts, BILLING, CPU, MEMORY, NODE, Period, Reserved, add, seconds};
use crate::policy::billing::billing;
use crate::state::{Job, Load, State};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Supply {
    pub all: Amounts,
    /// What no job holds of the nodes that are down or drained.
    pub down: Amounts,
    /// The reservations, present and future, by name.
    pub reserved: OrdMap<String, Arc<Reserved>>,
}

impl Supply {
    pub fn of(state: &State) -> Self {
        let layout = state.layout();
        let mut nodes = Vec::from_iter(layout.nodes().map(|(node, config)| {
            Offer {
                config,
                capacity: layout.capacity(node),
                partitions: Vec::new(),
                unused: state
                    .outage(&config.name)
                    .map(|_| (state.free(node), state.usage(node).jobs().next().is_none())),
            }
        }));
        for partition in layout.partitions() {
            partition.nodes.iter().for_each(|node| nodes[node.0].partitions.push(partition.index));
        }
        let mut supply = Self::of_nodes(state, &Vec::from_iter(&nodes));
        for reservation in state.reservations() {
            let indexes = reservation.nodes.iter().filter_map(|name| layout.find_node(name));
            let own = Self::of_nodes(state, &Vec::from_iter(indexes.map(|node| &nodes[node.0])));
            let reserved = Reserved::new(reservation, own, state.directory());
            supply.reserved.insert(reservation.name.clone(), Arc::new(reserved));
        }
        for Counted { name, count, .. } in &state.config().licenses {
            add(&mut supply.all, &[(format!("license/{name}"), *count)].into(), 1);
        }
        supply
    }

    fn of_nodes(state: &State, nodes: &[&Offer]) -> Self {
        let mut supply = Self::default();
        // Every controller does this as it applies the log, so neighbours that are alike count as one.
        for alike in nodes.chunk_by(|one, next| one.is_like(next)) {
            let (node, count) = (alike[0], alike.len() as u64);
            add(&mut supply.all, &node.priced(state, node.capacity, 1), count);
            if let Some((free, is_empty)) = &node.unused {
                add(&mut supply.down, &node.priced(state, free, (*is_empty).into()), count);
            }
        }
        supply
    }

    /// Whether it may differ after a batch, which led to `state` and ended these attempts.
    pub fn may_have_changed(state: &State, batch: &Batch, ended: &[Job]) -> bool {
        let mut events = batch.transactions.iter().flat_map(|transaction| &transaction.events);
        let mut freed = ended.iter().filter_map(Job::run).flat_map(|run| run.nodes());
        events.any(|event| {
            matches!(
                event.kind,
                Some(
                    Kind::Configured(_)
                        | Kind::NodeChanged(_)
                        | Kind::Reserved(_)
                        | Kind::Unreserved(_)
                )
            )
        }) || freed.any(|node| state.outage(node).is_some())
    }

    /// Amounts times seconds. Each of `changes`, which are in order, lasts until the next.
    pub fn over(changes: &[(Time, Self)], period: Period) -> Self {
        let ends = changes.iter().skip(1).map(|(time, _)| *time).chain([period.until]);
        let mut total = Self::default();
        for ((from, supply), to) in changes.iter().zip(ends) {
            let lasted = seconds(period.since.max(*from), period.until.min(to));
            add(&mut total.all, &supply.all, lasted);
            add(&mut total.down, &supply.down, lasted);
        }
        total
    }
}

/// One node's part of the supply.
struct Offer<'a> {
    config: &'a NodeConfig,
    capacity: &'a Load,
    partitions: Vec<usize>,
    /// If it is out of service: what no job holds, and whether that is all of it.
    unused: Option<(Load, bool)>,
}

impl Offer<'_> {
    fn is_like(&self, other: &Self) -> bool {
        (self.capacity, &self.partitions, &self.unused)
            == (other.capacity, &other.partitions, &other.unused)
            && (&self.config.gpus, &self.config.resources)
                == (&other.config.gpus, &other.config.resources)
    }

    /// With what the load would cost in the dearest of the node's partitions.
    fn priced(&self, state: &State, load: &Load, nodes: u64) -> Amounts {
        let (mut amounts, mut tres) = (amounts(self.config, load, nodes), Tres::default());
        amounts.iter().for_each(|(name, amount)| tres.set(name, (*amount).into()));
        let cost = |index: &usize| billing(state, state.layout().partitions().get(*index), &tres);
        let dearest = self.partitions.iter().map(cost).max().unwrap_or(0);
        amounts.insert(BILLING.into(), dearest.try_into().unwrap_or(u64::MAX));
        amounts
    }
}

/// A resource with a model counts under both its names.
fn amounts(config: &NodeConfig, load: &Load, nodes: u64) -> Amounts {
    let mut amounts: Amounts = [(CPU, load.cpus.into()), (MEMORY, load.memory.0), (NODE, nodes)]
        .map(|(name, amount)| (name.to_owned(), amount))
        .into();
    let gpus = config.gpus.iter().map(|group| (gres::GPU, &group.model));
    let others = config.resources.iter().flat_map(|it| &it.has).map(|it| (&*it.name, &it.model));
    for ((name, model), count) in gpus.chain(others).zip(&load.counts) {
        let typed =
            (!model.is_empty()).then(|| format!("gres/{name}:{}", model.to_ascii_lowercase()));
        let names = typed.into_iter().chain([format!("gres/{name}")]);
        add(&mut amounts, &names.map(|name| (name, *count)).collect(), 1);
    }
    amounts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_supply_counts_for_as_long_as_it_lasted_within_the_period() {
        let cpus = |count| Amounts::from([(CPU.into(), count)]);
        let supply = |all, down| Supply { all: cpus(all), down: cpus(down), ..Supply::default() };
        let changes =
            [(0, supply(4, 0)), (20, supply(4, 2)), (25, supply(8, 0)), (90, supply(1, 1))];
        let changes = changes.map(|(second, supply)| (Time(second * 1000), supply));
        let period = Period { since: Time(10_000), until: Time(30_000) };
        assert_eq!(Supply::over(&changes, period), supply(15 * 4 + 5 * 8, 5 * 2));
    }
}
