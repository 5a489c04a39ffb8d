//! The keys of the index. The first byte gives the kind of row. The rest is big-endian, so that
//! keys sort as their numbers do.

use std::time::Duration;

use muster_core::facts::Job;
use muster_slurm::units::{AttachmentName, Attempt, JobId, Time};

use super::codec::LAYOUT;

pub const ATTACHMENT: u8 = b'a';
/// What the events of an entry replaced, by the entry's index.
pub const REPLACED: u8 = b'w';
pub const BACKDATED: u8 = b'b';
pub const CLOSING_BOOKS: u8 = b'c';
pub const CLOSING_HEAD: u8 = b'd';
pub const BY_END: u8 = b'e';
pub const GPU_ERROR: u8 = b'G';
pub const CREDIT: u8 = b'f';
pub const KEPT: u8 = b'h';
const BY_ID: u8 = b'i';
const LANDMARK: u8 = b'k';
/// Points to the job that was the last of an array to end, and so holds the array's outcome.
const LAST_OF_ARRAY: u8 = b'l';
pub const MARK: &[u8] = b"m";
const SPEC: u8 = b'p';
const REMARKS: u8 = b'r';
pub const CAPACITY: u8 = b's';
const BY_TASK: u8 = b't';
const BY_USE: u8 = b'u';
pub const VOID: u8 = b'v';
/// Holds the index of the last erasure that has been done on this controller's disk.
pub const SHREDDED: &[u8] = b"w";
pub const ERASURE: u8 = b'x';

pub fn id(attempt: Attempt) -> Vec<u8> {
    [&[BY_ID][..], &attempt.job.0.to_be_bytes(), &attempt.number.to_be_bytes()].concat()
}

pub fn credit(attempt: Attempt) -> Vec<u8> {
    [&[CREDIT][..], &id(attempt)[1..]].concat()
}

/// The rows of a job's remarks begin with this, and go on with the number of the change.
pub fn remarks_on(job: JobId) -> Vec<u8> {
    [&[REMARKS][..], &job.0.to_be_bytes()].concat()
}

pub fn task(array: JobId, task: u32) -> Vec<u8> {
    [&[BY_TASK][..], &array.0.to_be_bytes(), &task.to_be_bytes()].concat()
}

/// What the key of an array's part says. That key is a [`task`] and then an [`id`].
pub struct PartKey {
    pub array: JobId,
    pub task: u32,
    pub job: JobId,
}

impl PartKey {
    /// Gives `None` for a key of another kind.
    pub fn parse(key: &[u8]) -> Option<Self> {
        let (array, rest) = key.strip_prefix(&[BY_TASK])?.split_first_chunk()?;
        let (task, rest) = rest.split_first_chunk()?;
        let job = rest.strip_prefix(&[BY_ID])?.first_chunk()?;
        let [array, job] = [array, job].map(|id| JobId(u64::from_be_bytes(*id)));
        Some(Self { array, task: u32::from_be_bytes(*task), job })
    }
}

pub fn last(array: JobId) -> Vec<u8> {
    numbered(LAST_OF_ARRAY, array.0)
}

/// A class of ended attempts, by how long they lived. Attempts are keyed by class and then by end
/// time, so that those alive at some time are found without reading all that have ended since.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct LifespanClass(u8);

impl LifespanClass {
    const LONGEST: [Duration; 6] = [
        Duration::from_hours(1),
        Duration::from_hours(6),
        Duration::from_hours(24),
        Duration::from_hours(7 * 24),
        Duration::from_hours(60 * 24),
        Duration::MAX,
    ];

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::LONGEST.len() as u8).map(Self)
    }

    pub fn of(job: &Job) -> Self {
        let lived = ended(job).since(job.submitted);
        Self(Self::LONGEST.partition_point(|longest| *longest < lived) as u8)
    }

    pub fn longest(self) -> Duration {
        Self::LONGEST[usize::from(self.0)]
    }
}

fn ended(job: &Job) -> Time {
    job.end().map_or(Time(0), |end| end.at)
}

pub fn end(job: &Job) -> Vec<u8> {
    [&first_end(LifespanClass::of(job), ended(job))[..], &id(job.attempt)[1..]].concat()
}

pub fn first_end(lifespan: LifespanClass, end: Time) -> Vec<u8> {
    [&[BY_END, lifespan.0][..], &end.0.max(0).to_be_bytes()].concat()
}

/// The latest capacity sorts first, so that a scan can find the last one before a time.
pub fn capacity((time, index): (Time, u64)) -> Vec<u8> {
    let time = numbered(CAPACITY, (i64::MAX - time.0.max(0)) as u64);
    [&time[..], &(u64::MAX - index).to_be_bytes()].concat()
}

pub fn kept(at: (Time, u64)) -> Vec<u8> {
    [&[KEPT][..], &capacity(at)[1..]].concat()
}

/// How the keys begin of the landmarks that this version can read.
pub fn landmarks() -> Vec<u8> {
    [&[LANDMARK], LAYOUT.as_bytes(), b"\0"].concat()
}

/// The latest landmark sorts first.
pub fn landmark(index: u64) -> Vec<u8> {
    [&landmarks()[..], &(u64::MAX - index).to_be_bytes()].concat()
}

pub fn spec(hash: &[u8; 32]) -> Vec<u8> {
    [&[SPEC][..], hash].concat()
}

pub fn attachment(name: AttachmentName) -> Vec<u8> {
    [&[ATTACHMENT][..], &name.0].concat()
}

pub fn used(time: Time, name: AttachmentName) -> Vec<u8> {
    [&numbered(BY_USE, time.0.max(0) as u64)[..], &name.0].concat()
}

pub fn numbered(kind: u8, number: u64) -> Vec<u8> {
    [&[kind][..], &number.to_be_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parts_key_gives_back_its_array_task_and_job() {
        let own = id(Attempt { job: JobId(300), number: 2 });
        let part = PartKey::parse(&[task(JobId(7), 70_000), own.clone()].concat()).unwrap();
        assert_eq!((part.array, part.task, part.job), (JobId(7), 70_000, JobId(300)));
        assert!(PartKey::parse(&own).is_none());
    }
}
