//! Remembers where in the packs the attachments of lately read entries lie. Otherwise each attachment
//! would cost a read of its entry's whole frame, which may have hundreds.

use std::collections::BTreeMap;

use super::frame::ChainedEntry;

/// How many attachments are remembered, at about 100 bytes each.
const REMEMBERED: usize = 100_000;

#[derive(Clone, Copy)]
pub struct PackPlace {
    pub pack: u64,
    pub offset: u64,
}

/// Keyed by a committed entry's index and an attachment's name. Such an attachment never moves.
#[derive(Default)]
pub struct PackCache(BTreeMap<(u64, [u8; 32]), PackPlace>);

impl PackCache {
    pub fn get(&self, index: u64, name: [u8; 32]) -> Option<PackPlace> {
        self.0.get(&(index, name)).copied()
    }

    pub fn note(&mut self, entry: &ChainedEntry) {
        if self.0.len() >= REMEMBERED {
            self.0.clear();
        }
        for (name, &offset) in entry.payload.names().iter().zip(&entry.packed.offsets) {
            let place = PackPlace { pack: entry.packed.pack, offset };
            self.0.insert((entry.position.index, *name), place);
        }
    }
}
