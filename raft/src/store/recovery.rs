//! Rebuilds a store's state from its files, by reading frames or by taking a segment's manifest in
//! their place.

use std::sync::Arc;

use super::files::{self, LOG, NamedFile, Result};
use super::manifest::Manifest;
use super::scan::{HashChain, LogScan};
use super::state::StoreState;
use crate::{Access, Disk};

pub struct Recovery {
    pub scan: LogScan,
    pub state: StoreState,
    /// How much of the current segment's pack the frames so far account for.
    pub pack_length: u64,
}

impl Recovery {
    pub fn new(disk: Arc<dyn Disk>) -> Result<Self> {
        Ok(Self { scan: LogScan::new(disk, LOG)?, state: StoreState::default(), pack_length: 0 })
    }

    /// Applies the next frame. Returns `false` at the end of the log.
    pub fn read_frame(&mut self) -> Result<bool> {
        if self.scan.sealed {
            self.pack_length = 0;
        }
        let Some((place, frame)) = self.scan.next_frame()? else { return Ok(false) };
        self.state.recover(place, &frame);
        self.state.head = self.scan.chain.head();
        self.pack_length = frame.pack_length;
        while self.scan.chain.take_committed().is_some() {}
        if frame.seal {
            self.check_pack()?;
        }
        Ok(true)
    }

    /// Checks that the pack has its full length. Each attachment is checked when it is read.
    pub fn check_pack(&self) -> Result<()> {
        check_pack(&*self.scan.disk, self.scan.segment.number, self.pack_length)
    }

    /// The manifest of the segment whose seal was the last frame.
    pub fn manifest(&self) -> Manifest {
        let Self { scan, state, pack_length } = self;
        Manifest {
            salt: scan.segment.salt,
            size: scan.offset,
            pack_length: *pack_length,
            chain: scan.chain.end(),
            summary: state.summary_of(scan.segment.number),
        }
    }

    /// Takes the next segment's manifest in place of its frames. Returns `false`, and leaves the
    /// frames to be read, unless that manifest is sound and its files are as it says.
    pub fn skip_segment(&mut self) -> bool {
        if self.scan.sealed {
            if self.scan.enter_next_segment().is_err() {
                return false;
            }
            self.pack_length = 0;
        }
        let LogScan { disk, segment, size, .. } = &self.scan;
        let fits = |manifest: &Manifest| {
            manifest.salt == segment.salt
                && manifest.size == *size
                && check_pack(&**disk, segment.number, manifest.pack_length).is_ok()
        };
        let Some(manifest) = Manifest::load(&**disk, segment.number).filter(fits) else {
            return false;
        };
        self.state.recover_summary(manifest.summary);
        self.scan.skip_to_seal(HashChain::from(manifest.chain));
        self.state.head = self.scan.chain.head();
        self.pack_length = manifest.pack_length;
        true
    }
}

fn check_pack(disk: &dyn Disk, number: u64, length: u64) -> Result<()> {
    let pack = NamedFile::open(disk, &files::pack_path(number), Access::Read)?;
    match pack.size()? {
        size if size < length => Err(pack.damaged(size, "it ends too soon")),
        _ => Ok(()),
    }
}
