//! Decides what an administrator, a configuration or a partition asks of nodes' power.

use std::collections::BTreeSet;

use muster_proto::v1::event::Kind;
use muster_proto::v1::node_config::DeclaredState;
use muster_proto::v1::node_power::{Phase, Wish};
use muster_proto::v1::reboot_terms::NextState;
use muster_proto::v1::switch_nodes::Change;
use muster_proto::v1::{Config, Event, NodePower, Outage, RebootTerms, Refusal, SwitchNodes, User};
use muster_slurm::limits::NAME_BYTES;
use muster_slurm::refusal::{Code, refuse, refuse_with};

use super::changes::PowerChanges;
use crate::decide::cluster::nodes::{known_nodes, lose_jobs};
use crate::decide::outage::node_changed;
use crate::decide::{Decision, sizes};
use crate::state::State;

/// The bytes of reasons that one command may give to all its nodes together.
const REASONS_PER_COMMAND: usize = 2 << 20;

pub(in crate::decide) fn switch(
    state: &State,
    user: &User,
    request: &SwitchNodes,
) -> Result<Decision, Refusal> {
    let names = known_nodes(state, &request.nodes)?;
    sizes::check(&[
        ("the reason", request.reason.len(), NAME_BYTES),
        ("the reasons of all the nodes", request.reason.len() * names.len(), REASONS_PER_COMMAND),
    ])?;
    check_program(state.config(), request.change())?;
    let mut changes = PowerChanges::default();
    let mut events = Vec::new();
    for name in &names {
        let outage = state.outage(name).cloned().unwrap_or_default();
        let before = power_of(state, name);
        let Some(after) = wished(&before, &outage, request).filter(|it| *it != before) else {
            continue;
        };
        let drains =
            |power: &NodePower| matches!(power.wish(), Wish::PowerDownAsap | Wish::RebootAsap);
        if drains(&after) && !drains(&before) {
            let reason = match (&after.reboot, &*request.reason) {
                (Some(terms), _) => terms.reason.clone(),
                (None, "") => "POWER_DOWN_ASAP".into(),
                (None, given) => given.into(),
            };
            let (by, since_ms) = (user.name.clone(), state.now().0);
            let drained = Outage { drained: true, reason, by, since_ms, ..outage };
            events.push(node_changed(name, Some(drained)));
        } else if drains(&before) && !drains(&after) {
            events.push(node_changed(name, undrained(outage)));
        }
        changes.set(name, after);
    }
    events.extend(changes.into_events());
    if request.change() == Change::PowerDownForce {
        let names = BTreeSet::from_iter(names.iter().map(String::as_str));
        events.extend(lose_jobs(state, &names, &[], "was powered down"));
    }
    Ok(Decision::done(events))
}

fn check_program(config: &Config, change: Change) -> Result<(), Refusal> {
    let can_reboot = config.power.as_ref().is_some_and(|power| !power.reboot_program.is_empty());
    let lacking = match change {
        Change::Unspecified => return Err(refuse(Code::Malformed)),
        Change::CancelReboot => None,
        Change::Reboot | Change::RebootAsap => (!can_reboot).then_some("a RebootProgram"),
        _ if muster_slurm::power::saving(config).is_some() => None,
        _ => Some("both a ResumeProgram and a SuspendProgram"),
    };
    lacking.map_or(Ok(()), |what| Err(refuse_with(Code::Disabled, format!("that needs {what}"))))
}

