//! The commands of `scontrol` that change the cluster: holds, and the states of nodes.

use muster_core::refusal::{self, Code};
use muster_core::syntax::{hostlist, number};
use muster_proto::v1::command::Action;
use muster_proto::v1::reply::Result as Reply;
use muster_proto::v1::update_nodes::Change;
use muster_proto::v1::{Hold, JobFilter, SetHold, UpdateNodes};

use super::words::{Keyword, find, too_few};
use super::{NAME, Session};
use crate::client;
use crate::console::{self, Exit};
use crate::views;

const HOLD_CALL: &str = "slurm_suspend";

/// Each word is a list of ids, or `Name=` and a name. One that fails does not stop the rest.
pub fn hold(session: &mut Session, words: &[String], hold: Hold) -> Result<(), Exit> {
    if words.is_empty() {
        return Err(too_few(if hold == Hold::None { "release" } else { "hold" }));
    }
    let mut result = Ok(());
    for word in words {
        let refusals = match job_filter(word) {
            Some(filter) => set_hold(session, filter, hold)?,
            None => vec![(word.clone(), Code::InvalidJobId)],
        };
        for (job, code) in refusals {
            let message = match code {
                Code::AlreadyEnded => "Job has already finished",
                code => refusal::message(code),
            };
            console::complain(NAME, &Exit::default().and_bare(format!("{message} for job {job}")));
            console::complain(NAME, &views::failed(HOLD_CALL, message));
            result = Err(Exit::silent(1));
        }
    }
    result
}

pub fn job_filter(word: &str) -> Option<JobFilter> {
    const KEYS: &[Keyword<bool>] = &[("jobid", 3, false), ("name", 4, true), ("jobname", 7, true)];
    let (by_name, value) = match word.split_once('=') {
        Some((key, value)) => (find(KEYS, key)?.1, value),
        None => (false, word),
    };
    if by_name {
        return Some(JobFilter { names: vec![value.into()], ..JobFilter::default() });
    }
    let ids: Vec<u64> =
        hostlist::expand(value).ok()?.iter().map(|id| number(id)).collect::<Option<_>>()?;
    // A filter without ids would match every job.
    (!ids.is_empty()).then(|| JobFilter { ids, ..JobFilter::default() })
}

/// Returns the jobs that were refused, and why.
fn set_hold(
    session: &mut Session,
    filter: JobFilter,
    hold: Hold,
) -> Result<Vec<(String, Code)>, Exit> {
    let mut refusals = Vec::new();
    let mut next = Some(0);
    while let Some(after) = next {
        let command = SetHold { filter: Some(filter.clone()), hold: hold.into(), after };
        let changed = match session.execute(Action::SetHold(command))? {
            Reply::JobsChanged(changed) => changed,
            Reply::Refused(refused) => return Err(views::refused_by(HOLD_CALL, &refused)),
            _ => return Err(client::Error::UnexpectedReply.into()),
        };
        refusals.extend(changed.refusals.iter().map(|job| (job.job.to_string(), job.code())));
        next = changed.resume_after;
    }
    Ok(refusals)
}

pub fn update(session: &mut Session, words: &[String]) -> Result<(), Exit> {
    if words.is_empty() {
        return Err(Exit::silent(1).and_bare("too few arguments for update keyword"));
    }
    match session.execute(Action::UpdateNodes(node_update(words)?))? {
        Reply::Refused(refused) => Err(views::refused_by("slurm_update", &refused)),
        _ => Ok(()),
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Key {
    Nodes,
    State,
    Reason,
    /// Names something else to update.
    Entity,
}

const KEYS: &[Keyword<Key>] = &[
    ("NodeName", 3, Key::Nodes),
    ("State", 1, Key::State),
    ("Reason", 1, Key::Reason),
    ("JobId", 3, Key::Entity),
    ("JobName", 4, Key::Entity),
    ("PartitionName", 3, Key::Entity),
    ("ReservationName", 3, Key::Entity),
    ("StepId", 4, Key::Entity),
    ("FrontendName", 2, Key::Entity),
    ("SlurmctldDebug", 2, Key::Entity),
];

const CHANGES: &[Keyword<Change>] = &[
    ("DRAIN", 3, Change::Drain),
    ("DOWN", 3, Change::Down),
    ("RESUME", 3, Change::Resume),
    ("IDLE", 3, Change::Resume),
    ("UNDRAIN", 3, Change::Undrain),
];

pub fn node_update(words: &[String]) -> Result<UpdateNodes, Exit> {
    let refuse = |lines: &[&str]| lines.iter().fold(Exit::silent(1), Exit::and_bare);
    let pairs = words.iter().map(|word| {
        let pair = word.split_once('=').and_then(|(key, value)| Some((find(KEYS, key)?, value)));
        (word, pair)
    });
    let first =
        |wanted| pairs.clone().find_map(|(_, pair)| pair.filter(|((_, key), _)| *key == wanted));
    if let Some(((entity, _), _)) = first(Key::Entity) {
        return Err(Exit::error(format_args!("update {entity} is not supported yet")));
    }
    if first(Key::Nodes).is_none() {
        return Err(refuse(&[
            "No valid entity in update command",
            "Input line must include \"NodeName\"",
        ]));
    }
    let mut update = UpdateNodes::default();
    for (word, pair) in pairs {
        match pair.map(|((_, key), value)| (key, value)) {
            Some((Key::Nodes, nodes)) => update.nodes = nodes.into(),
            Some((Key::Reason, reason)) => update.reason = reason.trim_matches('"').into(),
            Some((Key::State, state)) => {
                let valid = "Valid states are: DOWN DRAIN IDLE RESUME UNDRAIN";
                let invalid =
                    || refuse(&[&format!("Invalid input: {word}"), "Request aborted", valid]);
                update.set_change(find(CHANGES, state).ok_or_else(invalid)?.1);
            }
            _ => {
                let line = format!("Update of this parameter is not supported: {word}");
                return Err(refuse(&[&line, "Request aborted"]));
            }
        }
    }
    match (update.change(), update.reason.is_empty()) {
        (Change::Unspecified, true) => Err(refuse(&["No changes specified"])),
        (Change::Unspecified, false) => {
            Err(Exit::error("a Reason needs State=DRAIN or State=DOWN with it"))
        }
        (Change::Drain | Change::Down, true) => Err(refuse(&[
            "You must specify a reason when DOWNING or DRAINING a node. Request denied",
        ])),
        _ => Ok(update),
    }
}
