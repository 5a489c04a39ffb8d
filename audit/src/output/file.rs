//! Opens a job's output file for reading, whatever the job's owner has put at its path.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use muster_commands::host::users::current_uid;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutputFile {
    pub path: PathBuf,
    /// The node on which the file was opened, or empty if that is not known.
    pub node: String,
    /// The uid of the job's owner.
    pub owner: u32,
}

impl OutputFile {
    /// Whether the path names a device or a descriptor, such as `/dev/null` or `/dev/stdout`. On
    /// this host those are not what the job wrote to.
    pub fn is_device(&self) -> bool {
        let is_in = |folder| self.path.starts_with(folder);
        is_in("/proc") || is_in("/dev") && !is_in("/dev/shm")
    }

    pub fn is_callers(&self) -> bool {
        self.owner == current_uid()
    }

    /// Opens only a regular file, since a FIFO or a device may block. A job may name any path, so
    /// for another user's job the file must be that user's.
    pub fn open(&self) -> io::Result<(File, Metadata)> {
        let check = |found: Metadata| match found.is_file() && !self.is_device() {
            false => Err(io::Error::other("it is not a regular file")),
            true if self.is_callers() || found.uid() == self.owner => Ok(found),
            true => Err(io::Error::other("it does not belong to the job's owner")),
        };
        check(self.path.metadata()?)?;
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = File::options().read(true).custom_flags(flags).open(&self.path)?;
        let metadata = check(file.metadata()?)?;
        Ok((file, metadata))
    }

    /// Completes "this host cannot read".
    pub fn explain(&self, error: &io::Error) -> String {
        let path = self.path.display();
        match error.kind() {
            io::ErrorKind::NotFound if self.node.is_empty() => format!("{path}: no such file"),
            io::ErrorKind::NotFound => {
                format!("{path}: no such file; it was moved, or only {} has it", self.node)
            }
            _ => format!("{path}: {error}"),
        }
    }
}

pub fn modified_ms(metadata: &Metadata) -> i64 {
    metadata.mtime().saturating_mul(1000).saturating_add(metadata.mtime_nsec() / 1_000_000)
}
