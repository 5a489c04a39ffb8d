//! A controller's history store: a sled database and checkpoint files, in a folder that may be
//! deleted while no controller runs.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};
use std::time::{Duration, Instant};
use std::{io, thread};

use super::checkpoint_files::{CheckpointFiles, unless_missing};
use super::{CheckpointSlot, HistoryStore, RowVisitor, StoreRow};

const CACHE_BYTES: u64 = 16 << 20;
const RELEASE_LIMIT: Duration = Duration::from_secs(10);

pub struct SledHistoryStore {
    checkpoints: CheckpointFiles,
    /// This is `None` until first use and after a failed write, since sled keeps failing until it
    /// is opened again.
    database: RwLock<Option<sled::Db>>,
}

impl SledHistoryStore {
    /// Opens the store and hands it to `inspect`. sled may panic on damaged files, so a marker file
    /// exists until `inspect` returns, and a start that finds the marker begins with an empty
    /// folder.
    pub fn open<T>(folder: &Path, inspect: impl FnOnce(Self) -> T) -> io::Result<T> {
        let marker = folder.join("opening");
        if marker.exists() {
            fs::remove_dir_all(folder)?;
        }
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        File::create(&marker)?;
        let inspected = inspect(Self {
            checkpoints: CheckpointFiles(folder.to_owned()),
            database: RwLock::new(None),
        });
        fs::remove_file(marker)?;
        Ok(inspected)
    }

    fn index(&self) -> PathBuf {
        self.checkpoints.0.join("index")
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

/// Opens the database. It first cleans up after a failed write or opening, which sled does not do.
fn open_index(index: &Path) -> io::Result<sled::Db> {
    await_release(&index.join("db"));
    // sled would take an unfinished snapshot for its newest, and report the index as corrupt.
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
    let is_locked = || {
        File::open(file).is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
    };
    let deadline = Instant::now() + RELEASE_LIMIT;
    while is_locked() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
}

impl HistoryStore for SledHistoryStore {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.with(|database| Ok(database.get(key)?.map(|value| value.to_vec())))
    }

    fn scan(&self, from: &[u8], visit: RowVisitor) -> io::Result<()> {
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

    fn write(&self, rows: Vec<StoreRow>) -> io::Result<()> {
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
        self.checkpoints.drop_landmarks()
    }

    fn push_checkpoint(&self, bytes: &[u8]) -> io::Result<()> {
        self.checkpoints.push(bytes)
    }

    fn put_landmark(&self, index: u64, bytes: &[u8]) -> io::Result<()> {
        self.checkpoints.put_landmark(index, bytes)
    }

    fn checkpoint(&self, slot: CheckpointSlot) -> io::Result<Vec<u8>> {
        self.checkpoints.read(slot)
    }
}
