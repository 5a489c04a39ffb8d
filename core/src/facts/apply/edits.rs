//! Folds edits to accounts, users and QOS, and resets the meters that they affect.

use muster_proto::v1::Edits;
use muster_proto::v1::edit::Kind as Edit;
use muster_slurm::associations::parent_account;

use super::fields::{Result, need};
use crate::facts::Facts;
use crate::facts::change::FactsChange;
use crate::facts::meters::Payer;

impl Facts {
    pub(super) fn edit_directory(&mut self, edits: &Edits) -> Result<FactsChange> {
        let mut moves_jobs = false;
        self.directory.note_edits(edits, self.now);
        for edit in &edits.edits {
            let edit = need(edit.kind.as_ref(), "edit")?;
            moves_jobs |= self.moves_jobs(edit);
            self.reset_meters(edit);
            self.directory.edit(edit);
        }
        self.directory.revision += 1;
        Ok(if moves_jobs { FactsChange::Rules } else { FactsChange::Unindexed })
    }

    /// Whether the edit may put live jobs under other accounts, or change which partition limits
    /// apply to them. Most edits cannot, and so need no rebuild of the indexes.
    fn moves_jobs(&self, edit: &Edit) -> bool {
        let directory = self.directory();
        match edit {
            Edit::Association(new) => match directory.association(new.id) {
                Some(old) => old.parent != new.parent,
                // A job with no association may already name the new account, which a reservation
                // may now admit.
                None => new.user.is_empty() && self.reservations().next().is_some(),
            },
            Edit::RemoveAssociation(id) => {
                directory.association(*id).is_some_and(|old| old.user.is_empty())
            }
            Edit::Qos(new) => {
                directory.qos.get(&new.name).is_some_and(|old| old.flags != new.flags)
            }
            Edit::RenamePerson(_) => false,
            Edit::Account(_)
            | Edit::RemoveAccount(_)
            | Edit::Person(_)
            | Edit::RemovePerson(_)
            | Edit::RemoveQos(_)
            | Edit::ResetAssociation(_)
            | Edit::ResetQos(_) => false,
        }
    }

    /// Applies the edit to the meters. The usage of a removed association passes to its account.
    fn reset_meters(&mut self, edit: &Edit) {
        let Self { directory, meters, now, .. } = self;
        match edit {
            Edit::RemoveAssociation(id) => {
                let successor =
                    directory.association(*id).and_then(|old| directory.own(parent_account(old)));
                meters.remove(
                    Payer::Association(*id),
                    successor.map(|it| Payer::Association(it.id)),
                    *now,
                );
            }
            Edit::ResetAssociation(id) => {
                for id in directory.subtree(*id) {
                    meters.reset(Payer::Association(id), *now);
                }
            }
            Edit::RemoveQos(name) => meters.remove(Payer::Qos(name.clone()), None, *now),
            Edit::ResetQos(name) => meters.reset(Payer::Qos(name.clone()), *now),
            Edit::Account(_)
            | Edit::RemoveAccount(_)
            | Edit::Person(_)
            | Edit::RemovePerson(_)
            | Edit::RenamePerson(_)
            | Edit::Association(_)
            | Edit::Qos(_) => {}
        }
    }
}
