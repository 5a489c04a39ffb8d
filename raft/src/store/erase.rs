//! Removes attachments from the packs, those of discarded entries included.

use std::collections::{BTreeMap, BTreeSet};

use super::files::{self, LOG, NamedFile, Result};
use super::frame::{ChainedEntry, FrameAddress};
use super::index::LogOutline;
use super::pack;
use super::segment::{HEADER_BYTES, Segment};
use super::state::StoreState;
use crate::entry::log_id;
use crate::{Access, Disk};

/// The attachments to remove. Each is removed only from the entries before the entry that ordered
/// its erasure.
#[derive(Clone, Debug, Default)]
pub struct Erasure {
    /// Each attachment's name, with the index of the committed entry that ordered its erasure.
    pub names: BTreeMap<[u8; 32], u64>,
    /// The indexes of the entries that carry the attachments.
    pub carriers: BTreeSet<u64>,
}

impl Erasure {
    /// The index of the last entry that ordered a part of the erasure.
    pub fn index(&self) -> u64 {
        self.names.values().copied().max().unwrap_or(0)
    }
}

/// An erasure with the segments to search and a snapshot of the index, so that it runs without the
/// store's lock.
pub struct ErasurePlan {
    names: BTreeMap<[u8; 32], u64>,
    before: u64,
    segments: BTreeSet<u64>,
    last_frame: Option<FrameAddress>,
    outline: LogOutline,
}

impl ErasurePlan {
    /// The entries before the erasure must be synced.
    pub fn new(state: &StoreState, erasure: Erasure) -> Self {
        let before = erasure.index();
        let carriers = erasure.carriers.range(..before);
        let holding = carriers.map(|&index| state.marks.find(index..index + 1).place.segment);
        let segments = holding.chain(state.marks.cut_segments.iter().copied()).collect();
        let last_frame = state.marks.last;
        let outline = state.outline.clone();
        Self { names: erasure.names, before, segments, last_frame, outline }
    }

    /// Searches every segment, for a caller that does not know which entries carry the attachments.
    pub fn everywhere(state: &StoreState, erasure: Erasure) -> Self {
        let last = state.marks.last.map_or(0, |place| place.segment);
        Self { segments: (1..=last).collect(), ..Self::new(state, erasure) }
    }

    pub fn run(&self, disk: &dyn Disk) -> Result<()> {
        for &number in &self.segments {
            let to_erase = self.find(&Segment::open(disk, LOG, number, Access::Read)?)?;
            if !to_erase.is_empty() {
                let pack = NamedFile::open(disk, &files::pack_path(number), Access::Write)?;
                pack::erase(&pack, &to_erase)?;
            }
        }
        Ok(())
    }

    fn find(&self, segment: &Segment) -> Result<Vec<(u64, [u8; 32])>> {
        let size = segment.file.size()?;
        let mut offset = HEADER_BYTES;
        let mut to_erase = Vec::new();
        let last = self.last_frame.filter(|last| last.segment == segment.number);
        while last.map_or(offset < size, |last| offset <= last.offset) {
            let (frame, end) = segment.synced_frame(offset, size)?;
            for entry in frame.entries.iter().filter(|entry| entry.position.index < self.before) {
                let is_discarded = self.is_discarded(entry);
                let names = entry.payload.names().iter().copied();
                let places = entry.packed.offsets.iter().copied().zip(names);
                let is_erased = |name| self.names.get(&name) > Some(&entry.position.index);
                to_erase.extend(places.filter(|(_, name)| is_discarded || is_erased(*name)));
            }
            offset = end;
        }
        Ok(to_erase)
    }

    /// Whether Raft has discarded the entry. No event names the attachments of such an entry, so
    /// the next erasure removes them.
    fn is_discarded(&self, ChainedEntry { position, .. }: &ChainedEntry) -> bool {
        self.outline.id(position.index) != Some(log_id(position.term, position.index))
    }
}
