//! `sacctmgr modify`.

use std::collections::BTreeSet;

use muster_client::console::Exit;
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::{Association, Rename};
use muster_slurm::associations::{Associations, ROOT};

use super::add;
use super::change::{ChangeableEntity, EntityChange};
use super::draft::{AssociationsDraft, DraftOutcome, association};
use super::select::EntityFilter;
use super::words::{SacctmgrEntity, complaint};

pub fn plan(
    draft: &mut AssociationsDraft,
    entity: SacctmgrEntity,
    filter: &EntityFilter,
    changes: &[EntityChange],
) -> Result<DraftOutcome, Exit> {
    if changes.is_empty() {
        return Err(complaint("You didn't give me anything to set"));
    }
    if resets(changes) && entity != SacctmgrEntity::Qos && !filter.accounts.is_given() {
        return Err(Exit::error(match entity {
            SacctmgrEntity::User => "An account must be specified",
            _ => "An association name is required to remove usage",
        }));
    }
    let mut picked = filter.associations(draft.before, draft.cluster);
    picked.retain(|association| match entity {
        SacctmgrEntity::User => !association.user.is_empty(),
        SacctmgrEntity::Account => association.user.is_empty() != filter.users.is_given(),
        _ => association.user.is_empty() && association.account == ROOT,
    });
    if entity == SacctmgrEntity::Qos {
        qos(draft, filter, changes);
    } else {
        if changes.iter().any(EntityChange::is_personal) {
            owners(draft, entity, filter, &picked, changes)?;
        }
        if !changes.iter().all(EntityChange::is_personal) {
            associations(draft, entity, &picked, changes)?;
        }
    }
    Ok(if draft.report.is_empty() {
        draft.nothing("Nothing modified")
    } else {
        DraftOutcome::Ready
    })
}

fn resets(changes: &[EntityChange]) -> bool {
    changes.iter().any(|change| matches!(change, EntityChange::ResetUsage))
}

fn qos(draft: &mut AssociationsDraft, filter: &EntityFilter, changes: &[EntityChange]) {
    let picked = draft.before.qos.values().filter(|qos| filter.has_qos(qos));
    let names = Vec::from_iter(picked.map(|qos| &qos.name));
    for &name in &names {
        draft.put_qos(name, changes);
        draft.last_edits.extend(resets(changes).then(|| Edit::ResetQos(name.clone())));
    }
    draft.list("Modified qos...", names);
}

/// Changes the accounts or the users themselves.
fn owners(
    draft: &mut AssociationsDraft,
    entity: SacctmgrEntity,
    filter: &EntityFilter,
    picked: &[&Association],
    changes: &[EntityChange],
) -> Result<(), Exit> {
    if entity == SacctmgrEntity::Account {
        let names = BTreeSet::from_iter(picked.iter().map(|it| &it.account));
        names.iter().for_each(|name| draft.put_account(name, ROOT, changes));
        draft.list("Modified accounts...", names);
        return Ok(());
    }
    let mut names = BTreeSet::from_iter(picked.iter().map(|it| &it.user));
    if !filter.narrows(entity) {
        let people = draft.before.people.values().filter(|person| filter.has_person(person));
        names.extend(people.map(|person| &person.name));
    }
    for change in changes {
        if let EntityChange::NewName(to) = change {
            if names.len() > 1 {
                return Err(complaint("NewName takes one user at a time."));
            }
            let rename = |from: &&String| {
                Edit::RenamePerson(Rename { from: (*from).clone(), to: to.clone() })
            };
            draft.last_edits.extend(names.first().map(rename));
        }
        let EntityChange::DefaultAccount(account) = change else { continue };
        let members = draft.before.associations().filter(|it| it.account == *account);
        let members = BTreeSet::from_iter(members.map(|it| &it.user));
        if let Some(user) = names.difference(&members).next() {
            return Err(complaint(format_args!(
                "Can't modify because these users aren't associated with new default account '{account}'..."
            ))
            .and_bare(format_args!("  U = {user} C = {}", draft.cluster)));
        }
    }
    names.iter().for_each(|name| draft.put_person(name, changes));
    draft.list("Modified users...", names);
    Ok(())
}

fn associations(
    draft: &mut AssociationsDraft,
    entity: SacctmgrEntity,
    picked: &[&Association],
    changes: &[EntityChange],
) -> Result<(), Exit> {
    for &old in picked {
        let new = old.clone().with(changes);
        if new.parent != old.parent {
            draft
                .before
                .own(&new.parent)
                .ok_or_else(|| add::missing("Parent account", &new.parent))?;
            if draft.after.is_within(&new.parent, |name| *name == old.account) {
                return Err(complaint(format_args!("{} cannot be below itself.", old.account)));
            }
        }
        draft.put_association(new);
        draft.last_edits.extend(resets(changes).then_some(Edit::ResetAssociation(old.id)));
    }
    check_default_qos(draft)?;
    let heading = match entity {
        SacctmgrEntity::User => "Modified user associations...",
        SacctmgrEntity::Account => "Modified account associations...",
        _ => "Modified cluster defaults for associations...",
    };
    if entity == SacctmgrEntity::Cluster && !picked.is_empty() {
        draft.say(" Setting");
        draft.list(" Default Limits:", add::settings(&association("", "", "").with(changes)));
    }
    let names = Vec::from_iter(picked.iter().map(|it| draft.name(it, 20)));
    draft.list(heading, names);
    Ok(())
}

/// Refuses to leave an association with a default QOS that it may not use.
fn check_default_qos(draft: &AssociationsDraft) -> Result<(), Exit> {
    fn barred<'a>(directory: &'a Associations, association: &'a Association) -> Option<&'a str> {
        directory
            .default_qos(association)
            .filter(|name| !directory.allowed_qos(association).contains(name))
    }
    let lines = draft.after.associations().filter_map(|association| {
        let was =
            draft.before.association(association.id).and_then(|old| barred(draft.before, old));
        let qos = barred(&draft.after, association).filter(|&qos| Some(qos) != was)?;
        Some(format!("  DefQOS = {qos:10} {}", draft.name(association, 20)))
    });
    let mut lines = lines.peekable();
    if lines.peek().is_none() {
        return Ok(());
    }
    Err(lines.fold(
        complaint("These associations don't have access to their default qos."),
        Exit::and_bare,
    ))
}
