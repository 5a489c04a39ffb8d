//! A manifest holds all that a start would learn from reading one sealed segment. It is derived
//! data: one that is missing, damaged or of another version only costs that reading.

use bytes::Buf;
use serde::{Deserialize, Serialize};

use super::files::{self, NamedFile, Result, checksum};
use super::scan::ChainEnd;
use super::state::SegmentSummary;
use crate::{Access, Disk};

const FOLDER: &str = "manifests";
/// It is part of the checksum, and must change whenever a type in [`Manifest`] does.
const VERSION: &[u8] = b"1";
/// A usual manifest has 10 KiB.
const MAX_BYTES: usize = 64 << 20;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    /// The salt and the size of the segment's file.
    pub salt: [u8; 8],
    pub size: u64,
    pub pack_length: u64,
    pub chain: ChainEnd,
    pub summary: SegmentSummary,
}

fn path(number: u64) -> String {
    format!("{FOLDER}/{number:010}")
}

fn settings() -> impl bincode::config::Config {
    bincode::config::standard().with_limit::<MAX_BYTES>()
}

fn read(disk: &dyn Disk, number: u64) -> Result<Vec<u8>> {
    let file = NamedFile::open(disk, &path(number), Access::Read)?;
    file.read(0, MAX_BYTES.min(file.size()? as usize))
}

impl Manifest {
    pub fn load(disk: &dyn Disk, number: u64) -> Option<Self> {
        let bytes = read(disk, number).ok()?;
        let (mut stored, body) = bytes.split_at_checked(size_of::<u32>())?;
        let body = Some(body).filter(|body| checksum(&[VERSION, body]) == stored.get_u32_le())?;
        Some(bincode::serde::decode_from_slice(body, settings()).ok()?.0)
    }

    /// Writes the manifest, unless the file already has it.
    pub fn save(&self, disk: &dyn Disk, number: u64) -> Result<()> {
        let body = bincode::serde::encode_to_vec(self, settings()).expect("plain data encodes");
        let bytes = [&checksum(&[VERSION, &body]).to_le_bytes()[..], &body].concat();
        if read(disk, number).is_ok_and(|saved| saved == bytes) {
            return Ok(());
        }
        disk.make_folder(FOLDER).map_err(files::about(disk, FOLDER))?;
        NamedFile::create(disk, &path(number), &bytes)?;
        files::sync_folder(disk, FOLDER)
    }

    /// Empties a segment's manifest, so that the next start reads that segment and all later ones.
    pub fn discard(disk: &dyn Disk, number: u64) -> Result<()> {
        NamedFile::open(disk, &path(number), Access::Write)?.settle(0)
    }
}
