//! `scontrol update`, `create` and `delete`: which entity is meant, and the keys of nodes and partitions.

use muster_client::console::Exit;
use muster_proto::v1::amend::Subject;
use muster_proto::v1::command::Action;
use muster_proto::v1::reply::Result as Reply;
use muster_proto::v1::update_nodes::Change;
use muster_proto::v1::{Amend, Refusal, Setting, UpdateNodes};
use muster_slurm::refusal;

use super::words::{Keyword, Pair, aborted, find, no_changes, too_many, unsupported};
use super::{Session, reserve, update_job};
use crate::views;

/// Where a line has the keys of several, the first of these is meant, and the rest are its fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Entity {
    Job,
    Unsupported,
    Reservation,
    Node,
    Partition,
}

const ENTITIES: &[Keyword<Entity>] = &[
    ("JobId", 3, Entity::Job),
    ("JobName", 4, Entity::Job),
    ("Name", 4, Entity::Job),
    ("NodeName", 3, Entity::Node),
    ("PartitionName", 3, Entity::Partition),
    ("ReservationName", 3, Entity::Reservation),
    ("StepId", 4, Entity::Unsupported),
    ("FrontendName", 2, Entity::Unsupported),
    ("SlurmctldDebug", 2, Entity::Unsupported),
];

/// What Slurm tells a user who tries to change a node or a partition.
const NOT_AN_ADMINISTRATOR: &str = "Invalid user id";

fn entity(words: &[String]) -> Option<(&'static str, Entity)> {
    let keys = words.iter().filter_map(|word| word.split('=').next());
    keys.filter_map(|key| find(ENTITIES, key)).min_by_key(|&(_, entity)| entity)
}

fn bare(line: impl std::fmt::Display) -> Exit {
    Exit::silent(1).and_bare(line)
}

pub fn update(session: &mut Session, words: &[String]) -> Result<(), Exit> {
    let actions = match entity(words) {
        Some((_, Entity::Job)) => return update_job::run(session, words),
        Some((_, Entity::Reservation)) => return reserve::update(session, words),
        Some((_, Entity::Node)) => nodes(words)?,
        Some((_, Entity::Partition)) => match partition(words, Subject::UpdatePartition)? {
            amend if amend.settings.is_empty() => return Err(Exit::error("No changes specified")),
            amend => vec![Action::Amend(amend)],
        },
        Some((key, _)) => return Err(Exit::error(format!("update {key} is not supported yet"))),
        None if words.is_empty() => return Err(bare("too few arguments for update keyword")),
        None => {
            return Err(bare("No valid entity in update command").and_bare(
                r#"Input line must include "NodeName", "PartitionName", "Reservation", or "JobId""#,
            ));
        }
    };
    actions.into_iter().try_for_each(|action| match session.execute(action)? {
        Reply::Refused(refused) if refused.code() == refusal::Code::AccessDenied => {
            Err(views::failed("slurm_update", NOT_AN_ADMINISTRATOR))
        }
        Reply::Refused(refused) => Err(views::refused_by("slurm_update", &refused)),
        _ => Ok(()),
    })
}

pub fn create(session: &mut Session, words: &[String]) -> Result<(), Exit> {
    match (entity(words), words) {
        (Some((_, Entity::Reservation)), _) => reserve::create(session, words),
        (Some((_, Entity::Partition)), _) => {
            let action = Action::Amend(partition(words, Subject::CreatePartition)?);
            send(session, action, "Error creating the partition")
        }
        (Some((key, _)), _) => Err(Exit::error(format!("create {key} is not supported yet"))),
        (None, [word, ..]) => Err(Exit::error(format_args!("Invalid creation entity: {word}"))),
        (None, []) => Err(bare("too few arguments for create keyword")),
    }
}

/// Takes `KEY=NAME` or `KEY NAME`.
pub fn delete(session: &mut Session, words: &[String]) -> Result<(), Exit> {
    let (word, (key, name)) = match words {
        [] => return Err(bare("too few arguments for delete keyword")),
        [word] => (word, word.split_once('=').unwrap_or((word, ""))),
        [key, name] if !key.contains('=') => (key, (key.as_str(), name.as_str())),
        _ => return Err(too_many("delete")),
    };
    match find(ENTITIES, key) {
        Some((_, Entity::Reservation)) => {
            send(session, Action::Unreserve(name.into()), &format!("delete_reservation {word}"))
        }
        Some((_, Entity::Partition)) => {
            let subject = Some(Subject::DeletePartition(name.into()));
            let action = Action::Amend(Amend { subject, settings: Vec::new() });
            send(session, action, &format!("delete_partition {word}"))
        }
        Some((key, Entity::Node)) => Err(Exit::error(format!("delete {key} is not supported yet"))),
        _ => Err(bare(format_args!("Invalid deletion entity: {word}"))),
    }
}

