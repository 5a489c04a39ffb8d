//! The cluster's resources, and how much of them is out of service or reserved.

use std::sync::Arc;

use imbl::OrdMap;
use muster_proto::v1::event::Kind;
use muster_proto::v1::node_config::DeclaredState;
use muster_proto::v1::node_power::Phase;
use muster_proto::v1::{Batch, Counted, NodeConfig};
use muster_slurm::syntax::gres;
use muster_slurm::tres::Tres;
use muster_slurm::units::{JobId, Time};
use muster_slurm::usage::{Amounts, BILLING, CPU, MEMORY, NODE, Period, add};

use super::reserved::ReservedCapacity;
use super::seconds;
use crate::facts::Job;
use crate::facts::event_traits::EventTraits;
use crate::index::{IndexedFacts, NodePosition, ResourceAmounts, gpu_groups};
use crate::policy::billing::billing;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterCapacity {
    pub all: Amounts,
    /// The unallocated resources of the nodes that are down or drained.
    pub down: Amounts,
    /// The cloud nodes that are powered down. They are not in `down`.
    pub powered_down: Amounts,
    /// The reservations, present and future, by name.
    pub reserved: OrdMap<String, Arc<ReservedCapacity>>,
}

impl ClusterCapacity {
    pub fn of(state: &IndexedFacts) -> Self {
        let layout = state.layout();
        let mut nodes = Vec::from_iter(layout.nodes().map(|(node, config)| {
            let is_powered_down = config.state() == DeclaredState::Cloud
                && state.power().phase(node) == Phase::PoweredDown;
            NodeCapacity {
                is_powered_down,
                config,
                capacity: layout.capacity(node),
                partitions: Vec::new(),
                unused: state
                    .outage(&config.name)
                    .map(|_| (unallocated(state, node), state.usage(node).jobs().next().is_none())),
            }
        }));
        for partition in layout.partitions() {
            partition.nodes.iter().for_each(|node| nodes[node.0].partitions.push(partition.index));
        }
        let mut capacity = Self::of_nodes(state, &Vec::from_iter(&nodes));
        for reservation in state.reservations() {
            let indexes = reservation.nodes.iter().map(|name| layout.find_node(name));
            let whole = indexes.clone().flatten().filter(|_| reservation.parts.is_empty());
            let mut own = Self::of_nodes(state, &Vec::from_iter(whole.map(|node| &nodes[node.0])));
            for (node, part) in indexes.zip(&reservation.parts).filter_map(|(n, p)| Some((n?, p))) {
                add(
                    &mut own.all,
                    &nodes[node.0].priced(state, &ResourceAmounts::of_part(part), 0),
                    1,
                );
            }
            for Counted { name, count, .. } in &reservation.licenses {
                add(&mut own.all, &[(format!("license/{name}"), *count)].into(), 1);
            }
            let reserved = ReservedCapacity::new(reservation, own.all, own.down, state.directory());
            capacity.reserved.insert(reservation.name.clone(), Arc::new(reserved));
        }
        for Counted { name, count, .. } in &state.config().licenses {
            add(&mut capacity.all, &[(format!("license/{name}"), *count)].into(), 1);
        }
        capacity
    }

    fn of_nodes(state: &IndexedFacts, nodes: &[&NodeCapacity]) -> Self {
        let mut capacity = Self::default();
        // Every controller does this as it applies the log, so equal neighbouring nodes are priced
        // only once.
        for alike in nodes.chunk_by(|one, next| one.is_like(next)) {
            let node = alike[0];
            let count = alike.len() as u64;
            add(&mut capacity.all, &node.priced(state, node.capacity, 1), count);
            if node.is_powered_down {
                add(&mut capacity.powered_down, &node.priced(state, node.capacity, 1), count);
            } else if let Some((free, is_empty)) = &node.unused {
                add(&mut capacity.down, &node.priced(state, free, (*is_empty).into()), count);
            }
        }
        capacity
    }

