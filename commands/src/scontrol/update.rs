//! `scontrol update`, `create` and `delete`: which entity is meant, and the keys of nodes and
//! partitions.

use muster_client::console::Exit;
use muster_proto::v1::amend::Subject;
use muster_proto::v1::command::Action;
use muster_proto::v1::reply::Result as Reply;
use muster_proto::v1::switch_nodes::Change as Switch;
use muster_proto::v1::update_nodes::Change;
use muster_proto::v1::{Amend, Done, Setting, SwitchNodes, UpdateNodes};
use muster_slurm::refusal;
use muster_slurm::syntax::{look_up, number};

use super::words::{
    KeyAssignment, Keyword, aborted, failed, find, no_changes, too_many, unsupported,
};
use super::{ScontrolShell, update_job, update_reservation};
use crate::queries;

/// What a command changes. If a line has the keys of several entities, the first variant here is
/// meant, and the other keys are its fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ScontrolEntity {
    Job,
    Unsupported,
    Reservation,
    Node,
    Partition,
    PowerSaving,
}

const ENTITIES: &[Keyword<ScontrolEntity>] = &[
    ("JobId", 3, ScontrolEntity::Job),
    ("JobName", 4, ScontrolEntity::Job),
    ("Name", 4, ScontrolEntity::Job),
    ("NodeName", 3, ScontrolEntity::Node),
    ("PartitionName", 3, ScontrolEntity::Partition),
    ("ReservationName", 3, ScontrolEntity::Reservation),
    ("SuspendExcNodes", 11, ScontrolEntity::PowerSaving),
    ("SuspendExcParts", 11, ScontrolEntity::PowerSaving),
    ("SuspendExcStates", 11, ScontrolEntity::PowerSaving),
    ("StepId", 4, ScontrolEntity::Unsupported),
    ("FrontendName", 2, ScontrolEntity::Unsupported),
    ("SlurmctldDebug", 2, ScontrolEntity::Unsupported),
];

/// What Slurm tells a user who tries to change a node or a partition.
const NOT_AN_ADMINISTRATOR: &str = "Invalid user id";

fn entity(words: &[String]) -> Option<(&'static str, ScontrolEntity)> {
    let keys = words.iter().filter_map(|word| word.split('=').next());
    keys.filter_map(|key| find(ENTITIES, key)).min_by_key(|&(_, entity)| entity)
}

pub(super) fn bare(line: impl std::fmt::Display) -> Exit {
    Exit::silent(1).and_bare(line)
}

pub(super) fn update(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    // The first key may have a space in place of its `=`.
    let words = &match words {
        [key, name, rest @ ..] if find(ENTITIES, key).is_some() && !name.contains('=') => {
            [&[format!("{key}={name}")], rest].concat()
        }
        _ => words.to_vec(),
    };
    let actions = match entity(words) {
        Some((_, ScontrolEntity::Job)) => return update_job::run(shell, words),
        Some((_, ScontrolEntity::Reservation)) => {
            return update_reservation::update(shell, words);
        }
        Some((_, ScontrolEntity::Node)) => nodes(words)?,
        Some((_, ScontrolEntity::Partition)) => {
            match amendment(words, ScontrolEntity::Partition, Subject::UpdatePartition)? {
                amend if amend.settings.is_empty() => {
                    return Err(Exit::error("No changes specified"));
                }
                amend => vec![Action::Amend(amend)],
            }
        }
        Some((_, ScontrolEntity::PowerSaving)) => {
            let subject = Some(Subject::UpdatePowerSaving(Done {}));
            let settings = words.iter().map(|word| setting(word)).collect::<Result<_, _>>()?;
            vec![Action::Amend(Amend { subject, settings })]
        }
        Some((key, _)) => return Err(Exit::error(format!("update {key} is not supported yet"))),
        None if words.is_empty() => return Err(bare("too few arguments for update keyword")),
        None => {
            return Err(bare("No valid entity in update command").and_bare(
                r#"Input line must include "NodeName", "PartitionName", "Reservation", or "JobId""#,
            ));
        }
    };
    actions.into_iter().try_for_each(|action| match shell.execute(action)? {
        Reply::Refused(refused)
            if refused.code() == refusal::Code::AccessDenied && refused.detail.is_empty() =>
        {
            Err(queries::failed("slurm_update", NOT_AN_ADMINISTRATOR))
        }
        Reply::Refused(refused) => Err(queries::refused_by("slurm_update", &refused)),
        _ => Ok(()),
    })
}

