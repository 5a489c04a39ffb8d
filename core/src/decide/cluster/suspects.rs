//! Decides which suspects the leader acts on, and which of them it drains.

use std::collections::BTreeSet;
use std::time::Duration;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{Config, Suspect, SuspectsChanged};
use muster_slurm::units::Time;

use crate::decide::outage::drain_for_fault;
use crate::state::State;

const USUAL_INTERVAL: Duration = Duration::from_mins(1);

/// How often the leader looks for suspects. `None` unless the site has it act on them.
pub fn interval(config: &Config) -> Option<Duration> {
    let given = Duration::from_secs(config.suspect_interval_s.into());
    let settings =
        [config.suspect_avoid_width, config.suspect_drain_limit, config.suspect_drain_percent];
    (settings != [0; 3]).then_some(if given.is_zero() { USUAL_INTERVAL } else { given })
}

/// `found` are the suspects in the state of the time `as_of`, worst first. A node that has been resumed
/// since is left alone. A drained suspect stays one until it is resumed, so that it counts towards the limit.
pub fn act_on(state: &State, found: &[Suspect], as_of: Time) -> Vec<Kind> {
    let config = state.config();
    if interval(config).is_none() {
        return Vec::new();
    }
    let is_configured = |node: &str| state.layout().find_node(node).is_some();
    let is_repaired = |node| state.node(node).is_some_and(|known| known.repaired >= Some(as_of));
    let mut found = Vec::from_iter(found);
    found.retain(|it| is_configured(&it.node) && !is_repaired(&it.node));
    let is_drained =
        |node: &&String| is_configured(node) && state.outage(node).is_some_and(|it| it.drained);
    let still_drained = state.suspects().iter().filter(is_drained);
    let nodes = BTreeSet::from_iter(found.iter().map(|it| &it.node).chain(still_drained));

    let mut events = Vec::new();
    if !nodes.iter().copied().eq(state.suspects()) {
        let nodes = nodes.iter().copied().cloned().collect();
        events.push(Kind::SuspectsChanged(SuspectsChanged { nodes }));
    }
    let share = config.nodes.len() * config.suspect_drain_percent as usize / 100;
    let limit = share.max(config.suspect_drain_limit as usize);
    let mut drained = BTreeSet::from_iter(nodes.into_iter().filter(is_drained));
    // A silent node would return by itself. Any other outage has a reason that must not be replaced.
    let is_silent_or_up = |it: &&Suspect| state.outage(&it.node).is_none_or(|it| it.silent);
    for suspect in found.into_iter().filter(is_silent_or_up) {
        if drained.len() < limit && drained.insert(&suspect.node) {
            events.extend(drain_for_fault(state, &suspect.node, reason(suspect)));
        }
    }
    events
}

fn reason(Suspect { gpu, failures, jobs, expected_failures, .. }: &Suspect) -> String {
    let gpu = gpu.map_or(String::new(), |index| format!(" GPU {index}"));
    format!("Suspect{gpu}: {failures} of {jobs} jobs failed, {expected_failures:.1} expected")
}
