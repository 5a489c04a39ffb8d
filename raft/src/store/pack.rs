//! The bytes of a pack file: the attachments of one segment's entries, each checked alone so that
//! it can be erased alone.

use bytes::{Buf, BufMut, Bytes};

use super::files::{Handle, Result, checksum};
use crate::MAX_ATTACHED_BYTES;

const HEADER_BYTES: usize = 40;

pub fn encode(name: &[u8; 32], bytes: &[u8], out: &mut Vec<u8>) {
    let length = (bytes.len() as u32).to_le_bytes();
    out.put_slice(name);
    out.put_slice(&length);
    out.put_u32_le(checksum(&[name, &length, bytes]));
    out.put_slice(bytes);
}

pub fn read(pack: &Handle, offset: u64, name: &[u8; 32]) -> Result<Bytes> {
    let damaged = || pack.damaged(offset, "an attachment fails its checksum");
    let header = pack.read(offset, HEADER_BYTES)?;
    let mut fields = header.strip_prefix(name).ok_or_else(damaged)?;
    let length = fields.get_u32_le();
    if length as usize > MAX_ATTACHED_BYTES {
        return Err(damaged());
    }
    let bytes = pack.read(offset + HEADER_BYTES as u64, length as usize)?;
    if checksum(&[name, &length.to_le_bytes(), &bytes]) != fields.get_u32_le() {
        return Err(damaged());
    }
    Ok(bytes.into())
}
