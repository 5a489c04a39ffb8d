//! Operations on a controller's data folder while no controller runs on it: founding, repair,
//! backup and restore.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail, ensure};
use muster_core::decide;
use muster_core::decide::ForkRequest;
use muster_core::index::IndexedFacts;
use muster_core::state::State;
use muster_proto::Address;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Batch, BatchId, Caller, Event, Transaction};
use muster_raft::{Erasure, LocalDisk, Position, Record, Store, StoreError};
use muster_slurm::units::{JobId, Time};
use prost::Message;

use crate::audit::{CopiedLog, ReadProgress};
use crate::replica::{batch, unfit};

/// Creates the empty log of one of a new cluster's controllers. Each controller must be given the
/// same `founders`.
pub fn found(data: &Path, name: &str, founders: &[Address]) -> Result<()> {
    let founders = Vec::from_iter((1..).zip(founders).map(|(id, address)| address.member(id)));
    let me = founders.iter().find(|founder| founder.name == name).cloned();
    let me = me.with_context(|| format!("{name} is not among the controllers"))?;
    Ok(Store::create(LocalDisk::new(data), me, Some(founders))?)
}

pub fn must_be_stopped(data: &Path) -> Result<()> {
    match Store::open(LocalDisk::new(data)) {
        Err(in_use @ StoreError::InUse { .. }) => bail!("{in_use}; stop the controller first"),
        _ => Ok(()),
    }
}

/// Gives a stopped controller an empty log under a new id, so that it copies its peers' log when it
/// starts. The controller has forgotten its votes, so under its old id it could help elect a second
/// leader.
///
/// Nothing is deleted. Returns the folder that the old files were moved to, if there were any.
pub fn reset(data: &Path, address: &Address) -> Result<Option<PathBuf>> {
    must_be_stopped(data)?;
    let id = new_id()?;
    // The old files stay inside the data folder, which may be a file system of its own.
    let aside = data.join(format!("replaced-{id:016x}"));
    let mut kept = None;
    for entry in std::fs::read_dir(data).into_iter().flatten() {
        let name = entry?.file_name();
        if !name.as_encoded_bytes().starts_with(b"replaced-") && name != "lost+found" {
            std::fs::create_dir_all(kept.insert(aside.clone()))?;
            std::fs::rename(data.join(&name), aside.join(&name))?;
        }
    }
    Store::create(LocalDisk::new(data), address.member(id), None)?;
    Ok(kept)
}

fn new_id() -> Result<u64> {
    getrandom::u64().map_err(|error| anyhow!("no randomness: {error}"))
}

/// A log that belongs to no cluster member and is filled from another log's files, for a backup or
/// a restore.
pub struct LogMirror(Store);

impl LogMirror {
    /// Opens the mirror in `folder`, and creates it if the folder has no log.
    pub fn open(folder: &Path, owner: &Address) -> Result<Self> {
        match Store::create(LocalDisk::new(folder), owner.member(new_id()?), None) {
            Ok(()) | Err(StoreError::Exists { .. }) => {}
            Err(error) => return Err(error.into()),
        }
        let store = Store::open(LocalDisk::new(folder))?;
        let is_mirror =
            *store.me() == owner.member(store.me().id) && !store.members().contains(store.me());
        ensure!(is_mirror, "{} holds the log of {}", folder.display(), store.me().name);
        Ok(Self(store))
    }

    pub fn head(&self) -> Option<Position> {
        self.0.head()
    }

