//! Reads a log's files with no cluster, and writes nothing.

use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use super::files::{self, Handle, LOG, Result};
use super::frame::{Packed, Place, Stored};
use super::pack;
use super::scan::{Scan, TornTail};
use crate::{Access, Committed, Directory, Disk, Position};

/// The committed entries of a log, in order. It needs no attachments, so a copy will do.
///
/// It stops at the last commit index recorded, since Raft may still replace what follows, or after
/// its first error.
pub struct Reader {
    scan: Scan,
    salt: [u8; 8],
    done: bool,
    /// Of the entry that was given last.
    last: Option<(Place, Packed)>,
}

/// Where the attachments of a [`Reader`]'s entries are.
pub struct Packs {
    disk: Arc<dyn Disk>,
    path: fn(u64) -> String,
    open: Option<(u64, Handle)>,
}

impl Reader {
    /// Reads the log of the store on this disk.
    pub fn new(disk: impl Disk) -> Result<Self> {
        Self::on(Arc::new(disk), LOG)
    }

    /// Reads a folder of segments: a store's `log/`, or a copy of it under any name.
    pub fn folder(path: impl Into<PathBuf>) -> Result<Self> {
        Self::on(Arc::new(Directory::new(path)), "")
    }

    pub(super) fn on(disk: Arc<dyn Disk>, folder: &'static str) -> Result<Self> {
        let scan = Scan::new(disk, folder)?;
        Ok(Self { salt: scan.segment.salt, scan, done: false, last: None })
    }

    /// The same for every copy of one controller's files, and for no other's.
    pub fn fingerprint(&self) -> [u8; 16] {
        let hash = blake3::hash(&self.salt);
        *hash.as_bytes().first_chunk().expect("a hash is longer")
    }

    /// Goes on after an entry that was found at `place` before. Returns whether it is still there.
    pub fn resume(&mut self, place: Place, after: Position) -> bool {
        self.scan.resume(place, after).unwrap_or(false)
    }

    /// The frame of the entry that was given last.
    pub fn place(&self) -> Option<Place> {
        self.last.as_ref().map(|(place, _)| *place)
    }

    pub fn file(&self, place: Place) -> PathBuf {
        self.scan.disk.locate(&files::segment_path(self.scan.folder, place.segment))
    }

    /// How many entries have been found sound, committed or not.
    pub fn chained(&self) -> u64 {
        self.scan.chain.head().map_or(0, |head| head.index + 1)
    }

    /// The size of each segment, from the first.
    pub fn sizes(&self) -> Vec<u64> {
        let size = |number| {
            let path = files::segment_path(self.scan.folder, number);
            self.scan.disk.open(&path, Access::Read).and_then(|file| file.size()).ok()
        };
        (1..).map_while(size).collect()
    }

    /// What was left unread at the end of the log. Known once the iteration has ended.
    pub fn torn_tail(&self) -> Option<&TornTail> {
        self.scan.torn.as_ref()
    }

    /// The bytes of each attachment of the entry that was given last. `None` for one that was erased.
    pub fn attachments(&self, entry: &Committed, packs: &mut Packs) -> Result<Vec<Option<Bytes>>> {
        let Some((_, packed)) = self.last.as_ref().filter(|_| !entry.attachments.is_empty()) else {
            return Ok(Vec::new());
        };
        let (pack, places) = (packs.open(packed.pack)?, packed.offsets.iter());
        places
            .zip(&entry.attachments)
            .map(|(&offset, name)| pack::read(pack, offset, name))
            .collect()
    }
}

impl Iterator for Reader {
    type Item = Result<Committed>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_stored().map(|entry| entry.map(Into::into))
    }
}

impl Reader {
    pub(super) fn next_stored(&mut self) -> Option<Result<Stored>> {
        while !self.done {
            if let Some((place, mut entry)) = self.scan.chain.take_committed() {
                self.last = Some((place, std::mem::take(&mut entry.packed)));
                return Some(Ok(entry));
            }
            let frame = self.scan.next_frame();
            self.done = !matches!(frame, Ok(Some(_)));
            if let Err(error) = frame {
                return Some(Err(error));
            }
        }
        None
    }
}

impl Packs {
    /// Those of the store on this disk.
    pub fn new(disk: impl Disk) -> Self {
        Self::on(Arc::new(disk))
    }

    /// A store's `attachments/`, or a copy of it under any name.
    pub fn folder(path: impl Into<PathBuf>) -> Self {
        Self { disk: Arc::new(Directory::new(path)), path: files::pack_name, open: None }
    }

    pub(super) fn on(disk: Arc<dyn Disk>) -> Self {
        Self { disk, path: files::pack_path, open: None }
    }

    fn open(&mut self, number: u64) -> Result<&Handle> {
        let open = match self.open.take().filter(|(open, _)| *open == number) {
            Some(open) => open,
            None => (number, Handle::open(&*self.disk, &(self.path)(number), Access::Read)?),
        };
        Ok(&self.open.insert(open).1)
    }
}
