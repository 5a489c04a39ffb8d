//! Undoes a deletion of accounts, users, associations or QOS. Every record that the command touched
//! goes back, under its old id and with its usage.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{self, Association, Edits, Refusal, ReturnedUsage, Undone};
use muster_slurm::associations::Associations;
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::tres::{BILLION, Tres};

use super::site::revert;
use super::trace::{ChangeTrace, EventSource};
use super::{Reversal, refuse_undo};
use crate::decide::cluster::associations;
use crate::decide::select::CommandContext;
use crate::facts::{ApplyError, Facts, Payer};

/// One record of the directory.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum RecordKey {
    Qos(String),
    Account(String),
    Person(String),
    Association(u32),
}

impl RecordKey {
    fn of(edit: &Edit) -> Option<Self> {
        Some(match edit {
            Edit::Qos(v1::Qos { name, .. }) | Edit::RemoveQos(name) => Self::Qos(name.clone()),
            Edit::Account(v1::Account { name, .. }) | Edit::RemoveAccount(name) => {
                Self::Account(name.clone())
            }
            Edit::Person(v1::Person { name, .. }) | Edit::RemovePerson(name) => {
                Self::Person(name.clone())
            }
            Edit::Association(Association { id, .. }) | Edit::RemoveAssociation(id) => {
                Self::Association(*id)
            }
            Edit::RenamePerson(_) | Edit::ResetAssociation(_) | Edit::ResetQos(_) => return None,
        })
    }

    /// The edit that writes the record as this directory has it, if it has the record.
    fn put(&self, directory: &Associations) -> Option<Edit> {
        match self {
            Self::Qos(name) => directory.qos.get(name).cloned().map(Edit::Qos),
            Self::Account(name) => directory.accounts.get(name).cloned().map(Edit::Account),
            Self::Person(name) => directory.people.get(name).cloned().map(Edit::Person),
            Self::Association(id) => directory.association(*id).cloned().map(Edit::Association),
        }
    }

    fn removal(&self) -> Edit {
        match self.clone() {
            Self::Qos(name) => Edit::RemoveQos(name),
            Self::Account(name) => Edit::RemoveAccount(name),
            Self::Person(name) => Edit::RemovePerson(name),
            Self::Association(id) => Edit::RemoveAssociation(id),
        }
    }
}

/// The usage that a deleted record had.
#[derive(Clone)]
struct DeletedUsage {
    /// The nearest association above it that stayed, and so took the usage over.
    heir: Option<u32>,
    used: Tres,
    imported: Tres,
}

#[derive(Clone, Default)]
pub(super) struct DeletionTrace {
    before: Associations,
    after: Associations,
    touched: imbl::OrdSet<RecordKey>,
    usage: imbl::OrdMap<Payer, DeletedUsage>,
}

impl DeletionTrace {
    pub fn apply(
        &mut self,
        facts: &mut Facts,
        event: &Kind,
        source: EventSource,
    ) -> Result<(), ApplyError> {
        match event {
            Kind::DirectoryEdited(edits) if source == EventSource::Command => {
                let earlier = facts.clone();
                facts.apply(event)?;
                self.begin(&earlier, facts.directory(), edits);
                return Ok(());
            }
            Kind::DirectoryEdited(edits) => {
                for edit in edits.edits.iter().flat_map(|edit| &edit.kind) {
                    let &Edit::ResetAssociation(id) = edit else { continue };
                    let reset = BTreeSet::from_iter(facts.directory().subtree(id));
                    self.scale(0, |_, usage| usage.heir.is_some_and(|heir| reset.contains(&heir)));
                }
            }
            Kind::UsageDecayed(decayed) => {
                let before = self.before.clone();
                self.scale(decayed.factor_billionths, |payer, _| payer.decays(&before));
            }
            _ => {}
        }
        facts.apply(event).map(drop)
    }

    fn begin(&mut self, earlier: &Facts, after: &Associations, edits: &Edits) {
        let before = earlier.directory();
        let keys = edits.edits.iter().flat_map(|edit| RecordKey::of(edit.kind.as_ref()?));
        self.touched = keys.collect();
        for key in self.touched.iter().filter(|key| key.put(after).is_none()) {
            let (payer, heir) = match key {
                RecordKey::Qos(name) => (Payer::Qos(name.clone()), None),
                &RecordKey::Association(id) => {
                    let above =
                        before.association(id).into_iter().flat_map(|it| before.lineage(it));
                    let heir = above.map(|it| it.id).find(|id| after.association(*id).is_some());
                    (Payer::Association(id), heir)
                }
                RecordKey::Account(_) | RecordKey::Person(_) => continue,
            };
            let used = earlier.meters().used(&payer, earlier.now());
            let imported = earlier.meters().imported(&payer);
            if !used.is_nothing() {
                self.usage.insert(payer, DeletedUsage { heir, used, imported });
            }
        }
        self.before = before.clone();
        self.after = after.clone();
    }