    /// Copies the new entries up to index `through`, then carries out the erasures that were logged
    /// after index `erased_through`.
    pub fn pull(
        &mut self,
        source: &CopiedLog,
        through: u64,
        erased_through: u64,
        mut progress: impl FnMut((u64, u64)),
    ) -> Result<()> {
        let packs = source.packs().context("the attachments are not beside the log")?;
        let reader = source.reader()?;
        let sizes = ReadProgress::new(&reader);
        let mut last = None;
        let mut erasure = Erasure::default();
        self.0.pull((reader, packs), through, |entry, reader| {
            progress(sizes.of(reader));
            let is_standing = |batch: &Batch| {
                batch.after == last && batch.id.is_some_and(|id| id.term == entry.position.term)
            };
            if let Some(batch) = batch(entry).ok().flatten().filter(is_standing) {
                last = batch.id;
                let index = entry.position.index;
                let names = erased(&batch).filter(|_| index > erased_through);
                erasure.names.extend(names.map(|name| (name, index)));
            }
        })?;
        // An erasure reads every segment, so all are done together.
        if !erasure.names.is_empty() {
            self.0.erase(erasure)?;
        }
        Ok(())
    }

    pub fn into_survivor(self) -> Result<SurvivingLog> {
        SurvivingLog::of(self.0)
    }
}

fn erased(batch: &Batch) -> impl Iterator<Item = [u8; 32]> {
    let events = batch
        .transactions
        .iter()
        .flat_map(|transaction| &transaction.events)
        .flat_map(|event| &event.kind);
    let erased = events
        .filter_map(|event| if let Kind::Erased(erased) = event { Some(erased) } else { None });
    erased.flat_map(|it| &it.attachments).flat_map(|name| name[..].try_into())
}

/// The one copy of a log from which a cluster is to continue, once the other copies are lost.
pub struct SurvivingLog {
    store: Store,
    /// The state after every entry in the log. An entry that is not known to be committed may still
    /// have been, so it is included.
    pub state: State,
}

impl SurvivingLog {
    pub fn open(data: &Path) -> Result<Self> {
        must_be_stopped(data)?;
        Self::of(Store::open(LocalDisk::new(data))?)
    }

    fn of(store: Store) -> Result<Self> {
        let mut state = IndexedFacts::default();
        store.visit(|entry| {
            if let Some(batch) = batch(&entry)? {
                state.apply(&batch, entry.position.term).map_err(|cause| unfit(&entry, cause))?;
            }
            anyhow::Ok(())
        })?;
        ensure!(state.founded().is_some(), "this log has no events");
        Ok(Self { store, state: State::from(state.facts().clone()) })
    }

    pub fn head(&self) -> Position {
        self.store.head().unwrap_or_default()
    }

    /// Returns how many entries at the end of the log are not known to be committed.
    pub fn doubtful(&self) -> u64 {
        self.head().index - self.store.committed().unwrap_or(0)
    }

    pub fn address(&self) -> Result<Address> {
        Address::of_member(self.store.me()).context("the log has no address")
    }

    /// Returns the names of the other members.
    pub fn others(&self) -> Vec<String> {
        let me = self.store.me();
        let members = self.store.members().into_iter().filter(|member| member != me);
        BTreeSet::from_iter(members.map(|member| member.name)).into_iter().collect()
    }

    /// Starts a new epoch with this log's owner as the only controller, and returns the resulting
    /// state.
    pub fn fork(
        self,
        caller: Caller,
        ca_certificate: String,
        retired: Vec<String>,
        first_job: Option<JobId>,
    ) -> Result<State> {
        let Self { store, mut state } = self;
        let clock = SystemTime::UNIX_EPOCH.elapsed()?;
        let epoch = clock.as_secs().max(store.term() + 1);
        let mut then = state.clone();
        then.advance(Time(0) + clock);
        let events = decide::fork(&then, ForkRequest { epoch, ca_certificate, retired, first_job });
        let events = events.map_err(anyhow::Error::msg)?.into_iter();
        let events = events.map(|kind| Event { kind: Some(kind) }).collect();
        let batch = Batch {
            id: Some(BatchId { term: epoch, sequence: 0 }),
            after: state.last_batch(),
            time_ms: then.now().0,
            transactions: vec![Transaction { origin: Some(Origin::Caller(caller)), events }],
        };
        state.apply(&batch, epoch)?;
        store
            .fork(epoch, Record { body: batch.encode_to_vec().into(), attachments: Vec::new() })?;
        Ok(state)
    }
}
