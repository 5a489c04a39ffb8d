//! Amounts alone do not tell whether a job fits, if it matters to the job which CPUs or GPUs are
//! free. This lowers a node's room to what such a job could take at present.

use super::demand::JobDemand;
use super::reserved;
use super::sockets::reachable_cpus;
use super::topology::NodeTopology;
use crate::index::resources::amounts::ResourceAmounts;
use crate::index::resources::node_position::NodePosition;
use crate::index::resources::{IndexedFacts, shards};

/// An idle node's room is lowered only by reservations, since an offer applies the other rules to it.
pub fn within_reach(
    state: &IndexedFacts,
    demand: &JobDemand,
    node: NodePosition,
    mut room: ResourceAmounts,
) -> ResourceAmounts {
    if !state.parts_of(node).is_empty() {
        let span = reserved::span(state, demand, state.now());
        let load_of =
            |is_counted: &dyn Fn(&str) -> bool| reserved::present_load(state, node, is_counted);
        room = reserved::node_room(state, demand, (node, &span), room, &load_of);
    }
    let config = state.layout().node(node);
    let is_particular = demand.sockets.are_particular() && !demand.whole_nodes;
    if !is_particular && config.shards.is_empty() || state.usage(node).jobs().next().is_none() {
        return room;
    }
    let usage = state.usage(node);
    shards::narrow(config, usage, &mut room);
    if let Some(position) = shards::position(config).filter(|_| demand.shards() > 0) {
        let on_one_gpu = shards::free(config, usage).map(|(_, free)| free).max().unwrap_or(0);
        room.counts[position] = room.count(position).min(on_one_gpu);
    }
    if is_particular {
        room.cpus = room.cpus.min(reachable_cpus(demand, &NodeTopology::new(state, node), usage));
    }
    room
}
