//! The accounting database in memory: accounts, users, associations and QOS, and what each
//! inherits.

mod check;
mod deleted;
pub mod keywords;

use std::collections::BTreeSet;

pub use check::{counts_tres, is_for_associations, word};
use deleted::DeletedRecords;
use imbl::{OrdMap, OrdSet};
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::person::Level;
use muster_proto::v1::qos::Flag;
use muster_proto::v1::{self, Account, Association, Limit, Person, Qos, Rename};
use serde::{Deserialize, Serialize};

/// The name of the account at the top of the tree, and of that account's first user.
pub const ROOT: &str = "root";
/// The name of the QOS that a new cluster has.
pub const NORMAL: &str = "normal";
/// The most accounts from a leaf up to the root.
pub const DEPTH: usize = 64;

/// The account, user and partition of an association. An empty name is `None`, since `memcmp` can be
/// a hundred times slower on an empty string, and each job looks up several keys.
type AssociationKey = [Option<String>; 3];

/// The tree of associations, with the accounts, users and QOS that they name: all that `sacctmgr`
/// manages. On the wire and in the log it is `v1::Directory`.
///
/// To apply a batch of edits, call [`edit`](Self::edit) for each. Call
/// [`note_edits`](Self::note_edits) first to keep what the batch deletes, and
/// [`check`](Self::check) afterwards to validate a new batch. The collections are persistent, so a
/// clone is cheap.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "StoredAssociations", into = "StoredAssociations")]
pub struct Associations {
    pub revision: u64,
    last_id: u32,
    pub accounts: OrdMap<String, Account>,
    pub people: OrdMap<String, Person>,
    pub qos: OrdMap<String, Qos>,
    associations: OrdMap<u32, Association>,
    ids: OrdMap<AssociationKey, u32>,
    /// The accounts' own associations again, under a key that a look-up need not build.
    own_ids: OrdMap<String, u32>,
    /// Pairs of an account's name and the id of an association directly below that account.
    below: OrdSet<(String, u32)>,
    /// The associations that have a limit on accruing jobs.
    limiting_accrual: OrdSet<u32>,
    deleted: DeletedRecords,
}

/// The serialised form of [`Associations`], which has no indexes.
#[derive(Serialize, Deserialize)]
struct StoredAssociations(v1::Directory, DeletedRecords);

pub fn has_flag(qos: &Qos, flag: Flag) -> bool {
    qos.flags.contains(&flag.into())
}

/// The account directly above an association. The name is empty for the root account's own
/// association.
pub fn parent_account(association: &Association) -> &String {
    if association.user.is_empty() { &association.parent } else { &association.account }
}

fn limits_accrual(limits: &[Limit]) -> bool {
    use v1::limit::Kind::{GrpJobsAccrue, MaxJobsAccrue, MaxJobsAccruePerAccount};
    limits
        .iter()
        .any(|it| matches!(it.kind(), GrpJobsAccrue | MaxJobsAccrue | MaxJobsAccruePerAccount))
}

fn is_own(association: &Association) -> bool {
    association.user.is_empty() && association.partition.is_empty()
}

fn key(association: &Association) -> AssociationKey {
    key_of([&association.account, &association.user, &association.partition])
}

fn key_of(names: [&str; 3]) -> AssociationKey {
    names.map(|name| (!name.is_empty()).then(|| name.to_owned()))
}

impl Associations {
    pub fn association(&self, id: u32) -> Option<&Association> {
        self.associations.get(&id)
    }

    pub fn associations(&self) -> impl Iterator<Item = &Association> {
        self.associations.values()
    }

    pub fn find(&self, account: &str, user: &str, partition: &str) -> Option<&Association> {
        self.association(*self.ids.get(&key_of([account, user, partition]))?)
    }

    /// An account's own association.
    pub fn own(&self, account: &str) -> Option<&Association> {
        self.association(*self.own_ids.get(account)?)
    }

    /// The id that an association with this key has, or would be given.
    pub fn id_for(&self, association: &Association) -> u32 {
        self.ids.get(&key(association)).copied().unwrap_or(self.last_id + 1)
    }

