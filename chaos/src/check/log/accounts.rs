//! The audit's record of associations and QOS.

use std::collections::BTreeMap;

use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::{Association, Edits, Qos};

use crate::check::{RuleResult, require};

/// The associations and QOS that the log has defined.
#[derive(Default)]
pub struct LoggedAccounts {
    pub revision: u64,
    pub associations: BTreeMap<u32, Association>,
    pub qos: BTreeMap<String, Qos>,
}

impl LoggedAccounts {
    pub(super) fn edit(&mut self, edits: &Edits) -> RuleResult {
        require!(
            ExactlyOnce,
            edits.revision == self.revision,
            "edits of revision {} are made late",
            edits.revision
        );
        self.revision += 1;
        for edit in edits.edits.iter().flat_map(|edit| &edit.kind) {
            match edit {
                Edit::Association(it) => _ = self.associations.insert(it.id, it.clone()),
                Edit::RemoveAssociation(id) => _ = self.associations.remove(id),
                Edit::Qos(it) => _ = self.qos.insert(it.name.clone(), it.clone()),
                Edit::RemoveQos(name) => _ = self.qos.remove(name),
                Edit::RenamePerson(rename) => {
                    let theirs = self.associations.values_mut().filter(|it| it.user == rename.from);
                    theirs.for_each(|it| it.user.clone_from(&rename.to));
                }
                Edit::Account(_)
                | Edit::Person(_)
                | Edit::RemoveAccount(_)
                | Edit::RemovePerson(_)
                | Edit::ResetAssociation(_)
                | Edit::ResetQos(_) => {}
            }
        }
        Ok(())
    }

    pub(super) fn lineage(&self, id: u32) -> impl Iterator<Item = &Association> {
        std::iter::successors(self.associations.get(&id), |below| {
            let above = if below.user.is_empty() { &below.parent } else { &below.account };
            self.associations.values().find(|it| it.account == *above && it.user.is_empty())
        })
    }
}
