//! Edits to accounts, users and QOS: made on a copy, and taken only if that is sound and the caller's to make.

use std::collections::BTreeSet;

use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::event::Kind;
use muster_proto::v1::person::Level;
use muster_proto::v1::{Account, Association, Edits, Limit, Person, Refusal};

use super::Decision;
use super::configure::some_of;
use super::select::Asking;
use crate::access::Act;
use crate::directory::{Directory, holder};
use crate::refusal::{Code, refuse, refuse_with};
use crate::state::{Job, State};

pub(super) fn edit(asking: Asking, mut edits: Edits) -> Result<Decision, Refusal> {
    let (state, before) = (asking.state, asking.state.directory());
    if edits.revision != before.revision {
        return Err(refuse(Code::DirectoryChanged));
    }
    let mut after = before.clone();
    for edit in &mut edits.edits {
        let edit = edit.kind.as_mut().ok_or_else(|| refuse(Code::Malformed))?;
        if let Edit::Association(association) = edit {
            association.id = after.id_for(association);
        }
        after.edit(edit);
    }
    let editor = Editor { asking, before, after: &after };
    if !edits.edits.iter().flat_map(|edit| &edit.kind).all(|edit| editor.may(edit)) {
        return Err(refuse(Code::AccessDenied));
    }
    after.check().map_err(|cause| refuse_with(Code::InvalidEdit, cause))?;
    keeps_what_is_used(state, &after)?;
    Ok(Decision::done(Vec::from_iter(
        (!edits.edits.is_empty()).then_some(Kind::DirectoryEdited(edits)),
    )))
}

fn keeps_what_is_used(state: &State, after: &Directory) -> Result<(), Refusal> {
    let before = state.directory();
    let ids = BTreeSet::from_iter(
        before.associations().map(|it| it.id).filter(|id| after.association(*id).is_none()),
    );
    let qos = BTreeSet::from_iter(before.qos.keys().filter(|name| !after.qos.contains_key(*name)));
    if let Some(partition) = state.config().partitions.iter().find(|it| qos.contains(&it.qos)) {
        let cause = format!("partition {} has the QOS {}", partition.name, partition.qos);
        return Err(refuse_with(Code::InvalidEdit, cause));
    }
    let uses = |job: &Job| ids.contains(&job.spec.association) || qos.contains(&job.spec.qos);
    let jobs = (!ids.is_empty() || !qos.is_empty()).then(|| state.jobs(..).filter(|job| uses(job)));
    let mut ids = jobs.into_iter().flatten().map(|job| job.id()).peekable();
    match ids.peek() {
        Some(_) => Err(refuse_with(Code::InUseByJobs, format!("it is used by {}", some_of(ids)))),
        None => Ok(()),
    }
}

struct Editor<'a> {
    asking: Asking<'a>,
    before: &'a Directory,
    after: &'a Directory,
}

impl Editor<'_> {
    fn may(&self, edit: &Edit) -> bool {
        let (before, after) = (self.before, self.after);
        let level = |directory: &Directory, name| {
            directory.people.get(name).map_or(Level::None, Person::level)
        };
        let person = match edit {
            Edit::Person(Person { name, .. }) | Edit::RemovePerson(name) => Some(name),
            _ => None,
        };
        if person.is_some_and(|name| level(before, name) != level(after, name)) {
            return self.asking.may(Act::Appoint);
        }
        self.asking.may(Act::EditAnyAccount)
            || match edit {
                Edit::Association(new) => self.may_put(new),
                Edit::RemoveAssociation(id) => {
                    before.association(*id).is_some_and(|old| self.manages(holder(old)))
                }
                Edit::Account(new) => self.may_describe(new),
                Edit::RemoveAccount(name) => {
                    before.own(name).is_some_and(|own| self.manages(&own.parent))
                }
                Edit::Person(new) => self.may_enrol(new),
                Edit::RemovePerson(name) => {
                    before.people.get(name).is_some_and(|it| self.manages(&it.default_account))
                }
                Edit::Qos(_)
                | Edit::RemoveQos(_)
                | Edit::ResetAssociation(_)
                | Edit::ResetQos(_) => false,
            }
    }

    /// An account that these edits make is managed if the one that it is put in is.
    fn manages(&self, account: &str) -> bool {
        let known = |name: &&String| self.before.own(name).is_some();
        let lineage = self.after.own(account).into_iter().flat_map(|own| self.after.lineage(own));
        let nearest =
            lineage.map(|above| &above.account).find(known).map_or(account, String::as_str);
        self.before.coordinates(&self.asking.user.name, nearest)
    }

    /// A coordinator can pass on what their account has, and no more.
    fn may_put(&self, new: &Association) -> bool {
        let (after, old) = (self.after, self.before.association(new.id));
        let Some(parent) = after.own(holder(new)) else { return false };
        let is_within = |limit: &Limit| {
            let above = after.lineage(parent).flat_map(|above| &above.limits);
            let ceiling = above
                .filter(|it| (it.kind, &it.tres) == (limit.kind, &limit.tres))
                .map(|it| it.value)
                .next();
            ceiling.is_none_or(|ceiling| limit.value <= ceiling)
                || old.is_some_and(|old| old.limits.contains(limit))
        };
        let mut usable = after.allowed_qos(parent);
        usable.extend(old.into_iter().flat_map(|old| self.before.allowed_qos(old)));
        [Some(new), old].into_iter().flatten().all(|it| self.manages(holder(it)))
            && new.limits.iter().all(is_within)
            && after.allowed_qos(new).is_subset(&usable)
            && new.priority == old.and_then(|old| old.priority)
    }

    /// Of their own account, a coordinator may change only who coordinates it.
    fn may_describe(&self, new: &Account) -> bool {
        let texts = |it: &Account| (it.description.clone(), it.organization.clone());
        let keeps_texts =
            self.before.accounts.get(&new.name).is_some_and(|old| texts(old) == texts(new));
        self.after.own(&new.name).is_some_and(|own| self.manages(&own.parent))
            || keeps_texts && self.manages(&new.name)
    }

    /// Anyone may choose their own default account.
    fn may_enrol(&self, new: &Person) -> bool {
        let is_managed =
            |it: &Person| it.default_account.is_empty() || self.manages(&it.default_account);
        match self.before.people.get(&new.name) {
            Some(old) if old == new || old.name == self.asking.user.name => true,
            Some(old) => {
                self.manages(&old.default_account)
                    || is_managed(old) && self.manages(&new.default_account)
            }
            None => self.manages(&new.default_account),
        }
    }
}
