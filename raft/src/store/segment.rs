//! The bytes of a segment file: a header, and then one frame for each sync.

use bytes::{Buf, BufMut, Bytes};

use super::files::{self, LOG, NamedFile, Result, checksum};
use super::frame::Frame;
use crate::{Access, Disk, StoreError};

const MAGIC: &[u8; 8] = b"MUSTRLOG";
const VERSION: u32 = 1;
/// Where the first frame starts.
pub const HEADER_BYTES: u64 = 40;

const FRAME_MAGIC: &[u8; 4] = b"FRAM";
const FRAME_HEADER_BYTES: usize = 16;
const MAX_PAYLOAD_BYTES: usize = 16 << 20;

pub struct Segment {
    pub file: NamedFile,
    pub number: u64,
    /// The id of the member that wrote the segment.
    pub member: u64,
    /// Part of each checksum. Users do not know the salt, so no record's bytes can pass for a
    /// frame.
    pub salt: [u8; 8],
}

struct FrameHeader {
    length: usize,
    payload_checksum: u32,
}

impl Segment {
    /// Makes an empty segment, which appears whole or not at all.
    pub fn create(disk: &dyn Disk, number: u64, member: u64) -> Result<Self> {
        let mut header = MAGIC.to_vec();
        header.put_u32_le(VERSION);
        header.put_u64_le(number);
        header.put_u64_le(member);
        header.put_u64_le(disk.salt());
        header.put_u32_le(checksum(&[&header]));

        let draft = format!("{LOG}/next");
        let path = files::segment_path(LOG, number);
        NamedFile::create(disk, &draft, &header)?;
        disk.rename(&draft, &path).map_err(files::about(disk, &path))?;
        files::sync_folder(disk, LOG)?;
        Self::open(disk, LOG, number, Access::Write)
    }

    pub fn open(disk: &dyn Disk, folder: &str, number: u64, access: Access) -> Result<Self> {
        let file = NamedFile::open(disk, &files::segment_path(folder, number), access)?;
        let header = file.read(0, HEADER_BYTES as usize)?;
        let (covered, mut stored) = header.split_at(header.len() - 4);
        let Some(mut fields) =
            covered.strip_prefix(MAGIC).filter(|_| checksum(&[covered]) == stored.get_u32_le())
        else {
            return Err(file.damaged(0, "the segment's header fails its checksum"));
        };
        let version = fields.get_u32_le();
        if version != VERSION {
            return Err(StoreError::UnknownFormat { file: file.path, version });
        }
        if fields.get_u64_le() != number {
            return Err(file.damaged(0, "it holds another segment than its name says"));
        }
        Ok(Self {
            file,
            number,
            member: fields.get_u64_le(),
            salt: fields.get_u64_le().to_le_bytes(),
        })
    }

    /// Writes a frame without syncing it, and returns where it ends.
    pub fn write_frame(&self, offset: u64, payload: &[u8]) -> Result<u64> {
        assert!(
            payload.len() <= MAX_PAYLOAD_BYTES,
            "the limits on entries and batches keep a frame readable"
        );
        let mut frame = Vec::with_capacity(FRAME_HEADER_BYTES + payload.len());
        frame.put_slice(FRAME_MAGIC);
        frame.put_u32_le(payload.len() as u32);
        frame.put_u32_le(self.checksum(offset, payload));
        frame.put_u32_le(self.checksum(offset, &frame));
        frame.put_slice(payload);
        self.file.write(offset, &frame)?;
        Ok(offset + frame.len() as u64)
    }

    /// The payload of the frame at `offset` and where the frame ends, if it is intact within the
    /// first `size` bytes.
    pub fn read_frame(&self, offset: u64, size: u64) -> Result<Option<(Bytes, u64)>> {
        let Some(header) =
            self.read_header(offset, size)?.filter(|header| header.end(offset) <= size)
        else {
            return Ok(None);
        };
        let payload = self.file.read(offset + FRAME_HEADER_BYTES as u64, header.length)?;
        let intact = self.checksum(offset, &payload) == header.payload_checksum;
        Ok(intact.then(|| (payload.into(), header.end(offset))))
    }

    /// A frame that was synced, and where it ends.
    pub fn synced_frame(&self, offset: u64, size: u64) -> Result<(Frame, u64)> {
        let damaged = |cause| self.file.damaged(offset, cause);
        let (payload, end) =
            self.read_frame(offset, size)?.ok_or_else(|| damaged("a frame fails its checksum"))?;
        Ok((Frame::decode(payload, self.number).map_err(damaged)?, end))
    }

    /// Whether the bad frame at `offset` could be a write that a crash cut short.
    ///
    /// A frame is begun only once the previous frame is synced, so any sign of a later frame proves
    /// damage.
    pub fn could_be_torn(&self, offset: u64, size: u64) -> Result<bool> {
        if let Some(header) = self.read_header(offset, size)? {
            return Ok(header.end(offset) >= size);
        }
        if size - offset > (FRAME_HEADER_BYTES + MAX_PAYLOAD_BYTES) as u64 {
            return Ok(false);
        }
        let rest = self.file.read(offset, (size - offset) as usize)?;
        Ok(!rest
            .windows(FRAME_HEADER_BYTES)
            .zip(offset..)
            .any(|(bytes, at)| self.parse_header(at, bytes).is_some()))
    }

    fn read_header(&self, offset: u64, size: u64) -> Result<Option<FrameHeader>> {
        if offset + FRAME_HEADER_BYTES as u64 > size {
            return Ok(None);
        }
        Ok(self.parse_header(offset, &self.file.read(offset, FRAME_HEADER_BYTES)?))
    }

    fn parse_header(&self, offset: u64, bytes: &[u8]) -> Option<FrameHeader> {
        let mut fields = bytes.strip_prefix(FRAME_MAGIC)?;
        let header = FrameHeader {
            length: fields.get_u32_le() as usize,
            payload_checksum: fields.get_u32_le(),
        };
        let intact = fields.get_u32_le() == self.checksum(offset, &bytes[..FRAME_HEADER_BYTES - 4]);
        (intact && header.length <= MAX_PAYLOAD_BYTES).then_some(header)
    }

    fn checksum(&self, frame_offset: u64, bytes: &[u8]) -> u32 {
        checksum(&[&self.salt, &frame_offset.to_le_bytes(), bytes])
    }
}

impl FrameHeader {
    fn end(&self, offset: u64) -> u64 {
        offset + (FRAME_HEADER_BYTES + self.length) as u64
    }
}
