//! Decides when nodes enter and leave service, and what happens to their jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_proto::v1::event::Kind;
use muster_proto::v1::node_config::DeclaredState;
use muster_proto::v1::node_power::Phase;
use muster_proto::v1::update_nodes::Change;
use muster_proto::v1::{
    Config, Frozen, Hello, JobThawed, NodeConfig, NodeRegistered, NodeRemarks, Outage, Outcome,
    Refusal, UnitId, UpdateNodes, User, outcome, reply,
};
use muster_slurm::limits::{HARDWARE_BYTES, NAME_BYTES, REMARK_BYTES};
use muster_slurm::power::CLOUD_MEMORY_PERCENT;
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::syntax::hostlist;
use muster_slurm::units::{Attempt, Unit};
use prost::Message;

use crate::decide::Decision;
use crate::decide::jobs::ending::{EndedShare, settle};
use crate::decide::outage::node_changed;
use crate::decide::power::{greeting, wishes};
use crate::facts::NodeRecord;
use crate::state::State;

const NOT_RESPONDING: &str = "Not responding";
/// The bytes of remarks that one command may give to all its nodes together.
const REMARKS_PER_COMMAND: usize = 4 << 20;

/// As in Slurm, a node that cannot be resumed fails the command, and the others are resumed all the same.
pub(in crate::decide) fn update(
    state: &State,
    user: &User,
    request: &UpdateNodes,
) -> Result<Decision, Refusal> {
    let names = known_nodes(state, &request.nodes)?;
    let names: BTreeSet<&str> = names.iter().map(String::as_str).collect();
    let UpdateNodes { reason, comment, extra, instance_id, instance_type, .. } = request;
    let remarks = [comment, instance_id, instance_type, extra].map(Option::as_deref);
    if remarks[..3].iter().flatten().chain(&[reason.as_str()]).any(|text| text.len() > NAME_BYTES)
        || request.extra().len() > REMARK_BYTES
    {
        let detail = format!(
            "a reason or a comment may have {NAME_BYTES} bytes, and an Extra {REMARK_BYTES}"
        );
        return Err(refuse_with(Code::TooLarge, detail));
    }
    if names.len() * remarks.iter().flatten().map(|text| text.len()).sum::<usize>()
        > REMARKS_PER_COMMAND
    {
        return Err(refuse_with(
            Code::TooLarge,
            "so long a remark needs a command for fewer nodes",
        ));
    }
    let resume = request.resume_after_s.map(|s| state.now() + Duration::from_secs(s.into()));
    let mut events = Vec::new();
    let mut refusal = None;
    for name in &names {
        if remarks.iter().any(Option::is_some) {
            let old = state.node(name).cloned().unwrap_or_default();
            events.push(Kind::NodeRemarked(NodeRemarks {
                node: (*name).to_owned(),
                comment: comment.clone().unwrap_or(old.comment),
                extra: extra.clone().unwrap_or(old.extra),
                instance_id: instance_id.clone().unwrap_or(old.instance_id),
                instance_type: instance_type.clone().unwrap_or(old.instance_type),
            }));
        }
        let before = state.outage(name).cloned().unwrap_or_default();
        let signed = Outage {
            reason: request.reason.clone(),
            by: user.name.clone(),
            since_ms: state.now().0,
            unfit: false,
            resume_ms: resume.map(|time| time.0),
            ..before
        };
        let outage = match request.change() {
            Change::Drain => Some(Outage { drained: true, failing: false, ..signed }),
            Change::Fail => Some(Outage { drained: true, failing: true, ..signed }),
            Change::Down => Some(Outage { down: true, silent: false, future: false, ..signed }),
            Change::Future => Some(Outage { down: true, silent: false, future: true, ..signed }),
            Change::Resume if before.down || before.drained => None,
            Change::Undrain if before.drained => wishes::undrained(before),
            Change::Unspecified if !reason.is_empty() && (before.down || before.drained) => {
                Some(Outage { resume_ms: before.resume_ms, ..signed })
            }
            Change::Undrain | Change::Unspecified => continue,
            Change::Resume if wishes::resumed_phase(state, name).is_some() => continue,
            Change::Resume => {
                refusal = Some(refuse(Code::InvalidNodeState));
                continue;
            }
        };
        events.push(node_changed(name, outage));
    }
    if request.change() == Change::Resume {
        events.extend(wishes::resume(state, names.iter().copied()));
    }
    if matches!(request.change(), Change::Down | Change::Future) {
        events.extend(lose_jobs(state, &names, &[], "was set down"));
    }
    match refusal {
        None => Ok(Decision::done(events)),
        Some(refusal) if events.is_empty() => Err(refusal),
        Some(refusal) => Ok(Decision { events, result: reply::Result::Refused(refusal) }),
    }
}

