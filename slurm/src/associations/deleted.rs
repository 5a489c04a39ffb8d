//! Keeps the accounts, associations and QOS that had jobs and were then deleted, so that reports on
//! the past stay right.

use std::collections::{BTreeMap, BTreeSet};

use imbl::{OrdMap, OrdSet};
use muster_proto::v1::account_tree::Deleted;
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::{Account, AccountTree, Association, Directory, Edits, JobSpec, Person, Qos};
use serde::{Deserialize, Serialize};

use super::{Associations, DEPTH, ROOT, key, parent_account};
use crate::units::Time;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct DeletedRecords {
    associations: OrdMap<u32, DeletedAssociation>,
    /// An account's name, when it was deleted, and the id of its own association.
    deletions: OrdSet<(String, Time, u32)>,
    /// The most recently deleted account of each name.
    accounts: OrdMap<String, Account>,
    qos: OrdMap<String, Qos>,
    /// The associations that are kept when deleted: those that have had a job, or have a deleted
    /// association below them.
    used_associations: OrdSet<u32>,
    used_qos: OrdSet<String>,
}

#[derive(Clone, Serialize, Deserialize)]
struct DeletedAssociation {
    association: Association,
    /// The id of the parent association. A name may be reused, but an id never is.
    parent_id: u32,
}

impl Associations {
    /// Call this when a job starts or ends. The job's association and QOS are then kept if they are
    /// deleted.
    pub fn note_job(&mut self, spec: &JobSpec) {
        let association = self.association(spec.association).or_else(|| self.own(&spec.account));
        let id = association.map(|association| association.id);
        let DeletedRecords { used_associations, used_qos, .. } = &mut self.deleted;
        used_associations.extend(id.filter(|id| !used_associations.contains(id)));
        if !used_qos.contains(&spec.qos) && self.qos.contains_key(&spec.qos) {
            used_qos.insert(spec.qos.clone());
        }
    }

    /// Keeps what these edits remove. Call this before the edits are applied.
    pub fn note_edits(&mut self, edits: &Edits, now: Time) {
        let mut deleted = std::mem::take(&mut self.deleted);
        let mut removed = BTreeSet::new();
        for edit in edits.edits.iter().flat_map(|edit| &edit.kind) {
            match edit {
                Edit::RemoveAssociation(id) => _ = removed.insert(*id),
                Edit::RemoveQos(name) if deleted.used_qos.contains(name) => {
                    deleted.qos.extend(self.qos.get(name).map(|qos| (name.clone(), qos.clone())));
                }
                _ => {}
            }
        }
        let used = removed.iter().filter(|id| deleted.used_associations.contains(*id));
        for association in Vec::from_iter(used.filter_map(|id| self.association(*id))) {
            for above in self.lineage(association) {
                if !removed.contains(&above.id) {
                    deleted.used_associations.insert(above.id);
                    break;
                }
                deleted.keep(self, above, now);
            }
        }
        self.deleted = deleted;
    }

    /// The accounts above a job's account, from the root down. A deleted account stays below its
    /// last parent. A moved account takes its past with it, as in Slurm.
    pub fn accounts_above(&self, spec: &JobSpec, submitted: Time) -> Vec<String> {
        let Some(first) = self
            .with_parent(spec.association)
            .or_else(|| self.with_parent(self.account_at(&spec.account, submitted)?))
        else {
            return vec![ROOT.into()];
        };
        let lineage = std::iter::successors(Some(first), |(_, above)| self.with_parent(*above));
        let accounts = lineage.filter(|(association, _)| association.user.is_empty());
        let above = accounts.skip(1).take(2 * DEPTH);
        let mut names = Vec::from_iter(above.map(|(own, _)| own.account.clone()));
        names.reverse();
        names
    }

    /// The user of a live or deleted association, by their latest name.
    pub fn user_of(&self, association: u32) -> Option<&String> {
        Some(&self.with_parent(association)?.0.user).filter(|user| !user.is_empty())
    }

    pub fn has_had_account(&self, name: &str) -> bool {
        self.account_at(name, Time(0)).is_some()
    }