    /// Whether the capacity may differ after a batch, which led to `state` and ended these
    /// attempts.
    pub fn may_have_changed(state: &IndexedFacts, batch: &Batch, ended: &[Job]) -> bool {
        let events = batch.transactions.iter().flat_map(|transaction| &transaction.events);
        let mut events = events.flat_map(|event| &event.kind);
        let suspended_or_resumed = events.clone().filter_map(|event| match event {
            Kind::JobSuspended(it) => state.job(JobId(it.attempt?.job)).map(|job| &**job),
            _ => None,
        });
        let runs = ended.iter().chain(suspended_or_resumed).filter_map(Job::run);
        let mut nodes = runs.flat_map(|run| run.nodes());
        events.any(|event| EventTraits::of(event).changes_capacity)
            || nodes.any(|node| state.outage(node).is_some())
    }

    /// The capacity over a period, in amounts times seconds. `changes` are in order, and each lasts
    /// until the next.
    pub fn over(changes: &[(Time, Self)], period: Period) -> Self {
        let ends = changes.iter().skip(1).map(|(time, _)| *time).chain([period.until]);
        let mut total = Self::default();
        for ((from, capacity), to) in changes.iter().zip(ends) {
            let lasted = seconds(period.since.max(*from), period.until.min(to));
            add(&mut total.all, &capacity.all, lasted);
            add(&mut total.down, &capacity.down, lasted);
            add(&mut total.powered_down, &capacity.powered_down, lasted);
        }
        total
    }
}

/// What no job holds of a node. A GPU is held while any of its shards is.
fn unallocated(state: &IndexedFacts, node: NodePosition) -> ResourceAmounts {
    let mut free = state.free(node);
    for (count, group) in free.counts.iter_mut().zip(gpu_groups(state.layout().node(node))) {
        *count = group.filter(|gpu| state.usage(node).is_idle(*gpu)).count() as u64;
    }
    free
}

/// One node's part of the capacity.
struct NodeCapacity<'a> {
    config: &'a NodeConfig,
    capacity: &'a ResourceAmounts,
    partitions: Vec<usize>,
    /// For a node that is out of service: its unallocated resources, and whether it has no job.
    unused: Option<(ResourceAmounts, bool)>,
    is_powered_down: bool,
}

impl NodeCapacity<'_> {
    fn is_like(&self, other: &Self) -> bool {
        (self.capacity, &self.partitions, &self.unused, self.is_powered_down)
            == (other.capacity, &other.partitions, &other.unused, other.is_powered_down)
            && (&self.config.gpus, &self.config.resources)
                == (&other.config.gpus, &other.config.resources)
    }

    /// The amounts of `load`, with their billing in the most expensive of the node's partitions.
    fn priced(&self, state: &IndexedFacts, load: &ResourceAmounts, nodes: u64) -> Amounts {
        let mut amounts = amounts(self.config, load, nodes);
        let mut tres = Tres::default();
        amounts.iter().for_each(|(name, amount)| tres.set(name, (*amount).into()));
        let cost = |index: &usize| billing(state, state.layout().partitions().get(*index), &tres);
        let dearest = self.partitions.iter().map(cost).max().unwrap_or(0);
        amounts.insert(BILLING.into(), dearest.try_into().unwrap_or(u64::MAX));
        amounts
    }
}

/// A resource with a model counts both with and without the model in its name.
fn amounts(config: &NodeConfig, load: &ResourceAmounts, nodes: u64) -> Amounts {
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
        let capacity = |all, down| ClusterCapacity {
            all: cpus(all),
            down: cpus(down),
            ..ClusterCapacity::default()
        };
        let changes =
            [(0, capacity(4, 0)), (20, capacity(4, 2)), (25, capacity(8, 0)), (90, capacity(1, 1))];
        let changes = changes.map(|(second, capacity)| (Time(second * 1000), capacity));
        let period = Period { since: Time(10_000), until: Time(30_000) };
        assert_eq!(ClusterCapacity::over(&changes, period), capacity(15 * 4 + 5 * 8, 5 * 2));
    }
}
