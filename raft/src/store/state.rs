//! The log as Raft sees it, ahead of the disk: recent entries, and the queue of frames still to be
//! written. This module does no I/O.

use std::collections::VecDeque;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::frame::{ChainedEntry, Frame, FrameAddress};
use super::index::{EntriesOnDisk, FrameIndex, LogOutline};
use crate::Position;
use crate::entry::{BATCH_BYTES, EntryContent, LogId, Vote};

/// How much of the synced log stays in memory.
const CACHE_BYTES: usize = 16 << 20;

/// How much may be in memory before proposals wait for the disk.
const BACKLOG_BYTES: usize = 64 << 20;

/// Batches are numbered from 1, in the order in which they are written.
pub type BatchNumber = u64;

/// A frame to be written, and the callbacks that wait for its sync.
#[derive(Default)]
pub struct PendingFrame {
    pub ticket: BatchNumber,
    pub frame: Frame,
    pub on_synced: Vec<Box<dyn FnOnce() + Send>>,
    weight: usize,
}

/// Whether the start of a range of entries is in memory or on disk.
pub enum EntryLocation {
    Memory(Vec<ChainedEntry>),
    Disk(EntriesOnDisk),
}

/// The store's state in memory. Each change joins a queued frame. The writer takes a frame with
/// `next_batch`, writes and syncs it, and then calls `note_synced`.
#[derive(Default)]
pub struct StoreState {
    pub outline: LogOutline,
    pub head: Option<Position>,
    pub vote: Option<Vote>,
    pub committed: Option<u64>,
    /// Entries below this index are on disk.
    pub synced: u64,
    pub marks: FrameIndex,
    /// The last entries: all that are not synced, and as many more as fit.
    recent: VecDeque<ChainedEntry>,
    recent_weight: usize,
    queue: VecDeque<PendingFrame>,
    last_ticket: BatchNumber,
    /// The commit index on disk.
    pub recorded: Option<u64>,
    /// Whether the last frame on disk has a vote, a cut or entries. Until another frame follows,
    /// damage to that frame would pass for a torn write.
    needs_closing_frame: bool,
}

/// What one segment's frames do to a [`StoreState`].
#[derive(Serialize, Deserialize)]
pub struct SegmentSummary {
    /// The segment has the entries from this index on, in place of any that were there.
    from: u64,
    outline: LogOutline,
    marks: FrameIndex,
    vote: Option<Vote>,
    committed: Option<u64>,
}

impl StoreState {
    /// Sums up the segment whose seal is the last frame that was recovered.
    pub fn summary_of(&self, segment: u64) -> SegmentSummary {
        let marks = self.marks.tail(segment);
        let from = marks.first_entry().unwrap_or(self.outline.length);
        let Self { vote, committed, .. } = *self;
        SegmentSummary { from, outline: self.outline.tail(from), marks, vote, committed }
    }

    /// Has the effect of recovering each frame of the segment.
    pub fn recover_summary(&mut self, summary: SegmentSummary) {
        self.outline.splice(summary.from, summary.outline);
        self.marks.splice(summary.from, summary.marks);
        self.vote = summary.vote;
        self.committed = summary.committed;
        self.recorded = summary.committed;
        self.synced = self.outline.length;
    }

    /// Applies a frame that was read from disk.
    pub fn recover(&mut self, place: FrameAddress, frame: &Frame) {
        if let Some(cut) = frame.cut_from {
            self.outline.cut(cut);
        }
        frame.entries.iter().for_each(|entry| self.outline.push(entry));
        self.vote = frame.vote.or(self.vote);
        self.committed = self.committed.max(frame.committed);
        self.note_synced(place, frame);
    }

    pub fn set_vote(&mut self, vote: Vote) -> BatchNumber {
        self.vote = Some(vote);
        let batch = self.open_batch(|_| true);
        batch.frame.vote = Some(vote);
        batch.ticket
    }

    pub fn append(&mut self, term: u64, payload: EntryContent) {
        self.append_within(BATCH_BYTES, term, payload);
    }

    /// Appends the entries in one frame, however large.
    pub fn append_together(&mut self, term: u64, payloads: impl IntoIterator<Item = EntryContent>) {
        payloads.into_iter().for_each(|payload| self.append_within(usize::MAX, term, payload));
    }

    fn append_within(&mut self, frame_bytes: usize, term: u64, payload: EntryContent) {
        let weight = payload.weight();
        let entry = ChainedEntry::after(self.head.as_ref(), term, payload);
        self.head = Some(entry.position);
        self.outline.push(&entry);
        self.recent.push_back(entry.clone());
        self.recent_weight += weight;
        let batch =
            self.open_batch(|batch| batch.weight == 0 || batch.weight + weight <= frame_bytes);
        batch.weight += weight;
        batch.frame.entries.push(entry);
    }

