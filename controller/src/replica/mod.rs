//! What every controller computes from the committed log: the state, the history, and checkpoints.

mod attachment_entry;
mod attachment_index;
pub(crate) mod checkpoint;
mod codec;
mod expiry;
mod gpu_error_rows;
mod history;
mod job_row;
mod kept_rows;
mod key;
mod landmark;
mod pending_rows;
mod period_rows;
mod snapshot;
mod store;

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};

pub(crate) use attachment_index::handed_in;
pub use checkpoint::{StateDigest, digest};
pub use codec::LAYOUT;
pub(crate) use expiry::ExpiredAttachments;
pub use history::HistoryIndex;
pub(crate) use landmark::{Landmark, clock_at};
use muster_core::state::State;
use muster_proto::v1::{Batch, Moment};
use muster_raft::{Committed, Erasure, Position, StateMachine};
use muster_slurm::units::JobId;
pub(crate) use pending_rows::check_complete;
use prost::Message;
pub use snapshot::ReplicaView;
pub(crate) use snapshot::{ReplicaSnapshot, batch, unfit};
pub use store::redb::RedbHistoryStore;
pub use store::{CheckpointSlot, HistoryStore, RowVisitor, StoreRow};
use tokio::sync::Notify;
use tracing::warn;

use self::pending_rows::PendingRows;
use crate::lock::lock;

/// How many digests are kept for peers to compare.
const DIGESTS: usize = 8;
/// Landmarks are at least this many log bytes apart for each entry of the checkpoint interval.
const LANDMARK_BYTES: u64 = 1024;

/// A checkpoint is also due whenever the log has grown by about this much for each live job, so that a
/// restart spends no longer on the replay than on the checkpoint.
const CHECKPOINT_BYTES_PER_JOB: u64 = 64;
const LEAST_CHECKPOINT_BYTES: u64 = 16 << 20;

/// An entry with a transaction of more bytes than this is applied to a copy of the state.
const LONG_TRANSACTION_BYTES: usize = 32 << 10;
/// Pending rows that take this much memory are written without waiting for a checkpoint.
const PENDING_BYTES: usize = 4 << 20;
/// Past this size, the next entry waits until the pending rows are written.
const MOST_PENDING_BYTES: usize = 12 << 20;

/// One controller's copy of the committed state and its history. Clones share one replica.
///
/// The input is committed log entries, through [`StateMachine::apply`]. The outputs are snapshots, from
/// [`state`](Self::state) and [`view`](Self::view), and the rows and checkpoints in its
/// [`HistoryStore`]. Call [`open`](Self::open), and then give a clone to the log and another to the
/// controller, whose upkeep saves the checkpoints.
#[derive(Clone)]
pub struct Replica(Arc<ReplicaInner>);

struct ReplicaInner {
    store: Arc<dyn HistoryStore>,
    /// Whether the state may still be saved. The lock is held while a checkpoint is saved.
    is_trusted: Mutex<bool>,
    /// Whether rows may still be written. The lock is separate, so that rows can be written while a
    /// checkpoint is being saved.
    may_write_rows: Mutex<bool>,
    /// The size of the pending rows when writing them last failed, or 0.
    unwritable_bytes: AtomicUsize,
    grew: Notify,
    checkpoint_interval: u64,
    /// The last log entry whose rows the store already had at the start.
    indexed_through: Option<u64>,
    /// The length of the log at which a checkpoint is to become a landmark.
    landmark_at: AtomicU64,
    current: Mutex<ReplicaSnapshot>,
    /// Held by whoever changes `current`. The holder may work on a copy meanwhile.
    changing: Mutex<()>,
    /// The latest snapshot that should become a checkpoint. A snapshot that is replaced here is
    /// never saved.
    due: Mutex<Option<ReplicaSnapshot>>,
    became_due: Notify,
    /// Whether any task takes the snapshots from `due` yet. None does while a start replays the
    /// log.
    has_checkpoint_task: AtomicBool,
    advanced: Notify,
    digests: Mutex<BTreeMap<u64, StateDigest>>,
}

