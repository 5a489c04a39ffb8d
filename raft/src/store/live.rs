//! A store in use: the task that writes its frames, the reads that other tasks make, and how it
//! stops.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use openraft::async_runtime::watch::WatchSender;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::appender::Appender;
use super::erase::{Erasure, Sweep};
use super::files::{self, Handle, LOG};
use super::frame::Stored;
use super::state::{Batch, Budget, Source, State, Ticket};
use super::{Packs, Reader, Store, pack};
use crate::entry::Vote;
use crate::runtime::lend;
use crate::watch::Watched;
use crate::{Access, Disk, Error, Position, Runtime, StoreError, lock, timing};

#[derive(Default)]
pub struct Progress {
    synced: Ticket,
    pub disk_full: bool,
    /// Why this replica has stopped. The first reason stays.
    pub stopped: Option<Error>,
    /// The writer has ended and let go of the disk.
    closed: bool,
}

/// The frames that have been written since the start, and how long they took to be durable.
#[derive(Clone, Copy, Debug, Default)]
pub struct Syncs {
    pub count: u64,
    pub total: Duration,
    /// A mean over the last few dozen.
    pub lately: Duration,
}

pub struct LiveStore {
    disk: Arc<dyn Disk>,
    state: Mutex<State>,
    work: Notify,
    pub progress: Watched<Progress>,
    pub committed: Watched<Option<u64>>,
    /// The last batch that Raft was let take for durable.
    presumed: AtomicU64,
    /// How long the last vote of an election took to sync.
    vote_took: Mutex<Duration>,
    syncs: Mutex<Syncs>,
}