pub(super) fn create(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    match (entity(words), words) {
        (Some((_, ScontrolEntity::Reservation)), _) => update_reservation::create(shell, words),
        (Some((_, ScontrolEntity::Partition)), _) => {
            let action = Action::Amend(amendment(
                words,
                ScontrolEntity::Partition,
                Subject::CreatePartition,
            )?);
            send(shell, action, "Error creating the partition")
        }
        (Some((_, ScontrolEntity::Node)), _) => {
            let action =
                Action::Amend(amendment(words, ScontrolEntity::Node, Subject::CreateNodes)?);
            send(shell, action, "Error creating node(s)")
        }
        (Some((key, _)), _) => Err(Exit::error(format!("create {key} is not supported yet"))),
        (None, [word, ..]) => Err(Exit::error(format_args!("Invalid creation entity: {word}"))),
        (None, []) => Err(bare("too few arguments for create keyword")),
    }
}

/// Deletes the entity that `KEY=NAME` or `KEY NAME` names.
pub(super) fn delete(shell: &mut ScontrolShell, words: &[String]) -> Result<(), Exit> {
    let (word, (key, name)) = match words {
        [] => return Err(bare("too few arguments for delete keyword")),
        [word] => (word, word.split_once('=').unwrap_or((word, ""))),
        [key, name] if !key.contains('=') => (key, (key.as_str(), name.as_str())),
        _ => return Err(too_many("delete")),
    };
    match find(ENTITIES, key) {
        Some((_, ScontrolEntity::Reservation)) => {
            send(shell, Action::Unreserve(name.into()), &format!("delete_reservation {word}"))
        }
        Some((_, ScontrolEntity::Partition)) => {
            let subject = Some(Subject::DeletePartition(name.into()));
            let action = Action::Amend(Amend { subject, settings: Vec::new() });
            send(shell, action, &format!("delete_partition {word}"))
        }
        Some((_, ScontrolEntity::Node)) => {
            let subject = Some(Subject::DeleteNodes(name.into()));
            let action = Action::Amend(Amend { subject, settings: Vec::new() });
            send(shell, action, &format!("delete_node {word}"))
        }
        _ => Err(bare(format_args!("Invalid deletion entity: {word}"))),
    }
}

pub(super) fn send(shell: &mut ScontrolShell, action: Action, failure: &str) -> Result<(), Exit> {
    match shell.execute(action)? {
        Reply::Refused(refusal) => Err(failed(failure, &refusal)),
        _ => Ok(()),
    }
}

/// Builds the change of a partition or of nodes. The keys are those of `slurm.conf`, and the
/// controller parses them.
pub(super) fn amendment(
    words: &[String],
    entity: ScontrolEntity,
    subject: fn(String) -> Subject,
) -> Result<Amend, Exit> {
    let mut amend = Amend::default();
    for word in words {
        let setting = setting(word)?;
        match find(ENTITIES, &setting.key) {
            Some((_, named)) if named == entity => amend.subject = Some(subject(setting.value)),
            _ => amend.settings.push(setting),
        }
    }
    Ok(amend)
}

fn setting(word: &str) -> Result<Setting, Exit> {
    let invalid = || Exit::error(format_args!("Invalid input: {word}  Request aborted"));
    match KeyAssignment::of(word).ok_or_else(invalid)? {
        KeyAssignment { sign: Some(_), .. } => Err(unsupported(word)),
        KeyAssignment { key, value, .. } => Ok(Setting { key: key.into(), value: value.into() }),
    }
}

#[derive(Clone, Copy)]
enum NodeUpdateKey {
    Nodes,
    State,
    Reason,
    ResumeAfter,
    Comment,
    Extra,
    InstanceId,
    InstanceType,
    /// A key of `slurm.conf`.
    Setting,
}

