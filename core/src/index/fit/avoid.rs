//! Keeps wide jobs off suspect nodes, unless they could not run without them.

use super::demand::JobDemand;
use super::kept::kept_until;
use super::offer::NodeOffer;
use super::place::choose_within;
use super::reserved;
use crate::index::resources::IndexedFacts;
use crate::index::resources::layout::Partition;
use crate::index::resources::node_position::NodePosition;

/// The nodes that `choose` finds for the job, with no suspect among them if the job can do without.
pub(super) fn around_suspects(
    demand: &JobDemand,
    partition: &Partition,
    state: &IndexedFacts,
    choose: impl Fn(&JobDemand) -> Option<Vec<NodeOffer>>,
) -> Option<Vec<NodeOffer>> {
    let anywhere = choose(demand)?;
    let suspects = unwanted(demand, partition, state);
    if !anywhere.iter().any(|offer| suspects.binary_search(&offer.node).is_ok()) {
        return Some(anywhere);
    }
    let careful = excluding(demand, &suspects);
    choose(&careful).or_else(|| (!can_run(&careful, partition, state)).then_some(anywhere))
}

/// The suspects that the job waits rather than use.
pub fn avoided_nodes(
    demand: &JobDemand,
    partition: &Partition,
    state: &IndexedFacts,
) -> Vec<NodePosition> {
    let mut suspects = unwanted(demand, partition, state);
    suspects.retain(|node| !state.has_outage(*node) && partition.nodes.contains(node));
    let can_wait = !suspects.is_empty() && can_run(&excluding(demand, &suspects), partition, state);
    if can_wait { suspects } else { Vec::new() }
}

/// If the job is wide, the suspects that it does not ask for by name, sorted.
fn unwanted(demand: &JobDemand, partition: &Partition, state: &IndexedFacts) -> Vec<NodePosition> {
    let width = || if demand.spreads { demand.max_nodes } else { demand.fewest_nodes(partition) };
    if !demand.avoids_suspects || width() < state.config().suspect_avoid_width {
        return Vec::new();
    }
    let suspects = state.suspects().iter().filter_map(|name| state.layout().find_node(name));
    let mut nodes =
        Vec::from_iter(suspects.filter(|it| demand.required.binary_search(it).is_err()));
    nodes.sort();
    nodes
}

fn excluding(demand: &JobDemand, nodes: &[NodePosition]) -> JobDemand {
    let mut demand = demand.clone();
    demand.excluded.extend(nodes);
    demand.excluded.sort();
    demand
}

/// Whether the job would fit now if no other job ran, on the nodes that are in service and that the
/// reservations leave it. A node that is kept for an expedited job is worth waiting for.
fn can_run(demand: &JobDemand, partition: &Partition, state: &IndexedFacts) -> bool {
    let room = |node| {
        let start = kept_until(state, demand, node).unwrap_or_default().max(state.now());
        let span = reserved::span(state, demand, start);
        let is_usable =
            state.takes_jobs(node, |_| true) && reserved::is_open(state, demand, node, &span);
        let all = is_usable.then(|| state.layout().capacity(node).clone())?;
        Some(reserved::node_room(state, demand, (node, &span), all, &|_| <_>::default()))
    };
    choose_within(demand, partition, state, state.layout().sizes(), room).is_some()
}