fn send(session: &mut Session, action: Action, failure: &str) -> Result<(), Exit> {
    match session.execute(action)? {
        Reply::Refused(refusal) => Err(failed(failure, &refusal)),
        _ => Ok(()),
    }
}

pub fn failed(failure: &str, refused: &Refusal) -> Exit {
    Exit::refusing(refused)
        .and_bare(format_args!("{failure}: {}", refusal::message(refused.code())))
}

/// The keys are those of `slurm.conf`, and the controller reads them.
pub fn partition(words: &[String], subject: fn(String) -> Subject) -> Result<Amend, Exit> {
    let mut amend = Amend::default();
    for word in words {
        let invalid = || Exit::error(format_args!("Invalid input: {word}  Request aborted"));
        match Pair::of(word).ok_or_else(invalid)? {
            Pair { sign: Some(_), .. } => return Err(unsupported(word)),
            Pair { key, value, .. } => match find(ENTITIES, key) {
                Some((_, Entity::Partition)) => amend.subject = Some(subject(value.into())),
                _ => amend.settings.push(Setting { key: key.into(), value: value.into() }),
            },
        }
    }
    Ok(amend)
}

#[derive(Clone, Copy)]
enum NodeKey {
    Nodes,
    State,
    Reason,
    /// A key of `slurm.conf`.
    Setting,
}

const NODE_KEYS: &[Keyword<NodeKey>] = &[
    ("NodeName", 3, NodeKey::Nodes),
    ("State", 1, NodeKey::State),
    ("Reason", 1, NodeKey::Reason),
    ("ActiveFeatures", 3, NodeKey::Setting),
    ("AvailableFeatures", 3, NodeKey::Setting),
    ("Features", 1, NodeKey::Setting),
    ("Gres", 1, NodeKey::Setting),
    ("Weight", 1, NodeKey::Setting),
];

const CHANGES: &[Keyword<Change>] = &[
    ("DRAIN", 3, Change::Drain),
    ("DOWN", 3, Change::Down),
    ("FAIL", 3, Change::Fail),
    ("FUTURE", 3, Change::Future),
    ("RESUME", 3, Change::Resume),
    ("IDLE", 3, Change::Resume),
    ("UNDRAIN", 3, Change::Undrain),
];

/// The settings come first, so that a node which resumes takes jobs as what it has become.
pub fn nodes(words: &[String]) -> Result<Vec<Action>, Exit> {
    let (mut update, mut settings) = (UpdateNodes::default(), Vec::new());
    for word in words {
        let pair = Pair::of(word).filter(|pair| pair.sign.is_none());
        let pair = pair.and_then(|pair| Some((find(NODE_KEYS, pair.key)?, pair.value)));
        let ((title, key), value) = pair.ok_or_else(|| unsupported(word))?;
        match key {
            NodeKey::Nodes => update.nodes = value.into(),
            NodeKey::Reason => update.reason = value.trim_matches('"').into(),
            NodeKey::Setting => settings.push(Setting { key: title.into(), value: value.into() }),
            NodeKey::State => {
                let valid = "Valid states are: DOWN DRAIN FAIL FUTURE IDLE RESUME UNDRAIN";
                let invalid = || aborted(format_args!("Invalid input: {word}")).and_bare(valid);
                update.set_change(find(CHANGES, value).ok_or_else(invalid)?.1);
            }
        }
    }
    let subject = Some(Subject::UpdateNodes(update.nodes.clone()));
    let amend = (!settings.is_empty()).then_some(Action::Amend(Amend { subject, settings }));
    match (update.change(), update.reason.is_empty()) {
        (Change::Unspecified, true) => Ok(vec![amend.ok_or_else(no_changes)?]),
        (Change::Unspecified, false) => {
            Err(Exit::error("a Reason needs State=DRAIN or State=DOWN with it"))
        }
        (Change::Drain | Change::Down | Change::Fail, true) => {
            Err(bare("You must specify a reason when DOWNING or DRAINING a node. Request denied"))
        }
        _ => Ok(amend.into_iter().chain([Action::UpdateNodes(update)]).collect()),
    }
}