const NODE_KEYS: &[Keyword<NodeUpdateKey>] = &[
    ("NodeName", 3, NodeUpdateKey::Nodes),
    ("State", 1, NodeUpdateKey::State),
    ("Reason", 1, NodeUpdateKey::Reason),
    ("ResumeAfter", 3, NodeUpdateKey::ResumeAfter),
    ("Comment", 2, NodeUpdateKey::Comment),
    ("Extra", 1, NodeUpdateKey::Extra),
    ("InstanceId", 9, NodeUpdateKey::InstanceId),
    ("InstanceType", 9, NodeUpdateKey::InstanceType),
    ("NodeAddr", 5, NodeUpdateKey::Setting),
    ("NodeHostname", 5, NodeUpdateKey::Setting),
    ("ActiveFeatures", 3, NodeUpdateKey::Setting),
    ("AvailableFeatures", 3, NodeUpdateKey::Setting),
    ("Features", 1, NodeUpdateKey::Setting),
    ("Gres", 1, NodeUpdateKey::Setting),
    ("Weight", 1, NodeUpdateKey::Setting),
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

const SWITCHES: [(&str, Switch); 5] = [
    ("CANCEL_REBOOT", Switch::CancelReboot),
    ("POWER_DOWN", Switch::PowerDown),
    ("POWER_DOWN_ASAP", Switch::PowerDownAsap),
    ("POWER_DOWN_FORCE", Switch::PowerDownForce),
    ("POWER_UP", Switch::PowerUp),
];

/// Builds the changes of nodes. The settings are sent before the state, so that a resumed node
/// takes jobs with its new settings.
pub fn nodes(words: &[String]) -> Result<Vec<Action>, Exit> {
    let mut update = UpdateNodes::default();
    let mut settings = Vec::new();
    let mut switch = None;
    for word in words {
        let pair = KeyAssignment::of(word).filter(|pair| pair.sign.is_none());
        let pair = pair.and_then(|pair| Some((find(NODE_KEYS, pair.key)?, pair.value)));
        let ((title, key), value) = pair.ok_or_else(|| unsupported(word))?;
        match key {
            NodeUpdateKey::Nodes => update.nodes = value.into(),
            NodeUpdateKey::Reason => update.reason = value.trim_matches('"').into(),
            NodeUpdateKey::Comment => update.comment = Some(value.trim_matches('"').into()),
            NodeUpdateKey::Extra => update.extra = Some(value.into()),
            NodeUpdateKey::InstanceId => update.instance_id = Some(value.into()),
            NodeUpdateKey::InstanceType => update.instance_type = Some(value.into()),
            NodeUpdateKey::ResumeAfter if value == "-1" => update.resume_after_s = None,
            NodeUpdateKey::ResumeAfter => {
                let invalid = || aborted(format_args!("Invalid input: {word}"));
                update.resume_after_s = Some(number(value).ok_or_else(invalid)?);
            }
            NodeUpdateKey::Setting => {
                settings.push(Setting { key: title.into(), value: value.into() })
            }
            NodeUpdateKey::State if let Some(change) = look_up(&SWITCHES, value) => {
                switch = Some(change)
            }
            NodeUpdateKey::State => {
                let valid = "Valid states are: CANCEL_REBOOT DOWN DRAIN FAIL FUTURE IDLE POWER_DOWN \
                             POWER_DOWN_ASAP POWER_DOWN_FORCE POWER_UP RESUME UNDRAIN";
                let invalid = || aborted(format_args!("Invalid input: {word}")).and_bare(valid);
                update.set_change(find(CHANGES, value).ok_or_else(invalid)?.1);
            }
        }
    }
    let subject = Some(Subject::UpdateNodes(update.nodes.clone()));
    let amend = (!settings.is_empty()).then_some(Action::Amend(Amend { subject, settings }));
    let remarks = [&update.comment, &update.extra, &update.instance_id, &update.instance_type];
    let has_remarks = remarks.iter().any(|remark| remark.is_some());
    if let Some(change) = switch {
        let (nodes, reason) = (update.nodes.clone(), update.reason.clone());
        let switch = SwitchNodes { nodes, reason, change: change.into(), ..SwitchNodes::default() };
        // A reason also rewords the outages that the nodes have.
        let update =
            (has_remarks || !update.reason.is_empty()).then_some(Action::UpdateNodes(update));
        return Ok(amend.into_iter().chain(update).chain([Action::SwitchNodes(switch)]).collect());
    }
    match (update.change(), update.reason.is_empty()) {
        (change, _)
            if update.resume_after_s.is_some()
                && ![Change::Drain, Change::Down].contains(&change) =>
        {
            Err(bare(
                "You can only specify a resume time when DOWNING or DRAINING a node. Request denied",
            ))
        }
        (Change::Unspecified, true) if !has_remarks => Ok(vec![amend.ok_or_else(no_changes)?]),
        (Change::Drain | Change::Down | Change::Fail, true) => {
            Err(bare("You must specify a reason when DOWNING or DRAINING a node. Request denied"))
        }
        _ => Ok(amend.into_iter().chain([Action::UpdateNodes(update)]).collect()),
    }
}
