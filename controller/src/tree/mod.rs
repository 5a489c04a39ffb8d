//! The Merkle tree of the log's events, from which checkpoints and receipts are made. It is derived
//! data: the same on every controller, and rebuilt from the log when it is lost or damaged.
//!
//! The tree follows the committed log by itself and never reads the state, so it holds up no commit.

mod hashes;
mod leaves;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::ControlFlow;
use std::sync::Arc;

use muster_core::view::receipt::Leaf;
use muster_raft::{Committed, Position};
use muster_slurm::units::{Attempt, JobId};
use muster_tlog::tree::{Hash, record_hash};
use muster_tlog::witness::ConsistencyProof;
use muster_tlog::{InclusionProof, KeyRole, SignedCheckpoint, SigningKey, TreeCheckpoint, origin};
use prost::Message;
use tracing::warn;

use self::hashes::TreeHashes;
use self::leaves::LogCursor;
use crate::replica::HistoryStore;

/// The usual number of log bytes between two writes to the store. It bounds what a restart follows
/// again.
pub const SAVE_BYTES: u64 = 1 << 20;
/// On a full disk, the tree stops following once it holds the rows of this much log in memory.
const MOST_UNSAVED_BYTES: u64 = 8 << 20;
/// What an entry counts for beyond its body.
const ENTRY_BYTES: u64 = 64;

/// The key of the [`SavedTip`]. Its number rises when the rows' layout changes, which rebuilds the tree.
const TIP: &[u8] = b"tip 1";
const RECORD: u8 = b'r';

#[derive(Debug, thiserror::Error)]
pub enum TreeError {
    #[error("the tree of the log's events is damaged: {0}")]
    Damaged(String),
    #[error("the disk has no room for the tree of the log's events")]
    NoRoom,
    #[error("cannot read the log: {0}")]
    Log(io::Error),
    #[error("the cluster has no configuration yet, and so no name")]
    Unnamed,
    #[error("another controller has a different tree of the log's events")]
    Disputed,
    #[error("this controller does not lead")]
    NotLeader,
}

impl TreeError {
    fn of_store(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Self::NoRoom,
            _ => Self::damaged(error),
        }
    }

    fn damaged(cause: impl ToString) -> Self {
        Self::Damaged(cause.to_string())
    }
}

/// The tree over the first entries of a log.
///
/// Call [`open`](Self::open), and then [`advance`](Self::advance) until the tree has the entries that
/// it needs. After [`TreeError::Damaged`], call [`discard`](Self::discard). The methods block.
pub struct EventTree {
    store: Arc<dyn HistoryStore>,
    save_bytes: u64,
    cursor: LogCursor,
    hashes: TreeHashes,
    /// The rows of the records that have changed since the last write.
    records: BTreeMap<Vec<u8>, Vec<u8>>,
    /// How much log has been followed since the last write.
    unsaved_bytes: u64,
    contents: StoreContents,
}

#[derive(Clone, Copy, PartialEq)]
enum StoreContents {
    /// The store's rows are not this tree's, and must be cleared.
    Stale,
    Empty,
    Saved,
}

/// The row that is written with all others, and says how far they go.
#[derive(Message)]
struct SavedTip {
    #[prost(message, required, tag = "1")]
    cursor: LogCursor,
    #[prost(uint64, tag = "2")]
    size: u64,
    #[prost(bytes = "vec", tag = "3")]
    frontier: Vec<u8>,
    /// The number of rows in the store, this one included.
    #[prost(uint64, tag = "4")]
    rows: u64,
}

/// The last leaf that holds an attempt's record.
#[derive(Message)]
struct RecordRow {
    #[prost(uint64, tag = "1")]
    index: u64,
    #[prost(message, required, tag = "2")]
    leaf: Leaf,
}

/// A job's attempts are filed from the last to the first.
fn record_key(Attempt { job, number }: Attempt) -> Vec<u8> {
    [&[RECORD][..], &job.0.to_be_bytes(), &(!number).to_be_bytes()].concat()
}

impl EventTree {
    /// Resumes from the store if the log `holds` the last entry that it has, and else begins anew.
    pub fn open(
        store: Arc<dyn HistoryStore>,
        save_bytes: u64,
        holds: impl Fn(&Position) -> bool,
    ) -> Self {
        let mut tree = Self::empty(store, save_bytes);
        if let Err(error) = tree.resume(holds) {
            warn!("rebuilding, because {error}");
        }
        tree
    }