    /// Discards the entries that follow `keep`.
    pub fn cut_after(&mut self, keep: Option<Position>) {
        let from = keep.map_or(0, |keep| keep.index + 1);
        self.head = keep;
        self.outline.cut(from);
        self.synced = self.synced.min(from);
        while let Some(entry) = self.recent.pop_back_if(|entry| entry.position.index >= from) {
            self.recent_weight -= entry.payload.weight();
        }
        // A frame cuts before it appends.
        let batch = self
            .open_batch(|batch| batch.frame.entries.is_empty() && batch.frame.cut_from.is_none());
        batch.frame.cut_from = Some(from);
    }

    /// Raises the commit index. This queues no frame of its own; the index is written with the next
    /// frame.
    pub fn commit(&mut self, index: u64) {
        self.committed = self.committed.max(Some(index));
        if let Some(batch) = self.queue.back_mut() {
            batch.frame.committed = self.committed;
        }
    }

    /// Arranges a call for when all changes so far are durable.
    pub fn when_synced(&mut self, call: impl FnOnce() + Send + 'static) {
        self.open_batch(|_| true).on_synced.push(Box::new(call));
    }

    /// Queues a closing frame if the last frame on disk needs a successor, or the commit index is
    /// not recorded yet. Returns whether a frame was needed.
    pub fn queue_closing_frame(&mut self) -> bool {
        let needed = self.needs_closing_frame || self.recorded < self.committed;
        if needed {
            self.open_batch(|_| true);
        }
        needed
    }

    pub fn next_batch(&mut self) -> Option<PendingFrame> {
        self.queue.pop_front()
    }

    pub fn note_synced(&mut self, place: FrameAddress, frame: &Frame) {
        self.marks.note(place, frame);
        self.recorded = self.recorded.max(frame.committed);
        self.needs_closing_frame = frame.must_survive();
        if let Some(end) =
            frame.entries.last().map(|last| last.position.index + 1).or(frame.cut_from)
        {
            // Entries that a queued cut discards do not count as synced.
            self.synced =
                self.queue.iter().filter_map(|batch| batch.frame.cut_from).fold(end, u64::min);
        }
        while self.recent_weight > CACHE_BYTES && self.evict() {}
    }

    /// Drops the oldest entry from memory if it is on disk.
    pub fn evict(&mut self) -> bool {
        let evicted = self.recent.pop_front_if(|entry| entry.position.index < self.synced);
        evicted.inspect(|entry| self.recent_weight -= entry.payload.weight()).is_some()
    }

    /// Drops the entries below `index` from memory, as far as they are on disk.
    pub fn evict_below(&mut self, index: u64) {
        while self.recent.front().is_some_and(|entry| entry.position.index < index) && self.evict()
        {
        }
    }

    pub fn is_backlogged(&self) -> bool {
        self.recent_weight > BACKLOG_BYTES
    }

    pub fn is_synced(&self, id: LogId) -> bool {
        id.index < self.synced && self.outline.id(id.index) == Some(id)
    }

    pub fn all_entries_are_synced(&self) -> bool {
        self.synced == self.outline.length
    }

    /// Finds about a batch of entries from the start of the range, or none if the log has none
    /// there.
    pub fn find(&self, wanted: Range<u64>) -> EntryLocation {
        let first_recent = self.outline.length - self.recent.len() as u64;
        let end = wanted.end.min(self.outline.length);
        if wanted.start >= end {
            return EntryLocation::Memory(Vec::new());
        }
        if wanted.start < first_recent {
            return EntryLocation::Disk(self.marks.find(wanted.start..end.min(first_recent)));
        }
        let mut budget = BatchBudget::default();
        let entries = self
            .recent
            .range((wanted.start - first_recent) as usize..(end - first_recent) as usize);
        EntryLocation::Memory(entries.take_while(|entry| budget.admits(entry)).cloned().collect())
    }

    /// The last batch in the queue if it suits, or else a new one.
    fn open_batch(&mut self, suits: impl FnOnce(&PendingFrame) -> bool) -> &mut PendingFrame {
        if !self.queue.back().is_some_and(suits) {
            self.last_ticket += 1;
            let frame = Frame { committed: self.committed, ..Frame::default() };
            self.queue.push_back(PendingFrame {
                ticket: self.last_ticket,
                frame,
                ..PendingFrame::default()
            });
        }
        self.queue.back_mut().expect("a batch was found or added")
    }
}

/// Admits entries until they fill a batch. The first entry is always admitted.
#[derive(Default)]
pub struct BatchBudget {
    spent: usize,
}

impl BatchBudget {
    pub fn admits(&mut self, entry: &ChainedEntry) -> bool {
        let first = self.spent == 0;
        self.spent += entry.payload.weight();
        first || self.spent <= BATCH_BYTES
    }
}
