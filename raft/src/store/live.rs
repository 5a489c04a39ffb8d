//! The store of a running member: the task that writes frames, the reads of other tasks, and
//! stopping.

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
use super::erase::{Erasure, ErasurePlan};
use super::files::{self, LOG, NamedFile};
use super::frame::ChainedEntry;
use super::pack_cache::{PackCache, PackPlace};
use super::state::{BatchBudget, BatchNumber, EntryLocation, PendingFrame, StoreState};
use super::{AttachmentPacks, LogReader, Store, pack};
use crate::entry::Vote;
use crate::runtime::lend;
use crate::watch::Watched;
use crate::{Access, Disk, Error, Position, Runtime, StoreError, lock, timing};

#[derive(Default)]
pub struct WriterProgress {
    synced: BatchNumber,
    pub disk_full: bool,
    /// Why this replica has stopped. The first reason stays.
    pub stopped: Option<Error>,
    /// Whether the writer has ended and unlocked the disk.
    closed: bool,
}

/// The frames that have been written since the start, and how long they took to be durable.
#[derive(Clone, Copy, Debug, Default)]
pub struct SyncStats {
    pub count: u64,
    pub total: Duration,
    /// A moving mean over the last few dozen frames.
    pub lately: Duration,
}

pub struct LiveStore {
    disk: Arc<dyn Disk>,
    state: Mutex<StoreState>,
    work: Notify,
    pub progress: Watched<WriterProgress>,
    pub committed: Watched<Option<u64>>,
    /// The last batch that Raft was told is durable. With a full disk, that batch may not be synced
    /// yet.
    presumed: AtomicU64,
    /// How long the last vote of an election took to sync.
    vote_took: Mutex<Duration>,
    syncs: Mutex<SyncStats>,
    pack_cache: Mutex<PackCache>,
}

