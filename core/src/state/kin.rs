//! The ties between live jobs: an array and its parts, and the jobs of one owner and of one name.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Bound::{Excluded, Included};

use imbl::{OrdMap, OrdSet};
use muster_slurm::units::{JobId, Uid};

use super::Job;

const FIRST: JobId = JobId(0);
const LAST: JobId = JobId(u64::MAX);

/// An owner and the hash of a name. Only that owner could make two names collide.
pub(super) type Name = (Uid, u64);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kin {
    /// The array, whether the part is pending, and the part.
    parts: OrdSet<(JobId, bool, JobId)>,
    /// By array, how many of its tasks have started and not ended.
    running: OrdMap<JobId, u32>,
    owned: OrdSet<(Uid, JobId)>,
    /// The name, whether the job is pending, its family, and the job.
    namesakes: OrdSet<(Name, bool, JobId, JobId)>,
    /// Those of them that wait for their turn.
    singletons: OrdSet<(Name, JobId, JobId)>,
}

impl Kin {
    /// The live jobs that are parts of an array.
    pub fn parts(&self, array: JobId) -> impl Iterator<Item = JobId> {
        self.parts.range((array, false, FIRST)..=(array, true, LAST)).map(|(.., job)| *job)
    }

    pub fn pending_parts(&self, array: JobId) -> impl Iterator<Item = JobId> {
        self.parts_after(array, true, FIRST)
    }

    pub fn running_parts(&self, array: JobId) -> impl DoubleEndedIterator<Item = JobId> {
        self.parts_after(array, false, FIRST)
    }

    /// Those that are pending or else those that are not, by id.
    pub fn parts_after(
        &self,
        array: JobId,
        is_pending: bool,
        after: JobId,
    ) -> impl DoubleEndedIterator<Item = JobId> {
        let later = (Excluded((array, is_pending, after)), Included((array, is_pending, LAST)));
        self.parts.range(later).map(|(.., job)| *job)
    }

    pub fn running(&self, array: JobId) -> u32 {
        self.running.get(&array).copied().unwrap_or(0)
    }

    /// By id.
    pub fn owned_after(&self, owner: Uid, after: JobId) -> impl Iterator<Item = JobId> {
        self.owned.range((Excluded((owner, after)), Included((owner, LAST)))).map(|(_, job)| *job)
    }

    /// Of the jobs with this one's owner and name, the oldest family that runs, or else that waits.
    pub fn first_namesake(&self, job: &Job) -> Option<JobId> {
        self.first_of(name(job))
    }

    pub(super) fn first_of(&self, name: Name) -> Option<JobId> {
        let all = (name, false, FIRST, FIRST)..=(name, true, LAST, LAST);
        self.namesakes.range(all).next().map(|(.., family, _)| *family)
    }

    /// The job's name and the family whose turn it is, if any job waits for a turn under that name.
    pub(super) fn turn(&self, job: &Job) -> Option<(Name, Option<JobId>)> {
        let name = (!self.singletons.is_empty()).then(|| name(job))?;
        self.singletons.range((name, FIRST, FIRST)..=(name, LAST, LAST)).next()?;
        Some((name, self.first_of(name)))
    }

    pub(super) fn singletons(&self, name: Name, family: JobId) -> impl Iterator<Item = JobId> {
        self.singletons.range((name, family, FIRST)..=(name, family, LAST)).map(|(.., job)| *job)
    }

    pub(super) fn insert(&mut self, job: &Job) {
        if let Some(part) = &job.part {
            self.parts.insert((part.array, job.is_pending(), job.id()));
            if !job.is_pending() {
                *self.running.entry(part.array).or_default() += 1;
            }
        }
        self.owned.insert((job.uid(), job.id()));
        self.namesakes.insert((name(job), job.is_pending(), job.family(), job.id()));
        if job.dependency.as_ref().is_some_and(|awaited| awaited.is_singleton) {
            self.singletons.insert((name(job), job.family(), job.id()));
        }
    }

    pub(super) fn remove(&mut self, job: &Job) {
        if let Some(part) = &job.part {
            self.parts.remove(&(part.array, job.is_pending(), job.id()));
            if !job.is_pending()
                && let Some(count @ 2..) = self.running.remove(&part.array)
            {
                self.running.insert(part.array, count - 1);
            }
        }
        self.owned.remove(&(job.uid(), job.id()));
        self.namesakes.remove(&(name(job), job.is_pending(), job.family(), job.id()));
        self.singletons.remove(&(name(job), job.family(), job.id()));
    }
}

fn name(job: &Job) -> Name {
    (job.uid(), BuildHasherDefault::<DefaultHasher>::default().hash_one(&job.spec.name))
}
