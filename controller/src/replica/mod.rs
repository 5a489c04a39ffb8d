//! What every controller computes from the committed log: the state, the history, and checkpoints.

pub(crate) mod checkpoint;
mod codec;
mod custody;
mod expiry;
mod history;
mod key;
mod landmark;
mod redb_shelf;
mod row;
mod shelf;
mod sled_shelf;
mod slots;
mod snapshot;
mod unfiled;

use std::collections::BTreeMap;
use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub use checkpoint::{Digest, digest};
pub use codec::LAYOUT;
pub(crate) use custody::handed_in;
pub(crate) use expiry::Expired;
pub use history::History;
pub(crate) use landmark::{Landmark, clock_at};
use muster_core::state::State;
use muster_proto::v1::Moment;
use muster_raft::{Committed, Erasure, Machine, Position};
use muster_slurm::units::JobId;
pub(crate) use redb_shelf::RedbShelf;
pub use shelf::{Row, Shelf, Slot, Visit};
pub use sled_shelf::SledShelf;
pub use snapshot::View;
pub(crate) use snapshot::{Snapshot, batch, unfit};
use tokio::sync::Notify;
use tracing::warn;
pub(crate) use unfiled::check_layout;

/// How many digests are kept for peers to compare.
const DIGESTS: usize = 8;
/// Landmarks are at least this many bytes apart for each entry between two checkpoints.
const LANDMARK_BYTES: u64 = 1024;

const LONG_ENTRY_BYTES: usize = 32 << 10;
/// Rows that take this much memory are filed without waiting for a checkpoint.
const UNFILED_BYTES: usize = 4 << 20;
/// Past this, the next entry waits until they are.
const MOST_UNFILED_BYTES: usize = 12 << 20;

#[derive(Clone)]
pub struct Replica(Arc<Shared>);

struct Shared {
    shelf: Arc<dyn Shelf>,
    /// Whether the state may still be saved. Held while it is.
    is_trusted: Mutex<bool>,
    /// The same for rows, which may be filed while a checkpoint is being saved.
    may_file: Mutex<bool>,
    /// What the rows took when filing them last failed, or 0.
    unfileable_bytes: AtomicUsize,
    grew: Notify,
    checkpoint_interval: u64,
    /// The length of the log at which a checkpoint is to become a landmark.
    landmark_at: AtomicU64,
    current: Mutex<Snapshot>,
    /// Held by whoever changes that, who may work on a copy meanwhile.
    changing: Mutex<()>,
    /// The latest snapshot that should become a checkpoint. One that is overtaken never does.
    due: Mutex<Option<Snapshot>>,
    became_due: Notify,
    /// Whether anything takes those snapshots yet. Nothing does while a start replays the log.
    is_tended: AtomicBool,
    advanced: Notify,
    digests: Mutex<BTreeMap<u64, Digest>>,
}

impl Replica {
    /// Resumes from the newest checkpoint that the log `holds` and the index has caught up with, or
    /// else from nothing. `checkpoint_interval` is in log entries, and must be the same on all controllers.
    /// No scheduler comes to the jobs that are `set_aside`.
    pub fn open(
        shelf: Arc<dyn Shelf>,
        checkpoint_interval: u64,
        set_aside: &[JobId],
        holds: impl Fn(&Position) -> bool,
    ) -> io::Result<Self> {
        let audited = unfiled::audit(&*shelf)
            .inspect_err(|cause| warn!("rebuilding the history index: {cause}"));
        let indexed = audited.unwrap_or(None).filter(&holds);
        if indexed.is_none() {
            shelf.clear()?;
        }
        let resumed = indexed.and_then(|indexed| {
            let saved = [Slot::Newer, Slot::Older]
                .into_iter()
                .filter_map(|slot| shelf.checkpoint(slot).ok());
            let mut sound = saved.filter_map(|bytes| {
                checkpoint::decode(&bytes)
                    .inspect_err(|cause| warn!("dropping a checkpoint: {cause}"))
                    .ok()
            });
            sound.find(|(it, _)| it.position.index <= indexed.index && holds(&it.position))
        });
        let (header, facts) = resumed.unzip();
        let state = State::setting_aside(facts.unwrap_or_default(), set_aside.iter().copied());
        let landmark = Landmark::before(&*shelf, Moment::default())?;
        Ok(Self(Arc::new(Shared {
            shelf,
            is_trusted: Mutex::new(true),
            may_file: Mutex::new(true),
            unfileable_bytes: AtomicUsize::new(0),
            grew: Notify::new(),
            checkpoint_interval,
            landmark_at: landmark
                .map_or(checkpoint_interval * LANDMARK_BYTES, |it| it.next_at)
                .into(),
            current: Mutex::new(Snapshot { header, state, ..Snapshot::default() }),
            changing: Mutex::default(),
            due: Mutex::default(),
            became_due: Notify::new(),
            is_tended: AtomicBool::new(false),
            advanced: Notify::new(),
            digests: Mutex::default(),
        })))
    }

    pub fn state(&self) -> State {
        lock(&self.0.current).state.clone()
    }

    pub fn view(&self) -> View {
        lock(&self.0.current).clone().view(self.shelf())
    }

    pub(crate) fn shelf(&self) -> Arc<dyn Shelf> {
        self.0.shelf.clone()
    }

    pub(crate) fn set_aside(&self, job: JobId) {
        self.change(true, |current| current.state.set_aside(job));
    }

    pub(crate) async fn has_rows_to_file(&self) {
        self.0.grew.notified().await;
    }

