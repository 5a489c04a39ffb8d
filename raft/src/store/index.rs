//! The in-memory indexes of the whole log. They grow with terms, memberships and 64 KiB stretches
//! of the files, not with entries.

use std::collections::BTreeSet;
use std::ops::Range;

use openraft::entry::RaftPayload;
use serde::{Deserialize, Serialize};

use super::files::{LOG, Result};
use super::frame::{ChainedEntry, Frame, FrameAddress};
use super::segment::Segment;
use crate::entry::{self, LogId, Membership};
use crate::{Access, Disk};

/// How far apart marks are, and so about how much is read to find one old entry.
const STRIDE_BYTES: u64 = 64 << 10;

/// Where each term and each membership begins.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LogOutline {
    /// How many entries there are, which is also the index of the next.
    pub length: u64,
    terms: Vec<LogId>,
    pub memberships: Vec<(LogId, Membership)>,
}

impl LogOutline {
    pub fn push(&mut self, entry: &ChainedEntry) {
        debug_assert_eq!(entry.position.index, self.length, "entries are consecutive");
        let id = entry::log_id(entry.position.term, entry.position.index);
        if self.terms.last().is_none_or(|first| first.leader_id != id.leader_id) {
            self.terms.push(id);
        }
        self.memberships.extend(entry.payload.get_membership().map(|membership| (id, membership)));
        self.length = id.index + 1;
    }

    pub fn cut(&mut self, from: u64) {
        self.terms.retain(|first| first.index < from);
        self.memberships.retain(|(id, _)| id.index < from);
        self.length = self.length.min(from);
    }

    /// The part of the outline from the entry at `from` on.
    pub fn tail(&self, from: u64) -> Self {
        let terms = self.terms.iter().filter(|first| first.index >= from);
        let memberships = self.memberships.iter().filter(|(id, _)| id.index >= from);
        Self {
            length: self.length,
            terms: terms.copied().collect(),
            memberships: memberships.cloned().collect(),
        }
    }

    /// Puts a [`tail`](Self::tail) in place of all that follows `from`.
    pub fn splice(&mut self, from: u64, tail: Self) {
        self.cut(from);
        self.terms.extend(tail.terms);
        self.memberships.extend(tail.memberships);
        self.length = tail.length;
    }

    pub fn id(&self, index: u64) -> Option<LogId> {
        let first =
            self.terms[..self.terms.partition_point(|first| first.index <= index)].last()?;
        (index < self.length).then_some(LogId { index, ..*first })
    }

    pub fn last(&self) -> Option<LogId> {
        self.id(self.length.checked_sub(1)?)
    }
}

/// A sparse map from entry indexes to synced frames. Each of its elements is called a mark.
///
/// The frames from a mark onward give consecutive entries, up to the first entry of the next mark.
/// A cut forces a new mark, so discarded entries lie beyond the end of a mark's range and are never
/// returned.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FrameIndex {
    marks: Vec<(u64, FrameAddress)>,
    broken: bool,
    /// The segments that may hold entries which were discarded.
    pub cut_segments: BTreeSet<u64>,
    /// Where the last synced frame starts.
    pub last: Option<FrameAddress>,
}

impl FrameIndex {
    pub fn note(&mut self, place: FrameAddress, frame: &Frame) {
        self.last = Some(place);
        if let Some(cut) = frame.cut_from {
            let kept = self.marks.partition_point(|&(first, _)| first < cut);
            let first = self.marks[..kept].last().map_or(1, |(_, mark)| mark.segment);
            self.cut_segments.extend(first..=place.segment);
            self.marks.truncate(kept);
            self.broken = true;
        }
        let Some(first) = frame.entries.first() else { return };
        let near = |(_, mark): &(u64, FrameAddress)| {
            mark.segment == place.segment && place.offset - mark.offset < STRIDE_BYTES
        };
        if std::mem::take(&mut self.broken) || !self.marks.last().is_some_and(near) {
            self.marks.push((first.position.index, place));
        }
    }

    /// The index with only the marks of its last segment, which is `segment`.
    pub fn tail(&self, segment: u64) -> Self {
        let first = self.marks.partition_point(|(_, mark)| mark.segment < segment);
        let marks = self.marks[first..].to_vec();
        Self { marks, cut_segments: self.cut_segments.clone(), ..*self }
    }

    /// The entry that the first mark leads to.
    pub fn first_entry(&self) -> Option<u64> {
        self.marks.first().map(|&(first, _)| first)
    }

    /// Puts a [`tail`](Self::tail) in place of the marks from the entry at `from` on.
    pub fn splice(&mut self, from: u64, tail: Self) {
        let mut marks = std::mem::take(&mut self.marks);
        marks.truncate(marks.partition_point(|&(first, _)| first < from));
        marks.extend(&tail.marks);
        *self = Self { marks, ..tail };
    }

    /// Locates the start of a range of synced entries.
    pub fn find(&self, wanted: Range<u64>) -> EntriesOnDisk {
        let next = self.marks.partition_point(|&(first, _)| first <= wanted.start);
        let end = self.marks.get(next).map_or(wanted.end, |&(first, _)| first.min(wanted.end));
        EntriesOnDisk { place: self.marks[next - 1].1, wanted: wanted.start..end }
    }
}

/// Consecutive entries on disk, and the frame at which to start reading them.
pub struct EntriesOnDisk {
    pub place: FrameAddress,
    wanted: Range<u64>,
}

impl EntriesOnDisk {
    pub fn read(&self, disk: &dyn Disk) -> Result<Vec<ChainedEntry>> {
        let segment = Segment::open(disk, LOG, self.place.segment, Access::Read)?;
        let size = segment.file.size()?;
        let mut offset = self.place.offset;
        let mut entries = Vec::new();
        while (entries.len() as u64) < self.wanted.end - self.wanted.start {
            let (frame, end) = segment.synced_frame(offset, size)?;
            entries.extend(
                frame
                    .entries
                    .into_iter()
                    .filter(|entry| self.wanted.contains(&entry.position.index)),
            );
            offset = end;
        }
        Ok(entries)
    }
}
