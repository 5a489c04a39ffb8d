//! Removes attachments from the packs, those of discarded entries included.

use std::collections::{BTreeMap, BTreeSet};

use super::files::{self, Handle, LOG, Result};
use super::frame::{Place, Stored};
use super::index::Outline;
use super::pack;
use super::segment::{HEADER_BYTES, Segment};
use super::state::State;
use crate::entry::log_id;
use crate::{Access, Disk};

/// Attachments to remove, each from every entry before a committed one.
#[derive(Clone, Debug, Default)]
pub struct Erasure {
    /// With the index of that entry.
    pub names: BTreeMap<[u8; 32], u64>,
    /// The indexes of the entries that carry them.
    pub carriers: BTreeSet<u64>,
}

impl Erasure {
    /// Of the last entry that ordered any of it.
    pub fn index(&self) -> u64 {
        self.names.values().copied().max().unwrap_or(0)
    }
}

pub struct Sweep {
    names: BTreeMap<[u8; 32], u64>,
    before: u64,
    segments: BTreeSet<u64>,
    last_frame: Option<Place>,
    outline: Outline,
}

impl Sweep {
    /// The entries before the erasure must be synced.
    pub fn new(state: &State, erasure: Erasure) -> Self {
        let before = erasure.index();
        let carriers = erasure.carriers.range(..before);
        let holding = carriers.map(|&index| state.marks.find(index..index + 1).place.segment);
        let segments = holding.chain(state.marks.cut_segments.iter().copied()).collect();
        let (last_frame, outline) = (state.marks.last, state.outline.clone());
        Self { names: erasure.names, before, segments, last_frame, outline }
    }

    /// For a store that has no index of which entries carry what.
    pub fn everywhere(state: &State, erasure: Erasure) -> Self {
        let last = state.marks.last.map_or(0, |place| place.segment);
        Self { segments: (1..=last).collect(), ..Self::new(state, erasure) }
    }

    pub fn run(&self, disk: &dyn Disk) -> Result<()> {
        for &number in &self.segments {
            let doomed = self.find(&Segment::open(disk, LOG, number, Access::Read)?)?;
            if !doomed.is_empty() {
                let pack = Handle::open(disk, &files::pack_path(number), Access::Write)?;
                pack::erase(&pack, &doomed)?;
            }
        }
        Ok(())
    }

    fn find(&self, segment: &Segment) -> Result<Vec<(u64, [u8; 32])>> {
        let (size, mut offset, mut doomed) = (segment.file.size()?, HEADER_BYTES, Vec::new());
        let last = self.last_frame.filter(|last| last.segment == segment.number);
        while last.map_or(offset < size, |last| offset <= last.offset) {
            let (frame, end) = segment.synced_frame(offset, size)?;
            for entry in frame.entries.iter().filter(|it| it.position.index < self.before) {
                let is_discarded = self.is_discarded(entry);
                let names = entry.payload.names().iter().copied();
                let places = entry.packed.offsets.iter().copied().zip(names);
                let is_erased = |name| self.names.get(&name) > Some(&entry.position.index);
                doomed.extend(places.filter(|(_, name)| is_discarded || is_erased(*name)));
            }
            offset = end;
        }
        Ok(doomed)
    }

    /// No event names what such an entry carried, so it goes with the first erasure after it.
    fn is_discarded(&self, Stored { position, .. }: &Stored) -> bool {
        self.outline.id(position.index) != Some(log_id(position.term, position.index))
    }
}
