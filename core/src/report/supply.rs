//! What the cluster has to offer, and how much of that is out of service.

use std::collections::BTreeMap;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{Batch, Counted, NodeConfig};
use serde::{Deserialize, Serialize};

use super::{Amounts, BILLING, CPU, MEMORY, NODE, Period, add, seconds};
use crate::policy::billing::billing;
use crate::state::{Job, Load, Partition, State};
use crate::syntax::gres;
use crate::tres::Tres;
use crate::units::Time;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Supply {
    pub all: Amounts,
    /// What no job holds of the nodes that are down or drained.
    pub down: Amounts,
}

impl Supply {
    pub fn of(state: &State) -> Self {
        let (mut supply, mut partitions) = (Self::default(), BTreeMap::<_, Vec<_>>::new());
        for partition in state.layout().partitions() {
            partition
                .nodes
                .iter()
                .for_each(|it| partitions.entry(*it).or_default().push(partition));
        }
        for (node, config) in state.layout().nodes() {
            let partitions = partitions.remove(&node).unwrap_or_default();
            let priced =
                |load: &Load, nodes| priced(state, amounts(config, load, nodes), &partitions);
            add(&mut supply.all, &priced(state.layout().capacity(node), 1), 1);
            if state.outage(&config.name).is_some() {
                let is_empty = state.jobs_on(&config.name).next().is_none();
                add(&mut supply.down, &priced(&state.free(node), is_empty.into()), 1);
            }
        }
        for Counted { name, count, .. } in &state.config().licenses {
            add(&mut supply.all, &[(format!("license/{name}"), *count)].into(), 1);
        }
        supply
    }

    /// Whether it may differ after a batch, which led to `state` and ended these attempts.
    pub fn may_have_changed(state: &State, batch: &Batch, ended: &[Job]) -> bool {
        let mut events = batch.transactions.iter().flat_map(|transaction| &transaction.events);
        let mut freed = ended.iter().filter_map(Job::run).flat_map(|run| run.nodes());
        events.any(|event| matches!(event.kind, Some(Kind::Configured(_) | Kind::NodeChanged(_))))
            || freed.any(|node| state.outage(node).is_some())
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

/// Adds what it would cost in the dearest of its partitions.
fn priced(state: &State, mut amounts: Amounts, partitions: &[&Partition]) -> Amounts {
    let mut tres = Tres::default();
    amounts.iter().for_each(|(name, amount)| tres.set(name, (*amount).into()));
    let dearest = partitions.iter().map(|partition| billing(state, Some(partition), &tres)).max();
    amounts.insert(BILLING.into(), dearest.unwrap_or(0).try_into().unwrap_or(u64::MAX));
    amounts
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
        let supply = |all, down| Supply { all: cpus(all), down: cpus(down) };
        let changes =
            [(0, supply(4, 0)), (20, supply(4, 2)), (25, supply(8, 0)), (90, supply(1, 1))];
        let changes = changes.map(|(second, supply)| (Time(second * 1000), supply));
        let period = Period { since: Time(10_000), until: Time(30_000) };
        assert_eq!(Supply::over(&changes, period), supply(15 * 4 + 5 * 8, 5 * 2));
    }
}
