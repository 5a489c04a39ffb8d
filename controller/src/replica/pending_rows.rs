//! New rows of the history index. They wait in memory and are written with a checkpoint or once
//! they are many, so that a commit seldom waits for the store.

use std::io;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use muster_core::facts::{ArrayOutcome, Job};
use muster_core::view::report::CapacityChange;
use muster_proto::v1::{JobRemarks, ReplacedByEntry};
use muster_raft::Position;
use muster_slurm::units::{AttachmentName, Attempt, JobId, Time};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::attachment_entry::AttachmentIndexEntry;
use super::gpu_error_rows::GpuErrorRows;
use super::job_row::SpecCache;
use super::period_rows::PeriodRows;
use super::store::{HistoryStore, StoreRow};
use super::{codec, key};

/// Stands in a key for the task index of a job that ended with several tasks.
pub const SEVERAL_TASKS: u32 = u32::MAX;

/// The most rows and bytes of jobs in one write to the store. A write takes many times its rows'
/// size in memory.
const BATCH_ROWS: usize = 2048;
const BATCH_BYTES: usize = 1 << 20;
/// The memory that an attachment's pending row takes.
const ATTACHMENT_ROW_BYTES: usize = 256;
/// The memory that a change of the capacity takes, and again for each of its reservations.
const CAPACITY_BYTES: usize = 600;

/// The version of the index. An index of another version is built again from the log, which takes
/// minutes. So it rises only if a key or a row changes its meaning, and not with each release.
const INDEX_VERSION: u32 = 5;

/// The row that says how complete the index is. It is written with every batch of rows.
#[derive(Serialize, Deserialize)]
struct IndexMark {
    version: u32,
    /// The index has every row that follows from the log up to this position.
    through: Position,
    /// How many other rows there are.
    rows: u64,
}

#[derive(Clone, Default)]
pub struct PendingRows {
    pub jobs: OrdMap<Attempt, Arc<Job>>,
    /// Those of `jobs` that are parts of arrays, by array.
    pub parts: OrdSet<(JobId, Attempt)>,
    pub job_bytes: usize,
    /// What is to be merged into each attachment's row.
    pub attachments: OrdMap<AttachmentName, Arc<AttachmentIndexEntry>>,
    /// The changes of the capacity, by time and log index.
    pub capacities: OrdMap<(Time, u64), Arc<CapacityChange>>,
    pub capacity_bytes: usize,
    /// Each an encoded `ReplacedByEntry`, by log index.
    pub replaced: OrdMap<u64, Arc<[u8]>>,
    pub replaced_bytes: usize,
    pub voids: OrdSet<u64>,
    pub gpu_errors: GpuErrorRows,
    /// The erased attachments, by the log index of their erasure.
    pub erasures: OrdMap<u64, Arc<Vec<AttachmentName>>>,
    pub shredded: Option<u64>,
    /// What `sacctmgr modify job` has changed, by the job and the number of the change.
    pub remarks: OrdMap<(JobId, u64), Arc<JobRemarks>>,
    pub periods: PeriodRows,
}

impl PendingRows {
    pub fn add_job(&mut self, job: Job) {
        self.job_bytes += job.footprint();
        self.parts.extend(job.part.as_ref().map(|part| (part.array, job.attempt)));
        self.jobs.insert(job.attempt, Arc::new(job));
    }

    pub fn parts_of(&self, array: JobId) -> impl Iterator<Item = &Arc<Job>> {
        let parts = self.parts.range((array, Attempt { job: JobId(0), number: 0 })..);
        parts.take_while(move |(of, _)| *of == array).map(|(_, attempt)| &self.jobs[attempt])
    }

    pub fn add_capacity(&mut self, at: (Time, u64), capacity: CapacityChange) {
        self.capacity_bytes += footprint(&capacity);
        self.capacities.insert(at, Arc::new(capacity));
    }

    pub fn add_replaced(&mut self, index: u64, replaced: &ReplacedByEntry) {
        if !replaced.events.is_empty() {
            self.replaced_bytes += replaced.encoded_len();
            self.replaced.insert(index, replaced.encode_to_vec().into());
        }
    }

