//! Fits one job onto nodes. The first suitable nodes are used, unless their places matter to the job.

use std::cell::Cell;

use muster_proto::v1::node_power::Phase;
use muster_slurm::cost::{Work, charge};
use muster_slurm::syntax::constraint::FeatureTest;

use super::arrange::{Arrangement, NodeArranger};
use super::avoid::around_suspects;
use super::demand::JobDemand;
use super::divide::divide;
use super::fill::fill;
use super::offer::{NodeOffer, NodePortion};
use super::reach::within_reach;
use super::reserved::is_within;
use crate::index::resources::IndexedFacts;
use crate::index::resources::amounts::ResourceAmounts;
use crate::index::resources::layout::{ClusterLayout, Partition};
use crate::index::resources::node_position::NodePosition;
use crate::index::resources::summary::NodeSummaries;

/// How many nodes' summaries are compared for the cost of one [`Work::Item`].
const SUMMARIES_PER_ITEM: usize = 4;

/// The portions that would meet `demand`, in the nodes' order. `room` gives what is free on a node,
/// or `None` if the node may not be used. A wide job gets no suspect node that it can do without.
pub fn place(
    demand: &JobDemand,
    partition: &Partition,
    state: &IndexedFacts,
    room: impl Fn(NodePosition) -> Option<ResourceAmounts>,
) -> Option<Vec<NodePortion>> {
    place_within(demand, partition, state, state.layout().sizes(), room)
}

/// As [`place`], but faster, for a `room` that is never more than what is free now.
pub fn place_now(
    demand: &JobDemand,
    partition: &Partition,
    state: &IndexedFacts,
    room: impl Fn(NodePosition) -> Option<ResourceAmounts>,
) -> Option<Vec<NodePortion>> {
    let room = |node| Some(within_reach(state, demand, node, room(node)?));
    place_within(demand, partition, state, state.spare(), room)
}

fn place_within(
    demand: &JobDemand,
    partition: &Partition,
    state: &IndexedFacts,
    bounds: &NodeSummaries,
    room: impl Fn(NodePosition) -> Option<ResourceAmounts>,
) -> Option<Vec<NodePortion>> {
    let choose = |demand: &JobDemand| choose_within(demand, partition, state, bounds, &room);
    Some(divide(demand, around_suspects(demand, partition, state, choose)?, state))
}

/// `room` is asked only about the nodes that `bounds` does not rule out.
pub(super) fn choose_within(
    demand: &JobDemand,
    partition: &Partition,
    state: &IndexedFacts,
    bounds: &NodeSummaries,
    room: impl Fn(NodePosition) -> Option<ResourceAmounts>,
) -> Option<Vec<NodeOffer>> {
    if demand.node_counts.is_empty() {
        return choose_any_count(demand, partition, state, bounds, &room);
    }
    let found = choose_any_count(demand, partition, state, bounds, &room)?.len() as u32;
    let exactly = |count: &u32| {
        let exact = JobDemand { min_nodes: *count, max_nodes: *count, ..demand.clone() };
        choose_any_count(&exact, partition, state, bounds, &room)
    };
    let allowed = demand.min_nodes..=demand.max_nodes;
    let mut counts = demand.node_counts.iter().filter(|count| allowed.contains(count));
    // A job that spreads has found the most nodes that it can have, and any other the fewest.
    match demand.spreads {
        true => exactly(counts.rfind(|count| **count <= found)?),
        false => exactly(counts.find(|count| **count >= found)?),
    }
}

