//! Takes nodes in a given order until a job fits on them.

use std::cmp::Reverse;

use super::demand::JobDemand;
use super::offer::NodeOffer;
use crate::index::resources::layout::ClusterLayout;

/// The `required` nodes, and as many of `others` as the job needs. If the first nodes are too small
/// for the job's limit on nodes, those with the most room are tried.
pub(super) fn fill<Offers: Iterator<Item = NodeOffer>>(
    demand: &JobDemand,
    layout: &ClusterLayout,
    required: &[NodeOffer],
    others: impl Fn() -> Offers,
) -> Option<Vec<NodeOffer>> {
    let mut in_order = others().peekable();
    let has_offers = !required.is_empty() || in_order.peek().is_some();
    fill_in_order(demand, layout, required.to_vec(), &mut in_order).or_else(|| {
        // If no node made an offer, another order of the nodes cannot help.
        let mut roomiest = Vec::from_iter(has_offers.then(others)?);
        roomiest.sort_by_key(|offer| Reverse((offer.job_gpus, offer.tasks)));
        fill_in_order(demand, layout, required.to_vec(), &mut roomiest.into_iter())
    })
}

pub(super) fn fill_in_order(
    demand: &JobDemand,
    layout: &ClusterLayout,
    required: Vec<NodeOffer>,
    others: &mut dyn Iterator<Item = NodeOffer>,
) -> Option<Vec<NodeOffer>> {
    if demand.constraint.counts.is_empty() {
        return add_nodes(demand, required, others);
    }
    let mut others = others.collect();
    let counted = count_out(demand, layout, required, &mut others)?;
    add_nodes(demand, counted, &mut others.into_iter())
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
fn add_nodes(
    demand: &JobDemand,
    mut chosen: Vec<NodeOffer>,
    others: &mut dyn Iterator<Item = NodeOffer>,
) -> Option<Vec<NodeOffer>> {
    let min_nodes = demand.min_nodes.max(demand.limits.min_nodes) as usize;
    let max_nodes = demand.max_nodes.min(demand.limits.max_nodes) as usize;
    let after = |(tasks, gpus): (u32, u32), offer: &NodeOffer| {
        (tasks.saturating_sub(offer.tasks), gpus.saturating_sub(offer.job_gpus))
    };
    let mut left = chosen.iter().fold((demand.tasks.unwrap_or(0), demand.job_gpus()), after);
    while chosen.len() < max_nodes
        && (chosen.len() < min_nodes || left != (0, 0) || demand.spreads)
        && let Some(offer) = others.next()
    {
        left = after(left, &offer);
        chosen.push(offer);
    }
    ((min_nodes..=max_nodes).contains(&chosen.len()) && left == (0, 0)).then_some(chosen)
}
