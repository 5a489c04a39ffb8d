//! The interface to the storage of derived data: an ordered table, and slots for checkpoints.
//! Nothing need be durable, but a crash may lose only the latest writes to the table, and never
//! part of a write.

mod checkpoint_files;
pub mod redb;

use std::io;
use std::ops::ControlFlow;

pub type StoreRow = (Vec<u8>, Vec<u8>);
pub type RowVisitor<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> io::Result<ControlFlow<()>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CheckpointSlot {
    Newer,
    Older,
    /// A checkpoint that is kept for good, by its log index.
    Landmark(u64),
}

pub trait HistoryStore: Send + Sync + 'static {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>>;
    /// Visits rows in the order of their keys, beginning at `from`.
    fn scan(&self, from: &[u8], visit: RowVisitor) -> io::Result<()>;
    /// Writes `rows` together with one more row, which `last` makes from how many the table then has.
    fn write(&self, rows: Vec<StoreRow>, last: &dyn Fn(u64) -> StoreRow) -> io::Result<()>;
    fn row_count(&self) -> io::Result<u64>;
    /// Drops the rows and the landmarks.
    fn clear(&self) -> io::Result<()>;

    /// Moves the newer checkpoint to the older slot, and saves `bytes` as the newer.
    fn push_checkpoint(&self, bytes: &[u8]) -> io::Result<()>;
    fn put_landmark(&self, index: u64, bytes: &[u8]) -> io::Result<()>;
    fn drop_landmarks(&self) -> io::Result<()>;
    fn checkpoint(&self, slot: CheckpointSlot) -> io::Result<Vec<u8>>;
}