/// As [`named_nodes`], but each name comes once, and must be that of a node.
pub(in crate::decide) fn known_nodes(
    state: &State,
    list: &str,
) -> Result<BTreeSet<String>, Refusal> {
    let names = BTreeSet::from_iter(named_nodes(state, list)?);
    let is_sound =
        !names.is_empty() && names.iter().all(|it| state.layout().find_node(it).is_some());
    is_sound.then_some(names).ok_or_else(|| refuse(Code::InvalidNodeName))
}

/// The names in a host list, or for `ALL` those of every node that is not `FUTURE`.
pub(in crate::decide) fn named_nodes(state: &State, list: &str) -> Result<Vec<String>, Refusal> {
    if list.eq_ignore_ascii_case("ALL") && state.layout().find_node(list).is_none() {
        let names = state.config().nodes.iter().map(|node| node.name.clone());
        return Ok(names.filter(|name| !state.outage(name).is_some_and(|it| it.future)).collect());
    }
    hostlist::expand(list).map_err(|error| refuse_with(Code::InvalidNodeName, error.to_string()))
}

/// Takes out of service the nodes whose `State` in the configuration file says so. As in Slurm,
/// each reading of the file does this again, and resumes only the nodes that are no longer
/// `FUTURE`.
pub(in crate::decide) fn declare(state: &State, user: &User, config: &Config) -> Vec<Kind> {
    declare_each(state, user, config, |node| !node.is_dynamic)
}

/// As [`declare`], for the nodes that `scontrol create` adds.
pub(in crate::decide) fn declare_new(state: &State, user: &User, config: &Config) -> Vec<Kind> {
    declare_each(state, user, config, |node| state.layout().find_node(&node.name).is_none())
}

fn declare_each(
    state: &State,
    user: &User,
    config: &Config,
    is_meant: impl Fn(&&NodeConfig) -> bool,
) -> Vec<Kind> {
    let mut events = Vec::from_iter(wishes::declare(state, config));
    let mut downed = BTreeSet::new();
    for node in config.nodes.iter().filter(is_meant) {
        let mut before = state.outage(&node.name).cloned().unwrap_or_default();
        // A dynamic node takes over nothing from a deleted node of its name.
        let is_stale = node.is_dynamic && before != Outage::default();
        if is_stale || before.future && node.state() != DeclaredState::Future {
            events.push(node_changed(&node.name, None));
            before = Outage::default();
        }
        let failing = node.state() == DeclaredState::Fail;
        let outage = match node.state() {
            DeclaredState::Future if !before.future => {
                downed.insert(&*node.name);
                Outage { down: true, future: true, ..Outage::default() }
            }
            DeclaredState::Down if !before.down || before.silent => {
                downed.insert(&*node.name);
                Outage { down: true, silent: false, ..before }
            }
            DeclaredState::Drain | DeclaredState::Fail
                if !before.drained || before.unfit || before.failing != failing =>
            {
                Outage { drained: true, failing, unfit: false, ..before }
            }
            _ => continue,
        };
        let by = user.name.clone();
        let since_ms = state.now().0;
        let outage = Outage { reason: node.reason.clone(), by, since_ms, ..outage };
        events.push(node_changed(&node.name, Some(outage)));
    }
    events.extend(lose_jobs(state, &downed, &[], "was set down"));
    events
}

