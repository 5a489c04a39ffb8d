//! Remembers where in the packs the attachments of lately read entries lie. Otherwise each attachment
//! would cost a read of its entry's whole frame, which may have hundreds.

use std::collections::BTreeMap;

use super::frame::ChainedEntry;

/// How many attachments are remembered, at 40 bytes each.
const REMEMBERED: usize = 400_000;

#[derive(Clone, Copy)]
pub struct PackPlace {
    pub pack: u64,
    pub offset: u64,
}

/// Only committed entries are noted, since their attachments never move.
#[derive(Default)]
pub struct PackCache {
    by_index: BTreeMap<u64, PackedEntry>,
    attachments: usize,
}

struct PackedEntry {
    pack: u64,
    /// Each attachment's name and offset.
    offsets: Vec<([u8; 32], u64)>,
}

impl PackCache {
    pub fn get(&self, index: u64, name: [u8; 32]) -> Option<PackPlace> {
        let PackedEntry { pack, offsets } = self.by_index.get(&index)?;
        let (_, offset) = offsets.iter().find(|(known, _)| *known == name)?;
        Some(PackPlace { pack: *pack, offset: *offset })
    }

    pub fn note(&mut self, entry: &ChainedEntry) {
        if self.attachments >= REMEMBERED {
            *self = Self::default();
        }
        let names = entry.payload.names().iter().copied();
        let offsets = Vec::from_iter(names.zip(entry.packed.offsets.iter().copied()));
        self.attachments += offsets.len();
        self.by_index
            .insert(entry.position.index, PackedEntry { pack: entry.packed.pack, offsets });
    }
}
