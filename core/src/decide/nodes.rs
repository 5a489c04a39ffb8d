//! Nodes entering and leaving service, and what that does to their jobs.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::event::Kind;
use muster_proto::v1::update_nodes::Change;
use muster_proto::v1::{
    Hello, NodeChanged, NodeRegistered, Outage, Outcome, Refusal, UnitId, UpdateNodes, User,
    outcome,
};
use prost::Message;

use super::Decision;
use super::ending::{Part, settle};
use crate::limits::{HARDWARE_BYTES, NAME_BYTES};
use crate::refusal::{Code, refuse, refuse_with};
use crate::state::{Node, State};
use crate::syntax::hostlist;

pub(super) fn update(
    state: &State,
    user: &User,
    request: &UpdateNodes,
) -> Result<Decision, Refusal> {
    let names = hostlist::expand(&request.nodes)
        .map_err(|error| refuse_with(Code::InvalidNodeName, error.to_string()))?;
    let names: BTreeSet<&str> = names.iter().map(String::as_str).collect();
    if names.is_empty() || names.iter().any(|name| state.layout().find_node(name).is_none()) {
        return Err(refuse(Code::InvalidNodeName));
    }
    if request.reason.len() > NAME_BYTES {
        return Err(refuse_with(Code::TooLarge, format!("a reason may have {NAME_BYTES} bytes")));
    }
    let mut events = Vec::new();
    for name in &names {
        let before = state.outage(name).cloned().unwrap_or_default();
        let signed = Outage {
            reason: request.reason.clone(),
            by: user.name.clone(),
            since_ms: state.now().0,
            unfit: false,
            ..before
        };
        let outage = match request.change() {
            Change::Drain => Some(Outage { drained: true, ..signed }),
            Change::Down => Some(Outage { down: true, silent: false, ..signed }),
            Change::Resume if before.down || before.drained => None,
            Change::Undrain if before.drained => {
                before.down.then_some(Outage { drained: false, unfit: false, ..before })
            }
            Change::Resume | Change::Undrain | Change::Unspecified => {
                return Err(refuse(Code::InvalidNodeState));
            }
        };
        events.push(changed(name, outage));
    }
    if request.change() == Change::Down {
        events.extend(lose_jobs(state, &names, &[], "was set down"));
    }
    Ok(Decision::done(events))
}

/// Sets down the nodes whose certificates are revoked. As after a silence, they return when they speak.
pub(super) fn shut_out(state: &State, user: &User, nodes: &BTreeSet<&str>) -> Vec<Kind> {
    let down = |node: &&str| {
        let outage = state.outage(node).cloned().unwrap_or_else(|| Outage {
            reason: "Certificate revoked".into(),
            by: user.name.clone(),
            since_ms: state.now().0,
            ..Outage::default()
        });
        (!outage.down).then(|| changed(node, Some(Outage { down: true, silent: true, ..outage })))
    };
    nodes.iter().filter_map(down).chain(lose_jobs(state, nodes, &[], "was revoked")).collect()
}

/// Drains a node that is less than the cluster needs, or returns one that no longer is. Any other
/// outage comes first.
pub fn fitness(state: &State, node: &str) -> Vec<Kind> {
    let outage = match (state.outage(node), shortfall(state, node)) {
        (Some(other), _) if !other.unfit || other.down => return Vec::new(),
        (before, reason) if before.map(|it| &it.reason) == reason.as_ref() => return Vec::new(),
        (_, reason) => reason.map(|reason| Outage {
            drained: true,
            unfit: true,
            reason,
            since_ms: state.now().0,
            ..Outage::default()
        }),
    };
    vec![changed(node, outage)]
}

fn shortfall(state: &State, node: &str) -> Option<String> {
    let declared = state.layout().node(state.layout().find_node(node)?).memory_mib;
    let (known, format) = (state.node(node)?, state.format());
    // It would drop in silence whatever part of an order it does not know.
    if let Some(old) = known.software.as_ref().filter(|it| it.format < format) {
        return Some(format!("Old agent (format:{} < cluster's:{format})", old.format));
    }
    let found = known.hardware.as_ref()?.memory_mib;
    ((1..declared).contains(&found) && !state.config().config_overrides)
        .then(|| format!("Low RealMemory (reported:{found} < configured:{declared})"))
}