/// Sets down the nodes whose certificates are revoked. Like silent nodes, they return to service
/// when they connect again.
pub(in crate::decide) fn set_down_revoked(
    state: &State,
    user: &User,
    nodes: &BTreeSet<&str>,
) -> Vec<Kind> {
    let down = |node: &&str| {
        let outage = state.outage(node).cloned().unwrap_or_else(|| Outage {
            reason: "Certificate revoked".into(),
            by: user.name.clone(),
            since_ms: state.now().0,
            ..Outage::default()
        });
        (!outage.down)
            .then(|| node_changed(node, Some(Outage { down: true, silent: true, ..outage })))
    };
    nodes.iter().filter_map(down).chain(lose_jobs(state, nodes, &[], "was revoked")).collect()
}

/// Drains a node whose agent is too old or whose memory is too small, and resumes the node once
/// that is fixed. Any other outage takes precedence.
pub fn drain_if_unfit(state: &State, node: &str) -> Vec<Kind> {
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
    vec![node_changed(node, outage)]
}

fn shortfall(state: &State, node: &str) -> Option<String> {
    let config = state.layout().node(state.layout().find_node(node)?);
    let declared = config.memory_mib;
    let known = state.node(node)?;
    let format = state.format();
    // An old agent would silently drop any part of an order that it does not know.
    if let Some(old) = known.software.as_ref().filter(|it| it.format < format) {
        return Some(format!("Old agent (format:{} < cluster's:{format})", old.format));
    }
    let found = known.hardware.as_ref()?.memory_mib;
    let usual = if config.state() == DeclaredState::Cloud { CLOUD_MEMORY_PERCENT } else { 100 };
    let percent = state.config().power.as_ref().and_then(|it| it.memory_percent).unwrap_or(usual);
    ((1..declared * u64::from(percent) / 100).contains(&found) && !state.config().config_overrides)
        .then(|| format!("Low RealMemory (reported:{found} < configured:{declared})"))
}

/// Sets down a node that has been silent for its whole timeout, and ends its jobs.
pub fn set_down_silent(state: &State, node: &str) -> Vec<Kind> {
    let outage = match state.outage(node) {
        Some(outage) if outage.down => return Vec::new(),
        Some(drained) => drained.clone(),
        None => Outage {
            reason: NOT_RESPONDING.to_owned(),
            since_ms: state.now().0,
            ..Outage::default()
        },
    };
    let mut events = vec![node_changed(node, Some(Outage { down: true, silent: true, ..outage }))];
    events.extend(lose_jobs(state, &BTreeSet::from([node]), &[], "stopped responding"));
    events
}

/// Decides a node's report of how long it has had a job frozen. The time is capped at the job's
/// running time.
pub fn thawed(state: &State, node: &str, report: Frozen) -> Vec<Kind> {
    let live = report.attempt.and_then(|id| state.live(Attempt::from(id).into()));
    let Some(run) = live.filter(|live| live.is_on(node)).map(|live| live.run) else {
        return Vec::new();
    };
    let now = state.now();
    let known = run.suspension.frozen;
    let most = known + now.since(run.started).saturating_sub(run.suspension.total(now));
    let frozen_ms = report.frozen_ms.min(most.as_millis() as u64);
    let thawed = Kind::JobThawed(JobThawed { attempt: report.attempt, frozen_ms });
    Vec::from_iter((frozen_ms > known.as_millis() as u64).then_some(thawed))
}

/// Resumes a node that was down for silence. The caller has checked that the node has passed its
/// health check and runs nothing that the log has ended.
pub fn return_to_service(state: &State, node: &str) -> Vec<Kind> {
    let outage =
        state.outage(node).filter(|outage| outage.silent && state.config().return_to_service);
    let remaining = |outage: &Outage| {
        outage.drained.then(|| Outage { down: false, silent: false, ..outage.clone() })
    };
    Vec::from_iter(outage.map(|outage| node_changed(node, remaining(outage))))
}

