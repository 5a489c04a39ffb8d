//! `sacctmgr delete`: removes entities, and whatever depends on them.

use std::collections::BTreeSet;

use muster_client::console::Exit;
use muster_proto::v1::edit::Kind as Edit;
use muster_slurm::associations::{NORMAL, ROOT};

use super::change::{EntityChange, ListChange};
use super::draft::{AssociationsDraft, DraftOutcome};
use super::select::EntityFilter;
use super::words::{AssignmentSign, RequestWord, SacctmgrEntity, complaint};

pub fn plan(
    draft: &mut AssociationsDraft,
    entity: SacctmgrEntity,
    words: &[RequestWord],
) -> Result<DraftOutcome, Exit> {
    if words.is_empty() {
        return Err(complaint("No conditions given to remove, not executing."));
    }
    let filter = EntityFilter::parse(words, entity)?;
    match entity {
        SacctmgrEntity::Account => accounts(draft, &filter)?,
        SacctmgrEntity::User if filter.wckeys.is_given() => wckeys(draft, &filter),
        SacctmgrEntity::User => users(draft, &filter),
        SacctmgrEntity::Qos => qos(draft, &filter)?,
        SacctmgrEntity::Coordinator => coordinators(draft, &filter),
        _ if filter.clusters.admits(draft.cluster) => {
            return Err(complaint(
                "A cluster cannot remove itself. `load FILE clean` starts afresh.",
            ));
        }
        _ => {}
    }
    if draft.report.is_empty() {
        return Ok(draft.nothing("Nothing deleted"));
    }
    draft.settle_default_accounts();
    Ok(DraftOutcome::Ready)
}

/// Removes accounts with their subaccounts. As in Slurm, users stay even if they have no
/// association left.
fn accounts(draft: &mut AssociationsDraft, filter: &EntityFilter) -> Result<(), Exit> {
    let before = draft.before;
    let picked = filter.associations(before, draft.cluster);
    let mut names = Vec::new();
    for own in picked.into_iter().filter(|it| it.user.is_empty()) {
        if own.account == ROOT {
            return Err(complaint("You are not allowed to remove the root account."));
        }
        for association in
            draft.after.subtree(own.id).into_iter().filter_map(|id| before.association(id))
        {
            draft.after.edit(&Edit::RemoveAssociation(association.id));
            names.extend(draft.after.accounts.remove(&association.account).map(|it| it.name));
        }
    }
    draft.list("Deleting accounts...", names);
    Ok(())
}

fn users(draft: &mut AssociationsDraft, filter: &EntityFilter) {
    let mut picked = filter.associations(draft.before, draft.cluster);
    picked.retain(|it| !it.user.is_empty());
    picked
        .iter()
        .for_each(|association| draft.after.edit(&Edit::RemoveAssociation(association.id)));
    let (heading, gone) = if filter.narrows(SacctmgrEntity::User) {
        let names = Vec::from_iter(picked.iter().map(|it| draft.name(it, 10)));
        draft.list("Deleting user associations...", names);
        let staying = BTreeSet::from_iter(draft.after.associations().map(|it| &it.user));
        let gone = picked.iter().map(|it| &it.user).filter(|user| !staying.contains(user));
        ("Deleting users (No Associations)...", gone.collect())
    } else {
        let gone = draft.before.people.values().filter(|person| filter.has_person(person));
        ("Deleting users...", gone.map(|person| &person.name).collect())
    };
    draft.remove_people(&gone);
    draft.list(heading, gone);
}

fn wckeys(draft: &mut AssociationsDraft, filter: &EntityFilter) {
    let mut removed = Vec::new();
    for person in draft.before.people.values().filter(|person| filter.has_person(person)) {
        let gone = Vec::from_iter(person.wckeys.iter().filter(|key| filter.wckeys.admits(key)));
        removed.extend(gone.iter().map(|key| format!("W = {key:10} U = {}", person.name)));
        let parts = gone.into_iter().map(|key| (AssignmentSign::Minus, key.clone())).collect();
        draft.put_person(&person.name, &[EntityChange::Wckeys(ListChange::Parts(parts))]);
    }
    draft.list("Deleting user WCKeys...", removed);
}

fn qos(draft: &mut AssociationsDraft, filter: &EntityFilter) -> Result<(), Exit> {
    let before = draft.before;
    let picked = before.qos.values().filter(|qos| filter.has_qos(qos));
    let gone = BTreeSet::from_iter(picked.map(|qos| &*qos.name));
    if gone.contains(NORMAL) {
        return Err(complaint("The QOS normal cannot be removed: it is the last resort."));
    }
    let defaults =
        Vec::from_iter(before.associations().filter(|it| gone.contains(&*it.default_qos)));
    if !defaults.is_empty() {
        let lines = defaults.iter().map(|association| {
            format!("  DefQOS = {:10} {}", association.default_qos, draft.name(association, 20))
        });
        let heading = complaint("Associations listed below have these as their Default QOS.");
        return Err(lines.fold(heading, Exit::and_bare).and_bare(" Changes Discarded"));
    }
    let stays = |entry: &String| !gone.contains(entry.trim_start_matches(['+', '-']));
    for association in before.associations().filter(|it| !it.qos.iter().all(stays)) {
        let mut association = association.clone();
        association.qos.retain(stays);
        draft.put_association(association);
    }
    for mut qos in before.qos.values().cloned() {
        qos.preempt.retain(stays);
        draft.after.edit(&if stays(&qos.name) {
            Edit::Qos(qos)
        } else {
            Edit::RemoveQos(qos.name)
        });
    }
    draft.list("Deleting QOS(s)...", gone);
    Ok(())
}

fn coordinators(draft: &mut AssociationsDraft, filter: &EntityFilter) {
    let mut removed = Vec::new();
    for account in draft.before.accounts.values().filter(|it| filter.has_account(it)) {
        for user in account.coordinators.iter().filter(|user| filter.users.admits(user)) {
            draft.set_coordinator(&account.name, user, false);
            removed.push(format!("U = {user:9} A = {:10}", account.name));
        }
    }
    draft.list("Removed Coordinators (sub accounts not listed)...", removed);
}