impl Replica {
    /// Resumes from the newest checkpoint that the log `holds` and that the index has caught up
    /// with, or else from the empty state. `checkpoint_interval` is in log entries, and must be the
    /// same on all controllers. The scheduler skips the jobs in `set_aside`.
    pub fn open(
        store: Arc<dyn HistoryStore>,
        checkpoint_interval: u64,
        set_aside: &[JobId],
        holds: impl Fn(&Position) -> bool,
    ) -> io::Result<Self> {
        let checked = check_complete(&*store)
            .inspect_err(|cause| warn!("rebuilding the history index: {cause}"));
        let indexed = checked.unwrap_or(None).filter(&holds);
        if indexed.is_none() {
            store.clear()?;
        }
        let resumed = indexed.and_then(|indexed| {
            let saved = [CheckpointSlot::Newer, CheckpointSlot::Older]
                .into_iter()
                .filter_map(|slot| store.checkpoint(slot).ok());
            let mut sound = saved.filter_map(|bytes| {
                checkpoint::decode(&bytes)
                    .inspect_err(|cause| warn!("dropping a checkpoint: {cause}"))
                    .ok()
            });
            sound.find(|(header, _)| {
                header.position.index <= indexed.index && holds(&header.position)
            })
        });
        let (header, facts) = resumed.unzip();
        let state = State::setting_aside(facts.unwrap_or_default(), set_aside.iter().copied());
        let landmark = Landmark::before(&*store, Moment::default())?;
        if landmark.is_none() {
            store.drop_landmarks()?;
        }
        Ok(Self(Arc::new(ReplicaInner {
            store,
            is_trusted: Mutex::new(true),
            may_write_rows: Mutex::new(true),
            unwritable_bytes: AtomicUsize::new(0),
            grew: Notify::new(),
            checkpoint_interval,
            indexed_through: indexed.map(|position| position.index),
            landmark_at: landmark
                .map_or(checkpoint_interval * LANDMARK_BYTES, |it| it.next_at)
                .into(),
            current: Mutex::new(ReplicaSnapshot { header, state, ..ReplicaSnapshot::default() }),
            changing: Mutex::default(),
            due: Mutex::default(),
            became_due: Notify::new(),
            has_checkpoint_task: AtomicBool::new(false),
            advanced: Notify::new(),
            digests: Mutex::default(),
        })))
    }

    pub fn state(&self) -> State {
        lock(&self.0.current).state.clone()
    }

    pub fn view(&self) -> ReplicaView {
        lock(&self.0.current).clone().view(self.store())
    }

    pub(crate) fn store(&self) -> Arc<dyn HistoryStore> {
        self.0.store.clone()
    }

    pub(crate) fn set_aside(&self, job: JobId) {
        self.change(true, |current| current.state.set_aside(job));
    }

    pub(crate) async fn pending_rows_grew(&self) {
        self.0.grew.notified().await;
    }

    /// Writes the pending rows to the store, if they are many. This blocks.
    pub(crate) fn write_pending_rows(&self) {
        let may_write_rows = lock(&self.0.may_write_rows);
        let (position, rows) = {
            let current = lock(&self.0.current);
            (current.position(), current.pending_rows.clone())
        };
        let is_due = *may_write_rows && self.excess(rows.bytes()) >= PENDING_BYTES;
        let Some(position) = position.filter(|_| is_due) else { return };
        match rows.write_to(&*self.0.store, position, None) {
            Ok(()) => self.forget_written(&rows),
            Err(error) => {
                self.0.unwritable_bytes.store(rows.bytes(), Relaxed);
                warn!("cannot file the history: {error}");
            }
        }
    }

    fn excess(&self, unfiled_bytes: usize) -> usize {
        unfiled_bytes.saturating_sub(self.0.unwritable_bytes.load(Relaxed))
    }

    fn forget_written(&self, rows: &PendingRows) {
        self.change(true, |current| current.pending_rows.forget(rows));
        self.0.unwritable_bytes.store(0, Relaxed);
    }

    /// Waits until `find`, which must be quick, finds something in the committed state.
    pub async fn when<T>(&self, find: impl Fn(&State) -> Option<T>) -> T {
        loop {
            let advanced = self.0.advanced.notified();
            if let Some(found) = find(&lock(&self.0.current).state) {
                return found;
            }
            advanced.await;
        }
    }

    /// Returns the digests of the last few checkpoints, by log index.
    pub fn digests(&self) -> BTreeMap<u64, StateDigest> {
        lock(&self.0.digests).clone()
    }

    /// Records that an erasure has been done on the disk. This blocks.
    pub(crate) fn note_shredded(&self, erasure: &Erasure) {
        self.change(true, |current| current.note_shredded(erasure));
    }

    pub(crate) async fn next_due(&self) -> ReplicaSnapshot {
        self.0.has_checkpoint_task.store(true, Relaxed);
        loop {
            if let Some(snapshot) = lock(&self.0.due).take() {
                return snapshot;
            }
            self.0.became_due.notified().await;
        }
    }

    /// Takes the snapshot's digest, writes its pending rows and saves it. This blocks. After a
    /// failure the rows stay in memory, and are written with the next checkpoint.
    pub(crate) fn checkpoint(&self, snapshot: &ReplicaSnapshot) -> io::Result<()> {
        let is_trusted = lock(&self.0.is_trusted);
        let store = &*self.0.store;
        let Some(header) = snapshot.header.filter(|_| *is_trusted) else { return Ok(()) };
        let encoded = snapshot.encode();
        self.note_digest(header.position.index, encoded.digest());
        let writing = lock(&self.0.may_write_rows);
        if self.is_landmark(snapshot) {
            let least_bytes = self.0.checkpoint_interval * LANDMARK_BYTES;
            let landmark = snapshot.make_landmark(store, &encoded, None, least_bytes)?;
            self.0.landmark_at.store(landmark.next_at, Relaxed);
        } else {
            snapshot.pending_rows.write_to(store, header.position, None)?;
        }
        self.forget_written(&snapshot.pending_rows);
        drop(writing);
        store.push_checkpoint(&encoded.bytes)
    }

