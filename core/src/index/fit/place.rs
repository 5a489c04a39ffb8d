//! Fits one job onto nodes. The first suitable nodes are used, and each is filled before the next.

use std::cell::Cell;
use std::cmp::Reverse;

use muster_slurm::cost::{Work, charge};
use muster_slurm::syntax::constraint::FeatureTest;

use super::demand::{GpuDemand, JobDemand};
use super::offer::{NodeOffer, NodePortion};
use super::reserved::is_within;
use crate::index::resources::IndexedFacts;
use crate::index::resources::amounts::ResourceAmounts;
use crate::index::resources::layout::{ClusterLayout, Partition};
use crate::index::resources::node_position::NodePosition;
use crate::index::resources::summary::NodeSummaries;

/// How many nodes' summaries are compared for the cost of one [`Work::Item`].
const SUMMARIES_PER_ITEM: usize = 4;

/// The portions that would meet `demand`, in the nodes' order. `room` gives what is free on a node,
/// or `None` if the node may not be used.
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
    place_within(demand, partition, state, state.spare(), room)
}

/// `room` is asked only about the nodes that `bounds` does not rule out.
fn place_within(
    demand: &JobDemand,
    partition: &Partition,
    state: &IndexedFacts,
    bounds: &NodeSummaries,
    room: impl Fn(NodePosition) -> Option<ResourceAmounts>,
) -> Option<Vec<NodePortion>> {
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
        choose(demand, partition, layout, might_hold, offer)
    };
    let chosen = match &demand.constraint.alike[..] {
        [] => among(None),
        alike => alike.iter().map(Some).find_map(among),
    };
    charge(Work::Item, seen.get() / SUMMARIES_PER_ITEM);
    Some(divide(demand, chosen?, state))
}

/// Whether the job would fit on the nodes that are `open`, if nothing ran there.
pub fn fits_idle(
    demand: &JobDemand,
    partition: &Partition,
    state: &IndexedFacts,
    open: impl Fn(NodePosition) -> bool,
) -> bool {
    let room = |node| open(node).then(|| state.layout().capacity(node).clone());
    place(demand, partition, state, room).is_some()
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

pub(crate) fn job_gpus(demand: &JobDemand) -> u32 {
    if let GpuDemand::InAll(count) = demand.gpus { count } else { 0 }
}

fn choose(
    demand: &JobDemand,
    partition: &Partition,
    layout: &ClusterLayout,
    might_hold: impl Fn(NodePosition) -> bool,
    offer: impl Fn(NodePosition) -> Option<NodeOffer>,
) -> Option<Vec<NodeOffer>> {
    let is_required = |node: &&NodePosition| demand.required.binary_search(node).is_ok();
    let required = partition.nodes.iter().filter(is_required).take(demand.required.len());
    let required: Vec<_> = required.filter_map(|node| offer(*node)).collect();
    if required.len() < demand.required.len() || demand.requires_unknown {
        return None;
    }
    let has_offers = Cell::new(false);
    let others = || {
        let is_free = |node: &&NodePosition| {
            might_hold(**node) && !is_required(node) && demand.excluded.binary_search(node).is_err()
        };
        let offers = partition.nodes.iter().filter(is_free).filter_map(|node| offer(*node));
        offers.inspect(|_| has_offers.set(true))
    };
    let fill = |others: &mut dyn Iterator<Item = NodeOffer>| {
        if demand.constraint.counts.is_empty() {
            return fill(demand, required.clone(), others);
        }
        let mut others = others.collect();
        let counted = count_out(demand, layout, required.clone(), &mut others)?;
        fill(demand, counted, &mut others.into_iter())
    };
    fill(&mut others()).or_else(|| {
        // If no node made an offer, another order of the nodes cannot help.
        has_offers.get().then_some(())?;
        // The first nodes were too small for the job's limit on nodes, so try the nodes with the
        // most room.
        let mut roomiest: Vec<_> = others().collect();
        roomiest.sort_by_key(|offer| Reverse((offer.job_gpus, offer.tasks)));
        fill(&mut roomiest.into_iter())
    })
}

/// The required nodes, and as many of `others` as each feature count in `--constraint` still needs.
fn count_out(
    demand: &JobDemand,
    layout: &ClusterLayout,
    mut required: Vec<NodeOffer>,
    others: &mut Vec<NodeOffer>,
) -> Option<Vec<NodeOffer>> {
    let mut counted = Vec::new();
    for (test, count) in &demand.constraint.counts {
        let passes = |offer: &mut NodeOffer| test.passes(&layout.node(offer.node).features);
        let wanted = counted.len() + *count as usize;
        counted.extend(
            required
                .extract_if(.., passes)
                .chain(others.extract_if(.., passes))
                .take(*count as usize),
        );
        (counted.len() == wanted).then_some(())?;
    }
    counted.extend(required);
    Some(counted)
}

/// Adds nodes from `others` to `chosen` until the job fits.
fn fill(
    demand: &JobDemand,
    mut chosen: Vec<NodeOffer>,
    others: &mut dyn Iterator<Item = NodeOffer>,
) -> Option<Vec<NodeOffer>> {
    let min_nodes = demand.min_nodes.max(demand.node_limits.0) as usize;
    let max_nodes = demand.max_nodes.min(demand.node_limits.1) as usize;
    let after = |(tasks, gpus): (u32, u32), offer: &NodeOffer| {
        (tasks.saturating_sub(offer.tasks), gpus.saturating_sub(offer.job_gpus))
    };
    let mut left = chosen.iter().fold((demand.tasks.unwrap_or(0), job_gpus(demand)), after);
    while chosen.len() < max_nodes
        && (chosen.len() < min_nodes || left != (0, 0) || demand.spreads)
        && let Some(offer) = others.next()
    {
        left = after(left, &offer);
        chosen.push(offer);
    }
    ((min_nodes..=max_nodes).contains(&chosen.len()) && left == (0, 0)).then_some(chosen)
}

/// Gives each node its minimum of tasks and GPUs, and the rest to the first nodes that have room.
fn divide(
    demand: &JobDemand,
    mut chosen: Vec<NodeOffer>,
    state: &IndexedFacts,
) -> Vec<NodePortion> {
    charge(Work::Name, chosen.len());
    chosen.sort_by_key(|offer| offer.node);
    let nodes = chosen.len() as u32;
    let mut spare_tasks = demand.tasks.map_or(0, |tasks| tasks - nodes);
    let mut spare_gpus = job_gpus(demand).saturating_sub(nodes);
    let draw = |spare: &mut u32, least: u32, most: u32| {
        let extra = most.saturating_sub(least).min(*spare);
        *spare -= extra;
        least + extra
    };
    let portions = chosen.iter().map(|offer| {
        let tasks = draw(&mut spare_tasks, demand.tasks_per_node.0, offer.tasks);
        offer.take(demand, state, tasks, draw(&mut spare_gpus, 1, offer.job_gpus))
    });
    portions.collect()
}
