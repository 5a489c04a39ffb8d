//! The bytes of a pack file: the attachments of one segment's entries, each checked alone so that
//! it can be erased alone.

use bytes::{Buf, BufMut, Bytes};

use super::files::{Handle, Result, checksum};
use crate::{MAX_ATTACHED_BYTES, StoreError};

const HEADER_BYTES: usize = 40;
/// The place of the length's highest byte, which is 0 or 1 until `ERASED` is set in it. One byte is
/// written whole or not at all, and no flip of a few bits can pass for it.
const MARK: usize = 35;
const ERASED: u8 = 0xfe;

/// `None` leaves only the name, as of one that was erased.
pub fn encode(name: &[u8; 32], bytes: Option<&[u8]>, out: &mut Vec<u8>) {
    out.put_slice(name);
    let Some(bytes) = bytes else { return out.put_slice(&[0, 0, 0, ERASED, 0, 0, 0, 0]) };
    let length = (bytes.len() as u32).to_le_bytes();
    out.put_slice(&length);
    out.put_u32_le(checksum(&[name, &length, bytes]));
    out.put_slice(bytes);
}

/// `None` if it has been erased.
pub fn read(pack: &Handle, offset: u64, name: &[u8; 32]) -> Result<Option<Bytes>> {
    let header = Header::read(pack, offset, name)?;
    if header.is_erased {
        return Ok(None);
    }
    let bytes = pack.read(offset + HEADER_BYTES as u64, header.length as usize)?;
    if checksum(&[name, &header.length.to_le_bytes(), &bytes]) == header.checksum {
        return Ok(Some(bytes.into()));
    }
    // It may have been erased between the two reads.
    Header::read(pack, offset, name)?.is_erased.then_some(None).ok_or_else(|| damaged(pack, offset))
}

/// Overwrites the attachments at these offsets where they lie, and frees their blocks. They are marked
/// first, so that a crash leaves none that seems damaged. Doing it again finishes the work.
pub fn erase(pack: &Handle, doomed: &[(u64, [u8; 32])]) -> Result<()> {
    let mut lengths = Vec::new();
    for (offset, name) in doomed {
        let length = Header::read(pack, *offset, name)?.length;
        pack.write(offset + MARK as u64, &[ERASED | (length >> 24) as u8])?;
        lengths.push(length as usize);
    }
    pack.sync()?;
    let stretches = || doomed.iter().map(|(offset, _)| offset).zip(&lengths);
    for (offset, length) in stretches() {
        // The checksum goes too, since it would confirm a guess.
        let (start, zeros) = (offset + MARK as u64 + 1, vec![0; size_of::<u32>() + length]);
        // To write over a hole would take room, which a full disk lacks.
        if pack.read(start, zeros.len())? != zeros {
            pack.write(start, &zeros)?;
        }
    }
    pack.sync()?;
    stretches()
        .for_each(|(offset, length)| pack.discard(offset + HEADER_BYTES as u64, *length as u64));
    Ok(())
}

struct Header {
    length: u32,
    checksum: u32,
    is_erased: bool,
}

impl Header {
    fn read(pack: &Handle, offset: u64, name: &[u8; 32]) -> Result<Self> {
        let mut bytes = pack.read(offset, HEADER_BYTES)?;
        let is_erased = bytes[MARK] & ERASED == ERASED;
        if is_erased {
            bytes[MARK] &= !ERASED;
        }
        let mut fields = bytes.strip_prefix(name).ok_or_else(|| damaged(pack, offset))?;
        let header = Self { length: fields.get_u32_le(), checksum: fields.get_u32_le(), is_erased };
        let fits = header.length as usize <= MAX_ATTACHED_BYTES;
        fits.then_some(header).ok_or_else(|| damaged(pack, offset))
    }
}

fn damaged(pack: &Handle, offset: u64) -> StoreError {
    pack.damaged(offset, "an attachment fails its checksum")
}