    /// The association itself, and then each of its ancestors.
    pub fn lineage<'a>(
        &'a self,
        association: &'a Association,
    ) -> impl Iterator<Item = &'a Association> {
        std::iter::successors(Some(association), |below| self.own(parent_account(below)))
            .take(DEPTH + 2)
    }

    /// Whether `account` is in `accounts`, or below one of those.
    pub fn is_among(&self, account: &String, accounts: &[String]) -> bool {
        accounts.contains(account) || self.is_within(account, |above| accounts.contains(above))
    }

    pub fn is_within(&self, account: &str, ancestor: impl Fn(&String) -> bool) -> bool {
        self.own(account).is_some_and(|own| self.lineage(own).any(|above| ancestor(&above.account)))
    }

    /// Whether someone coordinates this account or one above it.
    pub fn coordinates(&self, person: &String, account: &str) -> bool {
        self.is_within(account, |name| {
            self.accounts.get(name).is_some_and(|account| account.coordinators.contains(person))
        })
    }

    pub fn children(&self, id: u32) -> impl Iterator<Item = &Association> {
        let account =
            self.association(id).filter(|own| own.user.is_empty()).map(|own| &own.account);
        let below = account
            .into_iter()
            .flat_map(|name| self.below.range((name.clone(), 0)..=(name.clone(), u32::MAX)));
        below.filter_map(|(_, id)| self.association(*id))
    }

    /// The ids of an association and of all below it, each before its children.
    pub fn subtree(&self, id: u32) -> Vec<u32> {
        let mut ids = vec![id];
        let mut next = 0;
        while let Some(&id) = ids.get(next) {
            ids.extend(self.children(id).map(|child| child.id));
            next += 1;
        }
        ids
    }

    pub fn allowed_qos<'a>(&'a self, association: &'a Association) -> BTreeSet<&'a str> {
        let mut allowed = BTreeSet::new();
        for above in Vec::from_iter(self.lineage(association)).into_iter().rev() {
            if above.qos.iter().any(|name| !name.starts_with(['+', '-'])) {
                allowed.clear();
            }
            for name in &above.qos {
                _ = match name.strip_prefix('-') {
                    Some(name) => allowed.remove(name),
                    None => allowed.insert(name.trim_start_matches('+')),
                };
            }
        }
        allowed
    }

    pub fn default_qos<'a>(&'a self, association: &'a Association) -> Option<&'a str> {
        self.lineage(association).map(|above| &*above.default_qos).find(|name| !name.is_empty())
    }

    /// Every QOS whose jobs `qos` may preempt, directly or through other QOS.
    pub fn preemptees<'a>(&'a self, qos: &str) -> BTreeSet<&'a String> {
        let lists = |name: &str| self.qos.get(name).into_iter().flat_map(|qos| &qos.preempt);
        let mut found = BTreeSet::new();
        let mut unvisited = Vec::from_iter(lists(qos));
        while let Some(name) = unvisited.pop() {
            if found.insert(name) {
                unvisited.extend(lists(name));
            }
        }
        found
    }

    /// Whether any association or QOS has a limit on accruing jobs.
    pub fn limits_accrual(&self) -> bool {
        !self.limiting_accrual.is_empty() || self.qos.values().any(|it| limits_accrual(&it.limits))
    }

    /// Applies one edit without validation. The tree may be inconsistent until the whole batch is
    /// applied.
    pub fn edit(&mut self, edit: &Edit) {
        match edit {
            Edit::Account(account) => {
                drop(self.accounts.insert(account.name.clone(), account.clone()))
            }
            Edit::Person(person) => drop(self.people.insert(person.name.clone(), person.clone())),
            Edit::Qos(qos) => drop(self.qos.insert(qos.name.clone(), qos.clone())),
            Edit::Association(association) => {
                self.remove(association.id);
                self.last_id = self.last_id.max(association.id);
                self.ids.insert(key(association), association.id);
                if is_own(association) {
                    self.own_ids.insert(association.account.clone(), association.id);
                }
                self.below.insert((parent_account(association).clone(), association.id));
                self.limiting_accrual
                    .extend(limits_accrual(&association.limits).then_some(association.id));
                self.associations.insert(association.id, association.clone());
            }
            Edit::RemoveAccount(name) => drop(self.accounts.remove(name)),
            Edit::RemovePerson(name) => drop(self.people.remove(name)),
            Edit::RemoveQos(name) => drop(self.qos.remove(name)),
            Edit::RemoveAssociation(id) => self.remove(*id),
            Edit::RenamePerson(Rename { from, to }) => self.rename(from, to),
            Edit::ResetAssociation(_) | Edit::ResetQos(_) => {}
        }
    }

    fn rename(&mut self, from: &String, to: &String) {
        let Some(person) = self.people.remove(from) else { return };
        self.people.insert(to.clone(), Person { name: to.clone(), ..person });
        for old in self.associations.clone().values().filter(|it| it.user == *from) {
            self.edit(&Edit::Association(Association { user: to.clone(), ..old.clone() }));
        }
        for old in self.accounts.clone().values().filter(|it| it.coordinators.contains(from)) {
            let coordinators = self.accounts[&old.name].coordinators.iter_mut();
            coordinators.filter(|name| *name == from).for_each(|name| name.clone_from(to));
        }
    }

    fn remove(&mut self, id: u32) {
        if let Some(old) = self.associations.remove(&id) {
            self.ids.remove(&key(&old));
            if is_own(&old) {
                self.own_ids.remove(&old.account);
            }
            self.limiting_accrual.remove(&id);
            self.below.remove(&(parent_account(&old).clone(), id));
        }
    }
}

