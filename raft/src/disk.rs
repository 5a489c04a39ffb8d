//! The traits through which the store reaches its files, and their implementation on a real file
//! system.

use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::{fs, io};

use nix::fcntl::{FallocateFlags, fallocate};

/// A tree of files. Paths are relative with `/` between their parts, and the root is `""`.
///
/// A power cut may undo any change to a file that has not been synced, and any change to a name
/// whose folder has not been synced.
pub trait Disk: Send + Sync + 'static {
    /// Keeps other processes out until the result is dropped. Fails with `WouldBlock` if another
    /// process holds the lock.
    fn lock(&self) -> io::Result<Box<dyn Send + Sync>>;
    /// The names in a folder, in any order.
    fn list(&self, folder: &str) -> io::Result<Vec<String>>;
    /// Makes a folder unless it exists.
    fn make_folder(&self, folder: &str) -> io::Result<()>;
    fn sync_folder(&self, folder: &str) -> io::Result<()>;
    fn open(&self, path: &str, access: Access) -> io::Result<Box<dyn File>>;
    /// Renames within a folder, atomically, over any file of the new name.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// A number that no user can guess, to salt a new file's checksums.
    fn salt(&self) -> u64;
    /// The full path, for messages.
    fn locate(&self, path: &str) -> PathBuf;
    /// Frees a little of the space that [`RESERVE`] holds. Returns whether any was left.
    fn draw_on_reserve(&self) -> bool {
        false
    }
}

/// The file that sets disk space aside for the log. The crate's user creates and refills the file.
pub const RESERVE: &str = "reserve";
/// Each step is small, because whatever else fills the disk takes the space that the log does not
/// use.
const RESERVE_STEP_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Read and write a file that exists.
    Write,
    /// Read and write a file that is created, or emptied if it exists.
    Create,
}

pub trait File: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    /// Fills the whole buffer, or fails with `UnexpectedEof`.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    fn truncate(&self, size: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
    /// Frees the blocks of a range of zeros, if the file system can. The range still reads as
    /// zeros.
    fn discard(&self, _offset: u64, _length: u64) {}
}

/// A [`Disk`] that is a folder of the real file system. Only the owner can read the files that it
/// creates.
#[derive(Clone, Debug)]
pub struct LocalDisk {
    root: PathBuf,
}

impl LocalDisk {
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }
}

impl Disk for LocalDisk {
    fn lock(&self) -> io::Result<Box<dyn Send + Sync>> {
        let root = fs::File::open(&self.root)?;
        root.try_lock()?;
        Ok(Box::new(root))
    }

    fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        fs::read_dir(self.locate(folder))?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn make_folder(&self, folder: &str) -> io::Result<()> {
        let path = self.locate(folder);
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
        // The root's own name lies outside the tree, where no caller can sync it.
        fs::File::open(path.join(".."))?.sync_all()
    }

    fn sync_folder(&self, folder: &str) -> io::Result<()> {
        fs::File::open(self.locate(folder))?.sync_all()
    }

    fn open(&self, path: &str, access: Access) -> io::Result<Box<dyn File>> {
        let create = access == Access::Create;
        let mut options = fs::OpenOptions::new();
        options
            .read(true)
            .write(access != Access::Read)
            .create(create)
            .truncate(create)
            .mode(0o600);
        Ok(Box::new(options.open(self.locate(path))?))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.locate(from), self.locate(to))
    }

    fn salt(&self) -> u64 {
        rand::random()
    }

    fn draw_on_reserve(&self) -> bool {
        let draw = |file: Box<dyn File>| {
            let size = file.size()?;
            file.truncate(size.saturating_sub(RESERVE_STEP_BYTES)).map(|()| size > 0)
        };
        self.open(RESERVE, Access::Write).and_then(draw).unwrap_or(false)
    }

    fn locate(&self, path: &str) -> PathBuf {
        if path.is_empty() { self.root.clone() } else { self.root.join(path) }
    }
}

impl File for fs::File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.set_len(size)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    fn discard(&self, offset: u64, length: u64) {
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        if let (Ok(offset), Ok(length)) = (offset.try_into(), length.try_into()) {
            let _ = fallocate(self, mode, offset, length);
        }
    }
}
