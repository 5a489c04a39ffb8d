//! A shadow's log: the files of an ordinary log, written by one process with no cluster.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use muster_client::console;
use muster_client::visible::visible;
use muster_core::facts::{Facts, Job};
use muster_core::index::IndexedFacts;
use muster_core::policy::decay::remainder;
use muster_core::state::State;
use muster_proto::Address;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Batch, BatchId, Caller, Event, Founded, Transaction, UsageDecayed, User};
use muster_raft::{LocalDisk, MAX_BODY_BYTES, Record, Store, StoreError};
use muster_slurm::units::{JobId, Minutes, Time};
use prost::Message;

const TERM: u64 = 1;
/// A batch is closed once it has this many bytes.
const BATCH_BYTES: usize = 1 << 20;
/// The name of the log's only member, and of the host that its events come from.
const WRITER: &str = "shadow";

/// The last attempt of a job that has ended in the log.
#[derive(Clone, Copy)]
pub struct EndedAttempt {
    pub number: u32,
    /// Slurm tells a job's attempts apart by this time, which rises from each to the next.
    pub submitted: Time,
}

/// Call [`advance`](Self::advance) and [`record`](Self::record) any number of times, then
/// [`commit`](Self::commit). After an error, the value must not be used again.
pub struct ShadowLog {
    store: Store,
    pub state: State,
    pub ended: BTreeMap<JobId, EndedAttempt>,
    /// The transactions of the batch that is being made, and their size.
    transactions: Vec<Transaction>,
    bytes: usize,
    unwritten: Vec<Record>,
    warnings: BTreeSet<String>,
}

impl ShadowLog {
    /// Opens the log in `folder`, or creates it there. Only one process can have it open.
    pub fn open(folder: &Path) -> Result<Self> {
        let name = folder.display();
        // The log holds all that this user may see of other users' jobs.
        let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
        made.with_context(|| format!("cannot create {name}"))?;
        let is_usable = folder.read_dir()?.next().is_none()
            || ["identity", "identity.new"].iter().any(|file| folder.join(file).exists());
        ensure!(is_usable, "{name} holds other files; name an empty folder");
        let me = Address { name: WRITER.into(), host: String::new(), port: 0 }.member(1);
        match Store::create(LocalDisk::new(folder), me.clone(), Some(vec![me.clone()])) {
            Ok(()) | Err(StoreError::Exists { .. }) => {}
            Err(error) => return Err(error.into()),
        }
        let store = Store::open(LocalDisk::new(folder))?;
        ensure!(*store.me() == me, "{name} holds the log of {}", store.me().name);
        let mut facts = IndexedFacts::default();
        let mut ended = BTreeMap::new();
        store.visit(|entry| {
            if let Some(body) = &entry.body {
                let batch = Batch::decode(&body[..])?;
                ended.extend(facts.apply(&batch, entry.position.term)?.iter().map(ended_attempt));
            }
            anyhow::Ok(())
        })?;
        Ok(Self {
            store,
            state: State::from(facts.facts().clone()),
            ended,
            transactions: Vec::new(),
            bytes: 0,
            unwritten: Vec::new(),
            warnings: BTreeSet::new(),
        })
    }

    /// Begins the log at `time`, unless it has begun.
    pub fn found(&mut self, time: Time) -> Result<()> {
        if self.state.founded().is_some() {
            return Ok(());
        }
        self.state.advance(time);
        self.record(Kind::Founded(Founded {
            format_version: muster_proto::format::NEWEST,
            ca_certificate: String::new(),
            operator_uid: Facts::SHADOW_OPERATOR,
        }))
    }

    /// Dates the following events at `time`, or at the log's own time if that is later.
    pub fn advance(&mut self, time: Time) -> Result<()> {
        if time <= self.state.now() {
            return Ok(());
        }
        if !self.transactions.is_empty() {
            self.close_batch()?;
        }
        self.state.advance(time);
        let priorities = self.state.config().priorities.unwrap_or_default();
        let elapsed = time.since(self.state.meters().last_decay().unwrap_or(time));
        if priorities.half_life_minutes == 0
            || elapsed < Minutes(priorities.period_minutes).horizon()
        {
            return Ok(());
        }
        let factor_billionths = remainder(elapsed, Minutes(priorities.half_life_minutes).horizon());
        self.record(Kind::UsageDecayed(UsageDecayed { factor_billionths, ..<_>::default() }))
    }

    pub fn record(&mut self, event: Kind) -> Result<()> {
        self.transact(None, event)
    }

    /// Records what somebody asked Slurm for, which `muster whatif` then asks for too. Slurm does not
    /// say who changed a job, so such a change has no `user`.
    pub fn record_request(&mut self, user: Option<User>, event: Kind) -> Result<()> {
        let unknown =
            || User { uid: Facts::SHADOW_OPERATOR, name: "unknown".into(), ..User::default() };
        let user = Some(user.unwrap_or_else(unknown));
        let caller = Caller { user, host: WRITER.into(), ..Caller::default() };
        self.transact(Some(Origin::Caller(caller)), event)
    }

    /// Makes the events durable, and the log's time with them.
    pub fn commit(&mut self) -> Result<()> {
        self.close_batch()?;
        Ok(self.store.append(TERM, std::mem::take(&mut self.unwritten))?)
    }

    /// Says on standard error what the log lacks, unless this process has said so before.
    pub fn warn(&mut self, text: String) {
        if !self.warnings.contains(&text) {
            console::notice("muster", format_args!("warning: {}", visible(text.as_bytes())));
            self.warnings.insert(text);
        }
    }

    fn transact(&mut self, origin: Option<Origin>, event: Kind) -> Result<()> {
        let transaction = Transaction { origin, events: vec![Event { kind: Some(event) }] };
        self.ended.extend(self.state.transact(&transaction)?.iter().map(ended_attempt));
        self.bytes += transaction.encoded_len();
        self.transactions.push(transaction);
        if self.bytes >= BATCH_BYTES { self.close_batch() } else { Ok(()) }
    }

    fn close_batch(&mut self) -> Result<()> {
        let after = self.state.last_batch();
        let id = BatchId { term: TERM, sequence: after.map_or(0, |last| last.sequence + 1) };
        let transactions = std::mem::take(&mut self.transactions);
        let batch = Batch { id: Some(id), after, time_ms: self.state.now().0, transactions };
        let body = batch.encode_to_vec();
        ensure!(body.len() <= MAX_BODY_BYTES, "an event has over {} MiB", MAX_BODY_BYTES >> 20);
        self.state.seal(id);
        self.bytes = 0;
        self.unwritten.push(Record { body: body.into(), attachments: Vec::new() });
        Ok(())
    }
}

fn ended_attempt(job: &Job) -> (JobId, EndedAttempt) {
    (job.id(), EndedAttempt { number: job.attempt.number, submitted: job.submitted })
}
