//! Reads a log from its first frame to its last, and verifies the checksums, the hash chain and the
//! order of segments.

use std::collections::VecDeque;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::files::{self, Result};
use super::frame::{ChainedEntry, Frame, FrameAddress};
use super::segment::{HEADER_BYTES, Segment};
use crate::{Access, Disk, Position, StoreError};

/// The remains of a last frame that a crash cut short.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TornTail {
    pub file: PathBuf,
    pub offset: u64,
    pub bytes: u64,
}

impl fmt::Display for TornTail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "an unfinished write of {} bytes at offset {} of {}",
            self.bytes,
            self.offset,
            self.file.display()
        )
    }
}

pub struct LogScan {
    pub disk: Arc<dyn Disk>,
    pub folder: &'static str,
    last_segment: u64,
    pub segment: Segment,
    pub size: u64,
    /// Where the frames read so far end.
    pub offset: u64,
    /// Whether the last frame was the segment's seal.
    pub sealed: bool,
    pub chain: HashChain,
    pub torn: Option<TornTail>,
}

impl LogScan {
    pub fn new(disk: Arc<dyn Disk>, folder: &'static str) -> Result<Self> {
        let last_segment = files::last_segment(&*disk, folder)?.unwrap_or(1);
        let segment = Segment::open(&*disk, folder, 1, Access::Read)?;
        let size = segment.file.size()?;
        let chain = HashChain::default();
        Ok(Self {
            disk,
            folder,
            last_segment,
            segment,
            size,
            offset: HEADER_BYTES,
            sealed: false,
            chain,
            torn: None,
        })
    }

    pub fn next_frame(&mut self) -> Result<Option<(FrameAddress, Frame)>> {
        if self.sealed {
            self.enter_next_segment()?;
        }
        let place = FrameAddress { segment: self.segment.number, offset: self.offset };
        let Some((payload, end)) = self.segment.read_frame(self.offset, self.size)? else {
            return self.check_end().map(|()| None);
        };
        let damaged = |cause| self.segment.file.damaged(place.offset, cause);
        let frame = Frame::decode(payload, place.segment).map_err(damaged)?;
        self.chain.follow(place, &frame).map_err(damaged)?;
        self.offset = end;
        self.sealed = frame.seal;
        Ok(Some((place, frame)))
    }

    /// Continues from a committed entry, if the frame at `place` has that entry. Otherwise nothing
    /// changes.
    pub fn resume(&mut self, place: FrameAddress, after: Position) -> Result<bool> {
        let segment = Segment::open(&*self.disk, self.folder, place.segment, Access::Read)?;
        let size = segment.file.size()?;
        let (mut frame, end) = segment.synced_frame(place.offset, size)?;
        let Some(nth) = frame.entries.iter().position(|entry| entry.position == after) else {
            return Ok(false);
        };
        frame = Frame { entries: frame.entries.split_off(nth + 1), cut_from: None, ..frame };
        let mut chain =
            HashChain { taken: Some(after), committed: Some(after.index), ..HashChain::default() };
        chain.follow(place, &frame).map_err(|cause| segment.file.damaged(place.offset, cause))?;
        self.segment = segment;
        self.size = size;
        self.offset = end;
        self.sealed = frame.seal;
        self.chain = chain;
        Ok(true)
    }

    /// The number of the segment that the next frame is in.
    pub fn next_segment(&self) -> u64 {
        self.segment.number + u64::from(self.sealed)
    }

    /// Passes over the current segment, at whose end the chain is `chain`.
    pub fn skip_to_seal(&mut self, chain: HashChain) {
        self.offset = self.size;
        self.sealed = true;
        self.chain = chain;
    }

    pub fn broken_off(&self) -> StoreError {
        self.segment.file.damaged(self.offset, "the segment breaks off, and it is not the last")
    }