fn choose_any_count(
    demand: &JobDemand,
    partition: &Partition,
    state: &IndexedFacts,
    bounds: &NodeSummaries,
    room: &impl Fn(NodePosition) -> Option<ResourceAmounts>,
) -> Option<Vec<NodeOffer>> {
    let layout = state.layout();
    let need = demand.summary();
    let seen = Cell::new(0);
    let might_hold = |node| {
        seen.update(|count| count + 1);
        bounds.might_hold(node, &need)
    };
    let among = |alike: Option<&FeatureTest>| {
        let offer = |node| {
            charge(Work::Glance, 1);
            let is_alike = alike.is_none_or(|test| test.passes(&layout.node(node).features));
            NodeOffer::new(demand, layout, node, is_alike.then(|| room(node))??)
        };
        choose(demand, partition, state, might_hold, offer)
    };
    let chosen = match &demand.constraint.alike[..] {
        [] => among(None),
        alike => alike.iter().map(Some).find_map(among),
    };
    charge(Work::Item, seen.get() / SUMMARIES_PER_ITEM);
    chosen
}

/// Whether the job would fit on the nodes that are `open`, if nothing ran there.
pub fn fits_idle(
    demand: &JobDemand,
    partition: &Partition,
    state: &IndexedFacts,
    open: impl Fn(NodePosition) -> bool,
) -> bool {
    let room = |node| open(node).then(|| state.layout().capacity(node).clone());
    choose_within(demand, partition, state, state.layout().sizes(), room).is_some()
}

/// The nodes that the job might be placed on, once they have room.
pub fn candidates(
    demand: &JobDemand,
    partition: &Partition,
    state: &IndexedFacts,
) -> Vec<NodePosition> {
    let is_required = |node| demand.required.binary_search(&node).is_ok();
    let needs_no_others = demand.max_nodes as usize <= demand.required.len();
    if needs_no_others
        || !demand.required.is_empty() && fits_idle(demand, partition, state, is_required)
    {
        return demand.required.clone();
    }
    let need = demand.summary();
    let might_do = |node: &NodePosition| {
        state.layout().sizes().might_hold(*node, &need)
            && demand.excluded.binary_search(node).is_err()
            && is_within(state, demand, *node)
            && could_hold(demand, state.layout(), *node)
    };
    charge(Work::Glance, partition.nodes.len());
    partition.nodes.iter().copied().filter(might_do).collect()
}

/// Whether the node could take a part of the job if it were idle.
pub fn could_hold(demand: &JobDemand, layout: &ClusterLayout, node: NodePosition) -> bool {
    NodeOffer::new(demand, layout, node, layout.capacity(node).clone()).is_some()
}

fn choose(
    demand: &JobDemand,
    partition: &Partition,
    state: &IndexedFacts,
    might_hold: impl Fn(NodePosition) -> bool,
    offer: impl Fn(NodePosition) -> Option<NodeOffer>,
) -> Option<Vec<NodeOffer>> {
    let layout = state.layout();
    let is_required = |node: &&NodePosition| demand.required.binary_search(node).is_ok();
    let required = partition.nodes.iter().filter(is_required).take(demand.required.len());
    let required: Vec<_> = required.filter_map(|node| offer(*node)).collect();
    if required.len() < demand.required.len() || demand.requires_unknown {
        return None;
    }
    let others = || {
        let is_free = |node: &&NodePosition| {
            might_hold(**node) && !is_required(node) && demand.excluded.binary_search(node).is_err()
        };
        state.power().awake_first(&partition.nodes).filter(is_free).filter_map(|node| offer(*node))
    };
    let anywhere = fill(demand, layout, &required, others)?;
    if anywhere.len() == 1 || demand.arrangement == Arrangement::default() {
        return Some(anywhere);
    }
    let mut others = Vec::from_iter(others());
    let arrange = |others: &[NodeOffer]| {
        NodeArranger { demand, layout, required: &required, others }.arrange(&anywhere)
    };
    let awake =
        others.partition_point(|offer| state.power().phase(offer.node) != Phase::PoweredDown);
    if awake < others.len() {
        if let Some(chosen) = arrange(&others[..awake]) {
            return Some(chosen);
        }
        others.sort_by_key(|offer| layout.node(offer.node).weight);
    }
    arrange(&others)
}
