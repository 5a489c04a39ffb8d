//! Accounts, people, their associations and QOS: a tree, and what each part of it inherits.

mod check;
mod deleted;

use std::collections::BTreeSet;

pub use check::{counts_tres, is_for_associations, word};
use deleted::Deleted;
use imbl::{OrdMap, OrdSet};
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::person::Level;
use muster_proto::v1::qos::Flag;
use muster_proto::v1::{self, Account, Association, Person, Qos};
use serde::{Deserialize, Serialize};

/// The account at the top of the tree, and its first user.
pub const ROOT: &str = "root";
pub const NORMAL: &str = "normal";
/// The most accounts from a leaf up to the root.
pub const DEPTH: usize = 64;

/// An account, a user or none, and a partition or none.
type Key = (String, String, String);

#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Directory {
    pub revision: u64,
    last_id: u32,
    pub accounts: OrdMap<String, Account>,
    pub people: OrdMap<String, Person>,
    pub qos: OrdMap<String, Qos>,
    associations: OrdMap<u32, Association>,
    ids: OrdMap<Key, u32>,
    /// An account, and an association that is directly below its own.
    below: OrdSet<(String, u32)>,
    deleted: Deleted,
}

/// A directory without its indexes.
#[derive(Serialize, Deserialize)]
struct Stored(v1::Directory, Deleted);

pub fn has_flag(qos: &Qos, flag: Flag) -> bool {
    qos.flags.contains(&flag.into())
}

/// The account that an association is directly below. Empty for the root's own.
pub fn holder(association: &Association) -> &String {
    if association.user.is_empty() { &association.parent } else { &association.account }
}

fn key(association: &Association) -> Key {
    (association.account.clone(), association.user.clone(), association.partition.clone())
}

impl Directory {
    pub fn association(&self, id: u32) -> Option<&Association> {
        self.associations.get(&id)
    }

    pub fn associations(&self) -> impl Iterator<Item = &Association> {
        self.associations.values()
    }

    pub fn find(&self, account: &str, user: &str, partition: &str) -> Option<&Association> {
        self.association(*self.ids.get(&(account.into(), user.into(), partition.into()))?)
    }

    /// An account's own association.
    pub fn own(&self, account: &str) -> Option<&Association> {
        self.find(account, "", "")
    }

    /// The id that an association with this key has, or would be given.
    pub fn id_for(&self, association: &Association) -> u32 {
        self.ids.get(&key(association)).copied().unwrap_or(self.last_id + 1)
    }

