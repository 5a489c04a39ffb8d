//! Fits one job onto nodes: the first that will do, each filled before the next is begun.

use std::cell::Cell;
use std::cmp::Reverse;

use muster_slurm::cost::{Work, charge};
use muster_slurm::syntax::constraint::Test;

use super::demand::{Demand, Gpus};
use super::offer::{Offer, Portion};
use super::reserved::is_within;
use crate::state::{Layout, Load, NodeIndex, Partition, State};

/// The portions that would meet `demand`, on the nodes for which `room` is some, in the nodes' order.
pub fn place(
    demand: &Demand,
    partition: &Partition,
    state: &State,
    room: impl Fn(NodeIndex) -> Option<Load>,
) -> Option<Vec<Portion>> {
    let layout = state.layout();
    let among = |alike: Option<&Test>| {
        let offer = |node| {
            charge(Work::Item, 2);
            let is_alike = alike.is_none_or(|test| test.passes(&layout.node(node).features));
            Offer::new(demand, layout, node, is_alike.then(|| room(node))??)
        };
        choose(demand, partition, layout, offer)
    };
    let chosen = match &demand.constraint.alike[..] {
        [] => among(None),
        alike => alike.iter().map(Some).find_map(among),
    };
    Some(divide(demand, chosen?, state))
}

/// Whether the job would fit on the nodes that are `open`, if nothing ran there.
pub fn fits_idle(
    demand: &Demand,
    partition: &Partition,
    state: &State,
    open: impl Fn(NodeIndex) -> bool,
) -> bool {
    let room = |node| open(node).then(|| state.layout().capacity(node).clone());
    place(demand, partition, state, room).is_some()
}

/// The nodes that the job might be placed on, once they have room.
pub fn candidates(demand: &Demand, partition: &Partition, state: &State) -> Vec<NodeIndex> {
    let is_required = |node| demand.required.binary_search(&node).is_ok();
    let needs_no_others = demand.max_nodes as usize <= demand.required.len();
    if needs_no_others
        || !demand.required.is_empty() && fits_idle(demand, partition, state, is_required)
    {
        return demand.required.clone();
    }
    let might_do = |node: &NodeIndex| {
        demand.excluded.binary_search(node).is_err()
            && is_within(state, demand, *node)
            && could_hold(demand, state.layout(), *node)
    };
    charge(Work::Glance, partition.nodes.len());
    partition.nodes.iter().copied().filter(might_do).collect()
}

/// Whether the node, idle, could take a part of the job.
pub fn could_hold(demand: &Demand, layout: &Layout, node: NodeIndex) -> bool {
    Offer::new(demand, layout, node, layout.capacity(node).clone()).is_some()
}

pub(super) fn job_gpus(demand: &Demand) -> u32 {
    if let Gpus::InAll(count) = demand.gpus { count } else { 0 }
}

fn choose(
    demand: &Demand,
    partition: &Partition,
    layout: &Layout,
    offer: impl Fn(NodeIndex) -> Option<Offer>,
) -> Option<Vec<Offer>> {
    let is_required = |node: &&NodeIndex| demand.required.binary_search(node).is_ok();
    let required = partition.nodes.iter().filter(is_required).take(demand.required.len());
    let required: Vec<_> = required.filter_map(|node| offer(*node)).collect();
    if required.len() < demand.required.len() || demand.requires_unknown {
        return None;
    }
    let has_offers = Cell::new(false);
    let others = || {
        let is_free =
            |node: &&NodeIndex| !is_required(node) && demand.excluded.binary_search(node).is_err();
        let offers = partition.nodes.iter().filter(is_free).filter_map(|node| offer(*node));
        offers.inspect(|_| has_offers.set(true))
    };
    let fill = |others: &mut dyn Iterator<Item = Offer>| {
        if demand.constraint.counts.is_empty() {
            return fill(demand, required.clone(), others);
        }
        let mut others = others.collect();
        let counted = count_out(demand, layout, required.clone(), &mut others)?;
        fill(demand, counted, &mut others.into_iter())
    };
    fill(&mut others()).or_else(|| {
        // With no offer at all, there is nothing to choose better.
        has_offers.get().then_some(())?;
        // Too few nodes are allowed for the first ones to do, but the roomiest may.
        let mut roomiest: Vec<_> = others().collect();
        roomiest.sort_by_key(|offer| Reverse((offer.job_gpus, offer.tasks)));
        fill(&mut roomiest.into_iter())
    })
}

/// The required nodes, and as many of `others` as each count of a feature still needs.
fn count_out(
    demand: &Demand,
    layout: &Layout,
    mut required: Vec<Offer>,
    others: &mut Vec<Offer>,
) -> Option<Vec<Offer>> {
    let mut counted = Vec::new();
    for (test, count) in &demand.constraint.counts {
        let passes = |offer: &mut Offer| test.passes(&layout.node(offer.node).features);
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

/// Adds nodes to those that must be among them, until the job fits.
fn fill(
    demand: &Demand,
    mut chosen: Vec<Offer>,
    others: &mut dyn Iterator<Item = Offer>,
) -> Option<Vec<Offer>> {
    let min_nodes = demand.min_nodes.max(demand.node_limits.0) as usize;
    let max_nodes = demand.max_nodes.min(demand.node_limits.1) as usize;
    let after = |(tasks, gpus): (u32, u32), offer: &Offer| {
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

/// Gives each node its least, and the rest to the first nodes that have room for it.
fn divide(demand: &Demand, mut chosen: Vec<Offer>, state: &State) -> Vec<Portion> {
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
