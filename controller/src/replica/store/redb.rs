//! The history store on disk: a redb database and checkpoint files, in a folder that may be deleted
//! while no process has it open.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{PoisonError, RwLock};

use redb::{
    Database, ReadOnlyTable, ReadableDatabase, ReadableTable, ReadableTableMetadata, Table,
    TableDefinition, TableError,
};
use tracing::warn;

use super::checkpoint_files::{CheckpointFiles, unless_missing};
use super::{CheckpointSlot, HistoryStore, RowVisitor, StoreRow};

type Bytes = &'static [u8];

const ROWS: TableDefinition<Bytes, Bytes> = TableDefinition::new("rows");
const CACHE_BYTES: usize = 16 << 20;
/// A start checks every page of an index up to this size, which takes about half a second.
const CHECKED_AT_START_BYTES: u64 = 128 << 20;
/// This file exists while the index is not known to be sound. A start that finds it checks every page.
const UNCHECKED: &str = "unchecked";
/// This file in the index's folder says that a row was damaged, which a check of the pages may miss.
const DAMAGED: &str = "damaged";

pub struct RedbHistoryStore {
    checkpoints: CheckpointFiles,
    /// This is `None` until first use and after a failed write, since redb keeps failing until it
    /// is opened again.
    database: RwLock<Option<Database>>,
    /// Set while a thread waits to close the database.
    is_closing: AtomicBool,
    _lock: File,
}

impl RedbHistoryStore {
    /// Opens the store, at once whatever its size. If another process has the folder, this calls
    /// `is_taken` and waits.
    pub fn open(folder: &Path, is_taken: impl FnOnce()) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let _lock = File::open(folder)?;
        if _lock.try_lock().is_err() {
            is_taken();
            _lock.lock()?;
        }
        let checkpoints = CheckpointFiles(folder.to_owned());
        Ok(Self { checkpoints, database: RwLock::new(None), is_closing: false.into(), _lock })
    }

    /// Opens the store, empties it unless every page has the right checksum, and hands it to
    /// `inspect`. A large index is left to [`check_rows`](Self::check_rows).
    ///
    /// A damaged file may cause a panic, so a marker file exists until `inspect` returns, and a start
    /// that finds the marker begins with an empty folder.
    pub fn open_checked<T>(folder: &Path, inspect: impl FnOnce(Self) -> T) -> io::Result<T> {
        let marker = folder.join("opening");
        if marker.exists() {
            fs::remove_dir_all(folder)?;
        }
        let store = Self::open(folder, || warn!("waiting for another process to leave the index"))?;
        File::create(&marker)?;
        if store.index().join(DAMAGED).exists() {
            warn!("rebuilding the history index, which had a damaged row");
            store.clear()?;
        }
        let is_large = store.file().metadata().is_ok_and(|it| it.len() > CHECKED_AT_START_BYTES);
        let is_deferred = is_large && !store.unchecked().exists();
        let checked =
            store.open_database().and_then(|mut it| Ok(is_deferred || it.check_integrity()?));
        if let Err(cause) = checked {
            warn!("rebuilding the history index: {cause}");
            store.clear()?;
        }
        match is_deferred {
            true => drop(File::create(store.unchecked())?),
            false => unless_missing(fs::remove_file(store.unchecked()))?,
        }
        let inspected = inspect(store);
        fs::remove_file(marker)?;
        Ok(inspected)
    }

    /// Reads every row, if the start did not check the index. This may take a minute, and the store
    /// serves meanwhile. After a failure or a panic, the next start checks every page.
    pub fn check_rows(&self) -> io::Result<()> {
        if !self.unchecked().exists() {
            return Ok(());
        }
        self.with(|database| {
            let Some(rows) = rows(database)? else { return Ok(()) };
            let mut count = 0;
            for row in rows.iter()? {
                let (key, value) = row?;
                self.verified(key.value(), value.value())?;
                // Only a search goes by the keys in branch pages.
                count += u64::from(rows.get(key.value())?.is_some());
                if self.is_closing.load(Relaxed) {
                    return Err(redb::Error::PreviousIo);
                }
            }
            if count == rows.len()? { Ok(()) } else { Err(self.damaged().into()) }
        })?;
        unless_missing(fs::remove_file(self.unchecked()))
    }

    /// Returns a stored value without its checksum.
    fn verified<'a>(&self, key: &[u8], stored: &'a [u8]) -> io::Result<&'a [u8]> {
        let sound = stored.split_last_chunk().filter(|(value, sum)| **sum == checksum(key, value));
        sound.map(|(value, _)| value).ok_or_else(|| self.damaged())
    }

    fn damaged(&self) -> io::Error {
        let _ = File::create(self.index().join(DAMAGED));
        io::Error::new(io::ErrorKind::InvalidData, "the history index is damaged")
    }

    fn unchecked(&self) -> PathBuf {
        self.checkpoints.0.join(UNCHECKED)
    }

    fn file(&self) -> PathBuf {
        self.index().join("rows")
    }

    fn index(&self) -> PathBuf {
        self.checkpoints.0.join("index")
    }

    fn open_database(&self) -> Result<Database, redb::Error> {
        fs::create_dir_all(self.index())?;
        Ok(Database::builder().set_cache_size(CACHE_BYTES).create(self.file())?)
    }

    fn with<T>(&self, act: impl FnOnce(&Database) -> Result<T, redb::Error>) -> io::Result<T> {
        if let Some(database) = &*self.database.read().unwrap_or_else(PoisonError::into_inner) {
            return act(database).map_err(to_io_error);
        }
        let mut closed = self.database.write().unwrap_or_else(PoisonError::into_inner);
        let database = closed.take().map_or_else(|| self.open_database(), Ok);
        database.and_then(|database| act(closed.insert(database))).map_err(to_io_error)
    }

    fn close(&self) {
        self.is_closing.store(true, Relaxed);
        *self.database.write().unwrap_or_else(PoisonError::into_inner) = None;
        self.is_closing.store(false, Relaxed);
    }
}