    fn scale(&mut self, factor_billionths: u64, applies: impl Fn(&Payer, &DeletedUsage) -> bool) {
        for (payer, usage) in self.usage.clone().iter().filter(|(payer, it)| applies(payer, it)) {
            let [used, imported] = [&usage.used, &usage.imported]
                .map(|it| it.scaled(factor_billionths.into(), BILLION));
            self.usage.insert(payer.clone(), DeletedUsage { used, imported, ..*usage });
        }
    }

    pub fn reverse(
        &self,
        context: CommandContext,
        trace: &ChangeTrace,
    ) -> Result<Reversal, Refusal> {
        let state = context.state;
        let now = state.directory();
        let traced = &trace.facts;
        if (now.revision, state.meters().last_decay())
            != (traced.directory().revision, traced.meters().last_decay())
        {
            return Err(refuse(Code::Busy));
        }
        trace.refuse_if_undone()?;
        let mut keys = Vec::from_iter(&self.touched);
        keys.retain(|key| key.put(&self.before) != key.put(&self.after));
        // What the command added goes first, and the deepest of it first of all, so that usage passes
        // to an account that still exists.
        keys.sort_by_cached_key(|key| match key {
            RecordKey::Association(id) if self.before.association(*id).is_none() => {
                Reverse(self.after.association(*id).map(|it| self.after.lineage(it).count()))
            }
            _ => Reverse(None),
        });
        let edits = keys.iter().map(|key| key.put(&self.before).unwrap_or_else(|| key.removal()));
        let edits = Vec::from_iter(edits.map(|kind| v1::Edit { kind: Some(kind) }));
        let mut restored = now.clone();
        edits.iter().flat_map(|edit| &edit.kind).for_each(|edit| restored.edit(edit));
        // Rights come before conflicts, whose messages name records.
        let decision =
            associations::accept(context, &restored, Edits { revision: now.revision, edits });
        if decision.as_ref().is_err_and(|refusal| refusal.code() == Code::AccessDenied) {
            return Err(refuse(Code::AccessDenied));
        }
        let lines = keys.iter().map(|key| self.step_line(key, now)).collect::<Result<_, _>>()?;
        let usage = self.usage.iter().map(|(payer, usage)| ReturnedUsage {
            payer: Some(payer.clone().into()),
            heir: usage.heir.unwrap_or(0),
            used: amounts(&usage.used),
            imported: amounts(&usage.imported),
        });
        let undone = Undone { usage: usage.collect(), ..trace.undone() };
        Ok(Reversal { undone, events: decision?.events, lines })
    }

    /// Says what becomes of a record, unless a later change of it conflicts.
    fn step_line(&self, key: &RecordKey, now: &Associations) -> Result<String, Refusal> {
        let [before, after, current] = [&self.before, &self.after, now].map(|it| key.put(it));
        let name = self.name(key);
        let is_taken = match &before {
            Some(Edit::Association(it)) => now
                .find(&it.account, &it.user, &it.partition)
                .is_some_and(|other| other.id != it.id),
            _ => false,
        };
        if is_taken || after.is_none() && current.is_some() {
            return Err(refuse_undo(format!("{name} has been added again since")));
        }
        revert(&before, &after, &current, || name.clone())?;
        Ok(match (before, after) {
            (None, _) => format!("delete {name}"),
            (_, None) => format!("bring back {name}"),
            (_, Some(_)) => format!("give {name} its earlier settings"),
        })
    }

    fn name(&self, key: &RecordKey) -> String {
        match key {
            RecordKey::Qos(name) => format!("QOS {name}"),
            RecordKey::Account(name) => format!("account {name}"),
            RecordKey::Person(name) => format!("user {name}"),
            &RecordKey::Association(id) => {
                let known = self.before.association(id).or(self.after.association(id));
                let Association { account, user, partition, .. } =
                    known.cloned().unwrap_or_default();
                let whose = match (&*user, &*partition) {
                    ("", _) => format!("account {account}"),
                    (_, "") => format!("{user} in {account}"),
                    _ => format!("{user} in {account}, partition {partition}"),
                };
                format!("association {id} ({whose})")
            }
        }
    }
}

fn amounts(tres: &Tres) -> BTreeMap<String, String> {
    let some = tres.iter().filter(|(_, amount)| *amount > 0);
    some.map(|(name, amount)| (name.to_owned(), amount.to_string())).collect()
}