    /// Estimates the memory that the rows take.
    pub fn bytes(&self) -> usize {
        self.job_bytes
            + self.capacity_bytes
            + self.gpu_errors.bytes()
            + self.replaced_bytes
            + self.attachments.len() * ATTACHMENT_ROW_BYTES
    }

    /// Writes the rows, and the row `also`, to the store. Writing the same rows again, as a restart
    /// may, changes nothing.
    pub fn write_to(
        &self,
        store: &dyn HistoryStore,
        through: Position,
        also: Option<StoreRow>,
    ) -> io::Result<()> {
        let mut rows = Vec::new();
        let mut bytes = 0;
        let specs = SpecCache::default();
        for job in self.jobs.values() {
            if rows.len() >= BATCH_ROWS || bytes >= BATCH_BYTES {
                write(store, std::mem::take(&mut rows), None)?;
                bytes = 0;
            }
            let end = key::end(job);
            let of_array = job.part.iter().flat_map(|part| {
                let task = key::task(part.array, part.tasks.only().unwrap_or(SEVERAL_TASKS));
                let last =
                    array_outcome_of(job).map(|_| [&key::last(part.array)[..], &end].concat());
                last.into_iter().chain([[task, key::id(job.attempt)].concat()])
            });
            rows.extend(
                of_array.chain([key::id(job.attempt)]).map(|pointer| (pointer, end.clone())),
            );
            let (value, spec) = specs.encode(job);
            bytes += value.len() + spec.as_ref().map_or(0, |(_, spec)| spec.len());
            rows.extend(spec.into_iter().chain([(end, value)]));
        }
        for (name, pending) in &self.attachments {
            let indexed = AttachmentIndexEntry::clone(pending)
                .merged(AttachmentIndexEntry::load(store, *name)?);
            if indexed.is_erasable() {
                rows.push((key::used(indexed.used, *name), codec::encode(&(indexed.used, name))));
            }
            rows.push((key::attachment(*name), codec::encode(&(name, indexed))));
        }
        rows.extend(self.capacities.iter().map(|row| (key::capacity(*row.0), codec::encode(&row))));
        rows.extend(
            self.voids.iter().map(|index| (key::numbered(key::VOID, *index), codec::encode(index))),
        );
        let replaced = self.replaced.iter();
        rows.extend(
            replaced.map(|(index, row)| (key::numbered(key::REPLACED, *index), row.to_vec())),
        );
        let erasures = self.erasures.iter();
        rows.extend(erasures.map(|row| (key::numbered(key::ERASURE, *row.0), codec::encode(&row))));
        rows.extend(self.shredded.map(|index| (key::SHREDDED.to_vec(), codec::encode(&index))));

        rows.extend(self.remarks.iter().map(|((job, number), remarks)| {
            let number = number.to_be_bytes();
            (
                [&key::remarks_on(*job)[..], &number].concat(),
                [&number[..], &remarks.encode_to_vec()].concat(),
            )
        }));

        rows.extend(self.periods.rows());
        rows.extend(self.gpu_errors.rows());
        rows.extend(also);
        write(store, rows, Some(through))
    }

    pub fn forget(&mut self, written: &Self) {
        for job in written.jobs.keys().filter_map(|attempt| self.jobs.remove(attempt)) {
            self.job_bytes -= job.footprint();
            self.parts.remove(&(job.submitted_id(), job.attempt));
        }
        for row in written.replaced.keys().filter_map(|index| self.replaced.remove(index)) {
            self.replaced_bytes -= row.len();
        }
        written.voids.iter().for_each(|index| _ = self.voids.remove(index));
        written.erasures.keys().for_each(|index| drop(self.erasures.remove(index)));
        written.remarks.keys().for_each(|key| drop(self.remarks.remove(key)));
        self.periods.forget(&written.periods);
        self.gpu_errors.forget(&written.gpu_errors);
        forget_unchanged(&mut self.attachments, &written.attachments);
        forget_unchanged(&mut self.capacities, &written.capacities);
        self.capacity_bytes = self.capacities.values().map(|capacity| footprint(capacity)).sum();
        self.shredded.take_if(|index| Some(*index) == written.shredded);
    }
}

