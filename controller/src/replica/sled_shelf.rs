//! The real shelf: a sled database and checkpoint files, in a folder that may be deleted while no controller runs.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::shelf::{Row, Shelf, Slot, Visit};
use super::slots::{Slots, unless_missing};

const CACHE_BYTES: u64 = 16 << 20;
const RELEASE_LIMIT: Duration = Duration::from_secs(10);

pub struct SledShelf {
    slots: Slots,
    /// `None` from a failed write until the database is opened again: sled keeps failing until then.
    database: RwLock<Option<sled::Db>>,
}

impl SledShelf {
    /// Opens the shelf and hands it to `inspect`. sled may panic on damaged files, so a marker stands
    /// until `inspect` returns, and a start that finds the marker begins with an empty folder.
    pub fn open<T>(folder: &Path, inspect: impl FnOnce(Self) -> T) -> io::Result<T> {
        let marker = folder.join("opening");
        if marker.exists() {
            fs::remove_dir_all(folder)?;
        }
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        File::create(&marker)?;
        let inspected =
            inspect(Self { slots: Slots(folder.to_owned()), database: RwLock::new(None) });
        fs::remove_file(marker)?;
        Ok(inspected)
    }

    fn index(&self) -> PathBuf {
        self.slots.0.join("index")
    }

    fn with<T>(&self, act: impl FnOnce(&sled::Db) -> io::Result<T>) -> io::Result<T> {
        if let Some(database) = &*self.database.read().unwrap_or_else(PoisonError::into_inner) {
            return act(database);
        }
        let mut closed = self.database.write().unwrap_or_else(PoisonError::into_inner);
        let database = closed.take().map_or_else(|| open_index(&self.index()), Ok)?;
        act(closed.insert(database))
    }

    fn close(&self) {
        *self.database.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

/// Clears up after a write or an opening that failed, as sled does not.
fn open_index(index: &Path) -> io::Result<sled::Db> {
    await_release(&index.join("db"));
    // sled would take a snapshot that it did not finish for its newest, and call the index corrupt.
    for entry in fs::read_dir(index).into_iter().flatten() {
        let path = entry?.path();
        if path.extension().is_some_and(|it| it == "generating") {
            fs::remove_file(path)?;
        }
    }
    Ok(sled::Config::new().path(index).cache_capacity(CACHE_BYTES).flush_every_ms(None).open()?)
}

/// sled's threads keep its file locked for a moment after the database is dropped.
fn await_release(file: &Path) {
    let is_locked =
        || File::open(file).is_ok_and(|it| matches!(it.try_lock(), Err(TryLockError::WouldBlock)));
    let deadline = Instant::now() + RELEASE_LIMIT;
    while is_locked() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
}

impl Shelf for SledShelf {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.with(|database| Ok(database.get(key)?.map(|value| value.to_vec())))
    }

    fn scan(&self, from: &[u8], visit: Visit) -> io::Result<()> {
        self.with(|database| {
            for row in database.range(from..) {
                let (key, value) = row?;
                if visit(&key, &value)?.is_break() {
                    break;
                }
            }
            Ok(())
        })
    }

    fn write(&self, rows: Vec<Row>) -> io::Result<()> {
        let mut batch = sled::Batch::default();
        rows.into_iter().for_each(|(key, value)| batch.insert(key, value));
        let written = self.with(|database| {
            Ok(database.apply_batch(batch).and_then(|()| database.flush().map(drop))?)
        });
        written.inspect_err(|_| self.close())
    }

    fn clear(&self) -> io::Result<()> {
        self.close();
        unless_missing(fs::remove_dir_all(self.index()))?;
        self.slots.drop_landmarks()
    }

    fn push_checkpoint(&self, bytes: &[u8]) -> io::Result<()> {
        self.slots.push(bytes)
    }

    fn put_landmark(&self, index: u64, bytes: &[u8]) -> io::Result<()> {
        self.slots.put_landmark(index, bytes)
    }

    fn checkpoint(&self, slot: Slot) -> io::Result<Vec<u8>> {
        self.slots.read(slot)
    }
}
