//! New rows of the index. They wait in memory and are filed with a checkpoint, so no commit waits for
//! the shelf.

use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use muster_core::report::Supply;
use muster_core::state::{Job, Tally};
use muster_core::units::{AttachmentName, Attempt, Time};
use muster_raft::Position;
use serde::{Deserialize, Serialize};

use super::codec::{self, LAYOUT};
use super::custody::Custody;
use super::key;
use super::shelf::{Row, Shelf};

/// In place of the index of a job that ended with several tasks.
pub const SEVERAL: u32 = u32::MAX;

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
    /// What is to be merged into each attachment's row.
    pub custody: OrdMap<AttachmentName, Custody>,
    /// By time and log index.
    pub supplies: OrdMap<(Time, u64), Arc<Supply>>,
    pub voids: OrdSet<u64>,
    /// By log index.
    pub erasures: OrdMap<u64, Arc<Vec<AttachmentName>>>,
    pub shredded: Option<u64>,
}

impl Unfiled {
    /// Filing the same rows again, as a restart may, changes nothing.
    pub fn file(&self, shelf: &dyn Shelf, through: Position, also: Option<Row>) -> io::Result<()> {
        let mut rows = Vec::from_iter(also);
        for job in self.jobs.values() {
            let end = key::end(job);
            let of_array = job.part.iter().flat_map(|part| {
                let task = key::task(part.array, part.tasks.only().unwrap_or(SEVERAL));
                let last = tally(job).map(|_| [&key::last(part.array)[..], &end].concat());
                last.into_iter().chain([[task, key::id(job.attempt)].concat()])
            });
            rows.extend(
                of_array.chain([key::id(job.attempt)]).map(|pointer| (pointer, end.clone())),
            );
            rows.push((end, codec::encode(job)));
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

        let mut count = mark(shelf)?.map_or(0, |mark| mark.rows);
        for (key, _) in &rows {
            count += u64::from(shelf.get(key)?.is_none());
        }
        let mark = Mark { layout: LAYOUT.to_owned(), through, rows: count };
        rows.push((key::MARK.to_vec(), codec::encode(&mark)));
        shelf.write(rows)
    }

    pub fn forget(&mut self, filed: &Self) {
        filed.jobs.keys().for_each(|attempt| drop(self.jobs.remove(attempt)));
        filed.voids.iter().for_each(|index| _ = self.voids.remove(index));
        filed.erasures.keys().for_each(|index| drop(self.erasures.remove(index)));
        forget_unchanged(&mut self.custody, &filed.custody);
        forget_unchanged(&mut self.supplies, &filed.supplies);
        self.shredded.take_if(|index| Some(*index) == filed.shredded);
    }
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