impl LiveStore {
    pub fn start<R: Runtime>(Store { disk, state, appender, lock, .. }: Store) -> Arc<Self> {
        let store = Arc::new(Self {
            disk,
            committed: Watched::new(state.committed),
            state: Mutex::new(state),
            work: Notify::new(),
            progress: Watched::new(WriterProgress::default()),
            presumed: AtomicU64::new(0),
            vote_took: Mutex::default(),
            syncs: Mutex::default(),
            pack_cache: Mutex::default(),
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

    pub(super) fn disk(&self) -> Arc<dyn Disk> {
        self.disk.clone()
    }

    pub fn state(&self) -> MutexGuard<'_, StoreState> {
        lock(&self.state)
    }

    /// Changes the state in memory, and wakes the writer to put the change on disk.
    pub fn change<T>(&self, change: impl FnOnce(&mut StoreState) -> T) -> T {
        let result = change(&mut self.state());
        self.work.notify_one();
        result
    }

    pub fn commit(&self, index: u64) {
        self.state().commit(index);
        self.committed.send_if_greater(Some(index));
    }

    /// Records a vote. openraft's core waits for this call, so the call returns before the sync
    /// where that is safe.
    pub async fn save_vote(&self, vote: Vote) -> Result<(), Error> {
        let (ticket, settled) =
            self.change(|state| (state.set_vote(vote), state.all_entries_are_synced()));
        // A committed vote only records who won, which promises nothing, and it is written ahead of
        // the winner's entries. But openraft takes a saved vote to mean that all earlier entries
        // are synced too.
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

    /// Whether Raft is acting on a vote that a full disk has not stored yet. Until the vote is
    /// stored, this member must send no request and no answer.
    pub fn has_unsynced_vote(&self) -> bool {
        self.presumed.load(SeqCst) > self.progress.get().synced
    }

    /// How long this member's vote took to sync, if it was cast in an election that has no winner
    /// yet.
    pub fn open_election_sync(&self) -> Option<Duration> {
        let vote = self.state().vote;
        vote.filter(|vote| !vote.committed).map(|_| *lock(&self.vote_took))
    }

    /// Waits while the disk is far behind. Followers can commit without the leader's disk, so
    /// nothing else would bound the leader's backlog.
    pub async fn wait_for_backlog(&self) {
        self.progress
            .until(|now| now.disk_full || now.stopped.is_some() || !self.state().is_backlogged())
            .await;
    }

    pub fn syncs(&self) -> SyncStats {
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

    /// The writer's loop. All changes that queue up during one sync share the next sync, so commits
    /// are batched without a delay.
    async fn write_until_stopped<R: Runtime>(&self, mut appender: Appender) -> Result<(), Error> {
        loop {
            let stopping = self.is_stopped();
            let next = self.state().next_batch();
            if let Some(batch) = next {
                appender = self.write::<R>(appender, batch).await?;
            } else if stopping {
                if !self.state().queue_closing_frame() {
                    return Ok(());
                }
            } else if timeout(timing::IDLE, self.work.notified()).await.is_err()
                && !self.state().queue_closing_frame()
            {
                let recorded = self.state().recorded;
                tokio::select! {
                    biased;
                    () = self.work.notified() => {}
                    () = self.committed.until(|committed| *committed > recorded) => {}
                }
            }
        }
    }

    /// Writes and syncs one frame, waiting for room for as long as it takes.
    async fn write<R: Runtime>(
        &self,
        appender: Appender,
        batch: PendingFrame,
    ) -> Result<Appender, Error> {
        let mut job = (appender, batch);
        let place = loop {
            let began = Instant::now();
            // Write and sync in two steps, so that a simulated crash can fall between them.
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
        self.progress.update(|progress| {
            progress.synced = batch.ticket;
            progress.disk_full = false;
        });
        batch.on_synced.into_iter().for_each(|call| call());
        Ok(appender)
    }

    /// Reads entries from the start of the range: at least one, if the log has it, and at most
    /// about a batch.
    pub async fn read<R: Runtime>(&self, wanted: Range<u64>) -> Result<Vec<ChainedEntry>, Error> {
        let source = self.state().find(wanted);
        match source {
            EntryLocation::Memory(entries) => Ok(entries),
            EntryLocation::Disk(on_disk) => {
                self.on_disk::<R, _>(move |disk| on_disk.read(disk)).await
            }
        }
    }

    /// A batch of entries from the start of the range, with their attachments' bytes.
    pub async fn read_to_send<R: Runtime>(
        &self,
        wanted: Range<u64>,
    ) -> Result<Vec<ChainedEntry>, Error> {
        let mut batch = Vec::<ChainedEntry>::new();
        let mut budget = BatchBudget::default();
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

    /// Like `read`, but blocks the calling thread.
    pub fn read_here(&self, wanted: Range<u64>) -> Result<Vec<ChainedEntry>, Error> {
        let source = self.state().find(wanted);
        match source {
            EntryLocation::Memory(entries) => Ok(entries),
            EntryLocation::Disk(on_disk) => {
                on_disk.read(&*self.disk).map_err(|error| self.failed(error))
            }
        }
    }

    /// Opens the files for reading, once they record that the entry at `index` is committed.
    pub async fn files<R: Runtime>(
        &self,
        index: u64,
    ) -> Result<(LogReader, AttachmentPacks), Error> {
        self.until(|state| state.recorded >= Some(index)).await?;
        let disk = self.disk.clone();
        self.on_disk::<R, _>(move |_| {
            Ok((LogReader::on(disk.clone(), LOG)?, AttachmentPacks::on(disk)))
        })
        .await
    }

    pub async fn erase<R: Runtime>(&self, erasure: Erasure) -> Result<(), Error> {
        let before = erasure.index();
        self.until(|state| state.synced > before).await?;
        let plan = ErasurePlan::new(&self.state(), erasure);
        self.state().evict_below(before);
        self.on_disk::<R, _>(move |disk| plan.run(disk)).await
    }

    /// Waits until `holds` is true of the state, which is checked again after each sync.
    async fn until(&self, holds: impl Fn(&StoreState) -> bool) -> Result<(), Error> {
        self.progress.until(|now| now.stopped.is_some() || holds(&self.state())).await;
        self.progress.get().stopped.clone().map_or(Ok(()), Err)
    }

    /// Returns `None` if the entry has no attachment of this name, and `Some(None)` if the
    /// attachment was erased. This blocks.
    pub fn attachment(&self, index: u64, name: [u8; 32]) -> Result<Option<Option<Bytes>>, Error> {
        let known = lock(&self.pack_cache).get(index, name);
        if let Some(place) = known {
            return self.read_packed(place, name).map(Some);
        }
        let Some(entry) = self.read_here(index..index.saturating_add(1))?.pop() else {
            return Ok(None);
        };
        let Some(nth) = entry.payload.names().iter().position(|each| *each == name) else {
            return Ok(None);
        };
        if let Some(bytes) = entry.payload.attached.get(nth) {
            return Ok(Some(bytes.clone()));
        }
        if Some(index) <= *self.committed.get() {
            lock(&self.pack_cache).note(&entry);
        }
        let place = PackPlace { pack: entry.packed.pack, offset: entry.packed.offsets[nth] };
        self.read_packed(place, name).map(Some)
    }

    fn read_packed(&self, place: PackPlace, name: [u8; 32]) -> Result<Option<Bytes>, Error> {
        let pack = open_pack(&*self.disk, place.pack);
        let read = pack.and_then(|pack| pack::read(&pack, place.offset, &name));
        read.map_err(|error| self.failed(error))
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
    pub(super) fn failed(&self, error: StoreError) -> Error {
        let fatal = error.needs_repair();
        let error = Error::from(error);
        if fatal {
            self.stop(error.clone());
        }
        error
    }
}

fn open_pack(disk: &dyn Disk, pack: u64) -> files::Result<NamedFile> {
    NamedFile::open(disk, &files::pack_path(pack), Access::Read)
}

/// Reads the attachments of entries from one segment, and drops the entries that exceed a batch.
fn fetch_attachments(
    disk: &dyn Disk,
    entries: Vec<ChainedEntry>,
) -> files::Result<Vec<ChainedEntry>> {
    let pack = open_pack(disk, entries[0].packed.pack)?;
    let mut filled = Vec::new();
    let mut budget = BatchBudget::default();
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
