//! The bytes of a pack file, which holds the attachments of one segment's entries. Each attachment
//! has its own checksum, so that it can be erased alone.

use bytes::{Buf, BufMut, Bytes};

use super::files::{NamedFile, Result, checksum};
use crate::{MAX_ATTACHED_BYTES, StoreError};

const HEADER_BYTES: usize = 40;
/// The offset in the header of the length's highest byte, which is 0 or 1 until `ERASED` is set in
/// it. One byte is written atomically, and a few flipped bits cannot pass for `ERASED`.
const MARK: usize = 35;
const ERASED: u8 = 0xfe;

/// Appends an attachment to `out`. With `None`, only the name is written, and is marked as erased.
pub fn encode(name: &[u8; 32], bytes: Option<&[u8]>, out: &mut Vec<u8>) {
    out.put_slice(name);
    let Some(bytes) = bytes else { return out.put_slice(&[0, 0, 0, ERASED, 0, 0, 0, 0]) };
    let length = (bytes.len() as u32).to_le_bytes();
    out.put_slice(&length);
    out.put_u32_le(checksum(&[name, &length, bytes]));
    out.put_slice(bytes);
}

/// Reads an attachment, or returns `None` if it has been erased.
pub fn read(pack: &NamedFile, offset: u64, name: &[u8; 32]) -> Result<Option<Bytes>> {
    let header = Header::read(pack, offset, name)?;
    if header.is_erased {
        return Ok(None);
    }
    let bytes = pack.read(offset + HEADER_BYTES as u64, header.length as usize)?;
    if checksum(&[name, &header.length.to_le_bytes(), &bytes]) == header.checksum {
        return Ok(Some(bytes.into()));
    }
    // The attachment may have been erased between the two reads.
    Header::read(pack, offset, name)?.is_erased.then_some(None).ok_or_else(|| damaged(pack, offset))
}

/// Overwrites the attachments at these offsets with zeros, and frees their blocks. All are marked
/// as erased first, so that none seems damaged after a crash. A second call finishes an interrupted
/// erasure.
pub fn erase(pack: &NamedFile, to_erase: &[(u64, [u8; 32])]) -> Result<()> {
    let mut lengths = Vec::new();
    for (offset, name) in to_erase {
        let length = Header::read(pack, *offset, name)?.length;
        pack.write(offset + MARK as u64, &[ERASED | (length >> 24) as u8])?;
        lengths.push(length as usize);
    }
    pack.sync()?;
    let stretches = || to_erase.iter().map(|(offset, _)| offset).zip(&lengths);
    for (offset, length) in stretches() {
        // The checksum goes too, since it would confirm a guess.
        let start = offset + MARK as u64 + 1;
        let zeros = vec![0; size_of::<u32>() + length];
        // Writing over a hole would allocate blocks, which fails on a full disk.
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
    fn read(pack: &NamedFile, offset: u64, name: &[u8; 32]) -> Result<Self> {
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

fn damaged(pack: &NamedFile, offset: u64) -> StoreError {
    pack.damaged(offset, "an attachment fails its checksum")
}
