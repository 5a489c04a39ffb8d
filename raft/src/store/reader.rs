//! Reads a log's files with no cluster, and writes nothing.

use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use super::files::{self, LOG, NamedFile, Result};
use super::frame::{ChainedEntry, FrameAddress, PackOffsets};
use super::pack;
use super::scan::{LogScan, TornTail};
use crate::{Access, Committed, Disk, LocalDisk, Position};

/// Iterates over the committed entries of a log, in order. No attachments are needed, so a copy of
/// the segments is enough.
///
/// The iteration ends after the first error, or at the last recorded commit index, because Raft may
/// still replace later entries.
pub struct LogReader {
    scan: LogScan,
    salt: [u8; 8],
    done: bool,
    /// The frame and the attachment offsets of the entry that was returned last.
    last: Option<(FrameAddress, PackOffsets)>,
}

/// The pack files that hold the attachments of a [`LogReader`]'s entries.
pub struct AttachmentPacks {
    disk: Arc<dyn Disk>,
    path: fn(u64) -> String,
    open: Option<(u64, NamedFile)>,
}

impl LogReader {
    /// Reads the log of the store on this disk.
    pub fn new(disk: impl Disk) -> Result<Self> {
        Self::on(Arc::new(disk), LOG)
    }

    /// Reads a folder of segments: a store's `log/`, or a copy of it under any name.
    pub fn folder(path: impl Into<PathBuf>) -> Result<Self> {
        Self::on(Arc::new(LocalDisk::new(path)), "")
    }

    pub(super) fn on(disk: Arc<dyn Disk>, folder: &'static str) -> Result<Self> {
        let scan = LogScan::new(disk, folder)?;
        Ok(Self { salt: scan.segment.salt, scan, done: false, last: None })
    }

    /// Identifies one controller's files. Every copy of those files has the same fingerprint.
    pub fn fingerprint(&self) -> [u8; 16] {
        let hash = blake3::hash(&self.salt);
        *hash.as_bytes().first_chunk().expect("a hash is longer")
    }

    /// Continues after an entry that an earlier reading found at `place`. Returns whether the entry
    /// is still there.
    pub fn resume(&mut self, place: FrameAddress, after: Position) -> bool {
        self.scan.resume(place, after).unwrap_or(false)
    }

    /// The frame of the entry that was given last.
    pub fn place(&self) -> Option<FrameAddress> {
        self.last.as_ref().map(|(place, _)| *place)
    }

    pub fn file(&self, place: FrameAddress) -> PathBuf {
        self.scan.disk.locate(&files::segment_path(self.scan.folder, place.segment))
    }

    /// How many entries have been verified, committed or not.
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

    /// The torn write at the end of the log, if any. This is known once the iteration has ended.
    pub fn torn_tail(&self) -> Option<&TornTail> {
        self.scan.torn.as_ref()
    }

    /// Reads the attachments of the entry that was returned last. An erased attachment is `None`.
    pub fn attachments(
        &self,
        entry: &Committed,
        packs: &mut AttachmentPacks,
    ) -> Result<Vec<Option<Bytes>>> {
        let Some((_, packed)) = self.last.as_ref().filter(|_| !entry.attachments.is_empty()) else {
            return Ok(Vec::new());
        };
        let pack = packs.open(packed.pack)?;
        let places = packed.offsets.iter();
        places
            .zip(&entry.attachments)
            .map(|(&offset, name)| pack::read(pack, offset, name))
            .collect()
    }
}

impl Iterator for LogReader {
    type Item = Result<Committed>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_stored().map(|entry| entry.map(Into::into))
    }
}

impl LogReader {
    pub(super) fn next_stored(&mut self) -> Option<Result<ChainedEntry>> {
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

impl AttachmentPacks {
    /// Uses the packs of the store on this disk.
    pub fn new(disk: impl Disk) -> Self {
        Self::on(Arc::new(disk))
    }

    /// Uses a store's `attachments/` folder, or a copy of it under any name.
    pub fn folder(path: impl Into<PathBuf>) -> Self {
        Self { disk: Arc::new(LocalDisk::new(path)), path: files::pack_name, open: None }
    }

    pub(super) fn on(disk: Arc<dyn Disk>) -> Self {
        Self { disk, path: files::pack_path, open: None }
    }

    fn open(&mut self, number: u64) -> Result<&NamedFile> {
        let open = match self.open.take().filter(|(open, _)| *open == number) {
            Some(open) => open,
            None => (number, NamedFile::open(&*self.disk, &(self.path)(number), Access::Read)?),
        };
        Ok(&self.open.insert(open).1)
    }
}
