//! Turns each log entry into leaves: one for each record that an event changes, or one for an event
//! that changes none.

use std::collections::BTreeMap;
use std::io;

use bytes::Bytes;
use muster_core::facts::{ApplyError, FORMAT_VERSION};
use muster_core::view::receipt::{JobRecord, Leaf, records_after};
use muster_proto::v1::event::Kind;
use muster_proto::v1::{BatchId, Event, Founded};
use muster_raft::{Committed, Position};
use muster_slurm::units::JobId;
use prost::Message;

use super::TreeError;
use crate::replica::unfit;

/// A `Batch` whose events are left as they are stored, since a later release might encode them
/// differently.
#[derive(Message)]
struct StoredBatch {
    #[prost(message, optional, tag = "1")]
    id: Option<BatchId>,
    #[prost(message, optional, tag = "2")]
    after: Option<BatchId>,
    #[prost(int64, tag = "3")]
    time_ms: i64,
    #[prost(message, repeated, tag = "4")]
    transactions: Vec<StoredTransaction>,
}

#[derive(Message)]
struct StoredTransaction {
    #[prost(bytes = "bytes", repeated, tag = "3")]
    events: Vec<Bytes>,
}

/// All that the next entry's leaves need of the earlier entries, besides the jobs' records.
#[derive(Clone, Message)]
pub struct LogCursor {
    #[prost(uint64, tag = "1")]
    next_index: u64,
    /// The term and hash of the last entry.
    #[prost(uint64, tag = "2")]
    term: u64,
    #[prost(bytes = "vec", tag = "3")]
    hash: Vec<u8>,
    #[prost(message, optional, tag = "4")]
    last_batch: Option<BatchId>,
    /// A hash of every body so far, from which the salts come. Unlike the chain's hash it is never
    /// shown, and it covers random bytes that only auditors see.
    #[prost(bytes = "vec", tag = "5")]
    secret: Vec<u8>,
    /// The first name that the cluster had, so that a new name keeps the origin.
    #[prost(string, optional, tag = "6")]
    first_name: Option<String>,
    #[prost(uint64, tag = "7")]
    epoch: u64,
}

impl LogCursor {
    pub fn next_index(&self) -> u64 {
        self.next_index
    }

    pub fn position(&self) -> Option<Position> {
        let index = self.next_index.checked_sub(1)?;
        Some(Position { index, term: self.term, hash: self.hash[..].try_into().ok()? })
    }

    pub fn cluster(&self) -> Option<&str> {
        self.first_name.as_deref()
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Returns the cursor after `entry`, and the entry's leaves. `size` leaves come before them, and
    /// `last` gives a job's last record among those.
    pub fn read(
        &self,
        entry: &Committed,
        size: u64,
        last: impl Fn(JobId) -> Result<JobRecord, TreeError>,
    ) -> Result<(Self, Vec<Leaf>), TreeError> {
        let Position { index, term, hash } = entry.position;
        let mut next = Self { next_index: index + 1, term, hash: hash.into(), ..self.clone() };
        let mut leaves = Vec::<Leaf>::new();
        let Some(body) = &entry.body else { return Ok((next, leaves)) };
        let secret = blake3::Hasher::new().update(&self.secret).update(body).finalize();
        next.secret = secret.as_bytes().into();

        let unreadable = |cause: io::Error| TreeError::Log(unfit(entry, cause));
        let batch = StoredBatch::decode(body.clone()).map_err(|it| unreadable(it.into()))?;
        if batch.id.is_none_or(|id| id.term != term) || batch.after != self.last_batch {
            return Ok((next, leaves));
        }
        next.last_batch = batch.id;
        // The position in `leaves` of each job's last record.
        let mut changed = BTreeMap::<JobId, usize>::new();
        for stored in batch.transactions.iter().flat_map(|transaction| &transaction.events) {
            let event = Event::decode(stored.clone()).map_err(|it| unreadable(it.into()))?;
            let mut records = Vec::new();
            if let Some(kind) = &event.kind {
                next.note(kind).map_err(|it| unreadable(io::Error::other(it)))?;
                records = records_after(kind, batch.time_ms, |job| match changed.get(&job) {
                    Some(&at) => Ok(leaves[at].record.clone().unwrap_or_default()),
                    None => last(job),
                })?;
            }
            let bare = records.is_empty().then_some(None);
            for record in records.into_iter().map(Some).chain(bare) {
                changed.extend(record.as_ref().map(|record| (JobId(record.job), leaves.len())));
                let number = size + leaves.len() as u64;
                let salt = blake3::keyed_hash(secret.as_bytes(), &number.to_le_bytes());
                let event = blake3::keyed_hash(salt.as_bytes(), stored).to_string();
                leaves.push(Leaf { entry: index, time_ms: batch.time_ms, event, record });
            }
        }
        Ok((next, leaves))
    }

    fn note(&mut self, event: &Kind) -> Result<(), ApplyError> {
        if let &Kind::Founded(Founded { format_version: format, .. }) | &Kind::FormatRaised(format) =
            event
            && format > FORMAT_VERSION
        {
            return Err(ApplyError::NewerFormat(format));
        }
        if let Kind::Configured(config) = event {
            self.first_name.get_or_insert_with(|| config.cluster_name.clone());
        }
        if let Kind::Forked(forked) = event {
            self.epoch = forked.epoch;
        }
        Ok(())
    }
}
