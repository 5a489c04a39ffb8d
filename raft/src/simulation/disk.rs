//! A disk in memory that guarantees no more than a real disk does, and fails on request.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::spend;
use crate::{Access, Disk, File, lock};

/// The unit in which a power cut keeps or loses a write. It is smaller than on any real disk, so
/// that short frames tear too.
const SECTOR_BYTES: usize = 64;

/// Clones share the same disk.
#[derive(Clone)]
pub struct MemoryDisk(Arc<Mutex<Device>>);

struct Device {
    rng: SmallRng,
    contents: Vec<Contents>,
    names: Names,
    durable_names: Names,
    unsynced_links: Vec<Link>,
    full: bool,
    write_time: Duration,
    /// How many more changes succeed.
    changes_left: Option<u64>,
}

type Names = BTreeMap<String, Inode>;

#[derive(Clone, Copy)]
enum Inode {
    Folder,
    File(usize),
}

/// A new name, made by creating or by renaming.
struct Link {
    from: Option<String>,
    to: String,
    node: Inode,
}

impl Link {
    fn apply(&self, names: &mut Names) {
        if let Some(from) = &self.from {
            names.remove(from);
        }
        names.insert(self.to.clone(), self.node);
    }
}

#[derive(Default)]
struct Contents {
    cached: Vec<u8>,
    durable: Vec<u8>,
    /// `cached` and `durable` are equal below this offset.
    clean: usize,
}

impl Contents {
    fn sync(&mut self) {
        self.durable.truncate(self.clean);
        self.durable.extend(&self.cached[self.clean..]);
        self.clean = self.cached.len();
    }

    fn truncate(&mut self, size: usize) {
        self.cached.resize(size, 0);
        self.clean = self.clean.min(size);
    }

    /// After a power cut, the size is anything from the old size to the new, and each sector is
    /// either old or new.
    fn crash(&mut self, rng: &mut SmallRng) {
        let old = self.durable.len();
        let new = self.cached.len();
        let size =
            [old, new, new, rng.random_range(old.min(new)..=old.max(new))][rng.random_range(0..4)];
        let share_kept = [0.0, 0.5, 0.9, 1.0][rng.random_range(0..4)];
        self.durable.resize(size, 0);
        for start in (self.clean - self.clean % SECTOR_BYTES..size.min(new)).step_by(SECTOR_BYTES) {
            if rng.random_bool(share_kept) {
                let sector = start..(start + SECTOR_BYTES).min(size).min(new);
                self.durable[sector.clone()].copy_from_slice(&self.cached[sector]);
            }
        }
        self.cached = self.durable.clone();
        self.clean = size;
    }
}

fn folder_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

impl Device {
    fn has_folder(&self, folder: &str) -> bool {
        folder.is_empty() || matches!(self.names.get(folder), Some(Inode::Folder))
    }

    fn file(&self, path: &str) -> io::Result<usize> {
        match self.names.get(path) {
            Some(&Inode::File(number)) => Ok(number),
            _ => Err(ErrorKind::NotFound.into()),
        }
    }

    fn create(&mut self, path: &str, node: Inode) -> io::Result<()> {
        if !self.has_folder(folder_of(path)) {
            return Err(ErrorKind::NotFound.into());
        }
        if self.full {
            return Err(ErrorKind::StorageFull.into());
        }
        self.link(Link { from: None, to: path.into(), node });
        Ok(())
    }

    fn link(&mut self, link: Link) {
        link.apply(&mut self.names);
        self.unsynced_links.push(link);
    }
}

