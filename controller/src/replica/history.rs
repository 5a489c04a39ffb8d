//! The history index: ended attempts by end time and by id, and the log entry that carries each
//! attachment. New rows wait in memory and are filed with a checkpoint, so no commit waits for the index.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;

use imbl::OrdMap;
use muster_core::state::Job;
use muster_core::units::{AttachmentName, Attempt, JobId, Time};
use muster_raft::Position;
use serde::{Deserialize, Serialize};

use super::codec::{self, LAYOUT};
use super::shelf::{Row, Shelf};

/// A key's first byte. The rest is big-endian, so that keys sort as their numbers do.
const ATTACHMENT: u8 = b'a';
const BY_END: u8 = b'e';
const BY_ID: u8 = b'i';
const MARK: &[u8] = b"m";

/// Written with every batch of rows.
#[derive(Serialize, Deserialize)]
struct Mark {
    layout: String,
    /// The index has every row that follows from the log up to here.
    through: Position,
    rows: u64,
}

/// The rows that are not yet on the shelf.
#[derive(Clone, Default)]
pub struct Unfiled {
    pub(super) jobs: OrdMap<Attempt, Arc<Job>>,
    pub(super) attachments: OrdMap<AttachmentName, u64>,
}

impl Unfiled {
    pub(super) fn file(&self, shelf: &dyn Shelf, through: Position) -> io::Result<()> {
        let mut rows: Vec<Row> = Vec::new();
        for job in self.jobs.values() {
            let key = end_key(job.end().map_or(Time(0), |end| end.at), job.attempt);
            rows.extend([(id_key(job.attempt), key.clone()), (key, codec::encode(job))]);
        }
        rows.extend(
            self.attachments
                .iter()
                .map(|(name, index)| (attachment_key(*name), codec::encode(index))),
        );
        let mut count = mark(shelf)?.map_or(0, |mark| mark.rows);
        for (key, _) in &rows {
            count += u64::from(shelf.get(key)?.is_none());
        }
        rows.push((
            MARK.to_vec(),
            codec::encode(&Mark { layout: LAYOUT.to_owned(), through, rows: count }),
        ));
        shelf.write(rows)
    }

    pub(super) fn forget(&mut self, filed: &Self) {
        filed.jobs.keys().for_each(|attempt| drop(self.jobs.remove(attempt)));
        self.attachments =
            std::mem::take(&mut self.attachments).relative_complement(filed.attachments.clone());
    }
}

/// How far the index on the shelf goes, once every row is found to be there. `None` if it is empty.
pub(super) fn audit(shelf: &dyn Shelf) -> io::Result<Option<Position>> {
    let mut rows = 0;
    shelf.scan(&[], &mut |key, _| {
        rows += u64::from(key != MARK);
        Ok(ControlFlow::Continue(()))
    })?;
    match mark(shelf)? {
        None if rows == 0 => Ok(None),
        Some(mark) if mark.layout != LAYOUT => Err(io::Error::other("another version wrote it")),
        Some(mark) if mark.rows == rows => Ok(Some(mark.through)),
        _ => Err(io::Error::other("rows are missing")),
    }
}

fn mark(shelf: &dyn Shelf) -> io::Result<Option<Mark>> {
    shelf.get(MARK)?.map(|bytes| codec::decode(&bytes)).transpose()
}

/// The whole index, as of one snapshot or a little later.
#[derive(Clone)]
pub struct History {
    pub(super) shelf: Arc<dyn Shelf>,
    pub(super) unfiled: Unfiled,
}

impl History {
    /// The ended attempts of one job, in order.
    pub fn attempts(&self, job: JobId) -> io::Result<Vec<Arc<Job>>> {
        let (first, last) = (Attempt { job, number: 0 }, Attempt { job, number: u32::MAX });
        let (mut keys, last_key) = (Vec::new(), id_key(last));
        self.shelf.scan(&id_key(first), &mut |key, value| {
            let is_this_job = key <= &last_key[..];
            keys.extend(is_this_job.then(|| value.to_vec()));
            Ok(if is_this_job { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        let mut found: BTreeMap<_, _> =
            self.unfiled.jobs.range(first..=last).map(|(id, job)| (*id, job.clone())).collect();
        for key in keys {
            let job: Arc<Job> = codec::decode(&self.shelf.get(&key)?.unwrap_or_default())?;
            found.insert(job.attempt, job);
        }
        Ok(found.into_values().collect())
    }

    /// Visits the attempts that ended at or after `since`, in no order, and some perhaps twice.
    pub fn ended_since(
        &self,
        since: Time,
        mut visit: impl FnMut(Arc<Job>) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let recent =
            self.unfiled.jobs.values().filter(|job| job.end().is_some_and(|end| end.at >= since));
        if recent.cloned().try_for_each(&mut visit).is_break() {
            return Ok(());
        }
        self.shelf.scan(&end_key(since, Attempt { job: JobId(0), number: 0 }), &mut |key, value| {
            Ok(if key.first() == Some(&BY_END) {
                visit(codec::decode(value)?)
            } else {
                ControlFlow::Break(())
            })
        })
    }

    /// The index of a log entry that carries the attachment.
    pub fn carrier(&self, name: AttachmentName) -> io::Result<u64> {
        if let Some(index) = self.unfiled.attachments.get(&name) {
            return Ok(*index);
        }
        codec::decode(
            &self
                .shelf
                .get(&attachment_key(name))?
                .ok_or_else(|| io::Error::other("an attachment is not indexed"))?,
        )
    }
}

fn id_key(attempt: Attempt) -> Vec<u8> {
    [&[BY_ID][..], &attempt.job.0.to_be_bytes(), &attempt.number.to_be_bytes()].concat()
}

fn end_key(end: Time, attempt: Attempt) -> Vec<u8> {
    [&[BY_END][..], &end.0.max(0).to_be_bytes(), &id_key(attempt)[1..]].concat()
}

fn attachment_key(name: AttachmentName) -> Vec<u8> {
    [&[ATTACHMENT][..], &name.0].concat()
}