    pub fn live_and_deleted(&self) -> impl Iterator<Item = &Association> {
        self.associations().chain(self.deleted.associations.values().map(|kept| &kept.association))
    }

    /// All that the methods above need to place a job and to name its user.
    pub fn tree(&self) -> AccountTree {
        let placed = |association: &Association| {
            let Association { id, account, user, partition, parent, .. } = association.clone();
            Association { id, account, user, partition, parent, ..Association::default() }
        };
        let mut times = BTreeMap::<u32, Vec<i64>>::new();
        for (_, time, id) in &self.deleted.deletions {
            times.entry(*id).or_default().push(time.0);
        }
        let deleted = self.deleted.associations.iter().map(|(id, kept)| Deleted {
            association: Some(placed(&kept.association)),
            parent_id: kept.parent_id,
            deleted_ms: times.remove(id).unwrap_or_default(),
        });
        AccountTree { live: self.associations().map(placed).collect(), deleted: deleted.collect() }
    }

    /// Finds a live or deleted association, and the id of its parent.
    fn with_parent(&self, id: u32) -> Option<(&Association, u32)> {
        match self.association(id) {
            Some(live) => Some((live, self.own(parent_account(live)).map_or(0, |above| above.id))),
            None => {
                self.deleted.associations.get(&id).map(|kept| (&kept.association, kept.parent_id))
            }
        }
    }

    /// The id of the account that had this name at a time, or else was the next to have it.
    fn account_at(&self, name: &str, time: Time) -> Option<u32> {
        let deletion = self.deleted.deletions.range((name.to_owned(), time, 0)..).next();
        let deleted = deletion.filter(|(account, ..)| account == name).map(|(.., id)| *id);
        deleted.or_else(|| Some(self.own(name)?.id))
    }

    /// Returns a copy that also has the deleted records, except those whose name is in use again.
    pub fn with_deleted(&self) -> Self {
        let mut all = self.clone();
        for DeletedAssociation { association, .. } in self.deleted.associations.values().rev() {
            if !all.ids.contains_key(&key(association)) {
                all.edit(&Edit::Association(association.clone()));
            }
            if !association.user.is_empty() {
                let person = Person { name: association.user.clone(), ..Person::default() };
                all.people.entry(person.name.clone()).or_insert(person);
            }
        }
        for (name, account) in &self.deleted.accounts {
            let account = Account { coordinators: Vec::new(), ..account.clone() };
            all.accounts.entry(name.clone()).or_insert(account);
        }
        for (name, qos) in &self.deleted.qos {
            all.qos.entry(name.clone()).or_insert_with(|| qos.clone());
        }
        all
    }
}

impl From<AccountTree> for Associations {
    fn from(AccountTree { live, deleted }: AccountTree) -> Self {
        let mut tree = Self::from(Directory { associations: live, ..Directory::default() });
        for Deleted { association, parent_id, deleted_ms } in deleted {
            let association = association.unwrap_or_default();
            let Association { id, ref account, .. } = association;
            let deletions = deleted_ms.into_iter().map(|time| (account.clone(), Time(time), id));
            tree.deleted.deletions.extend(deletions);
            tree.deleted.associations.insert(id, DeletedAssociation { association, parent_id });
        }
        tree
    }
}

impl DeletedRecords {
    /// Keeps a deleted association, without its limits and QOS.
    fn keep(&mut self, tree: &Associations, old: &Association, now: Time) {
        let Association { id, account, user, partition, parent, shares, .. } = old.clone();
        if user.is_empty() {
            self.deletions.insert((account.clone(), now, id));
            let kept = tree.accounts.get(&account).cloned();
            self.accounts.extend(kept.map(|kept| (account.clone(), kept)));
        }
        let association =
            Association { id, account, user, partition, parent, shares, ..Association::default() };
        let parent_id = tree.own(parent_account(old)).map_or(0, |above| above.id);
        self.associations.insert(id, DeletedAssociation { association, parent_id });
        self.used_associations.remove(&id);
    }
}