/// Decides a host's greeting. The caller must first decide the ends that the greeting lists,
/// because a new incarnation loses all jobs that the log still has on the node.
pub fn register(state: &State, host: &str, hello: &Hello) -> Vec<Kind> {
    let node = state.node_of_host(host);
    let known = state.node(node);
    let is_new_incarnation =
        known.and_then(|known| known.incarnation.as_deref()) != Some(&hello.incarnation);
    let mut events = Vec::new();
    let mut hardware = hello.hardware.clone().filter(|found| found.encoded_len() <= HARDWARE_BYTES);
    // What the log cannot store would look like a change at each greeting.
    hardware.iter_mut().for_each(|found| drop(muster_proto::format::lower(found, state.format())));
    let software = hello.software.clone().filter(|it| it.encoded_len() <= NAME_BYTES);
    let is_same = |known: &NodeRecord| {
        (&known.address, &known.hardware, &known.software) == (&hello.address, &hardware, &software)
    };
    if is_new_incarnation || !known.is_some_and(is_same) || state.host_of_node(node) != host {
        events.push(Kind::NodeRegistered(NodeRegistered {
            node: node.to_owned(),
            incarnation: hello.incarnation.clone(),
            boot_ms: hello.boot_ms,
            address: hello.address.clone(),
            hardware,
            software,
            host: if host == node { String::new() } else { host.to_owned() },
        }));
    }
    events.extend(on_return(state, node, hello).map(|outage| node_changed(node, Some(outage))));
    events.extend(greeting::on_greeting(state, node, hello, is_new_incarnation));
    if is_new_incarnation {
        let (spared, what) = match known.is_some_and(NodeRecord::is_in_doubt) {
            true => (&hello.running[..], "no longer had it when the cluster was restored"),
            false => (&[][..], "started afresh"),
        };
        // The node was never told of a job that is configuring, and so cannot have lost it.
        let unlaunched = state.jobs_on(node).filter(|job| state.is_configuring(job.attempt));
        let unlaunched = unlaunched.map(|job| Unit::from(job.attempt).into());
        let spared = Vec::from_iter(unlaunched.chain(spared.iter().copied()));
        events.extend(lose_jobs(state, &BTreeSet::from([node]), &spared, what));
    }
    events
}

/// The outage that an explicit `ReturnToService` gives a node as it greets the leader.
fn on_return(state: &State, node: &str, hello: &Hello) -> Option<Outage> {
    let before = state.outage(node).cloned().unwrap_or_default();
    if state.node(node).is_some_and(|known| known.power.phase() == Phase::Rebooting) {
        return None;
    }
    if state.config().return_to_service_level? >= 2 {
        // Marking the node as silent lets `return_to_service` resume it.
        let returns = hello.is_first && before.down && !before.silent && !before.future;
        return returns.then_some(Outage { silent: true, ..before });
    }
    let known = state.node(node).filter(|known| !known.is_in_doubt() && state.is_on(node))?;
    let has_rebooted = boot_id(known.incarnation.as_ref()?) != boot_id(&hello.incarnation);
    let outage = match &*before.reason {
        _ if !has_rebooted || before.down && !before.silent => return None,
        "" | NOT_RESPONDING => {
            let reason = "Node unexpectedly rebooted".to_owned();
            Outage { reason, since_ms: state.now().0, ..before }
        }
        _ => before,
    };
    Some(Outage { down: true, silent: false, ..outage })
}

/// The first word of an incarnation, which changes at each boot. The rest names the spool.
fn boot_id(incarnation: &[u8]) -> &[u8] {
    incarnation.split(|&byte| byte == b' ').next().unwrap_or_default()
}

/// Ends every part of a job or a step on these nodes, except the units in `spared`.
pub(in crate::decide) fn lose_jobs(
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
            is_lost_with_node: true,
            detail,
            end_ms: state.now().0,
            ..Outcome::default()
        };
        for live in state
            .jobs_on(node)
            .flat_map(|job| state.live_units(job.attempt))
            .filter(|live| live.is_on(node) && !spared.contains(&live.unit.into()))
        {
            lost.entry(live.unit.attempt).or_default().push(EndedShare {
                unit: live.unit,
                node,
                outcome: outcome.clone(),
            });
        }
    }
    lost.into_iter().flat_map(|(attempt, parts)| settle(state, attempt, &parts)).collect()
}