    fn empty(store: Arc<dyn HistoryStore>, save_bytes: u64) -> Self {
        Self {
            hashes: TreeHashes::new(store.clone()),
            store,
            save_bytes,
            cursor: LogCursor::default(),
            records: BTreeMap::new(),
            unsaved_bytes: 0,
            contents: StoreContents::Stale,
        }
    }

    fn resume(&mut self, holds: impl Fn(&Position) -> bool) -> Result<(), TreeError> {
        let rows = self.store.row_count().map_err(TreeError::of_store)?;
        if rows == 0 {
            self.contents = StoreContents::Empty;
            return Ok(());
        }
        let tip = self.store.get(TIP).map_err(TreeError::of_store)?.unwrap_or_default();
        let tip = SavedTip::decode(&tip[..]).map_err(TreeError::damaged)?;
        if tip.rows != rows || !tip.cursor.position().is_some_and(|last| holds(&last)) {
            return Err(TreeError::damaged("its rows do not fit this log"));
        }
        self.hashes = TreeHashes::resume(self.store.clone(), tip.size, &tip.frontier)?;
        self.cursor = tip.cursor;
        self.contents = StoreContents::Saved;
        Ok(())
    }

    /// Forgets everything, so that the tree is built again from the first entry.
    pub fn discard(&mut self) {
        *self = Self::empty(self.store.clone(), self.save_bytes);
    }

    /// The index of the first entry that the tree lacks.
    pub fn next_index(&self) -> u64 {
        self.cursor.next_index()
    }

    /// The number of leaves.
    pub fn size(&self) -> u64 {
        self.hashes.size()
    }

    pub fn root(&self) -> Hash {
        self.hashes.root()
    }

    /// The root that the tree had with `size` leaves, or `None` if it has fewer.
    pub fn root_at(&self, size: u64) -> Result<Option<Hash>, TreeError> {
        (size <= self.size()).then(|| self.hashes.root_at(size)).transpose()
    }

    /// Follows a bounded number of `entries`, which must be committed and begin at
    /// [`next_index`](Self::next_index). Nothing is written unless the disk `has_room`.
    pub fn advance(
        &mut self,
        entries: impl Iterator<Item = io::Result<Committed>>,
        has_room: bool,
    ) -> Result<(), TreeError> {
        if self.contents == StoreContents::Stale {
            self.store.clear().map_err(TreeError::of_store)?;
            self.contents = StoreContents::Empty;
        }
        if self.unsaved_bytes >= MOST_UNSAVED_BYTES {
            self.save(has_room)?;
        }
        let limit = self.unsaved_bytes + self.save_bytes;
        for entry in entries {
            self.follow(&entry.map_err(TreeError::Log)?)?;
            if self.unsaved_bytes >= limit {
                break;
            }
        }
        match (self.unsaved_bytes >= self.save_bytes).then(|| self.save(has_room)) {
            None | Some(Err(TreeError::NoRoom)) => Ok(()),
            Some(saved) => saved,
        }
    }

    /// Changes nothing if it fails.
    fn follow(&mut self, entry: &Committed) -> Result<(), TreeError> {
        debug_assert_eq!(entry.position.index, self.next_index());
        let last = |job| Ok(self.last_row(job)?.leaf.record.unwrap_or_default());
        let (cursor, leaves) = self.cursor.read(entry, self.size(), last)?;
        self.cursor = cursor;
        for leaf in leaves {
            let index = self.size();
            self.hashes.push(record_hash(leaf.text().as_bytes()));
            if let Some(record) = &leaf.record {
                let key = record_key(Attempt { job: JobId(record.job), number: record.attempt });
                self.records.insert(key, RecordRow { index, leaf }.encode_to_vec());
            }
        }
        self.unsaved_bytes += ENTRY_BYTES + entry.body.as_ref().map_or(0, |body| body.len() as u64);
        Ok(())
    }