fn footprint(capacity: &CapacityChange) -> usize {
    (1 + capacity.reservations()) * CAPACITY_BYTES
}

/// Writes one batch and updates the mark. If `through` is set, the index then has every row that
/// follows from the log up to that position.
fn write(
    store: &dyn HistoryStore,
    mut rows: Vec<StoreRow>,
    through: Option<Position>,
) -> io::Result<()> {
    rows.sort_by(|a, b| a.0.cmp(&b.0));
    rows.dedup_by(|a, b| a.0 == b.0);
    let before = mark(store)?.map(|mark| mark.through);
    let through = before.into_iter().chain(through).max_by_key(|position| position.index);
    store.write(rows, &|count| {
        let rows = count - u64::from(before.is_some());
        let mark = IndexMark { version: INDEX_VERSION, through: through.unwrap_or_default(), rows };
        (key::MARK.to_vec(), codec::encode(&mark))
    })
}

fn forget_unchanged<K: Ord + Clone, V: PartialEq + Clone>(
    rows: &mut OrdMap<K, V>,
    written: &OrdMap<K, V>,
) {
    for (key, value) in written {
        if rows.get(key) == Some(value) {
            rows.remove(key);
        }
    }
}

pub fn array_outcome_of(job: &Job) -> Option<&ArrayOutcome> {
    job.end()?.array_outcome.as_ref()
}

/// Checks that the store has all its rows, and returns how far into the log they go. Returns `None`
/// if the store is empty.
pub fn check_complete(store: &dyn HistoryStore) -> io::Result<Option<Position>> {
    let rows = store.row_count()?;
    match mark(store)? {
        None if rows == 0 => Ok(None),
        Some(mark) if mark.rows + 1 == rows => Ok(Some(mark.through)),
        _ => Err(io::Error::other("rows are missing")),
    }
}

fn mark(store: &dyn HistoryStore) -> io::Result<Option<IndexMark>> {
    match store.get(key::MARK)?.map(|bytes| codec::decode::<IndexMark>(&bytes)).transpose()? {
        Some(mark) if mark.version != INDEX_VERSION => {
            Err(io::Error::other("another version wrote it"))
        }
        mark => Ok(mark),
    }
}

#[cfg(test)]
mod tests {
    use muster_core::view::report::{CapacityRecorder, ClusterCapacity};
    use muster_slurm::units::Uid;

    use super::*;

    /// These rows are bincode, which cannot tell that a type has changed. If this fails, keep the old
    /// encoding or raise the version.
    #[test]
    fn the_rows_that_are_not_jobs_are_encoded_as_their_version_says() {
        let through = Position { index: 1, term: 2, hash: [3; 32] };
        let mark = IndexMark { version: INDEX_VERSION, through, rows: 4 };
        assert_eq!(codec::encode(&mark), [&[5, 1, 2][..], &[3; 32], &[4]].concat());

        let attachment = AttachmentIndexEntry {
            owner: Some(Uid(5)),
            parts: muster_core::policy::retention::PayloadParts::ENVIRONMENT,
            copies: [6, 7].into(),
            last_of_format_1: Some(8),
            shredded_below: 9,
            used: Time(10),
            erased: Some((11, 12)),
        };
        assert_eq!(codec::encode(&attachment), [1, 5, 2, 2, 6, 7, 1, 8, 9, 20, 1, 11, 12]);

        let mut capacity = ClusterCapacity { all: [("a".into(), 13)].into(), ..<_>::default() };
        capacity.reserved.insert("r".into(), Arc::default());
        let reserved = [1, 1, b'r', 1, 0, 0, 0, 0, 0, 0, 0];
        assert_eq!(
            codec::encode(&CapacityRecorder::default().record(capacity)),
            [&[1, 1, 1, b'a', 13, 0, 0][..], &reserved].concat()
        );
    }
}
