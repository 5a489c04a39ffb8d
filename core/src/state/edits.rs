//! Folds edits into the directory, and into the meters and indexes that follow it.

use muster_proto::v1::Edits;
use muster_proto::v1::edit::Kind as Edit;
use muster_slurm::directory::holder;

use super::apply::{Result, need};
use super::{Facts, Payer, State};

impl State {
    pub(super) fn edit_directory(&mut self, edits: &Edits) -> Result<()> {
        let mut moves_jobs = false;
        self.facts.directory.note_edits(edits, self.facts.now);
        for edit in &edits.edits {
            let edit = need(edit.kind.as_ref(), "edit")?;
            moves_jobs |= self.moves_jobs(edit);
            self.reset_meters(edit);
            self.facts.directory.edit(edit);
        }
        self.facts.directory.revision += 1;
        if moves_jobs {
            self.reindex();
        }
        Ok(())
    }

    /// Whether live jobs may now be below other accounts, or within other limits of their partitions.
    /// Most edits cannot do that, and so cost nothing for each job.
    fn moves_jobs(&self, edit: &Edit) -> bool {
        let directory = self.directory();
        match edit {
            Edit::Association(new) => match directory.association(new.id) {
                Some(old) => old.parent != new.parent,
                // A job with no association may have named the account already.
                None => new.user.is_empty() && self.reservations().next().is_some(),
            },
            Edit::RemoveAssociation(id) => {
                directory.association(*id).is_some_and(|old| old.user.is_empty())
            }
            Edit::Qos(new) => {
                directory.qos.get(&new.name).is_some_and(|old| old.flags != new.flags)
            }
            _ => false,
        }
    }

    /// What a removed association has used stays with its account.
    fn reset_meters(&mut self, edit: &Edit) {
        let Facts { directory, meters, now, .. } = &mut self.facts;
        match edit {
            Edit::RemoveAssociation(id) => {
                let heir = directory.association(*id).and_then(|old| directory.own(holder(old)));
                meters.remove(
                    Payer::Association(*id),
                    heir.map(|it| Payer::Association(it.id)),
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
            _ => {}
        }
    }
}