    /// Files the rows that wait, if they are many. This blocks.
    pub(crate) fn file_rows(&self) {
        let may_file = lock(&self.0.may_file);
        let (position, rows) = {
            let current = lock(&self.0.current);
            (current.position(), current.unfiled.clone())
        };
        let is_due = *may_file && self.excess(rows.bytes()) >= UNFILED_BYTES;
        let Some(position) = position.filter(|_| is_due) else { return };
        match rows.file(&*self.0.shelf, position, None) {
            Ok(()) => self.forget_filed(&rows),
            Err(error) => {
                self.0.unfileable_bytes.store(rows.bytes(), Relaxed);
                warn!("cannot file the history: {error}");
            }
        }
    }

    fn excess(&self, unfiled_bytes: usize) -> usize {
        unfiled_bytes.saturating_sub(self.0.unfileable_bytes.load(Relaxed))
    }

    fn forget_filed(&self, rows: &unfiled::Unfiled) {
        self.change(true, |current| current.unfiled.forget(rows));
        self.0.unfileable_bytes.store(0, Relaxed);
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

    /// By log index.
    pub fn digests(&self) -> BTreeMap<u64, Digest> {
        lock(&self.0.digests).clone()
    }

    /// This erasure has been done on the disk. This blocks.
    pub(crate) fn note_shredded(&self, erasure: &Erasure) {
        self.change(true, |current| current.note_shredded(erasure));
    }

    pub(crate) async fn next_due(&self) -> Snapshot {
        self.0.is_tended.store(true, Relaxed);
        loop {
            if let Some(snapshot) = lock(&self.0.due).take() {
                return snapshot;
            }
            self.0.became_due.notified().await;
        }
    }

    /// Takes the snapshot's digest, files its history and saves it. This blocks. After a failure the rows
    /// stay in memory, and go with the next checkpoint.
    pub(crate) fn checkpoint(&self, snapshot: &Snapshot) -> io::Result<()> {
        let (is_trusted, shelf) = (lock(&self.0.is_trusted), &*self.0.shelf);
        let Some(header) = snapshot.header.filter(|_| *is_trusted) else { return Ok(()) };
        self.note_digest(header.position.index, digest(&snapshot.state));
        let filing = lock(&self.0.may_file);
        if self.is_landmark(snapshot) {
            let least_bytes = self.0.checkpoint_interval * LANDMARK_BYTES;
            let landmark = snapshot.make_landmark(shelf, None, least_bytes)?;
            self.0.landmark_at.store(landmark.next_at, Relaxed);
        } else {
            snapshot.unfiled.file(shelf, header.position, None)?;
        }
        self.forget_filed(&snapshot.unfiled);
        drop(filing);
        shelf.push_checkpoint(&checkpoint::encode(header, &snapshot.state))
    }

    /// A long change is made to a copy. Readers would wait for it otherwise, and with them the threads that
    /// answer probes.
    fn change<T>(&self, is_long: bool, change: impl FnOnce(&mut Snapshot) -> T) -> T {
        let _alone = lock(&self.0.changing);
        if !is_long {
            return change(&mut lock(&self.0.current));
        }
        let mut copy = lock(&self.0.current).clone();
        let result = change(&mut copy);
        std::mem::swap(&mut *lock(&self.0.current), &mut copy);
        result
    }

    fn is_landmark(&self, snapshot: &Snapshot) -> bool {
        snapshot.has_reached(self.0.landmark_at.load(Relaxed))
    }

    /// Drops all that was saved of a state that has proved wrong, so that the next start replays the
    /// whole log. This blocks.
    pub(crate) fn disown(&self) -> io::Result<()> {
        *lock(&self.0.is_trusted) = false;
        *lock(&self.0.may_file) = false;
        self.0.shelf.clear()?;
        [Slot::Newer, Slot::Older].iter().try_for_each(|_| self.0.shelf.push_checkpoint(&[]))
    }

    fn note_digest(&self, index: u64, digest: Digest) {
        let mut digests = lock(&self.0.digests);
        digests.insert(index, digest);
        if digests.len() > DIGESTS {
            digests.pop_first();
        }
    }

    /// A long replay saves its own landmarks, and with them the rows that would fill its memory.
    fn offer(&self, snapshot: Snapshot) {
        if self.0.is_tended.load(Relaxed) || !self.is_landmark(&snapshot) {
            *lock(&self.0.due) = Some(snapshot);
            return self.0.became_due.notify_one();
        }
        *lock(&self.0.due) = None;
        if let Err(error) = self.checkpoint(&snapshot) {
            warn!("cannot make a checkpoint: {error}");
        }
    }
}

impl Machine for Replica {
    fn applied(&self) -> Option<Position> {
        lock(&self.0.current).position()
    }

    fn apply(&mut self, entries: &[Committed]) -> io::Result<()> {
        for entry in entries {
            let batch = batch(entry)?;
            let is_long = entry.body.as_ref().is_some_and(|body| body.len() > LONG_ENTRY_BYTES);
            self.change(is_long, |current| current.apply(entry, batch.as_ref()))?;
            let current = lock(&self.0.current);
            // A large state takes long to save, so it is saved less often.
            let stretch = (current.state.job_count() as u64 >> 14).next_power_of_two();
            let is_due = entry.position.index.is_multiple_of(self.0.checkpoint_interval * stretch);
            let (due, unfiled) = (is_due.then(|| current.clone()), current.unfiled.bytes());
            drop(current);
            due.into_iter().for_each(|snapshot| self.offer(snapshot));
            match self.excess(unfiled) {
                MOST_UNFILED_BYTES.. => self.file_rows(),
                UNFILED_BYTES.. => self.0.grew.notify_one(),
                _ => {}
            }
        }
        self.0.advanced.notify_waiters();
        Ok(())
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