impl Default for Associations {
    fn default() -> Self {
        let own = Association { id: 1, account: ROOT.into(), shares: Some(1), ..<_>::default() };
        let users = Association { id: 2, user: ROOT.into(), ..own.clone() };
        let description = "default root account".into();
        let level = Level::Administrator.into();
        Self::from(v1::Directory {
            accounts: vec![Account {
                name: ROOT.into(),
                description,
                organization: ROOT.into(),
                ..<_>::default()
            }],
            people: vec![Person {
                name: ROOT.into(),
                default_account: ROOT.into(),
                level,
                ..<_>::default()
            }],
            associations: vec![Association { qos: vec![NORMAL.into()], ..own }, users],
            qos: vec![Qos {
                name: NORMAL.into(),
                description: "Normal QOS default".into(),
                ..<_>::default()
            }],
            ..v1::Directory::default()
        })
    }
}

impl From<v1::Directory> for Associations {
    fn from(all: v1::Directory) -> Self {
        let mut tree = Self {
            revision: all.revision,
            last_id: all.last_association,
            accounts: all
                .accounts
                .into_iter()
                .map(|account| (account.name.clone(), account))
                .collect(),
            people: all.people.into_iter().map(|person| (person.name.clone(), person)).collect(),
            qos: all.qos.into_iter().map(|qos| (qos.name.clone(), qos)).collect(),
            associations: OrdMap::new(),
            ids: OrdMap::new(),
            own_ids: OrdMap::new(),
            below: OrdSet::new(),
            limiting_accrual: OrdSet::new(),
            deleted: DeletedRecords::default(),
        };
        all.associations
            .into_iter()
            .for_each(|association| tree.edit(&Edit::Association(association)));
        tree
    }
}

impl From<Associations> for v1::Directory {
    fn from(tree: Associations) -> Self {
        Self {
            revision: tree.revision,
            last_association: tree.last_id,
            accounts: tree.accounts.values().cloned().collect(),
            people: tree.people.values().cloned().collect(),
            associations: tree.associations().cloned().collect(),
            qos: tree.qos.values().cloned().collect(),
        }
    }
}

impl From<StoredAssociations> for Associations {
    fn from(StoredAssociations(live, deleted): StoredAssociations) -> Self {
        Self { deleted, ..live.into() }
    }
}

impl From<Associations> for StoredAssociations {
    fn from(mut tree: Associations) -> Self {
        let deleted = std::mem::take(&mut tree.deleted);
        Self(tree.into(), deleted)
    }
}