impl LiveStore {
    pub fn start<R: Runtime>(Store { disk, state, appender, lock, .. }: Store) -> Arc<Self> {
        let store = Arc::new(Self {
            disk,
            committed: Watched::new(state.committed),
            state: Mutex::new(state),
            work: Notify::new(),
            progress: Watched::new(Progress::default()),
            presumed: AtomicU64::new(0),
            vote_took: Mutex::default(),
            syncs: Mutex::default(),
        });
        let writer = store.clone();
        R::spawn(async move {
            if let Err(error) = writer.write_until_stopped::<R>(appender).await {
                writer.stop(error);
            }
            drop(lock);
            writer.progress.update(|progress| progress.closed = true);
        });
        store
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Makes a change that the writer is to put on disk.
    pub fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state());
        self.work.notify_one();
        result
    }

    pub fn commit(&self, index: u64) {
        self.state().commit(index);
        self.committed.send_if_greater(Some(index));
    }

    /// Records a vote. Raft's core waits for this, so it returns early where it safely can.
    pub async fn save_vote(&self, vote: Vote) -> Result<(), Error> {
        let (ticket, settled) =
            self.change(|state| (state.set_vote(vote), state.all_entries_are_synced()));
        // Learning who won promises nothing, and is written ahead of the winner's entries. But Raft
        // takes a saved vote to mean that all earlier entries are synced too.
        if vote.committed && settled {
            return Ok(());
        }
        let began = Instant::now();
        self.progress
            .until(|now| now.synced >= ticket || now.disk_full || now.stopped.is_some())
            .await;
        self.presumed.store(ticket, SeqCst);
        *lock(&self.vote_took) = began.elapsed();
        self.progress.get().stopped.clone().map_or(Ok(()), Err)
    }

    /// Whether Raft acts on a vote that a full disk has yet to take. Until it does, no word may
    /// leave this member.
    pub fn must_keep_silent(&self) -> bool {
        self.presumed.load(SeqCst) > self.progress.get().synced
    }

    /// How long this member's vote took to sync, if it was cast in an election that has no winner
    /// yet.
    pub fn open_election_sync(&self) -> Option<Duration> {
        let vote = self.state().vote;
        vote.filter(|vote| !vote.committed).map(|_| *lock(&self.vote_took))
    }

    /// Waits while the disk is far behind. Followers can commit without the leader's disk, so
    /// nothing else would bound its backlog.
    pub async fn keep_up(&self) {
        self.progress
            .until(|now| now.disk_full || now.stopped.is_some() || !self.state().is_backlogged())
            .await;
    }

    pub fn syncs(&self) -> Syncs {
        *lock(&self.syncs)
    }

    fn count_sync(&self, took: Duration) {
        let mut syncs = lock(&self.syncs);
        syncs.count += 1;
        syncs.total += took;
        let weight = syncs.count.min(32) as u32;
        syncs.lately = (syncs.lately * (weight - 1) + took) / weight;
    }

    pub fn is_full(&self) -> bool {
        self.progress.get().disk_full
    }

    pub fn is_stopped(&self) -> bool {
        self.progress.get().stopped.is_some()
    }

    pub fn stop(&self, reason: Error) {
        self.progress.update(|progress| {
            if progress.stopped.is_none() && !matches!(reason, Error::ShutDown) {
                tracing::error!("{reason}");
            }
            progress.stopped.get_or_insert(reason);
        });
        self.work.notify_one();
    }

    pub async fn stopped(&self) -> Error {
        self.progress.find(|progress| progress.stopped.clone()).await
    }

    pub async fn closed(&self) {
        self.progress.until(|progress| progress.closed).await;
    }

    /// Whatever queues up during one sync shares the next, so commits batch with no delay of their
    /// own.
    async fn write_until_stopped<R: Runtime>(&self, mut appender: Appender) -> Result<(), Error> {
        loop {
            let stopping = self.is_stopped();
            let next = self.state().next_batch();
            if let Some(batch) = next {
                appender = self.write::<R>(appender, batch).await?;
            } else if stopping {
                if !self.state().round_off() {
                    return Ok(());
                }
            } else if timeout(timing::IDLE, self.work.notified()).await.is_err() {
                self.state().round_off();
            }
        }
    }

    /// Writes and syncs one frame, waiting for room for as long as it takes.
    async fn write<R: Runtime>(&self, appender: Appender, batch: Batch) -> Result<Appender, Error> {
        let mut job = (appender, batch);
        let place = loop {
            let began = Instant::now();
            // Two steps, so that a simulated crash can fall between them.
            let written;
            (job, written) =
                lend::<R, _, _>(job, |(appender, batch)| appender.write(&mut batch.frame)).await?;
            let synced;
            (job, synced) =
                lend::<R, _, _>(job, |(appender, _)| written.and_then(|()| appender.sync()))
                    .await?;
            match synced {
                Ok(place) => {
                    self.count_sync(began.elapsed());
                    break place;
                }
                Err(error) if error.is_disk_full() && self.disk.draw_on_reserve() => {}
                Err(error) if error.is_disk_full() && !self.is_stopped() => {
                    if !self.is_full() {
                        tracing::warn!("{error}; waiting for room");
                        self.progress.update(|progress| progress.disk_full = true);
                    }
                    sleep(timing::FULL_RETRY).await;
                }
                Err(error) => return Err(error.into()),
            }
        };
        let (appender, batch) = job;
        if self.is_full() {
            tracing::info!("the log's disk has room again");
        }
        self.state().note_synced(place, &batch.frame);
        self.progress
            .update(|progress| (progress.synced, progress.disk_full) = (batch.ticket, false));
        batch.on_synced.into_iter().for_each(|call| call());
        Ok(appender)
    }

    /// Some entries from the start of the range: at least one, if the log has it, and about a batch
    /// at most.
    pub async fn read<R: Runtime>(&self, wanted: Range<u64>) -> Result<Vec<Stored>, Error> {
        let source = self.state().find(wanted);
        match source {
            Source::Memory(entries) => Ok(entries),
            Source::Disk(stretch) => self.on_disk::<R, _>(move |disk| stretch.read(disk)).await,
        }
    }

    /// A batch of entries from the start of the range, with their attachments' bytes.
    pub async fn read_to_send<R: Runtime>(&self, wanted: Range<u64>) -> Result<Vec<Stored>, Error> {
        let (mut batch, mut budget) = (Vec::<Stored>::new(), Budget::default());
        loop {
            let mut entries = self.read::<R>(wanted.start + batch.len() as u64..wanted.end).await?;
            if entries.is_empty() {
                return Ok(batch);
            }
            if !entries.iter().all(|entry| entry.payload.has_its_attachments()) {
                entries =
                    self.on_disk::<R, _>(move |disk| fetch_attachments(disk, entries)).await?;
            }
            for entry in entries {
                if !budget.admits(&entry) {
                    return Ok(batch);
                }
                batch.push(entry);
            }
        }
    }

    pub async fn position<R: Runtime>(&self, index: u64) -> Result<Option<Position>, Error> {
        Ok(self.read::<R>(index..index + 1).await?.pop().map(|entry| entry.position))
    }

    /// As `read`, but it blocks.
    pub fn read_here(&self, wanted: Range<u64>) -> Result<Vec<Stored>, Error> {
        let source = self.state().find(wanted);
        match source {
            Source::Memory(entries) => Ok(entries),
            Source::Disk(stretch) => stretch.read(&*self.disk).map_err(|error| self.failed(error)),
        }
    }

    /// The files, once they say that the entry at `index` is committed.
    pub async fn files<R: Runtime>(&self, index: u64) -> Result<(Reader, Packs), Error> {
        self.until(|state| state.recorded >= Some(index)).await?;
        let disk = self.disk.clone();
        self.on_disk::<R, _>(move |_| Ok((Reader::on(disk.clone(), LOG)?, Packs::on(disk)))).await
    }

    pub async fn erase<R: Runtime>(&self, erasure: Erasure) -> Result<(), Error> {
        let before = erasure.index();
        self.until(|state| state.synced > before).await?;
        let sweep = Sweep::new(&self.state(), erasure);
        self.state().evict_below(before);
        self.on_disk::<R, _>(move |disk| sweep.run(disk)).await
    }

    /// Waits for something that a sync brings about.
    async fn until(&self, holds: impl Fn(&State) -> bool) -> Result<(), Error> {
        self.progress.until(|now| now.stopped.is_some() || holds(&self.state())).await;
        self.progress.get().stopped.clone().map_or(Ok(()), Err)
    }

    /// `None` if the entry has none of this name, and `Some(None)` if it was erased.
    pub async fn attachment<R: Runtime>(
        &self,
        index: u64,
        name: [u8; 32],
    ) -> Result<Option<Option<Bytes>>, Error> {
        let Some(entry) = self.read::<R>(index..index.saturating_add(1)).await?.pop() else {
            return Ok(None);
        };
        let Some(nth) = entry.payload.names().iter().position(|each| *each == name) else {
            return Ok(None);
        };
        if let Some(bytes) = entry.payload.attached.get(nth) {
            return Ok(Some(bytes.clone()));
        }
        let read = move |disk: &dyn Disk| {
            pack::read(&open_pack(disk, &entry)?, entry.packed.offsets[nth], &name)
        };
        self.on_disk::<R, _>(read).await.map(Some)
    }

    async fn on_disk<R: Runtime, T: Send + 'static>(
        &self,
        read: impl FnOnce(&dyn Disk) -> files::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let disk = self.disk.clone();
        let read = R::blocking(move || read(&*disk)).await.map_err(Error::internal)?;
        read.map_err(|error| self.failed(error))
    }

    /// A read that finds damage stops the replica, whoever asked for it.
    fn failed(&self, error: StoreError) -> Error {
        let fatal = error.needs_repair();
        let error = Error::from(error);
        if fatal {
            self.stop(error.clone());
        }
        error
    }
}

fn open_pack(disk: &dyn Disk, entry: &Stored) -> files::Result<Handle> {
    Handle::open(disk, &files::pack_path(entry.packed.pack), Access::Read)
}

/// Fills in the attachments of one stretch's entries, and drops the entries past a batch.
fn fetch_attachments(disk: &dyn Disk, entries: Vec<Stored>) -> files::Result<Vec<Stored>> {
    let pack = open_pack(disk, &entries[0])?;
    let (mut filled, mut budget) = (Vec::new(), Budget::default());
    for mut entry in entries {
        let places = entry.packed.offsets.iter().zip(entry.payload.names());
        entry.payload.attached = places
            .map(|(&offset, name)| pack::read(&pack, offset, name))
            .collect::<files::Result<_>>()?;
        if !budget.admits(&entry) {
            break;
        }
        filled.push(entry);
    }
    Ok(filled)
}
