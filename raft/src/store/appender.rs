//! Writes frames and their attachments at the end of the log, and starts a new segment when one is
//! large.

use std::sync::Arc;

use super::files::{self, ATTACHMENTS, LOG, NamedFile, Result};
use super::frame::{Frame, FrameAddress, PackOffsets};
use super::pack;
use super::segment::{HEADER_BYTES, Segment};
use crate::{Access, Disk};

const SEGMENT_BYTES: u64 = 64 << 20;

/// Appends frames. Call [`write`](Self::write) and then [`sync`](Self::sync) for each frame. If
/// either finds the disk full, both may be retried with the same frame, which writes the same bytes
/// at the same offsets.
pub struct Appender {
    disk: Arc<dyn Disk>,
    segment: Segment,
    pack: NamedFile,
    synced: FileEnds,
    written: FileEnds,
    /// The size of a segment and its pack together at which the next pair is begun.
    pub segment_bytes: u64,
}

#[derive(Clone, Copy)]
pub struct FileEnds {
    pub segment: u64,
    pub pack: u64,
}

impl Appender {
    /// Begins a segment and its pack. The pack comes first, so that no segment is ever without one.
    pub fn begin(disk: Arc<dyn Disk>, number: u64, member: u64) -> Result<Self> {
        let pack = NamedFile::create(&*disk, &files::pack_path(number), &[])?;
        files::sync_folder(&*disk, ATTACHMENTS)?;
        let segment = Segment::create(&*disk, number, member)?;
        let ends = FileEnds { segment: HEADER_BYTES, pack: 0 };
        Ok(Self { disk, segment, pack, synced: ends, written: ends, segment_bytes: SEGMENT_BYTES })
    }

    /// Continues a segment whose intact frames reach to `ends`, and drops what a crash left beyond.
    pub fn resume(disk: Arc<dyn Disk>, number: u64, ends: FileEnds) -> Result<Self> {
        if number > 1 {
            // A killed process may have written the seal that leads here without syncing it.
            Segment::open(&*disk, LOG, number - 1, Access::Read)?.file.sync()?;
        }
        let segment = Segment::open(&*disk, LOG, number, Access::Write)?;
        let pack = NamedFile::open(&*disk, &files::pack_path(number), Access::Write)?;
        segment.file.settle(ends.segment)?;
        pack.settle(ends.pack)?;
        Ok(Self { disk, segment, pack, synced: ends, written: ends, segment_bytes: SEGMENT_BYTES })
    }

    /// Makes the frame's attachments durable, records their offsets in the frame, and writes the
    /// frame.
    pub fn write(&mut self, frame: &mut Frame) -> Result<()> {
        if self.synced.segment > HEADER_BYTES
            && self.synced.segment + self.synced.pack >= self.segment_bytes
        {
            self.roll()?;
        }
        frame.pack_length = self.write_attachments(frame)?;
        let end = self.segment.write_frame(self.synced.segment, &frame.encode())?;
        self.written = FileEnds { segment: end, pack: frame.pack_length };
        Ok(())
    }

    /// Makes the written frame durable, and returns where it starts.
    pub fn sync(&mut self) -> Result<FrameAddress> {
        self.segment.file.sync()?;
        let place = FrameAddress { segment: self.segment.number, offset: self.synced.segment };
        self.synced = self.written;
        Ok(place)
    }

    /// Returns the pack's new length.
    fn write_attachments(&self, frame: &mut Frame) -> Result<u64> {
        let mut bytes = Vec::new();
        for entry in &mut frame.entries {
            entry.packed = PackOffsets { pack: self.segment.number, offsets: Vec::new() };
            for (name, attached) in entry.payload.names().iter().zip(&entry.payload.attached) {
                entry.packed.offsets.push(self.synced.pack + bytes.len() as u64);
                pack::encode(name, attached.as_deref(), &mut bytes);
            }
        }
        if !bytes.is_empty() {
            self.pack.write(self.synced.pack, &bytes)?;
            self.pack.sync()?;
        }
        Ok(self.synced.pack + bytes.len() as u64)
    }

    /// Starts the next segment. The current segment is sealed only once the next exists, so a seal
    /// with nothing after it proves that a segment is lost.
    fn roll(&mut self) -> Result<()> {
        let next = Self::begin(self.disk.clone(), self.segment.number + 1, self.segment.member)?;
        let seal = Frame { seal: true, pack_length: self.synced.pack, ..Frame::default() };
        self.segment.write_frame(self.synced.segment, &seal.encode())?;
        self.segment.file.sync()?;
        *self = Self { segment_bytes: self.segment_bytes, ..next };
        Ok(())
    }
}
