//! The state at one log position, with the index rows that have yet to be written to the store.

use std::io;
use std::sync::Arc;

use muster_core::facts::ApplyError;
use muster_core::facts::event_traits::{AttachmentUse, EventTraits};
use muster_core::state::{LogFollower, State};
use muster_core::view::audit::apply_and_note;
use muster_core::view::report::{CapacityRecorder, ClusterCapacity, kept_for_expedited};
use muster_proto::v1::Batch;
use muster_proto::v1::event::Kind;
use muster_raft::{Committed, Erasure, Position};
use muster_slurm::units::JobId;
use muster_slurm::units::{AttachmentName, Time};
use prost::Message;

use super::attachment_entry::AttachmentIndexEntry;
use super::attachment_index::handed_in;
use super::checkpoint::CheckpointHeader;
use super::history::HistoryIndex;
use super::pending_rows::PendingRows;
use super::store::HistoryStore;

/// `S` is a `State`, except during a replay, when it is the cheaper `IndexedFacts`.
#[derive(Clone, Default)]
pub struct ReplicaSnapshot<S = State> {
    pub(super) header: Option<CheckpointHeader>,
    pub state: S,
    pub(super) pending_rows: PendingRows,
    pub(super) capacities: CapacityRecorder,
}

/// One committed state, and a history that has every job that has left that state.
#[derive(Clone)]
pub struct ReplicaView {
    /// The position of the last entry that was applied.
    pub position: Position,
    pub state: State,
    pub history: HistoryIndex,
}

/// Decodes an entry's batch. Decoding from a slice copies the bytes, so no job keeps the whole
/// batch in memory.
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

impl ReplicaSnapshot {
    pub fn view(self, store: Arc<dyn HistoryStore>) -> ReplicaView {
        let position = self.position().unwrap_or_default();
        ReplicaView {
            position,
            state: self.state,
            history: HistoryIndex::new(store, self.pending_rows),
        }
    }
}

impl<S: LogFollower> ReplicaSnapshot<S> {
    pub fn position(&self) -> Option<Position> {
        self.header.map(|header| header.position)
    }

    /// Applies one entry. `batch` must be that entry's decoded batch.
    pub fn apply(&mut self, entry: &Committed, batch: Option<&Batch>) -> io::Result<()> {
        let index = entry.position.index;
        debug_assert!(self.position().is_none_or(|last| last.index < index));
        let format = self.state.indexed().format();
        if let Some(batch) = batch {
            self.fold(entry.position, batch).map_err(|cause| unfit(entry, cause))?;
        }
        // An entry that raises the format counts as in the old format. The entry that founds the
        // log counts as in none.
        let is_of_format_1 = format.min(self.state.indexed().format()) == 1;
        for name in &entry.attachments {
            let indexed = self.attachment_entry(AttachmentName(*name));
            indexed.copies.insert(index);
            indexed.last_of_format_1 =
                indexed.last_of_format_1.max(is_of_format_1.then_some(index));
        }
        let before = self.header.map_or(0, |header| header.log_bytes);
        let log_bytes = before + entry.body.as_ref().map_or(0, |body| body.len() as u64);
        self.header = Some(CheckpointHeader { position: entry.position, log_bytes });
        Ok(())
    }

    fn fold(
        &mut self,
        position @ Position { index, term, .. }: Position,
        batch: &Batch,
    ) -> Result<(), ApplyError> {
        let is_void = self.state.indexed().accepts(batch, term).is_none();
        let closed_before = self.state.indexed().closed_periods().count();
        let kept_before = kept_for_expedited(self.state.indexed());
        let (ended, replaced) = apply_and_note(&mut self.state, batch, term)?;
        self.pending_rows.add_replaced(index, &replaced);
        let now = self.state.indexed().now();
        // The log holds the attachments of a void batch too.
        for (name, owner, part) in handed_in(batch) {
            let indexed = self.note_use(name, now);
            indexed.owner = Some(owner);
            indexed.parts = indexed.parts.with(part);
        }
        if is_void {
            self.pending_rows.voids.insert(index);
            return Ok(());
        }
        if ClusterCapacity::may_have_changed(self.state.indexed(), batch, &ended) {
            self.pending_rows.add_capacity(
                (now, index),
                self.capacities.record(ClusterCapacity::of(self.state.indexed())),
            );
        }
        self.pending_rows.periods.note(self.state.indexed(), position, closed_before, &ended);
        self.pending_rows.periods.note_credits(self.state.indexed(), batch);
        let kept = kept_for_expedited(self.state.indexed());
        if kept != kept_before {
            self.pending_rows.periods.note_kept(&((now, index), kept));
        }
        for job in ended {
            let until = now + muster_core::policy::retention::kept_after_end(&job);
            job.secrets().for_each(|name| _ = self.note_use(name, until));
            self.pending_rows.add_job(job);
        }
        for event in batch.transactions.iter().flat_map(|transaction| &transaction.events) {
            if let Some(Kind::CrontabSet(set)) = &event.kind
                && let Ok(replaced) = set.replaced[..].try_into()
            {
                self.note_use(AttachmentName(replaced), now);
            }
        }
        self.pending_rows.gpu_errors.note(now, index, batch);
        self.note_erasures(index, batch);
        self.note_remarks(batch);
        Ok(())
    }

    fn note_remarks(&mut self, batch: &Batch) {
        let events = batch.transactions.iter().flat_map(|transaction| &transaction.events);
        let remarks = events.flat_map(|event| &event.kind).filter_map(|kind| match kind {
            Kind::JobRemarked(remarks) => Some(remarks),
            _ => None,
        });
        for (remarks, number) in remarks.rev().zip((0..self.state.indexed().remarks()).rev()) {
            self.pending_rows
                .remarks
                .insert((JobId(remarks.job), number), Arc::new(remarks.clone()));
        }
    }

    fn note_erasures(&mut self, index: u64, batch: &Batch) {
        let events = batch
            .transactions
            .iter()
            .flat_map(|transaction| &transaction.events)
            .flat_map(|event| &event.kind);
        let mut endings = self.state.indexed().endings();
        let mut all = Vec::new();
        for traits in events.rev().map(EventTraits::of) {
            endings -= u64::from(traits.ends_attempt);
            if let Some(AttachmentUse::Erasure(erased)) = traits.attachments {
                for name in erased.attachments.iter().flat_map(|name| name[..].try_into()) {
                    self.attachment_entry(AttachmentName(name)).erased = Some((index, endings));
                    all.push(AttachmentName(name));
                }
            }
        }
        self.pending_rows.erasures.extend((!all.is_empty()).then(|| (index, Arc::new(all))));
    }

    pub(super) fn note_shredded(&mut self, erasure: &Erasure) {
        for (name, before) in &erasure.names {
            self.attachment_entry(AttachmentName(*name)).shredded_below = *before;
        }
        self.pending_rows.shredded = Some(erasure.index());
    }

    fn note_use(&mut self, name: AttachmentName, now: Time) -> &mut AttachmentIndexEntry {
        let indexed = self.attachment_entry(name);
        indexed.used = indexed.used.max(now);
        indexed
    }

    fn attachment_entry(&mut self, name: AttachmentName) -> &mut AttachmentIndexEntry {
        Arc::make_mut(self.pending_rows.attachments.entry(name).or_default())
    }
}
