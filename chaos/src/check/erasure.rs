//! The audit's model of erasure.

use std::collections::BTreeSet;

use bytes::Bytes;
use muster_proto::v1::{Erased, PayloadNames};
use muster_raft::{Disk, Packs, Reader};

use super::log::Audit;
use super::{Rule, Verdict, require};

pub(super) fn names(payload: Option<&PayloadNames>) -> [Bytes; 3] {
    let PayloadNames { script, environment, invocation } = payload.cloned().unwrap_or_default();
    [script, environment, invocation]
}

impl Audit {
    pub(super) fn erase(&mut self, erased: &Erased) -> Verdict {
        let gone = BTreeSet::from_iter(&erased.attachments);
        for (id, story) in &mut self.jobs {
            let of_steps = story.last().steps.iter().flat_map(|step| &step.secrets);
            let is_needed = story.secrets.iter().chain(of_steps).any(|name| gone.contains(name));
            require!(
                Erasure,
                story.has_ended() || !is_needed,
                "job {id} is live, and loses an attachment"
            );
            story.lost =
                [0, 1, 2].map(|part| story.lost[part] || gone.contains(&story.secrets[part]));
        }
        self.erased.extend(gone.into_iter().map(|name| (name.clone(), self.index)));
        Ok(())
    }

    /// For a controller that has done every erasure.
    pub fn check_packs(&self, disk: impl Disk + Clone) -> Verdict {
        let unreadable = |error| Rule::Readable.broken(error);
        let (mut reader, mut packs) =
            (Reader::new(disk.clone()).map_err(unreadable)?, Packs::new(disk));
        while let Some(entry) = reader.next().transpose().map_err(unreadable)? {
            let (index, found) =
                (entry.position.index, reader.attachments(&entry, &mut packs).map_err(unreadable)?);
            for (name, bytes) in entry.attachments.iter().zip(found) {
                let is_erased = self.erased.get(&name[..]).is_some_and(|at| *at > index);
                require!(
                    Erasure,
                    is_erased == bytes.is_none(),
                    "an attachment of entry {index} is {bytes:?}"
                );
            }
        }
        Ok(())
    }
}
