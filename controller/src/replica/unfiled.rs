//! New rows of the index. They wait in memory and are filed with a checkpoint or once they are
//! many, so that a commit seldom waits for the shelf.

use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use muster_core::report::SupplyChange;
use muster_core::state::{Job, Tally};
use muster_raft::Position;
use muster_slurm::units::{AttachmentName, Attempt, Time};
use serde::{Deserialize, Serialize};

use super::codec::{self, LAYOUT};
use super::custody::Custody;
use super::key;
use super::row::Specs;
use super::shelf::{Row, Shelf};

/// In place of the index of a job that ended with several tasks.
pub const SEVERAL: u32 = u32::MAX;

/// Of one write to the shelf, which takes many times its rows' size in memory.
const BATCH_ROWS: usize = 2048;
const BATCH_BYTES: usize = 1 << 20;
/// What an attachment's row takes while it waits.
const CUSTODY_BYTES: usize = 256;
/// What a change of the supply takes, and again for each of its reservations.
const SUPPLY_BYTES: usize = 600;

/// Written with every batch of rows.
#[derive(Serialize, Deserialize)]
struct Mark {
    layout: String,
    /// The index has every row that follows from the log up to here.
    through: Position,
    rows: u64,
}

#[derive(Clone, Default)]
pub struct Unfiled {
    pub jobs: OrdMap<Attempt, Arc<Job>>,
    pub job_bytes: usize,
    /// What is to be merged into each attachment's row.
    pub custody: OrdMap<AttachmentName, Custody>,
    /// By time and log index.
    pub supplies: OrdMap<(Time, u64), Arc<SupplyChange>>,
    pub supply_bytes: usize,
    pub voids: OrdSet<u64>,
    /// By log index.
    pub erasures: OrdMap<u64, Arc<Vec<AttachmentName>>>,
    pub shredded: Option<u64>,
}

impl Unfiled {
    pub fn add_job(&mut self, job: Job) {
        self.job_bytes += job.footprint();
        self.jobs.insert(job.attempt, Arc::new(job));
    }

    pub fn add_supply(&mut self, at: (Time, u64), supply: SupplyChange) {
        self.supply_bytes += footprint(&supply);
        self.supplies.insert(at, Arc::new(supply));
    }

    /// About what the rows take in memory.
    pub fn bytes(&self) -> usize {
        self.job_bytes + self.supply_bytes + self.custody.len() * CUSTODY_BYTES
    }

    /// Filing the same rows again, as a restart may, changes nothing.
    pub fn file(&self, shelf: &dyn Shelf, through: Position, also: Option<Row>) -> io::Result<()> {
        let (mut rows, mut bytes, specs) = (Vec::new(), 0, Specs::default());
        for job in self.jobs.values() {
            if rows.len() >= BATCH_ROWS || bytes >= BATCH_BYTES {
                write(shelf, std::mem::take(&mut rows), None)?;
                bytes = 0;
            }
            let end = key::end(job);
            let of_array = job.part.iter().flat_map(|part| {
                let task = key::task(part.array, part.tasks.only().unwrap_or(SEVERAL));
                let last = tally(job).map(|_| [&key::last(part.array)[..], &end].concat());
                last.into_iter().chain([[task, key::id(job.attempt)].concat()])
            });
            rows.extend(
                of_array.chain([key::id(job.attempt)]).map(|pointer| (pointer, end.clone())),
            );
            let (value, spec) = specs.encode(job);
            bytes += value.len() + spec.as_ref().map_or(0, |(_, spec)| spec.len());
            rows.extend(spec.into_iter().chain([(end, value)]));
        }
        for (name, news) in &self.custody {
            let custody = news.clone().merged(Custody::filed(shelf, *name)?);
            if custody.is_erasable() {
                rows.push((key::used(custody.used, *name), codec::encode(&(custody.used, name))));
            }
            rows.push((key::custody(*name), codec::encode(&(name, custody))));
        }
        rows.extend(self.supplies.iter().map(|row| (key::supply(*row.0), codec::encode(&row))));
        rows.extend(self.voids.iter().map(|it| (key::numbered(key::VOID, *it), codec::encode(it))));
        let erasures = self.erasures.iter();
        rows.extend(erasures.map(|row| (key::numbered(key::ERASURE, *row.0), codec::encode(&row))));
        rows.extend(self.shredded.map(|index| (key::SHREDDED.to_vec(), codec::encode(&index))));

        rows.extend(also);
        write(shelf, rows, Some(through))
    }

    pub fn forget(&mut self, filed: &Self) {
        for job in filed.jobs.keys().filter_map(|attempt| self.jobs.remove(attempt)) {
            self.job_bytes -= job.footprint();
        }
        filed.voids.iter().for_each(|index| _ = self.voids.remove(index));
        filed.erasures.keys().for_each(|index| drop(self.erasures.remove(index)));
        forget_unchanged(&mut self.custody, &filed.custody);
        forget_unchanged(&mut self.supplies, &filed.supplies);
        self.supply_bytes = self.supplies.values().map(|supply| footprint(supply)).sum();
        self.shredded.take_if(|index| Some(*index) == filed.shredded);
    }
}

fn footprint(supply: &SupplyChange) -> usize {
    (1 + supply.reservations()) * SUPPLY_BYTES
}

/// With these rows, the index has all that follow from the log up to `through`.
fn write(shelf: &dyn Shelf, mut rows: Vec<Row>, through: Option<Position>) -> io::Result<()> {
    rows.sort_by(|a, b| a.0.cmp(&b.0));
    rows.dedup_by(|a, b| a.0 == b.0);
    let (before, mut count) = mark(shelf)?.map(|it| (it.through, it.rows)).unwrap_or_default();
    for (key, _) in &rows {
        count += u64::from(shelf.get(key)?.is_none());
    }
    let through = through.filter(|through| through.index >= before.index).unwrap_or(before);
    let mark = Mark { layout: LAYOUT.to_owned(), through, rows: count };
    rows.push((key::MARK.to_vec(), codec::encode(&mark)));
    shelf.write(rows)
}

fn forget_unchanged<K: Ord + Clone, V: PartialEq + Clone>(
    rows: &mut OrdMap<K, V>,
    filed: &OrdMap<K, V>,
) {
    for (key, value) in filed {
        if rows.get(key) == Some(value) {
            rows.remove(key);
        }
    }
}

pub fn tally(job: &Job) -> Option<&Tally> {
    job.end()?.tally.as_ref()
}

/// How far the index on the shelf goes, once every row is found to be there. `None` if it is empty.
pub fn audit(shelf: &dyn Shelf) -> io::Result<Option<Position>> {
    let mut rows = 0;
    shelf.scan(&[], &mut |key, _| {
        rows += u64::from(key != key::MARK);
        Ok(ControlFlow::Continue(()))
    })?;
    match mark(shelf)? {
        None if rows == 0 => Ok(None),
        Some(mark) if mark.rows == rows => Ok(Some(mark.through)),
        _ => Err(io::Error::other("rows are missing")),
    }
}

/// Fails unless this version can read the index.
pub fn check_layout(shelf: &dyn Shelf) -> io::Result<()> {
    mark(shelf).map(drop)
}

fn mark(shelf: &dyn Shelf) -> io::Result<Option<Mark>> {
    match shelf.get(key::MARK)?.map(|bytes| codec::decode::<Mark>(&bytes)).transpose()? {
        Some(mark) if mark.layout != LAYOUT => Err(io::Error::other("another version wrote it")),
        mark => Ok(mark),
    }
}
