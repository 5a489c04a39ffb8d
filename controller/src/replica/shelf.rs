//! The seam for derived data: an ordered table, and slots for checkpoints. Nothing on it need be durable,
//! but a crash may lose only the latest writes to the table, and each write whole.

use std::io;
use std::ops::ControlFlow;

pub type Row = (Vec<u8>, Vec<u8>);
pub type Visit<'a> = &'a mut dyn FnMut(&[u8], &[u8]) -> io::Result<ControlFlow<()>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Newer,
    Older,
    /// One that is kept for good, by its log index.
    Landmark(u64),
}

pub trait Shelf: Send + Sync + 'static {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>>;
    /// Visits rows in the order of their keys, beginning at `from`.
    fn scan(&self, from: &[u8], visit: Visit) -> io::Result<()>;
    fn write(&self, rows: Vec<Row>) -> io::Result<()>;
    /// Drops the rows and the landmarks.
    fn clear(&self) -> io::Result<()>;

    /// Makes the newer checkpoint the older, and this one the newer.
    fn push_checkpoint(&self, bytes: &[u8]) -> io::Result<()>;
    fn put_landmark(&self, index: u64, bytes: &[u8]) -> io::Result<()>;
    fn checkpoint(&self, slot: Slot) -> io::Result<Vec<u8>>;
}
