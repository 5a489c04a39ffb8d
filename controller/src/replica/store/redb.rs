//! The history store on disk: a redb database and checkpoint files, in a folder that may be deleted
//! while no process has it open.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{PoisonError, RwLock};

use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition, TableError};
use tracing::warn;

use super::checkpoint_files::{CheckpointFiles, unless_missing};
use super::{CheckpointSlot, HistoryStore, RowVisitor, StoreRow};

type Bytes = &'static [u8];

const ROWS: TableDefinition<Bytes, Bytes> = TableDefinition::new("rows");
const CACHE_BYTES: usize = 16 << 20;

pub struct RedbHistoryStore {
    checkpoints: CheckpointFiles,
    /// This is `None` until first use and after a failed write, since redb keeps failing until it
    /// is opened again.
    database: RwLock<Option<Database>>,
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
        Ok(Self { checkpoints, database: RwLock::new(None), _lock })
    }

    /// Opens the store, empties it unless every page has the right checksum, and hands it to
    /// `inspect`. A damaged file may cause a panic, so a marker file exists until `inspect` returns,
    /// and a start that finds the marker begins with an empty folder.
    pub fn open_checked<T>(folder: &Path, inspect: impl FnOnce(Self) -> T) -> io::Result<T> {
        let marker = folder.join("opening");
        if marker.exists() {
            fs::remove_dir_all(folder)?;
        }
        let store = Self::open(folder, || warn!("waiting for another process to leave the index"))?;
        File::create(&marker)?;
        let checked = store.open_database().and_then(|mut it| Ok(it.check_integrity()?));
        if let Err(cause) = checked {
            warn!("rebuilding the history index: {cause}");
            store.clear()?;
        }
        let inspected = inspect(store);
        fs::remove_file(marker)?;
        Ok(inspected)
    }

    fn index(&self) -> PathBuf {
        self.checkpoints.0.join("index")
    }

    fn open_database(&self) -> Result<Database, redb::Error> {
        fs::create_dir_all(self.index())?;
        Ok(Database::builder().set_cache_size(CACHE_BYTES).create(self.index().join("rows"))?)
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
        *self.database.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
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
            Ok(rows.get(key)?.map(|value| value.value().to_vec()))
        })
    }

    fn scan(&self, from: &[u8], visit: RowVisitor) -> io::Result<()> {
        self.with(|database| {
            let Some(rows) = rows(database)? else { return Ok(()) };
            for row in rows.range(from..)? {
                let (key, value) = row?;
                if visit(key.value(), value.value())?.is_break() {
                    break;
                }
            }
            Ok(())
        })
    }

    fn write(&self, rows: Vec<StoreRow>) -> io::Result<()> {
        let written = self.with(|database| {
            let mut transaction = database.begin_write()?;
            // A process exits with the file open. Without quick repair, the next one would walk the
            // whole file.
            transaction.set_quick_repair(true);
            let mut table = transaction.open_table(ROWS)?;
            rows.iter()
                .try_for_each(|(key, value)| table.insert(&key[..], &value[..]).map(drop))?;
            drop(table);
            Ok(transaction.commit()?)
        });
        written.inspect_err(|_| self.close())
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

    #[test]
    fn a_store_with_a_changed_key_is_emptied_and_a_sound_one_is_kept() {
        let folder = tempfile::tempdir().unwrap();
        open(folder.path()).write(vec![(b"first key".into(), b"value".into())]).unwrap();
        assert_eq!(open(folder.path()).get(b"first key").unwrap().unwrap(), b"value");

        let file = folder.path().join("index/rows");
        let mut bytes = fs::read(&file).unwrap();
        let at = bytes.windows(9).position(|it| it == b"first key").unwrap();
        bytes[at] = b'w';
        fs::write(file, bytes).unwrap();
        let store = open(folder.path());
        assert_eq!([b"first key", b"wirst key"].map(|key| store.get(key).unwrap()), [None, None]);
    }
}
