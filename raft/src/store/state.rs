//! The log as Raft sees it, ahead of the disk: recent entries, and the queue of frames still to be
//! written. No I/O.

use std::collections::VecDeque;
use std::ops::Range;

use super::frame::{Frame, Place, Stored};
use super::index::{Marks, Outline, Stretch};
use crate::Position;
use crate::entry::{BATCH_BYTES, LogId, Payload, Vote};

/// How much of the synced log stays in memory.
const CACHE_BYTES: usize = 16 << 20;

/// How much may be in memory before proposals wait for the disk.
const BACKLOG_BYTES: usize = 64 << 20;

/// Batches are numbered from 1, in the order in which they are written.
pub type Ticket = u64;

/// A frame to be written, and who waits for it.
#[derive(Default)]
pub struct Batch {
    pub ticket: Ticket,
    pub frame: Frame,
    pub on_synced: Vec<Box<dyn FnOnce() + Send>>,
    weight: usize,
}

/// Where the start of a range of entries is to be had.
pub enum Source {
    Memory(Vec<Stored>),
    Disk(Stretch),
}

#[derive(Default)]
pub struct State {
    pub outline: Outline,
    pub head: Option<Position>,
    pub vote: Option<Vote>,
    pub committed: Option<u64>,
    /// Entries below this index are on disk.
    pub synced: u64,
    pub marks: Marks,
    /// The last entries: all that are not synced, and as many more as fit.
    recent: VecDeque<Stored>,
    recent_weight: usize,
    queue: VecDeque<Batch>,
    last_ticket: Ticket,
    /// The commit index on disk.
    pub recorded: Option<u64>,
    /// The last frame holds a promise. If it were damaged it would pass for torn, until another
    /// frame follows it.
    exposed: bool,
}

impl State {
    /// Takes in a frame that was found on disk.
    pub fn recover(&mut self, place: Place, frame: &Frame) {
        if let Some(cut) = frame.cut_from {
            self.outline.cut(cut);
        }
        frame.entries.iter().for_each(|entry| self.outline.push(entry));
        self.vote = frame.vote.or(self.vote);
        self.committed = self.committed.max(frame.committed);
        self.note_synced(place, frame);
    }

    pub fn set_vote(&mut self, vote: Vote) -> Ticket {
        self.vote = Some(vote);
        let batch = self.open_batch(|_| true);
        batch.frame.vote = Some(vote);
        batch.ticket
    }

    pub fn append(&mut self, term: u64, payload: Payload) {
        self.append_within(BATCH_BYTES, term, payload);
    }

    /// In one frame, however large.
    pub fn append_together(&mut self, term: u64, payloads: impl IntoIterator<Item = Payload>) {
        payloads.into_iter().for_each(|payload| self.append_within(usize::MAX, term, payload));
    }

    fn append_within(&mut self, frame_bytes: usize, term: u64, payload: Payload) {
        let weight = payload.weight();
        let entry = Stored::after(self.head.as_ref(), term, payload);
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

    /// Raises the commit index. It asks for no frame, but rides in the next.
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

    /// Queues one more frame if the last on disk should not stay the last, and says whether it did.
    pub fn round_off(&mut self) -> bool {
        let needed = self.exposed || self.recorded < self.committed;
        if needed {
            self.open_batch(|_| true);
        }
        needed
    }

    pub fn next_batch(&mut self) -> Option<Batch> {
        self.queue.pop_front()
    }

    pub fn note_synced(&mut self, place: Place, frame: &Frame) {
        self.marks.note(place, frame);
        self.recorded = self.recorded.max(frame.committed);
        self.exposed = frame.holds_a_promise();
        if let Some(end) =
            frame.entries.last().map(|last| last.position.index + 1).or(frame.cut_from)
        {
            // What a queued cut discards is no longer the log's, synced or not.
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
        while self.recent.front().is_some_and(|it| it.position.index < index) && self.evict() {}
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
    pub fn find(&self, wanted: Range<u64>) -> Source {
        let first_recent = self.outline.length - self.recent.len() as u64;
        let end = wanted.end.min(self.outline.length);
        if wanted.start >= end {
            return Source::Memory(Vec::new());
        }
        if wanted.start < first_recent {
            return Source::Disk(self.marks.find(wanted.start..end.min(first_recent)));
        }
        let mut budget = Budget::default();
        let entries = self
            .recent
            .range((wanted.start - first_recent) as usize..(end - first_recent) as usize);
        Source::Memory(entries.take_while(|entry| budget.admits(entry)).cloned().collect())
    }

    /// The last batch in the queue if it suits, or else a new one.
    fn open_batch(&mut self, suits: impl FnOnce(&Batch) -> bool) -> &mut Batch {
        if !self.queue.back().is_some_and(suits) {
            self.last_ticket += 1;
            let frame = Frame { committed: self.committed, ..Frame::default() };
            self.queue.push_back(Batch { ticket: self.last_ticket, frame, ..Batch::default() });
        }
        self.queue.back_mut().expect("a batch was found or added")
    }
}

/// Lets through a batch's worth of entries, and always the first.
#[derive(Default)]
pub struct Budget {
    spent: usize,
}

impl Budget {
    pub fn admits(&mut self, entry: &Stored) -> bool {
        let first = self.spent == 0;
        self.spent += entry.payload.weight();
        first || self.spent <= BATCH_BYTES
    }
}
