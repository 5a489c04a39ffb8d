//! Operations on a store that no member is running on: updating a backup, and restarting the
//! cluster from one member.

use std::collections::BTreeMap;

use openraft::entry::RaftPayload;

use super::erase::{Erasure, ErasurePlan};
use super::files::Result;
use super::state::EntryLocation;
use super::{AttachmentPacks, LogReader, Store};
use crate::entry::{BATCH_BYTES, EntryContent, LeaderId, Membership, Vote};
use crate::{Committed, Position, Record, StoreError};

impl Store {
    /// The last entry, committed or not.
    pub fn head(&self) -> Option<Position> {
        self.state.head
    }

    pub fn committed(&self) -> Option<u64> {
        self.state.committed
    }

    /// The latest term that this member has heard of.
    pub fn term(&self) -> u64 {
        let voted = self.state.vote.map_or(0, |vote| vote.leader_id.term);
        voted.max(self.head().map_or(0, |head| head.term))
    }

    /// Calls `visit` for every entry, committed or not.
    pub fn visit<E: From<StoreError>>(
        &self,
        mut visit: impl FnMut(Committed) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let mut next = 0;
        while next < self.state.outline.length {
            let entries = match self.state.find(next..u64::MAX) {
                EntryLocation::Memory(entries) => entries,
                EntryLocation::Disk(on_disk) => on_disk.read(&*self.disk)?,
            };
            next += entries.len() as u64;
            entries.into_iter().try_for_each(|entry| visit(entry.into()))?;
        }
        Ok(())
    }

    /// Appends the entries that `source` has beyond this store's, up to the index `through`, with
    /// their attachments. `seen` is called for those entries and for all earlier ones.
    pub fn pull(
        &mut self,
        (mut source, mut packs): (LogReader, AttachmentPacks),
        through: u64,
        mut seen: impl FnMut(&Committed, &LogReader),
    ) -> Result<()> {
        let own = self.head();
        let mut last = None;
        let mut waiting = 0;
        while let Some(mut entry) = source.next_stored().transpose()? {
            let position = entry.position;
            let committed = Committed::from(entry.clone());
            if position.index > through {
                break;
            }
            seen(&committed, &source);
            if own.is_some_and(|own| position.index <= own.index) {
                last = Some(position);
                continue;
            }
            self.must_hold(last.take())?;
            entry.payload.attached = source.attachments(&committed, &mut packs)?;
            waiting += entry.payload.weight();
            self.state.append(position.term, entry.payload);
            self.state.commit(position.index);
            if waiting >= BATCH_BYTES {
                waiting = 0;
                self.flush()?;
            }
        }
        self.must_hold(last)?;
        self.settle()
    }

    /// Appends and commits records, in a log that has a single writer and no cluster.
    pub fn append(&mut self, term: u64, records: Vec<Record>) -> Result<()> {
        for record in records {
            self.state.append(term, record.into());
            self.state.commit(self.state.outline.length - 1);
        }
        self.settle()
    }

    /// Removes attachments, wherever they lie before the erasure.
    pub fn erase(&self, erasure: Erasure) -> Result<()> {
        ErasurePlan::everywhere(&self.state, erasure).run(&*self.disk)
    }

    /// Commits every entry, makes this the only member, and appends `record`. `term` must be above
    /// [the store's term](Self::term). All goes into one frame, so a crash leaves all of the change
    /// or none.
    pub fn fork(mut self, term: u64, record: Record) -> Result<()> {
        let alone = Membership::from(BTreeMap::from([(self.me.id, self.me.clone())]));
        let leader_id = LeaderId { term, voted_for: self.me.id };
        self.state.set_vote(Vote { leader_id, committed: true });
        self.state.append_together(term, [EntryContent::membership(alone), record.into()]);
        self.state.commit(self.state.outline.length - 1);
        self.settle()
    }

    fn must_hold(&self, position: Option<Position>) -> Result<()> {
        match position.is_none_or(|position| self.holds(&position)) {
            true => Ok(()),
            false => Err(StoreError::Diverged { path: self.disk.locate("") }),
        }
    }

    fn settle(&mut self) -> Result<()> {
        self.flush()?;
        self.state.queue_closing_frame();
        self.flush()
    }

    fn flush(&mut self) -> Result<()> {
        while let Some(mut batch) = self.state.next_batch() {
            self.appender.write(&mut batch.frame)?;
            self.state.note_synced(self.appender.sync()?, &batch.frame);
        }
        Ok(())
    }
}