    /// The association itself, and then each above it.
    pub fn lineage<'a>(
        &'a self,
        association: &'a Association,
    ) -> impl Iterator<Item = &'a Association> {
        std::iter::successors(Some(association), |below| self.own(holder(below))).take(DEPTH + 2)
    }

    /// Whether an account is one of these, or below one.
    pub fn is_among(&self, account: &String, accounts: &[String]) -> bool {
        accounts.contains(account) || self.is_within(account, |above| accounts.contains(above))
    }

    pub fn is_within(&self, account: &str, ancestor: impl Fn(&String) -> bool) -> bool {
        self.own(account).is_some_and(|own| self.lineage(own).any(|above| ancestor(&above.account)))
    }

    /// Whether someone coordinates this account or one above it.
    pub fn coordinates(&self, person: &String, account: &str) -> bool {
        self.is_within(account, |name| {
            self.accounts.get(name).is_some_and(|it| it.coordinators.contains(person))
        })
    }

    pub fn children(&self, id: u32) -> impl Iterator<Item = &Association> {
        let account = self.association(id).filter(|it| it.user.is_empty()).map(|it| &it.account);
        let below = account
            .into_iter()
            .flat_map(|it| self.below.range((it.clone(), 0)..=(it.clone(), u32::MAX)));
        below.filter_map(|(_, id)| self.association(*id))
    }

    /// The ids of an association and of all below it, each before its children.
    pub fn subtree(&self, id: u32) -> Vec<u32> {
        let (mut ids, mut next) = (vec![id], 0);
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

    /// Every QOS that one may displace, directly or through others.
    pub fn prey<'a>(&'a self, qos: &str) -> BTreeSet<&'a String> {
        let lists = |name: &str| self.qos.get(name).into_iter().flat_map(|qos| &qos.preempt);
        let (mut found, mut unvisited) = (BTreeSet::new(), Vec::from_iter(lists(qos)));
        while let Some(name) = unvisited.pop() {
            if found.insert(name) {
                unvisited.extend(lists(name));
            }
        }
        found
    }

    /// Makes one edit as it stands. The directory may be unsound until the rest are made.
    pub fn edit(&mut self, edit: &Edit) {
        match edit {
            Edit::Account(it) => drop(self.accounts.insert(it.name.clone(), it.clone())),
            Edit::Person(it) => drop(self.people.insert(it.name.clone(), it.clone())),
            Edit::Qos(it) => drop(self.qos.insert(it.name.clone(), it.clone())),
            Edit::Association(it) => {
                self.remove(it.id);
                self.last_id = self.last_id.max(it.id);
                self.ids.insert(key(it), it.id);
                self.below.insert((holder(it).clone(), it.id));
                self.associations.insert(it.id, it.clone());
            }
            Edit::RemoveAccount(name) => drop(self.accounts.remove(name)),
            Edit::RemovePerson(name) => drop(self.people.remove(name)),
            Edit::RemoveQos(name) => drop(self.qos.remove(name)),
            Edit::RemoveAssociation(id) => self.remove(*id),
            Edit::ResetAssociation(_) | Edit::ResetQos(_) => {}
        }
    }

    fn remove(&mut self, id: u32) {
        if let Some(old) = self.associations.remove(&id) {
            self.ids.remove(&key(&old));
            self.below.remove(&(holder(&old).clone(), id));
        }
    }
}

impl Default for Directory {
    fn default() -> Self {
        let own = Association { id: 1, account: ROOT.into(), shares: Some(1), ..<_>::default() };
        let users = Association { id: 2, user: ROOT.into(), ..own.clone() };
        let (description, level) = ("default root account".into(), Level::Administrator.into());
        Self::from(v1::Directory {
            accounts: vec![Account {
                name: ROOT.into(),
                description,
                organization: ROOT.into(),
                ..<_>::default()
            }],
            people: vec![Person { name: ROOT.into(), default_account: ROOT.into(), level }],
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

impl From<v1::Directory> for Directory {
    fn from(all: v1::Directory) -> Self {
        let mut directory = Self {
            revision: all.revision,
            last_id: all.last_association,
            accounts: all.accounts.into_iter().map(|it| (it.name.clone(), it)).collect(),
            people: all.people.into_iter().map(|it| (it.name.clone(), it)).collect(),
            qos: all.qos.into_iter().map(|it| (it.name.clone(), it)).collect(),
            associations: OrdMap::new(),
            ids: OrdMap::new(),
            below: OrdSet::new(),
            deleted: Deleted::default(),
        };
        all.associations.into_iter().for_each(|it| directory.edit(&Edit::Association(it)));
        directory
    }
}

impl From<Directory> for v1::Directory {
    fn from(directory: Directory) -> Self {
        Self {
            revision: directory.revision,
            last_association: directory.last_id,
            accounts: directory.accounts.values().cloned().collect(),
            people: directory.people.values().cloned().collect(),
            associations: directory.associations().cloned().collect(),
            qos: directory.qos.values().cloned().collect(),
        }
    }
}

impl From<Stored> for Directory {
    fn from(Stored(live, deleted): Stored) -> Self {
        Self { deleted, ..live.into() }
    }
}

impl From<Directory> for Stored {
    fn from(mut directory: Directory) -> Self {
        let deleted = std::mem::take(&mut directory.deleted);
        Self(directory.into(), deleted)
    }
}
