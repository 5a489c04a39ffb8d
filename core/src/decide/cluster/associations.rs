//! Decides edits to accounts, users and QOS. The edits are made on a copy, and are accepted only if
//! the result is valid and the caller may make each edit.

use std::collections::BTreeSet;

use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::event::Kind;
use muster_proto::v1::person::Level;
use muster_proto::v1::{Account, Association, Edits, Limit, Person, Refusal, Rename, Reservation};
use muster_slurm::associations::{Associations, parent_account};
use muster_slurm::refusal::{Code, refuse, refuse_with};

use super::configure::some_of;
use crate::decide::Decision;
use crate::decide::select::CommandContext;
use crate::facts::Job;
use crate::policy::access::Permission;
use crate::state::State;

pub(in crate::decide) fn edit(
    context: CommandContext,
    mut edits: Edits,
) -> Result<Decision, Refusal> {
    let before = context.state.directory();
    if edits.revision != before.revision {
        return Err(refuse(Code::DirectoryChanged));
    }
    let mut after = before.clone();
    for edit in &mut edits.edits {
        let edit = edit.kind.as_mut().ok_or_else(|| refuse(Code::Malformed))?;
        if let Edit::Association(association) = edit {
            association.id = after.id_for(association);
        }
        if let Edit::RenamePerson(Rename { from, to }) = edit
            && (!after.people.contains_key(from) || after.people.contains_key(to))
        {
            let cause = format!("{from} must be a user, and {to} must not be one yet");
            return Err(refuse_with(Code::InvalidEdit, cause));
        }
        after.edit(edit);
    }
    accept(context, &after, edits)
}

/// Decides edits whose associations have their ids, and which lead to `after`.
pub(in crate::decide) fn accept(
    context: CommandContext,
    after: &Associations,
    edits: Edits,
) -> Result<Decision, Refusal> {
    let state = context.state;
    let editor = EditAuthorizer { context, before: state.directory(), after };
    if !edits.edits.iter().flat_map(|edit| &edit.kind).all(|edit| editor.may(edit)) {
        return Err(refuse(Code::AccessDenied));
    }
    after.check().map_err(|cause| refuse_with(Code::InvalidEdit, cause))?;
    keeps_what_is_used(state, after)?;
    let reservations = with_renamed_users(state, &edits);
    let edited = (!edits.edits.is_empty()).then_some(Kind::DirectoryEdited(edits));
    Ok(Decision::done(edited.into_iter().chain(reservations).collect()))
}

/// Reservations list users by name, so each that lists a renamed user gains the new name. It keeps the
/// old one for the jobs that were submitted under it.
fn with_renamed_users(state: &State, edits: &Edits) -> Vec<Kind> {
    let renamed = |old: &Reservation| {
        let mut new = old.clone();
        for edit in edits.edits.iter().flat_map(|edit| &edit.kind) {
            if let Edit::RenamePerson(Rename { from, to }) = edit
                && new.users.contains(from)
            {
                new.users.retain(|name| name != to);
                new.users.push(to.clone());
            }
        }
        (new.users != old.users).then_some(Kind::Reserved(new))
    };
    let renames = edits.edits.iter().any(|edit| matches!(edit.kind, Some(Edit::RenamePerson(_))));
    state.reservations().filter(|_| renames).filter_map(renamed).collect()
}

fn keeps_what_is_used(state: &State, after: &Associations) -> Result<(), Refusal> {
    let before = state.directory();
    let ids = BTreeSet::from_iter(
        before.associations().map(|it| it.id).filter(|id| after.association(*id).is_none()),
    );
    let qos = BTreeSet::from_iter(before.qos.keys().filter(|name| !after.qos.contains_key(*name)));
    if let Some(partition) = state.config().partitions.iter().find(|it| qos.contains(&it.qos)) {
        let cause = format!("partition {} has the QOS {}", partition.name, partition.qos);
        return Err(refuse_with(Code::InvalidEdit, cause));
    }
    let uses = |job: &Job| {
        ids.contains(&job.spec.association)
            || qos.contains(&job.spec.qos)
            || job.spec.qos_choices.iter().any(|it| qos.contains(it))
    };
    let jobs = (!ids.is_empty() || !qos.is_empty()).then(|| state.jobs(..).filter(|job| uses(job)));
    let mut ids = jobs.into_iter().flatten().map(|job| job.id()).peekable();
    match ids.peek() {
        Some(_) => Err(refuse_with(Code::InUseByJobs, format!("it is used by {}", some_of(ids)))),
        None => Ok(()),
    }
}

struct EditAuthorizer<'a> {
    context: CommandContext<'a>,
    before: &'a Associations,
    after: &'a Associations,
}

