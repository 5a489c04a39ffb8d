//! The spool's `lease` file, which the agent writes and supervisors read, and each job's `frozen` file.

use std::fs::{File, OpenOptions, TryLockError};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use bytes::Bytes;
use prost::Message;
use tracing::warn;

use super::UnitFolder;
use crate::node::lease::Lease;

const FILE_NAME: &str = "lease";
/// The file in a job's folder that holds the milliseconds for which the job has been frozen, as of
/// its last thaw.
const FROZEN_NAME: &str = "frozen";
/// The lease file is allocated at the start and overwritten in place, so that a full disk cannot
/// fail a renewal.
const FILE_BYTES: usize = 64 << 10;
/// The header holds a length and a checksum.
const HEADER_BYTES: usize = 8;

#[derive(Clone, PartialEq, Message)]
pub struct LeaseRecord {
    /// The lease is valid only in this incarnation, because uptimes of different boots cannot be
    /// compared.
    #[prost(bytes = "bytes", tag = "1")]
    pub incarnation: Bytes,
    #[prost(message, required, tag = "2")]
    pub lease: Lease,
}

/// Returns `None` if there is no lease, or if the agent is in the middle of writing it.
pub fn read(spool: &Path) -> Option<Lease> {
    Some(read_record(&File::open(spool.join(FILE_NAME)).ok()?)?.lease)
}

/// Whether the spool is held by an agent of a release that has no leases.
pub fn has_agent_without_leases(spool: &Path) -> bool {
    let is_locked = |name| {
        File::open(spool.join(name))
            .is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    };
    is_locked("lock") && !is_locked(FILE_NAME)
}

pub fn frozen_for(job: &UnitFolder) -> Option<Duration> {
    fs::read_to_string(job.0.join(FROZEN_NAME)).ok()?.parse().ok().map(Duration::from_millis)
}

pub fn keep_frozen_for(job: &UnitFolder, frozen: Duration) -> io::Result<()> {
    fs::write(job.0.join(FROZEN_NAME), frozen.as_millis().to_string())
}

/// Opens and locks the lease file. The lock tells supervisors that the running agent renews leases.
pub fn lock(spool: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    let file = options.read(true).write(true).create(true).truncate(false).mode(0o600);
    let file = file.open(spool.join(FILE_NAME))?;
    file.lock()?;
    let taken = file.metadata()?.len();
    // On a full disk the agent must still start, to report how its jobs ended.
    if let Err(error) =
        file.write_all_at(&vec![0; FILE_BYTES.saturating_sub(taken as usize)], taken)
    {
        warn!("cannot set room aside for the lease: {error}");
        file.set_len(taken)?;
    }
    Ok(file)
}

pub fn read_record(file: &File) -> Option<LeaseRecord> {
    let mut header = [0; HEADER_BYTES];
    file.read_exact_at(&mut header, 0).ok()?;
    let (length, checksum) = header.split_first_chunk()?;
    let length = u64::from(u32::from_le_bytes(*length)).min(file.metadata().ok()?.len());
    let mut message = vec![0; length as usize];
    file.read_exact_at(&mut message, HEADER_BYTES as u64).ok()?;
    let is_whole = length > 0 && crc32fast::hash(&message).to_le_bytes() == checksum;
    LeaseRecord::decode(&message[..]).ok().filter(|_| is_whole)
}

pub fn write_record(file: &File, record: &LeaseRecord) -> io::Result<()> {
    let message = record.encode_to_vec();
    let length = message.len() as u32;
    let checksum = crc32fast::hash(&message);
    file.write_all_at(&[&length.to_le_bytes()[..], &checksum.to_le_bytes(), &message].concat(), 0)
}
