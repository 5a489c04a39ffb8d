//! A copy of the cluster's associations that a request edits before anything is sent.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use muster_client::visible::visible;
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::{self, Account, Association, Person, Qos};
use muster_slurm::associations::{Associations, ROOT};

use super::change::{ChangeableEntity, EntityChange};

/// The associations before and after a request, and the report for the user. Make a draft with
/// [`Self::new`], change `after`, and send the difference that [`Self::edits`] gives.
pub struct AssociationsDraft<'a> {
    pub cluster: &'a str,
    pub before: &'a Associations,
    pub after: Associations,
    /// Edits that no difference shows: resets of usage, and new names. They are applied last.
    pub last_edits: Vec<Edit>,
    pub report: String,
}

/// How a valid request left its draft.
pub enum DraftOutcome {
    Ready,
    /// The draft is not to be sent, and its report says why.
    NoEffect,
}

impl<'a> AssociationsDraft<'a> {
    pub fn new(cluster: &'a str, before: &'a Associations) -> Self {
        Self {
            cluster,
            before,
            after: before.clone(),
            last_edits: Vec::new(),
            report: String::new(),
        }
    }

    pub(crate) fn say(&mut self, line: impl Display) {
        self.report += &visible(line.to_string().as_bytes());
        self.report.push('\n');
    }

    /// Ends a request that has no effect, with `message` as its whole report.
    pub fn nothing(&mut self, message: &str) -> DraftOutcome {
        self.report = format!(" {message}\n");
        DraftOutcome::NoEffect
    }

    /// Adds a heading and its entries to the report, unless there are no entries.
    pub fn list(&mut self, heading: &str, entries: impl IntoIterator<Item = impl Display>) {
        for (entry, index) in entries.into_iter().zip(0..) {
            if index == 0 {
                self.say(format_args!(" {heading}"));
            }
            self.say(format_args!("  {entry}"));
        }
    }

    /// Makes or changes an account, without its association.
    pub(crate) fn put_account(&mut self, name: &str, parent: &str, changes: &[EntityChange]) {
        let account = self.after.accounts.get(name).cloned().unwrap_or_else(|| Account {
            name: name.into(),
            description: name.into(),
            organization: if parent == ROOT { name } else { parent }.into(),
            coordinators: Vec::new(),
        });
        self.after.edit(&Edit::Account(account.with(changes)));
    }

    pub(crate) fn put_person(&mut self, name: &str, changes: &[EntityChange]) {
        let new = || Person { name: name.into(), ..Person::default() };
        let person = self.after.people.get(name).cloned().unwrap_or_else(new);
        self.after.edit(&Edit::Person(person.with(changes)));
    }

    pub(crate) fn put_qos(&mut self, name: &str, changes: &[EntityChange]) {
        let new = || Qos { name: name.into(), description: name.into(), ..Qos::default() };
        let qos = self.after.qos.get(name).cloned().unwrap_or_else(new);
        self.after.edit(&Edit::Qos(qos.with(changes)));
    }

    pub(crate) fn put_association(&mut self, association: Association) {
        let id = self.after.id_for(&association);
        self.after.edit(&Edit::Association(Association { id, ..association }));
    }

    pub(crate) fn set_coordinator(&mut self, account: &str, person: &String, is_one: bool) {
        if let Some(account) = self.after.accounts.get_mut(account) {
            account.coordinators.retain(|it| it != person);
            account.coordinators.extend(is_one.then(|| person.clone()));
            account.coordinators.sort();
        }
    }

    pub(crate) fn remove_people(&mut self, names: &BTreeSet<&String>) {
        names.iter().for_each(|name| drop(self.after.people.remove(*name)));
        for account in self.before.accounts.keys() {
            if let Some(account) = self.after.accounts.get_mut(account) {
                account.coordinators.retain(|it| !names.contains(it));
            }
        }
    }

    /// Gives each user who is not in their default account the account of their oldest association,
    /// or no default if they have none.
    pub(crate) fn settle_default_accounts(&mut self) {
        let mut accounts = BTreeMap::<_, Vec<_>>::new();
        for association in self.after.associations() {
            accounts.entry(association.user.clone()).or_default().push(association.account.clone());
        }
        for mut person in Vec::from_iter(self.after.people.values().cloned()) {
            let theirs = accounts.remove(&person.name).unwrap_or_default();
            if !theirs.contains(&person.default_account) {
                person.default_account = theirs.into_iter().next().unwrap_or_default();
                self.after.edit(&Edit::Person(person));
            }
        }
    }

    pub fn edits(&self) -> v1::Edits {
        let before = self.before;
        let after = &self.after;
        let mut gone = Vec::from_iter(
            before.associations().filter(|association| after.association(association.id).is_none()),
        );
        // The deepest association is removed first, so that each passes its usage to an account
        // that still exists.
        gone.sort_by_cached_key(|association| {
            std::cmp::Reverse(before.lineage(association).count())
        });
        let mut edits = Vec::from_iter(gone.into_iter().map(|it| Edit::RemoveAssociation(it.id)));
        macro_rules! compare {
            ($map:ident, $put:ident, $remove:ident) => {
                let gone = before.$map.keys().filter(|name| !after.$map.contains_key(*name));
                edits.extend(gone.cloned().map(Edit::$remove));
                let new =
                    after.$map.values().filter(|entry| before.$map.get(&entry.name) != Some(entry));
                edits.extend(new.cloned().map(Edit::$put));
            };
        }
        compare!(qos, Qos, RemoveQos);
        compare!(accounts, Account, RemoveAccount);
        compare!(people, Person, RemovePerson);
        let new = after
            .associations()
            .filter(|association| before.association(association.id) != Some(association));
        edits.extend(new.cloned().map(Edit::Association));
        edits.extend(self.last_edits.iter().cloned());
        let edits = edits.into_iter().map(|kind| v1::Edit { kind: Some(kind) }).collect();
        v1::Edits { revision: before.revision, edits }
    }

    /// The generic resources, without their types, and the licences that had no limit before.
    pub(crate) fn newly_limited(&self) -> BTreeSet<&str> {
        fn limited(directory: &Associations) -> BTreeSet<&str> {
            let of_qos = directory.qos.values().flat_map(|it| &it.limits);
            let all = directory.associations().flat_map(|it| &it.limits).chain(of_qos);
            let named = all.filter(|limit| limit.tres.contains('/'));
            named.filter_map(|limit| limit.tres.split(':').next()).collect()
        }
        &limited(&self.after) - &limited(self.before)
    }

    /// Names an association as `modify` and `delete` do. The two commands pad the account to
    /// different widths.
    pub fn name(&self, association: &Association, width: usize) -> String {
        let Association { account, user, partition, parent, .. } = association;
        let rest = match (&**user, &**partition, &**parent) {
            ("", _, "") => account.clone(),
            ("", _, _) => format!("{account} of {parent}"),
            (_, "", _) => format!("{account:width$} U = {user:9}"),
            _ => format!("{account:width$} U = {user:9} P = {partition}"),
        };
        format!("C = {:10} A = {rest}", self.cluster)
    }
}

/// An association with nothing set.
pub fn association(account: &str, user: &str, partition: &str) -> Association {
    let account = account.into();
    let user = user.into();
    let partition = partition.into();
    Association { account, user, partition, shares: Some(1), ..Association::default() }
}
