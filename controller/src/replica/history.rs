//! The history index: ended attempts by end time, id and array, what the cluster had to offer over time,
//! and the log entry that carries each attachment. New rows wait in memory and are filed with a checkpoint,
//! so no commit waits for the index.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;

use imbl::OrdMap;
use muster_core::report::{Period, Supply};
use muster_core::state::{Job, Tally};
use muster_core::tasks::TaskSet;
use muster_core::units::{AttachmentName, Attempt, JobId, Time};
use muster_raft::Position;
use serde::{Deserialize, Serialize};

use super::codec::{self, LAYOUT};
use super::shelf::{Row, Shelf};

/// A key's first byte. The rest is big-endian, so that keys sort as their numbers do.
const ATTACHMENT: u8 = b'a';
const BY_END: u8 = b'e';
const BY_ID: u8 = b'i';
const SUPPLY: u8 = b's';
const BY_TASK: u8 = b't';
/// The job that was the last of an array to end, and so holds its tally.
const LAST_OF_ARRAY: u8 = b'l';
const MARK: &[u8] = b"m";
/// In place of the index of a job that ended with several tasks.
const SEVERAL: u32 = u32::MAX;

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
    pub(super) supplies: OrdMap<Time, Arc<Supply>>,
}

impl Unfiled {
    pub(super) fn file(&self, shelf: &dyn Shelf, through: Position) -> io::Result<()> {
        let mut rows: Vec<Row> = Vec::new();
        for job in self.jobs.values() {
            let key = end_key(job.end().map_or(Time(0), |end| end.at), job.attempt);
            let of_array = job.part.iter().flat_map(|part| {
                let task = task_key(part.array, part.tasks.only().unwrap_or(SEVERAL));
                let last = tally(job).map(|_| [&last_key(part.array)[..], &key].concat());
                last.into_iter().chain([[task, id_key(job.attempt)].concat()])
            });
            rows.extend(
                of_array.chain([id_key(job.attempt)]).map(|pointer| (pointer, key.clone())),
            );
            rows.push((key, codec::encode(job)));
        }
        rows.extend(
            self.attachments
                .iter()
                .map(|(name, index)| (attachment_key(*name), codec::encode(index))),
        );
        rows.extend(self.supplies.iter().map(|row| (supply_key(*row.0), codec::encode(&row))));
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
        // A later batch of the same millisecond may have replaced a row since.
        for (time, supply) in &filed.supplies {
            if self.supplies.get(time) == Some(supply) {
                self.supplies.remove(time);
            }
        }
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
        let mut found: BTreeMap<_, _> =
            self.unfiled.jobs.range(first..=last).map(|(id, job)| (*id, job.clone())).collect();
        let _ = self.follow(&id_key(first), &id_key(last), |job| {
            found.insert(job.attempt, job);
            ControlFlow::Continue(())
        })?;
        Ok(found.into_values().collect())
    }

    /// Visits the ended attempts that held these tasks of an array, or any, in no order and some perhaps twice.
    pub fn parts(
        &self,
        array: JobId,
        tasks: Option<&TaskSet>,
        mut visit: impl FnMut(Arc<Job>) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let mut offer = |job: Arc<Job>| {
            let part = job.part.as_ref().filter(|part| part.array == array);
            let is_wanted = part.is_some_and(|it| {
                tasks.is_none_or(|tasks| tasks.common(&it.tasks).next().is_some())
            });
            if is_wanted { visit(job) } else { ControlFlow::Continue(()) }
        };
        let recent = self.unfiled.jobs.values().filter(|job| job.family() == array);
        let mut flow = recent.cloned().try_for_each(&mut offer);
        let spans: Vec<_> = match tasks {
            Some(few) if few.len() < 1024 => few.iter().map(|task| (task, task)).collect(),
            Some(many) => many.first().zip(many.last()).into_iter().collect(),
            None => vec![(0, SEVERAL - 1)],
        };
        for (first, last) in spans.into_iter().chain([(SEVERAL, SEVERAL)]) {
            if flow.is_continue() {
                flow = self.follow(&task_key(array, first), &task_key(array, last), &mut offer)?;
            }
        }
        Ok(())
    }

    /// How an array had fared when it was last over.
    pub fn tally(&self, array: JobId) -> io::Result<Option<Tally>> {
        let mut lasts =
            Vec::from_iter(self.unfiled.jobs.values().filter(|job| job.family() == array).cloned());
        let _ = self.follow(&last_key(array), &last_key(array), |job| {
            lasts.push(job);
            ControlFlow::Continue(())
        })?;
        let tallies = lasts.iter().filter_map(|job| Some((job.end()?.at, tally(job)?)));
        Ok(tallies.max_by_key(|(at, _)| *at).map(|(_, tally)| tally.clone()))
    }

    /// Visits the jobs that are pointed to by the keys from `first` to those that begin with `last`.
    fn follow(
        &self,
        first: &[u8],
        last: &[u8],
        mut visit: impl FnMut(Arc<Job>) -> ControlFlow<()>,
    ) -> io::Result<ControlFlow<()>> {
        let mut keys = Vec::new();
        self.shelf.scan(first, &mut |key, value| {
            let is_within = key <= last || key.starts_with(last);
            keys.extend(is_within.then(|| value.to_vec()));
            Ok(if is_within { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        for key in keys {
            if visit(codec::decode(&self.shelf.get(&key)?.unwrap_or_default())?).is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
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

    /// The supply as the period began, and each change to it within the period, in order.
    pub fn supplies(&self, period: Period) -> io::Result<Vec<(Time, Supply)>> {
        let mut found = BTreeMap::new();
        self.shelf.scan(&supply_key(period.until), &mut |key, value| {
            if key.first() != Some(&SUPPLY) {
                return Ok(ControlFlow::Break(()));
            }
            let (time, supply): (Time, Supply) = codec::decode(value)?;
            found.insert(time, supply);
            Ok(if time > period.since { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        let recent = self.unfiled.supplies.range(..=period.until);
        found.extend(recent.map(|(time, supply)| (*time, (**supply).clone())));
        Ok(found.into_iter().collect())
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

fn tally(job: &Job) -> Option<&Tally> {
    job.end()?.tally.as_ref()
}

fn task_key(array: JobId, task: u32) -> Vec<u8> {
    [&[BY_TASK][..], &array.0.to_be_bytes(), &task.to_be_bytes()].concat()
}

fn last_key(array: JobId) -> Vec<u8> {
    [&[LAST_OF_ARRAY][..], &array.0.to_be_bytes()].concat()
}

fn end_key(end: Time, attempt: Attempt) -> Vec<u8> {
    [&[BY_END][..], &end.0.max(0).to_be_bytes(), &id_key(attempt)[1..]].concat()
}

/// The latest is first, so that a scan can find the last one before a time.
fn supply_key(time: Time) -> Vec<u8> {
    [&[SUPPLY][..], &(i64::MAX - time.0.max(0)).to_be_bytes()].concat()
}

fn attachment_key(name: AttachmentName) -> Vec<u8> {
    [&[ATTACHMENT][..], &name.0].concat()
}
