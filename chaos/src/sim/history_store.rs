//! A history store in memory. It loses as much in a crash as the trait's contract allows.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::{Mutex, MutexGuard};

use fastrand::Rng;
use muster_controller::replica::{CheckpointSlot, HistoryStore, RowVisitor, StoreRow};

use super::lock;

#[derive(Default)]
pub struct MemoryHistoryStore(Mutex<StoredHistory>);

#[derive(Default)]
struct StoredHistory {
    rows: BTreeMap<Vec<u8>, Vec<u8>>,
    /// For each write since the last crash, what its keys held before.
    undo: Vec<Vec<Replaced>>,
    /// The newer checkpoint, and then the older.
    checkpoints: [Option<Vec<u8>>; 2],
    landmarks: BTreeMap<u64, Vec<u8>>,
    full: bool,
}

type Replaced = (Vec<u8>, Option<Vec<u8>>);

impl MemoryHistoryStore {
    pub fn set_full(&self, full: bool) {
        lock(&self.0).full = full;
    }

    /// Loses some of the latest writes, and perhaps the end of the latest checkpoint or landmark.
    pub fn crash(&self, rng: &mut Rng) {
        let contents = &mut *lock(&self.0);
        for (key, before) in contents.undo.drain(..).rev().take(rng.usize(0..3)).flatten() {
            match before {
                Some(value) => contents.rows.insert(key, value),
                None => contents.rows.remove(&key),
            };
        }
        let latest =
            [contents.checkpoints[0].as_mut(), contents.landmarks.values_mut().next_back()];
        for file in latest.into_iter().flatten() {
            let kept = if rng.bool() { file.len() } else { rng.usize(..=file.len()) };
            file.truncate(kept);
        }
    }

    /// Loses a row, flips a bit of a checkpoint, or loses everything.
    pub fn damage(&self, rng: &mut Rng) {
        let contents = &mut *lock(&self.0);
        contents.undo.clear();
        match rng.usize(0..4) {
            slot @ 0..2 => {
                let bytes = contents.checkpoints[slot].as_deref_mut().unwrap_or_default();
                rng.choice(bytes).into_iter().for_each(|byte| *byte ^= 1);
            }
            2 => {
                let key = rng.choice(contents.rows.keys()).cloned();
                contents.rows.remove(&key.unwrap_or_default());
            }
            _ => *contents = StoredHistory { full: contents.full, ..StoredHistory::default() },
        }
    }

    fn with_room(&self) -> io::Result<MutexGuard<'_, StoredHistory>> {
        Some(lock(&self.0)).filter(|contents| !contents.full).ok_or(ErrorKind::StorageFull.into())
    }
}

impl HistoryStore for MemoryHistoryStore {
    fn get(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        Ok(lock(&self.0).rows.get(key).cloned())
    }

    fn scan(&self, from: &[u8], visit: RowVisitor) -> io::Result<()> {
        for (key, value) in lock(&self.0).rows.range(from.to_vec()..) {
            if visit(key, value)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    fn write(&self, rows: Vec<StoreRow>, last: &dyn Fn(u64) -> StoreRow) -> io::Result<()> {
        let contents = &mut *self.with_room()?;
        let replace = |all: &mut BTreeMap<_, _>, (key, value): StoreRow| {
            (key.clone(), all.insert(key, value))
        };
        let mut replaced =
            Vec::from_iter(rows.into_iter().map(|row| replace(&mut contents.rows, row)));
        let last = last(contents.rows.len() as u64);
        replaced.push(replace(&mut contents.rows, last));
        contents.undo.push(replaced);
        Ok(())
    }

    fn row_count(&self) -> io::Result<u64> {
        Ok(lock(&self.0).rows.len() as u64)
    }

    fn clear(&self) -> io::Result<()> {
        let mut contents = lock(&self.0);
        contents.rows.clear();
        contents.landmarks.clear();
        contents.undo.clear();
        Ok(())
    }

    fn push_checkpoint(&self, bytes: &[u8]) -> io::Result<()> {
        let checkpoints = &mut self.with_room()?.checkpoints;
        checkpoints[1] = checkpoints[0].replace(bytes.to_vec());
        Ok(())
    }

    fn put_landmark(&self, index: u64, bytes: &[u8]) -> io::Result<()> {
        self.with_room()?.landmarks.insert(index, bytes.to_vec());
        Ok(())
    }

    fn drop_landmarks(&self) -> io::Result<()> {
        lock(&self.0).landmarks.clear();
        Ok(())
    }

    fn checkpoint(&self, slot: CheckpointSlot) -> io::Result<Vec<u8>> {
        let contents = lock(&self.0);
        let saved = match slot {
            CheckpointSlot::Landmark(index) => contents.landmarks.get(&index).cloned(),
            slot => contents.checkpoints[usize::from(slot == CheckpointSlot::Older)].clone(),
        };
        saved.ok_or(ErrorKind::NotFound.into())
    }
}