    fn save(&mut self, has_room: bool) -> Result<(), TreeError> {
        if !has_room {
            return Err(TreeError::NoRoom);
        }
        let rows = self.hashes.unsaved_rows().chain(self.records.clone()).collect();
        let tip = |rows: u64| {
            let tip = SavedTip {
                cursor: self.cursor.clone(),
                size: self.size(),
                frontier: self.hashes.frontier(),
                rows: rows + u64::from(self.contents == StoreContents::Empty),
            };
            (TIP.to_vec(), tip.encode_to_vec())
        };
        self.store.write(rows, &tip).map_err(TreeError::of_store)?;
        self.contents = StoreContents::Saved;
        self.hashes.forget_saved();
        self.records.clear();
        self.unsaved_bytes = 0;
        Ok(())
    }

    /// The row of the job's attempt with the highest number. Events change no earlier one.
    fn last_row(&self, job: JobId) -> Result<RecordRow, TreeError> {
        let keys =
            record_key(Attempt { job, number: u32::MAX })..=record_key(Attempt { job, number: 0 });
        let mut row = self.records.range(keys.clone()).next().map(|(_, row)| row.clone());
        if row.is_some() {
            return decode_row(job, row);
        }
        let scanned = self.store.scan(keys.start(), &mut |key, stored| {
            row = (key <= &keys.end()[..]).then(|| stored.to_vec());
            Ok(ControlFlow::Break(()))
        });
        scanned.map_err(TreeError::of_store)?;
        let row = decode_row(job, row)?;
        match self.hashes.leaf(row.index)? == record_hash(row.leaf.text().as_bytes()) {
            true => Ok(row),
            false => Err(TreeError::Damaged(format!("the record of job {job} is not its leaf's"))),
        }
    }

    /// Returns the key that signs this tree. Its name is the tree's origin.
    pub fn key(&self, seed: &[u8; 32]) -> Result<SigningKey, TreeError> {
        let name = origin(self.cursor.cluster().ok_or(TreeError::Unnamed)?, self.cursor.epoch());
        Ok(SigningKey::from_seed(&name, KeyRole::Log, seed).expect("an origin is a key's name"))
    }

    pub fn checkpoint(&self, key: &SigningKey) -> SignedCheckpoint {
        let origin = key.verifier().name().into();
        TreeCheckpoint { origin, size: self.size(), root: self.root() }.sign(key)
    }

    /// Proves that one of this tree's checkpoints extends the tree of `old_size` leaves. The proof has no
    /// hashes if the checkpoint is no larger.
    pub fn consistency_proof(
        &self,
        old_size: u64,
        checkpoint: SignedCheckpoint,
    ) -> Result<ConsistencyProof, TreeError> {
        let hashes = match (1..checkpoint.claimed().size).contains(&old_size) {
            true => self.hashes.prove_prefix(old_size, checkpoint.claimed())?,
            false => Vec::new(),
        };
        Ok(ConsistencyProof { old_size, hashes, checkpoint })
    }

    /// Proves an attempt's latest record: under `cosigned` if that covers it, and else under a new
    /// checkpoint. The tree must have followed the entry that began the attempt.
    pub fn receipt(
        &self,
        attempt: Attempt,
        key: &SigningKey,
        cosigned: Option<&SignedCheckpoint>,
    ) -> Result<InclusionProof, TreeError> {
        let row_key = record_key(attempt);
        let row = match self.records.get(&row_key) {
            Some(row) => Some(row.clone()),
            None => self.store.get(&row_key).map_err(TreeError::of_store)?,
        };
        let RecordRow { index, leaf } = decode_row(attempt.job, row)?;
        let extra = leaf.text().into_bytes();
        let cosigned = cosigned.filter(|cosigned| index < cosigned.claimed().size);
        let checkpoint = cosigned.cloned().unwrap_or_else(|| self.checkpoint(key));
        let hashes = self.hashes.prove_leaf(index, record_hash(&extra), checkpoint.claimed())?;
        Ok(InclusionProof { extra, index, hashes, checkpoint })
    }
}

fn decode_row(job: JobId, row: Option<Vec<u8>>) -> Result<RecordRow, TreeError> {
    let row = row.ok_or_else(|| TreeError::Damaged(format!("it lacks a record of job {job}")))?;
    RecordRow::decode(&row[..]).map_err(TreeError::damaged)
}