/// Drains a node that has found fault with itself, unless it is drained already.
pub fn trouble(state: &State, node: &str, mut reason: String) -> Vec<Kind> {
    reason.truncate(reason.floor_char_boundary(NAME_BYTES));
    let before = state.outage(node).cloned().unwrap_or_default();
    let (by, since_ms) = (String::new(), state.now().0);
    let outage = Outage { drained: true, unfit: false, reason, by, since_ms, ..before };
    Vec::from_iter((!before.drained || before.unfit).then(|| changed(node, Some(outage))))
}

/// A node has said nothing for the whole of its timeout.
pub fn silence(state: &State, node: &str) -> Vec<Kind> {
    let outage = match state.outage(node) {
        Some(outage) if outage.down => return Vec::new(),
        Some(drained) => drained.clone(),
        None => Outage {
            reason: "Not responding".to_owned(),
            since_ms: state.now().0,
            ..Outage::default()
        },
    };
    let mut events = vec![changed(node, Some(Outage { down: true, silent: true, ..outage }))];
    events.extend(lose_jobs(state, &BTreeSet::from([node]), &[], "stopped responding"));
    events
}

/// A node that was down for its silence speaks again, and runs nothing that the log has ended.
pub fn restore(state: &State, node: &str) -> Vec<Kind> {
    let outage =
        state.outage(node).filter(|outage| outage.silent && state.config().return_to_service);
    let remaining = |outage: &Outage| {
        outage.drained.then(|| Outage { down: false, silent: false, ..outage.clone() })
    };
    Vec::from_iter(outage.map(|outage| changed(node, remaining(outage))))
}

/// A node greets the leader. Decide the endings that it lists first: if it has started afresh, the
/// jobs that it still has in the log are lost.
pub fn register(state: &State, node: &str, hello: &Hello) -> Vec<Kind> {
    let known = state.node(node);
    let is_afresh =
        known.and_then(|known| known.incarnation.as_deref()) != Some(&hello.incarnation);
    let mut events = Vec::new();
    let hardware = hello.hardware.clone().filter(|found| found.encoded_len() <= HARDWARE_BYTES);
    let software = hello.software.clone().filter(|it| it.encoded_len() <= NAME_BYTES);
    let is_same = |known: &Node| {
        (&known.address, &known.hardware, &known.software) == (&hello.address, &hardware, &software)
    };
    if is_afresh || !known.is_some_and(is_same) {
        events.push(Kind::NodeRegistered(NodeRegistered {
            node: node.to_owned(),
            incarnation: hello.incarnation.clone(),
            boot_ms: hello.boot_ms,
            address: hello.address.clone(),
            hardware,
            software,
        }));
    }
    if is_afresh {
        let (spared, what) = match known.is_some_and(Node::is_in_doubt) {
            true => (&hello.running[..], "no longer had it when the cluster was restored"),
            false => (&[][..], "started afresh"),
        };
        events.extend(lose_jobs(state, &BTreeSet::from([node]), spared, what));
    }
    events
}

/// Ends every part of a job or a step on these nodes, but for those that are `spared`.
fn lose_jobs(
    state: &State,
    nodes: &BTreeSet<&str>,
    spared: &[UnitId],
    what_happened: &str,
) -> Vec<Kind> {
    let mut lost = BTreeMap::<_, Vec<_>>::new();
    for &node in nodes {
        let detail = format!("node {node} {what_happened}");
        let outcome = Outcome {
            kind: outcome::Kind::Lost.into(),
            detail,
            end_ms: state.now().0,
            ..Outcome::default()
        };
        for live in state
            .jobs_on(node)
            .flat_map(|job| state.live_units(job.attempt))
            .filter(|live| live.is_on(node) && !spared.contains(&live.unit.into()))
        {
            lost.entry(live.unit.attempt).or_default().push(Part {
                unit: live.unit,
                node,
                outcome: outcome.clone(),
            });
        }
    }
    lost.into_iter().flat_map(|(attempt, parts)| settle(state, attempt, &parts)).collect()
}

fn changed(node: &str, outage: Option<Outage>) -> Kind {
    Kind::NodeChanged(NodeChanged { node: node.to_owned(), outage })
}