impl MemoryDisk {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Device {
            rng: SmallRng::seed_from_u64(seed),
            contents: Vec::new(),
            names: Names::new(),
            durable_names: Names::new(),
            unsynced_links: Vec::new(),
            full: false,
            write_time: Duration::ZERO,
            changes_left: None,
        })))
    }

    /// Simulates a power cut. Any part of what was not synced may be lost, new files and renames
    /// included.
    pub fn crash(&self) {
        let device = &mut *lock(&self.0);
        device.contents.iter_mut().for_each(|contents| contents.crash(&mut device.rng));
        for link in device.unsynced_links.drain(..).filter(|_| device.rng.random()) {
            link.apply(&mut device.durable_names);
        }
        let kept = device.durable_names.clone();
        device
            .durable_names
            .retain(|path, _| folder_of(path).is_empty() || kept.contains_key(folder_of(path)));
        device.names = device.durable_names.clone();
        device.changes_left = None;
    }

    /// Lets this many more changes and syncs succeed, and fails the rest with an I/O error. `None`
    /// or a crash ends the failures.
    pub fn fail_after(&self, changes: Option<u64>) {
        lock(&self.0).changes_left = changes;
    }

    /// While the disk is full no file can be made, and a write past the end of one stops short.
    pub fn set_full(&self, full: bool) {
        lock(&self.0).full = full;
    }

    /// Makes each write take this much simulated time.
    pub fn set_slow(&self, write_time: Duration) {
        lock(&self.0).write_time = write_time;
    }

    /// Flips one synced bit in a file whose path starts with `prefix`. Returns the path and the
    /// byte's offset.
    pub fn flip_bit(&self, prefix: &str) -> Option<(String, u64)> {
        let paths = self.files();
        let device = &mut *lock(&self.0);
        let files = paths.into_iter().filter(|path| path.starts_with(prefix));
        let mut files: Vec<_> =
            files.filter_map(|path| Some((device.file(&path).ok()?, path))).collect();
        files.retain(|&(number, _)| device.contents[number].clean > 0);
        if files.is_empty() {
            return None;
        }
        let (number, path) = files.swap_remove(device.rng.random_range(0..files.len()));
        let contents = &mut device.contents[number];
        let offset = device.rng.random_range(0..contents.clean);
        let bit = 1 << device.rng.random_range(0..8);
        contents.cached[offset] ^= bit;
        contents.durable[offset] ^= bit;
        Some((path, offset as u64))
    }

    /// Loses every file and folder whose path starts with `prefix`.
    pub fn lose(&self, prefix: &str) {
        let mut device = lock(&self.0);
        device.names.retain(|path, _| !path.starts_with(prefix));
        device.durable_names.retain(|path, _| !path.starts_with(prefix));
        device.unsynced_links.retain(|link| !link.to.starts_with(prefix));
    }

    /// Loses everything.
    pub fn wipe(&self) {
        self.lose("");
    }

    /// The paths of all files, in order.
    pub fn files(&self) -> Vec<String> {
        let device = lock(&self.0);
        device.names.keys().filter(|path| device.file(path).is_ok()).cloned().collect()
    }

    /// Locks the device for an operation that counts against [`fail_after`](Self::fail_after).
    fn change(&self) -> io::Result<MutexGuard<'_, Device>> {
        let mut device = lock(&self.0);
        if let Some(changes_left) = &mut device.changes_left {
            *changes_left = changes_left
                .checked_sub(1)
                .ok_or_else(|| io::Error::other("the disk has failed"))?;
        }
        Ok(device)
    }
}

impl Disk for MemoryDisk {
    fn lock(&self) -> io::Result<Box<dyn Send + Sync>> {
        Ok(Box::new(()))
    }

    fn list(&self, folder: &str) -> io::Result<Vec<String>> {
        let device = lock(&self.0);
        if !device.has_folder(folder) {
            return Err(ErrorKind::NotFound.into());
        }
        let paths = device.names.keys().filter(|path| folder_of(path) == folder);
        Ok(paths.map(|path| path[folder.len()..].trim_start_matches('/').to_owned()).collect())
    }

    fn make_folder(&self, folder: &str) -> io::Result<()> {
        let mut device = self.change()?;
        if device.has_folder(folder) { Ok(()) } else { device.create(folder, Inode::Folder) }
    }

    fn sync_folder(&self, folder: &str) -> io::Result<()> {
        let device = &mut *self.change()?;
        for link in device.unsynced_links.extract_if(.., |link| folder_of(&link.to) == folder) {
            link.apply(&mut device.durable_names);
        }
        Ok(())
    }

    fn open(&self, path: &str, access: Access) -> io::Result<Box<dyn File>> {
        if access == Access::Create {
            let mut device = self.change()?;
            if let Ok(number) = device.file(path) {
                device.contents[number].truncate(0);
            } else {
                let number = device.contents.len();
                device.create(path, Inode::File(number))?;
                device.contents.push(Contents::default());
            }
        }
        Ok(Box::new(MemoryFile { disk: self.clone(), number: lock(&self.0).file(path)? }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut device = self.change()?;
        let node = Inode::File(device.file(from)?);
        device.link(Link { from: Some(from.into()), to: to.into(), node });
        Ok(())
    }

    fn salt(&self) -> u64 {
        lock(&self.0).rng.random()
    }

    fn locate(&self, path: &str) -> PathBuf {
        PathBuf::from(if path.is_empty() { "." } else { path })
    }
}

struct MemoryFile {
    disk: MemoryDisk,
    number: usize,
}

impl File for MemoryFile {
    fn size(&self) -> io::Result<u64> {
        Ok(lock(&self.disk.0).contents[self.number].cached.len() as u64)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let device = lock(&self.disk.0);
        let rest = device.contents[self.number].cached.get(offset as usize..).unwrap_or_default();
        buffer.copy_from_slice(rest.get(..buffer.len()).ok_or(ErrorKind::UnexpectedEof)?);
        Ok(())
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let device = &mut *self.disk.change()?;
        spend(device.write_time);
        let contents = &mut device.contents[self.number];
        let start = offset as usize;
        // A full disk still has what is left of the file's last sector.
        let room = contents.cached.len().next_multiple_of(SECTOR_BYTES).saturating_sub(start);
        let taken = if device.full { bytes.len().min(room) } else { bytes.len() };
        contents.cached.resize(contents.cached.len().max(start + taken), 0);
        contents.cached[start..start + taken].copy_from_slice(&bytes[..taken]);
        contents.clean = contents.clean.min(start);
        if taken < bytes.len() { Err(ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    fn truncate(&self, size: u64) -> io::Result<()> {
        self.disk.change()?.contents[self.number].truncate(size as usize);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.disk.change()?.contents[self.number].sync();
        Ok(())
    }
}
