//! The state at one log position, with the rows of the index that it has yet to file.

use std::io;
use std::sync::Arc;

use muster_core::report::{Supply, SupplyRecorder};
use muster_core::state::{ApplyError, State};
use muster_proto::v1::Batch;
use muster_proto::v1::event::Kind;
use muster_raft::{Committed, Erasure, Position};
use muster_slurm::units::{AttachmentName, Time};
use prost::Message;

use super::checkpoint::Header;
use super::custody::{self, Custody};
use super::unfiled::Unfiled;
use super::{History, Shelf};

#[derive(Clone, Default)]
pub struct Snapshot {
    pub(super) header: Option<Header>,
    pub state: State,
    pub(super) unfiled: Unfiled,
    pub(super) supplies: SupplyRecorder,
}

/// One state, and a history that has all that has left it.
#[derive(Clone)]
pub struct View {
    /// Of the last entry that it takes in.
    pub position: Position,
    pub state: State,
    pub history: History,
}

/// Decoding from a slice copies, so no job keeps the whole batch in memory.
pub fn batch(entry: &Committed) -> io::Result<Option<Batch>> {
    let batch = entry.body.as_ref().map(|body| Batch::decode(&body[..])).transpose();
    batch.map_err(|cause| unfit(entry, cause))
}

pub fn unfit(entry: &Committed, cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("log entry {}: {cause}", entry.position.index),
    )
}

impl Snapshot {
    pub fn position(&self) -> Option<Position> {
        self.header.map(|header| header.position)
    }

    pub fn view(self, shelf: Arc<dyn Shelf>) -> View {
        let position = self.position().unwrap_or_default();
        View { position, state: self.state, history: History::new(shelf, self.unfiled) }
    }

    /// `batch` is the entry's.
    pub fn apply(&mut self, entry: &Committed, batch: Option<&Batch>) -> io::Result<()> {
        let (index, format) = (entry.position.index, self.state.format());
        if let Some(batch) = batch {
            self.fold(entry.position, batch).map_err(|cause| unfit(entry, cause))?;
        }
        // An entry that raises the format began in the old one. One that founds the log began in none.
        let is_of_format_1 = format.min(self.state.format()) == 1;
        for name in &entry.attachments {
            let custody = self.custody(AttachmentName(*name));
            custody.copies.insert(index);
            custody.last_of_format_1 =
                custody.last_of_format_1.max(is_of_format_1.then_some(index));
        }
        let before = self.header.map_or(0, |header| header.log_bytes);
        let log_bytes = before + entry.body.as_ref().map_or(0, |body| body.len() as u64);
        self.header = Some(Header { position: entry.position, log_bytes });
        Ok(())
    }

    fn fold(
        &mut self,
        Position { index, term, .. }: Position,
        batch: &Batch,
    ) -> Result<(), ApplyError> {
        let is_void = self.state.accepts(batch, term).is_none();
        let ended = self.state.apply(batch, term)?;
        let now = self.state.now();
        // Even a void batch has brought its attachments.
        for (name, owner, part) in custody::handed_in(batch) {
            let custody = self.note_use(name, now);
            custody.owner = Some(owner);
            custody.parts = custody.parts.with(part);
        }
        if is_void {
            self.unfiled.voids.insert(index);
            return Ok(());
        }
        if Supply::may_have_changed(&self.state, batch, &ended) {
            self.unfiled.add_supply((now, index), self.supplies.record(Supply::of(&self.state)));
        }
        for job in ended {
            job.secrets().for_each(|name| _ = self.note_use(name, now));
            self.unfiled.add_job(job);
        }
        self.note_erasures(index, batch);
        Ok(())
    }

    fn note_erasures(&mut self, index: u64, batch: &Batch) {
        let events = batch.transactions.iter().flat_map(|it| &it.events).flat_map(|it| &it.kind);
        let (mut endings, mut all) = (self.state.endings(), Vec::new());
        for event in events.rev() {
            match event {
                Kind::JobEnded(_) | Kind::JobImported(_) => endings -= 1,
                Kind::Erased(erased) => {
                    for name in erased.attachments.iter().flat_map(|name| name[..].try_into()) {
                        self.custody(AttachmentName(name)).erased = Some((index, endings));
                        all.push(AttachmentName(name));
                    }
                }
                _ => {}
            }
        }
        self.unfiled.erasures.extend((!all.is_empty()).then(|| (index, Arc::new(all))));
    }

    pub(super) fn note_shredded(&mut self, erasure: &Erasure) {
        for (name, before) in &erasure.names {
            self.custody(AttachmentName(*name)).shredded_below = *before;
        }
        self.unfiled.shredded = Some(erasure.index());
    }

    fn note_use(&mut self, name: AttachmentName, now: Time) -> &mut Custody {
        let custody = self.custody(name);
        custody.used = now;
        custody
    }

    fn custody(&mut self, name: AttachmentName) -> &mut Custody {
        self.unfiled.custody.entry(name).or_default()
    }
}