impl EditAuthorizer<'_> {
    fn may(&self, edit: &Edit) -> bool {
        let before = self.before;
        let after = self.after;
        let level = |directory: &Associations, name| {
            directory.people.get(name).map_or(Level::None, Person::level)
        };
        let person = match edit {
            Edit::Person(Person { name, .. }) | Edit::RemovePerson(name) => Some(name),
            _ => None,
        };
        if person.is_some_and(|name| level(before, name) != level(after, name)) {
            return self.context.may(Permission::SetAdminLevel);
        }
        match edit {
            // A new name would otherwise hand the old user's level to whoever has that name.
            Edit::RenamePerson(_) => self.context.may(Permission::SetAdminLevel),
            Edit::Qos(_) | Edit::RemoveQos(_) => self.context.may(Permission::EditQos),
            Edit::ResetAssociation(_) | Edit::ResetQos(_) => {
                self.context.may(Permission::ResetUsage)
            }
            _ if self.context.may(Permission::EditAnyAccount) => true,
            Edit::Association(new) => self.may_put(new),
            Edit::RemoveAssociation(id) => {
                before.association(*id).is_some_and(|old| self.manages(parent_account(old)))
            }
            Edit::Account(new) => self.may_describe(new),
            Edit::RemoveAccount(_) => false,
            Edit::Person(new) => self.may_enrol(new),
            Edit::RemovePerson(name) => {
                before.people.get(name).is_some_and(|it| self.manages(&it.default_account))
            }
        }
    }

    /// Whether the caller coordinates an account. For an account that these edits create, its
    /// nearest existing ancestor counts.
    fn manages(&self, account: &str) -> bool {
        let known = |name: &&String| self.before.own(name).is_some();
        let lineage = self.after.own(account).into_iter().flat_map(|own| self.after.lineage(own));
        let nearest =
            lineage.map(|above| &above.account).find(known).map_or(account, String::as_str);
        crate::policy::access::coordinates(self.context.state, self.context.user, nearest)
    }

    /// A coordinator may grant no more than the parent account has.
    fn may_put(&self, new: &Association) -> bool {
        let after = self.after;
        let old = self.before.association(new.id);
        let Some(parent) = after.own(parent_account(new)) else { return false };
        let is_alike = |a: &Limit, b: &Limit| (a.kind, &a.tres) == (b.kind, &b.tres);
        let ceiling = |limit: &Limit| {
            let mut above = after.lineage(parent).flat_map(|above| &above.limits);
            above.find(|it| is_alike(it, limit)).map(|it| it.value)
        };
        let is_within = |limit: &Limit| {
            ceiling(limit).is_none_or(|ceiling| limit.value <= ceiling)
                || old.is_some_and(|old| old.limits.contains(limit))
        };
        // As in Slurm, to clear a limit counts as raising it above any.
        let is_lifted = |limit: &Limit| {
            ceiling(limit).is_some() && !new.limits.iter().any(|it| is_alike(it, limit))
        };
        let mut usable = after.allowed_qos(parent);
        usable.extend(old.into_iter().flat_map(|old| self.before.allowed_qos(old)));
        [Some(new), old].into_iter().flatten().all(|it| self.manages(parent_account(it)))
            && new.limits.iter().all(is_within)
            && !old.is_some_and(|old| old.limits.iter().any(is_lifted))
            && after.allowed_qos(new).is_subset(&usable)
            && new.priority == old.and_then(|old| old.priority)
    }

    /// A coordinator may change only the list of coordinators of an existing account.
    fn may_describe(&self, new: &Account) -> bool {
        let texts = |account: &Account| (account.description.clone(), account.organization.clone());
        match self.before.accounts.get(&new.name) {
            Some(old) => texts(old) == texts(new) && self.manages(&new.name),
            None => self.after.own(&new.name).is_some_and(|own| self.manages(&own.parent)),
        }
    }

    /// Anyone may choose their own default account. A coordinator may set another user's default
    /// only if that user would otherwise have none.
    fn may_enrol(&self, new: &Person) -> bool {
        let belongs_to = |account: &str| {
            self.after
                .associations()
                .any(|association| association.user == new.name && association.account == account)
        };
        match self.before.people.get(&new.name) {
            Some(old) if old.wckeys != new.wckeys => false,
            None if !new.wckeys.is_empty() => false,
            Some(old) if old == new || old.name == self.context.user.name => true,
            Some(old) if !old.default_account.is_empty() => {
                self.manages(&old.default_account) && !belongs_to(&old.default_account)
            }
            _ => self.manages(&new.default_account),
        }
    }
}
