//! Which idle nodes stay up, by `SuspendExcNodes`, `SuspendExcParts` and `SuspendExcStates`.

use std::collections::BTreeSet;

use muster_proto::v1::PowerSaving;
use muster_proto::v1::node_config::DeclaredState;
use muster_proto::v1::node_power::Phase;

use crate::index::{NodePosition, is_maintenance};
use crate::state::State;

/// What the leader knows of its nodes beyond the log.
pub trait NodeKnowledge {
    fn responds(&self, node: &str) -> bool;
    /// The nodes that the backfill plan keeps for waiting jobs.
    fn planned_nodes(&self, state: &State) -> BTreeSet<NodePosition>;
}

/// Takes the nodes that must stay up out of `idle`.
pub(super) fn exclude(
    state: &State,
    known: &impl NodeKnowledge,
    settings: &PowerSaving,
    idle: &mut BTreeSet<NodePosition>,
) {
    let layout = state.layout();
    let partitions = settings.kept_partitions.iter().filter_map(|name| layout.find_partition(name));
    partitions.flat_map(|partition| &partition.nodes).for_each(|node| _ = idle.remove(node));
    for name in &settings.kept_states {
        let planned = if name == "PLANNED" { known.planned_nodes(state) } else { <_>::default() };
        idle.retain(|node| !planned.contains(node) && !is_in(state, known, *node, name));
    }
    // Counts go last, so that a node which stays up for another reason counts towards them.
    let (whole, counted): (Vec<_>, Vec<_>) =
        settings.kept_nodes.iter().partition(|it| it.count.is_none());
    for kept in whole.into_iter().chain(counted) {
        let Ok(listed) = layout.resolve(&kept.nodes) else { continue };
        let is_usable = |node: &&NodePosition| {
            let is_up = matches!(state.power().phase(**node), Phase::On | Phase::PoweringUp);
            kept.count.is_none() || is_up && !state.has_outage(**node)
        };
        let (leaving, staying): (Vec<NodePosition>, Vec<_>) =
            listed.nodes.iter().filter(is_usable).partition(|node| idle.contains(node));
        let lacking =
            kept.count.map_or(usize::MAX, |it| (it as usize).saturating_sub(staying.len()));
        leaving.iter().take(lacking).for_each(|node| _ = idle.remove(node));
    }
}

fn is_in(state: &State, known: &impl NodeKnowledge, node: NodePosition, name: &str) -> bool {
    let config = state.layout().node(node);
    let outage = || state.outage(&config.name).cloned().unwrap_or_default();
    let mut begun = state.reservations_on(node).iter().filter(|it| it.start_ms <= state.now().0);
    match name {
        "CLOUD" => config.state() == DeclaredState::Cloud,
        "DYNAMIC_NORM" => config.is_dynamic,
        "DOWN" => outage().down,
        "DRAIN" => outage().drained && !outage().failing,
        "FAIL" => outage().failing,
        "INVALID_REG" => outage().unfit,
        "NOT_RESPONDING" => !known.responds(&config.name),
        "MAINTENANCE" => begun.any(|reservation| is_maintenance(reservation)),
        "RESERVED" => begun.next().is_some(),
        _ => false,
    }
}