/// The node's state with the wish, or `None` if the request does not apply to the node.
fn wished(before: &NodePower, outage: &Outage, request: &SwitchNodes) -> Option<NodePower> {
    let (phase, earlier) = (before.phase(), before.wish());
    let with = |wish: Wish, reboot| NodePower { wish: wish.into(), reboot, ..before.clone() };
    // A request undoes only a drain that a request made.
    let may_drain = !outage.drained || matches!(earlier, Wish::PowerDownAsap | Wish::RebootAsap);
    match request.change() {
        _ if outage.future || phase == Phase::Rebooting => None,
        Change::PowerUp if matches!(phase, Phase::PoweringDown | Phase::PoweredDown) => {
            Some(with(Wish::PowerUp, None))
        }
        Change::PowerUp => before.reboot.is_none().then(|| with(Wish::None, None)),
        Change::PowerDown | Change::PowerDownAsap | Change::PowerDownForce
            if phase == Phase::PoweringDown =>
        {
            Some(with(Wish::None, None))
        }
        Change::PowerDownAsap | Change::PowerDownForce if may_drain => {
            Some(with(Wish::PowerDownAsap, None))
        }
        Change::PowerDown | Change::PowerDownAsap | Change::PowerDownForce => {
            (earlier != Wish::PowerDownAsap).then(|| with(Wish::PowerDown, None))
        }
        Change::Reboot | Change::RebootAsap if phase == Phase::On && earlier == Wish::None => {
            let is_urgent = request.change() == Change::RebootAsap;
            let reason = match (&*request.reason, &*outage.reason) {
                ("", _) if is_urgent => "Reboot ASAP",
                ("", "") => "reboot requested",
                ("", reason) | (reason, _) => reason,
            };
            let next_state = match request.next_state() {
                NextState::Keep if is_urgent => NextState::Resume,
                given => given,
            };
            let terms = RebootTerms { next_state: next_state.into(), reason: reason.into() };
            Some(with(
                if is_urgent && may_drain { Wish::RebootAsap } else { Wish::Reboot },
                Some(terms),
            ))
        }
        Change::CancelReboot => before.reboot.as_ref().map(|_| with(Wish::None, None)),
        Change::Reboot | Change::RebootAsap | Change::Unspecified => None,
    }
}

pub(super) fn power_of(state: &State, node: &str) -> NodePower {
    state.node(node).map(|known| known.power.clone()).unwrap_or_default()
}

/// What is left of an outage without its drain.
pub(in crate::decide) fn undrained(outage: Outage) -> Option<Outage> {
    outage.down.then_some(Outage { drained: false, failing: false, unfit: false, ..outage })
}

/// What `State=RESUME` does to these nodes' power: it ends their powering down, and their reboots.
pub(in crate::decide) fn resume<'a>(
    state: &State,
    nodes: impl Iterator<Item = &'a str>,
) -> Vec<Kind> {
    let mut changes = PowerChanges::default();
    for (node, phase) in nodes.filter_map(|node| Some((node, resumed_phase(state, node)?))) {
        changes.set(
            node,
            NodePower { phase: phase.into(), since_ms: state.now().0, ..<_>::default() },
        );
    }
    changes.into_events().collect()
}

/// The phase that `State=RESUME` gives a node, if it changes the node's power.
pub(in crate::decide) fn resumed_phase(state: &State, node: &str) -> Option<Phase> {
    let power = &state.node(node)?.power;
    match power.phase() {
        Phase::PoweringDown => Some(Phase::PoweredDown),
        _ => power.reboot.as_ref().map(|_| Phase::On),
    }
}

/// Cloud nodes begin powered down. Any other node that is new to the cluster begins on.
pub(in crate::decide) fn declare(
    state: &State,
    config: &Config,
) -> impl Iterator<Item = Kind> + use<> {
    let mut changes = PowerChanges::default();
    for node in &config.nodes {
        let is_new = state.layout().find_node(&node.name).is_none();
        let is_unseen = state.node(&node.name).is_none_or(|known| known.incarnation.is_none());
        let is_untouched = power_of(state, &node.name) == NodePower::default();
        if node.state() == DeclaredState::Cloud && (is_new || is_unseen && is_untouched) {
            let (phase, since_ms) = (Phase::PoweredDown.into(), state.now().0);
            changes.set(&node.name, NodePower { phase, since_ms, ..NodePower::default() });
        } else if is_new && !is_untouched {
            changes.set(&node.name, NodePower::default());
        }
    }
    changes.into_events()
}

/// `PowerDownOnIdle`: the nodes on which `events` started jobs are to be powered down once they are idle.
pub fn follow_starts(state: &State, events: &[Event]) -> Vec<Kind> {
    let mut nodes = BTreeSet::new();
    for event in events.iter().filter(|_| muster_slurm::power::saving(state.config()).is_some()) {
        if let Some(Kind::JobStarted(started)) = &event.kind
            && let Some(allocation) = &started.allocation
            && let Some(partition) = state.layout().find_partition(&allocation.partition)
            && partition.config.power.is_some_and(|times| times.powers_down_on_idle)
        {
            nodes.extend(allocation.shares.iter().map(|share| &share.node));
        }
    }
    let mut changes = PowerChanges::default();
    for (node, power) in nodes.into_iter().map(|node| (node, power_of(state, node))) {
        if matches!(power.wish(), Wish::None | Wish::PowerUp) {
            changes.set(node, NodePower { wish: Wish::PowerDown.into(), ..power });
        }
    }
    changes.into_events().collect()
}