/// redb checks no page that it reads, so each value ends with this.
fn checksum(key: &[u8], value: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(value);
    hasher.finalize().to_le_bytes()
}

/// Keeps the kind of an I/O error, by which a full disk is known.
fn to_io_error(error: redb::Error) -> io::Error {
    match error {
        redb::Error::Io(error) => error,
        // Another thread's write has failed, and the database is about to be opened again. That thread
        // has the cause, and stops the controller if it must.
        redb::Error::PreviousIo => io::Error::new(io::ErrorKind::StorageFull, error),
        other => io::Error::other(other),
    }
}

fn rows(database: &Database) -> Result<Option<ReadOnlyTable<Bytes, Bytes>>, redb::Error> {
    match database.begin_read()?.open_table(ROWS) {
        Err(TableError::TableDoesNotExist(_)) => Ok(None),
        table => Ok(Some(table?)),
    }
}

impl HistoryStore for RedbHistoryStore {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        self.with(|database| {
            let Some(rows) = rows(database)? else { return Ok(None) };
            let Some(stored) = rows.get(key)? else { return Ok(None) };
            Ok(Some(self.verified(key, stored.value())?.to_vec()))
        })
    }

    fn scan(&self, from: &[u8], visit: RowVisitor) -> io::Result<()> {
        self.with(|database| {
            let Some(rows) = rows(database)? else { return Ok(()) };
            for row in rows.range(from..)? {
                let (key, value) = row?;
                if visit(key.value(), self.verified(key.value(), value.value())?)?.is_break() {
                    break;
                }
            }
            Ok(())
        })
    }

    fn write(&self, rows: Vec<StoreRow>, last: &dyn Fn(u64) -> StoreRow) -> io::Result<()> {
        let written = self.with(|database| {
            let mut transaction = database.begin_write()?;
            // A process exits with the file open. Without quick repair, the next one would walk the
            // whole file.
            transaction.set_quick_repair(true);
            let mut table = transaction.open_table(ROWS)?;
            let insert = |table: &mut Table<Bytes, Bytes>, (key, mut value): StoreRow| {
                value.extend(checksum(&key, &value));
                table.insert(&key[..], &value[..]).map(drop)
            };
            rows.into_iter().try_for_each(|row| insert(&mut table, row))?;
            let last = last(table.len()?);
            insert(&mut table, last)?;
            drop(table);
            Ok(transaction.commit()?)
        });
        written.inspect_err(|_| self.close())
    }

    fn row_count(&self) -> io::Result<u64> {
        self.with(|database| rows(database)?.map_or(Ok(0), |rows| Ok(rows.len()?)))
    }

    fn clear(&self) -> io::Result<()> {
        let mut database = self.database.write().unwrap_or_else(PoisonError::into_inner);
        *database = None;
        unless_missing(fs::remove_dir_all(self.index()))?;
        self.checkpoints.drop_landmarks()
    }

    fn push_checkpoint(&self, bytes: &[u8]) -> io::Result<()> {
        self.checkpoints.push(bytes)
    }

    fn put_landmark(&self, index: u64, bytes: &[u8]) -> io::Result<()> {
        self.checkpoints.put_landmark(index, bytes)
    }

    fn drop_landmarks(&self) -> io::Result<()> {
        self.checkpoints.drop_landmarks()
    }

    fn checkpoint(&self, slot: CheckpointSlot) -> io::Result<Vec<u8>> {
        self.checkpoints.read(slot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(folder: &Path) -> RedbHistoryStore {
        RedbHistoryStore::open_checked(folder, |store| store).unwrap()
    }

    fn store_with_one_row() -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        open(folder.path()).write(Vec::new(), &|_| (b"first key".into(), b"value".into())).unwrap();
        assert_eq!(open(folder.path()).get(b"first key").unwrap().unwrap(), b"value");
        folder
    }

    fn change_the_key(folder: &Path) {
        let file = folder.join("index/rows");
        let mut bytes = fs::read(&file).unwrap();
        let at = bytes.windows(9).position(|it| it == b"first key").unwrap();
        bytes[at] = b'w';
        fs::write(file, bytes).unwrap();
    }

    #[test]
    fn a_store_with_a_changed_key_is_emptied_and_a_sound_one_is_kept() {
        let folder = store_with_one_row();
        change_the_key(folder.path());
        let store = open(folder.path());
        assert_eq!([b"first key", b"wirst key"].map(|key| store.get(key).unwrap()), [None, None]);
    }

    #[test]
    fn a_wrong_row_in_a_sound_page_empties_the_store_at_the_next_start() {
        let folder = store_with_one_row();
        let store = open(folder.path());
        let spoil = |database: &Database| {
            let transaction = database.begin_write()?;
            transaction.open_table(ROWS)?.insert(&b"first key"[..], &b"no checksum"[..])?;
            Ok(transaction.commit()?)
        };
        store.with(spoil).unwrap();
        assert_eq!(store.get(b"first key").unwrap_err().kind(), io::ErrorKind::InvalidData);
        drop(store);
        assert_eq!(open(folder.path()).row_count().unwrap(), 0);
    }

    #[test]
    fn damage_that_the_start_did_not_look_for_is_never_read_and_is_found_later() {
        let folder = store_with_one_row();
        let unchecked = || {
            File::create(folder.path().join(UNCHECKED)).unwrap();
            RedbHistoryStore::open(folder.path(), || {}).unwrap()
        };
        unchecked().check_rows().unwrap();
        assert!(!folder.path().join(UNCHECKED).exists());

        change_the_key(folder.path());
        let store = unchecked();
        assert_eq!(store.get(b"wirst key").unwrap_err().kind(), io::ErrorKind::InvalidData);
        assert_eq!(store.check_rows().unwrap_err().kind(), io::ErrorKind::InvalidData);
        drop(store);
        assert_eq!(open(folder.path()).row_count().unwrap(), 0);
    }
}
