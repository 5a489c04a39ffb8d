//! The history store for a copied log. Every command that reads the copy opens the store, and redb,
//! unlike sled, takes no longer to open as it grows.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use redb::{
    Database, ReadOnlyTable, ReadableDatabase, TableDefinition, TableError, WriteTransaction,
};

use super::checkpoint_files::CheckpointFiles;
use super::{CheckpointSlot, HistoryStore, RowVisitor, StoreRow};

type Bytes = &'static [u8];

const ROWS: TableDefinition<Bytes, Bytes> = TableDefinition::new("rows");
const CACHE_BYTES: usize = 64 << 20;

pub struct RedbHistoryStore {
    checkpoints: CheckpointFiles,
    database: Database,
    _lock: File,
}

impl RedbHistoryStore {
    /// Opens the store. If another process has the folder, this calls `is_taken` and waits.
    pub fn open(folder: &Path, is_taken: impl FnOnce()) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let _lock = File::open(folder)?;
        if _lock.try_lock().is_err() {
            is_taken();
            _lock.lock()?;
        }
        let database = Database::builder().set_cache_size(CACHE_BYTES).create(folder.join("index"));
        Ok(Self {
            checkpoints: CheckpointFiles(folder.to_owned()),
            database: database.map_err(io::Error::other)?,
            _lock,
        })
    }

    fn rows(&self) -> io::Result<Option<ReadOnlyTable<Bytes, Bytes>>> {
        match self.database.begin_read().map_err(io::Error::other)?.open_table(ROWS) {
            Err(TableError::TableDoesNotExist(_)) => Ok(None),
            table => table.map(Some).map_err(io::Error::other),
        }
    }

    fn change(
        &self,
        change: impl FnOnce(&WriteTransaction) -> Result<(), redb::Error>,
    ) -> io::Result<()> {
        let mut transaction = self.database.begin_write().map_err(io::Error::other)?;
        // A command exits with the file open. Without quick repair, the next command would walk the
        // whole file.
        transaction.set_quick_repair(true);
        change(&transaction).map_err(io::Error::other)?;
        transaction.commit().map_err(io::Error::other)
    }
}

impl HistoryStore for RedbHistoryStore {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        let Some(rows) = self.rows()? else { return Ok(None) };
        Ok(rows.get(key).map_err(io::Error::other)?.map(|value| value.value().to_vec()))
    }

    fn scan(&self, from: &[u8], visit: RowVisitor) -> io::Result<()> {
        let Some(rows) = self.rows()? else { return Ok(()) };
        for row in rows.range(from..).map_err(io::Error::other)? {
            let (key, value) = row.map_err(io::Error::other)?;
            if visit(key.value(), value.value())?.is_break() {
                break;
            }
        }
        Ok(())
    }

    fn write(&self, rows: Vec<StoreRow>) -> io::Result<()> {
        self.change(|transaction| {
            let mut table = transaction.open_table(ROWS)?;
            Ok(rows
                .iter()
                .try_for_each(|(key, value)| table.insert(&key[..], &value[..]).map(drop))?)
        })
    }

    fn clear(&self) -> io::Result<()> {
        self.change(|transaction| Ok(transaction.delete_table(ROWS).map(drop)?))?;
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
