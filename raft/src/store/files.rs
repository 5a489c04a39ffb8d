//! The store's files by name, with errors that say which file it was.

use std::io;
use std::path::PathBuf;

use crate::{Access, Disk, File, StoreError};

pub const LOG: &str = "log";
pub const ATTACHMENTS: &str = "attachments";

pub type Result<T> = std::result::Result<T, StoreError>;

pub fn segment_path(folder: &str, number: u64) -> String {
    let separator = if folder.is_empty() { "" } else { "/" };
    format!("{folder}{separator}{number:010}.log")
}

pub fn pack_path(number: u64) -> String {
    format!("{ATTACHMENTS}/{}", pack_name(number))
}

pub fn pack_name(number: u64) -> String {
    format!("{number:010}.pack")
}

/// The highest number that a segment in the folder has.
pub fn last_segment(disk: &dyn Disk, folder: &str) -> Result<Option<u64>> {
    let names = disk.list(folder).map_err(about(disk, folder))?;
    let number =
        |name: &String| name.strip_suffix(".log").filter(|stem| stem.len() == 10)?.parse().ok();
    Ok(names.iter().filter_map(number).max())
}

/// Adds a path to an error of the disk.
pub fn about(disk: &dyn Disk, path: &str) -> impl FnOnce(io::Error) -> StoreError {
    move |cause| match cause.kind() {
        io::ErrorKind::NotFound => StoreError::Missing { file: disk.locate(path) },
        _ => StoreError::Io { file: disk.locate(path), cause },
    }
}

pub fn sync_folder(disk: &dyn Disk, folder: &str) -> Result<()> {
    disk.sync_folder(folder).map_err(about(disk, folder))
}

/// An open file that knows its name.
pub struct NamedFile {
    file: Box<dyn File>,
    pub path: PathBuf,
}

impl NamedFile {
    pub fn open(disk: &dyn Disk, path: &str, access: Access) -> Result<Self> {
        Ok(Self {
            file: disk.open(path, access).map_err(about(disk, path))?,
            path: disk.locate(path),
        })
    }

    /// Creates a file with these contents, and syncs it. The file's name is durable only once its
    /// folder is synced.
    pub fn create(disk: &dyn Disk, path: &str, contents: &[u8]) -> Result<Self> {
        let file = Self::open(disk, path, Access::Create)?;
        file.write(0, contents)?;
        file.sync()?;
        Ok(file)
    }

    pub fn size(&self) -> Result<u64> {
        self.file.size().map_err(|cause| self.failed(cause))
    }

    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>> {
        let mut buffer = vec![0; length];
        match self.file.read(offset, &mut buffer) {
            Ok(()) => Ok(buffer),
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => {
                Err(self.damaged(offset, "it ends too soon"))
            }
            Err(cause) => Err(self.failed(cause)),
        }
    }

    pub fn write(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.file.write(offset, bytes).map_err(|cause| self.failed(cause))
    }

    pub fn sync(&self) -> Result<()> {
        self.file.sync().map_err(|cause| self.failed(cause))
    }

    pub fn discard(&self, offset: u64, length: u64) {
        self.file.discard(offset, length);
    }

    /// Truncates the file to `size` and syncs it, because a killed process may have left data only
    /// in the page cache.
    pub fn settle(&self, size: u64) -> Result<()> {
        self.file.truncate(size).map_err(|cause| self.failed(cause))?;
        self.sync()
    }

    pub fn damaged(&self, offset: u64, cause: &'static str) -> StoreError {
        StoreError::Damaged { file: self.path.clone(), offset, cause }
    }

    fn failed(&self, cause: io::Error) -> StoreError {
        StoreError::Io { file: self.path.clone(), cause }
    }
}

/// The CRC-32 of the parts, one after another.
pub fn checksum(parts: &[&[u8]]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finalize()
}