    pub fn enter_next_segment(&mut self) -> Result<()> {
        if self.offset != self.size {
            return Err(self.segment.file.damaged(self.offset, "bytes follow the segment's seal"));
        }
        let next = Segment::open(&*self.disk, self.folder, self.segment.number + 1, Access::Read)?;
        if next.member != self.segment.member {
            return Err(next.file.damaged(0, "another member wrote it"));
        }
        self.size = next.file.size()?;
        self.offset = HEADER_BYTES;
        self.sealed = false;
        self.segment = next;
        Ok(())
    }

    /// Called when no intact frame comes next. That is the end of the log, unless there is evidence
    /// that more was written.
    fn check_end(&mut self) -> Result<()> {
        let file = &self.segment.file;
        let offset = self.offset;
        let leftover = self.size.saturating_sub(offset);
        if leftover > 0 && !self.segment.could_be_torn(offset, self.size)? {
            return Err(file.damaged(offset, "a frame fails its checksum, and it is not the last"));
        }
        if self.later_segment_is_used()? {
            return Err(self.broken_off());
        }
        self.torn =
            (leftover > 0).then(|| TornTail { file: file.path.clone(), offset, bytes: leftover });
        Ok(())
    }

    /// The next segment is created before the current one is sealed, so a crash may leave an empty
    /// next segment.
    fn later_segment_is_used(&self) -> Result<bool> {
        Ok(match self.last_segment.saturating_sub(self.segment.number) {
            0 => false,
            1 => {
                Segment::open(&*self.disk, self.folder, self.last_segment, Access::Read)?
                    .file
                    .size()?
                    > HEADER_BYTES
            }
            _ => true,
        })
    }
}

/// Follows the hash chain through frames, holding each entry until a frame says that it is
/// committed.
#[derive(Default)]
pub struct HashChain {
    /// The last entry that was taken out.
    taken: Option<Position>,
    entries: VecDeque<(FrameAddress, ChainedEntry)>,
    pub committed: Option<u64>,
}

/// As much of a [`HashChain`] as it takes to verify the frames that follow.
#[derive(Serialize, Deserialize)]
pub struct ChainEnd {
    taken: Option<Position>,
    held: Vec<(FrameAddress, Position)>,
    committed: Option<u64>,
}

/// The entries that the chain holds come back without their contents.
impl From<ChainEnd> for HashChain {
    fn from(ChainEnd { taken, held, committed }: ChainEnd) -> Self {
        let hollow = |position| ChainedEntry { position, ..ChainedEntry::default() };
        let entries = held.into_iter().map(|(place, position)| (place, hollow(position))).collect();
        Self { taken, entries, committed }
    }
}

impl HashChain {
    pub fn end(&self) -> ChainEnd {
        let held = self.entries.iter().map(|(place, entry)| (*place, entry.position)).collect();
        ChainEnd { taken: self.taken, held, committed: self.committed }
    }

    pub fn head(&self) -> Option<Position> {
        self.entries.back().map(|(_, entry)| entry.position).or(self.taken)
    }

    pub fn take_committed(&mut self) -> Option<(FrameAddress, ChainedEntry)> {
        let (place, entry) =
            self.entries.pop_front_if(|(_, entry)| Some(entry.position.index) <= self.committed)?;
        self.taken = Some(entry.position);
        Some((place, entry))
    }

    fn follow(
        &mut self,
        place: FrameAddress,
        frame: &Frame,
    ) -> std::result::Result<(), &'static str> {
        if let Some(cut) = frame.cut_from {
            if Some(cut) <= self.committed {
                return Err("a frame discards committed entries");
            }
            self.entries.retain(|(_, entry)| entry.position.index < cut);
        }
        for entry in &frame.entries {
            if Position::after(self.head().as_ref(), entry.position.term, &entry.payload.content)
                != entry.position
            {
                return Err("the hash chain is broken");
            }
            self.entries.push_back((place, entry.clone()));
        }
        if frame.committed > self.head().map(|head| head.index) {
            return Err("a frame commits entries that the log does not hold");
        }
        self.committed = self.committed.max(frame.committed);
        Ok(())
    }
}
