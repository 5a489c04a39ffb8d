//! What every controller computes from the committed log: the state, the history, and checkpoints.

mod checkpoint;
mod codec;
mod history;
mod shelf;
mod sled_shelf;

pub use checkpoint::{Digest, digest};
pub use history::History;
pub use shelf::{Row, Shelf, Slot, Visit};
pub use sled_shelf::SledShelf;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use muster_core::report::Supply;
use muster_core::state::State;
use muster_core::units::{AttachmentName, JobId};
use muster_proto::v1::Batch;
use muster_raft::{Committed, Machine, Position};
use prost::Message;
use tokio::sync::Notify;
use tracing::warn;

use history::Unfiled;

/// How many digests are kept for peers to compare.
const DIGESTS: usize = 8;

#[derive(Clone)]
pub struct Replica(Arc<Shared>);

struct Shared {
    shelf: Arc<dyn Shelf>,
    /// Whether the state may still be saved. Held while it is.
    is_trusted: Mutex<bool>,
    checkpoint_interval: u64,
    current: Mutex<Snapshot>,
    /// The latest snapshot that should become a checkpoint. One that is overtaken never does.
    due: Mutex<Option<Snapshot>>,
    became_due: Notify,
    advanced: Notify,
    digests: Mutex<BTreeMap<u64, Digest>>,
}

#[derive(Clone, Default)]
pub struct Snapshot {
    position: Option<Position>,
    state: State,
    unfiled: Unfiled,
}

impl Replica {
    /// Resumes from the newest checkpoint that the log `holds` and the index has caught up with, or
    /// else from nothing. `checkpoint_interval` is in log entries, and must be the same on all controllers.
    pub fn open(
        shelf: Arc<dyn Shelf>,
        checkpoint_interval: u64,
        holds: impl Fn(&Position) -> bool,
    ) -> io::Result<Self> {
        let audited = history::audit(&*shelf)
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
            sound.find(|(position, _)| position.index <= indexed.index && holds(position))
        });
        let (position, state) = resumed.unzip();
        Ok(Self(Arc::new(Shared {
            shelf,
            is_trusted: Mutex::new(true),
            checkpoint_interval,
            current: Mutex::new(Snapshot {
                position,
                state: state.unwrap_or_default(),
                unfiled: Unfiled::default(),
            }),
            due: Mutex::default(),
            became_due: Notify::new(),
            advanced: Notify::new(),
            digests: Mutex::default(),
        })))
    }

    pub fn state(&self) -> State {
        lock(&self.0.current).state.clone()
    }

    /// The state, and a history that has all that has left it.
    pub fn view(&self) -> (State, History) {
        let Snapshot { state, unfiled, .. } = lock(&self.0.current).clone();
        (state, History { shelf: self.0.shelf.clone(), unfiled })
    }

    /// Returns once the job is not live at this revision.
    pub async fn revised(&self, job: JobId, revision: u64) {
        self.when(|state| state.job(job).is_none_or(|job| job.revision != revision).then_some(()))
            .await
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

    pub(crate) async fn next_due(&self) -> Snapshot {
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
        let is_trusted = lock(&self.0.is_trusted);
        let Some(position) = snapshot.position.filter(|_| *is_trusted) else { return Ok(()) };
        self.note_digest(position.index, digest(&snapshot.state));
        snapshot.unfiled.file(&*self.0.shelf, position)?;
        lock(&self.0.current).unfiled.forget(&snapshot.unfiled);
        self.0.shelf.push_checkpoint(&checkpoint::encode(position, &snapshot.state))
    }

    /// Drops all that was saved of a state that has proved wrong, so that the next start replays the
    /// whole log. This blocks.
    pub(crate) fn disown(&self) -> io::Result<()> {
        *lock(&self.0.is_trusted) = false;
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
}

impl Snapshot {
    fn apply(&mut self, entry: &Committed) -> Result<(), Box<dyn std::error::Error>> {
        if let Some(body) = &entry.body {
            // Decoding from a slice copies, so no job keeps the whole batch in memory.
            let batch = Batch::decode(&body[..])?;
            let ended = self.state.apply(&batch, entry.position.term)?;
            if Supply::may_have_changed(&self.state, &batch, &ended) {
                self.unfiled.supplies.insert(self.state.now(), Arc::new(Supply::of(&self.state)));
            }
            self.unfiled.jobs.extend(ended.into_iter().map(|job| (job.attempt, Arc::new(job))));
        }
        self.unfiled.attachments.extend(
            entry.attachments.iter().map(|name| (AttachmentName(*name), entry.position.index)),
        );
        self.position = Some(entry.position);
        Ok(())
    }
}

impl Machine for Replica {
    fn applied(&self) -> Option<Position> {
        lock(&self.0.current).position
    }

    fn apply(&mut self, entries: &[Committed]) -> io::Result<()> {
        for entry in entries {
            let (mut current, index) = (lock(&self.0.current), entry.position.index);
            current
                .apply(entry)
                .map_err(|cause| io::Error::other(format!("log entry {index}: {cause}")))?;
            // A large state takes long to save, so it is saved less often.
            let stretch = (current.state.job_count() as u64 >> 14).next_power_of_two();
            if index.is_multiple_of(self.0.checkpoint_interval * stretch) {
                *lock(&self.0.due) = Some(current.clone());
                self.0.became_due.notify_one();
            }
        }
        self.0.advanced.notify_waiters();
        Ok(())
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