    /// Changes the current snapshot. A long change is made to a copy, since readers would otherwise
    /// wait for it, and so would the threads that answer probes.
    fn change<T>(&self, is_long: bool, change: impl FnOnce(&mut ReplicaSnapshot) -> T) -> T {
        let _alone = lock(&self.0.changing);
        if !is_long {
            return change(&mut lock(&self.0.current));
        }
        let mut copy = lock(&self.0.current).clone();
        let result = change(&mut copy);
        std::mem::swap(&mut *lock(&self.0.current), &mut copy);
        result
    }

    /// Whether the entry that led to `snapshot` calls for a checkpoint. All controllers agree on that.
    fn is_checkpoint(&self, snapshot: &ReplicaSnapshot, entry: &Committed) -> bool {
        // A large state takes long to save, so it is saved less often.
        let jobs = snapshot.state.job_count() as u64;
        let entries = self.0.checkpoint_interval * (jobs >> 14).next_power_of_two();
        let bytes =
            (CHECKPOINT_BYTES_PER_JOB * jobs.next_power_of_two()).max(LEAST_CHECKPOINT_BYTES);
        let added = entry.body.as_ref().map_or(0, |body| body.len() as u64);
        entry.position.index.is_multiple_of(entries)
            || snapshot.header.is_some_and(|header| header.log_bytes % bytes < added)
    }

    fn is_landmark(&self, snapshot: &ReplicaSnapshot) -> bool {
        snapshot.has_reached(self.0.landmark_at.load(Relaxed))
    }

    /// Drops all that was saved of a state that has proved wrong, so that the next start replays
    /// the whole log. This blocks.
    pub(crate) fn discard_saved_state(&self) -> io::Result<()> {
        *lock(&self.0.is_trusted) = false;
        *lock(&self.0.may_write_rows) = false;
        self.0.store.clear()?;
        [CheckpointSlot::Newer, CheckpointSlot::Older]
            .iter()
            .try_for_each(|_| self.0.store.push_checkpoint(&[]))
    }

    fn note_digest(&self, index: u64, digest: StateDigest) {
        let mut digests = lock(&self.0.digests);
        digests.insert(index, digest);
        if digests.len() > DIGESTS {
            digests.pop_first();
        }
    }

    /// Hands over a snapshot to be saved. A long replay at start-up saves its landmarks itself, and
    /// with them the rows that would otherwise fill its memory.
    fn offer(&self, snapshot: ReplicaSnapshot) {
        if self.0.has_checkpoint_task.load(Relaxed) || !self.is_landmark(&snapshot) {
            *lock(&self.0.due) = Some(snapshot);
            return self.0.became_due.notify_one();
        }
        *lock(&self.0.due) = None;
        if let Err(error) = self.checkpoint(&snapshot) {
            warn!("cannot make a checkpoint: {error}");
        }
    }
}

/// Many small transactions do not take long, since the leader decided them within its slices. Applying
/// them in place spares the copying of every node of a tree that they touch.
fn may_take_long(entry: &Committed, batch: Option<&Batch>) -> bool {
    let is_long = |bytes| bytes > LONG_TRANSACTION_BYTES;
    entry.body.as_ref().is_some_and(|body| is_long(body.len()))
        && batch.iter().flat_map(|it| &it.transactions).any(|it| is_long(it.encoded_len()))
}

impl StateMachine for Replica {
    fn applied(&self) -> Option<Position> {
        lock(&self.0.current).position()
    }

    fn apply(&mut self, entries: &[Committed]) -> io::Result<()> {
        for entry in entries {
            let batch = batch(entry)?;
            let is_long = may_take_long(entry, batch.as_ref());
            let is_indexed = Some(entry.position.index) <= self.0.indexed_through;
            self.change(is_long, |current| {
                let earlier_rows = is_indexed.then(|| current.pending_rows.clone());
                let applied = current.apply(entry, batch.as_ref());
                earlier_rows.into_iter().for_each(|rows| current.pending_rows = rows);
                applied
            })?;
            let current = lock(&self.0.current);
            let due = self.is_checkpoint(&current, entry).then(|| current.clone());
            let pending_rows = current.pending_rows.bytes();
            drop(current);
            due.into_iter().for_each(|snapshot| self.offer(snapshot));
            match self.excess(pending_rows) {
                MOST_PENDING_BYTES.. => self.write_pending_rows(),
                PENDING_BYTES.. => self.0.grew.notify_one(),
                _ => {}
            }
        }
        self.0.advanced.notify_waiters();
        Ok(())
    }
}
