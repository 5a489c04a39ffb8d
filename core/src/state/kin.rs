//! The ties between live jobs: an array and its parts, a job and those that wait for it, and the jobs
//! of one owner and name. When a job changes, these say which others may now stand differently.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use imbl::{OrdMap, OrdSet};
use muster_proto::v1::condition::Kind;

use super::Job;
use crate::units::{JobId, Uid};

const FIRST: JobId = JobId(0);
const LAST: JobId = JobId(u64::MAX);

/// An owner and the hash of a name. Only that owner could make two names collide.
type Name = (Uid, u64);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Kin {
    /// The array, whether the part is pending, and the part.
    parts: OrdSet<(JobId, bool, JobId)>,
    /// By array, how many of its tasks have started and not ended.
    running: OrdMap<JobId, u32>,
    /// What is awaited, and the job that waits.
    dependents: OrdSet<(JobId, JobId)>,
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
        self.parts.range((array, true, FIRST)..=(array, true, LAST)).map(|(.., job)| *job)
    }

    pub fn running(&self, array: JobId) -> u32 {
        self.running.get(&array).copied().unwrap_or(0)
    }

    pub fn dependents(&self, awaited: JobId) -> impl Iterator<Item = JobId> {
        self.dependents.range((awaited, FIRST)..=(awaited, LAST)).map(|(_, job)| *job)
    }

    pub fn owned_by(&self, owner: Uid) -> impl Iterator<Item = JobId> {
        let all = ((owner, 0), false, FIRST, FIRST)..=((owner, u64::MAX), true, LAST, LAST);
        self.namesakes.range(all).map(|(.., job)| *job)
    }

    /// Of the jobs with this one's owner and name, the oldest family that runs, or else that waits.
    pub fn first_namesake(&self, job: &Job) -> Option<JobId> {
        let name = name(job);
        let all = (name, false, FIRST, FIRST)..=(name, true, LAST, LAST);
        self.namesakes.range(all).next().map(|(.., family, _)| *family)
    }

    /// The singletons whose turn a change to this job can give or take: those of its own family, and
    /// of the two oldest that run and that wait.
    pub(super) fn singletons_near(&self, job: &Job) -> impl Iterator<Item = JobId> {
        let name = name(job);
        let has_any =
            self.singletons.range((name, FIRST, FIRST)..=(name, LAST, LAST)).next().is_some();
        let oldest = move |is_pending| {
            let from = move |family| {
                let later = (name, is_pending, family, FIRST)..=(name, is_pending, LAST, LAST);
                self.namesakes.range(later).next().map(|(.., family, _)| *family)
            };
            std::iter::successors(from(FIRST), move |family| from(JobId(family.0 + 1))).take(2)
        };
        let near = has_any.then(|| oldest(false).chain(oldest(true)).chain([job.family()]));
        let families = near.into_iter().flatten();
        let singletons =
            move |family| self.singletons.range((name, family, FIRST)..=(name, family, LAST));
        families.flat_map(singletons).map(|(.., job)| *job)
    }

    pub(super) fn insert(&mut self, job: &Job) {
        if let Some(part) = &job.part {
            self.parts.insert((part.array, job.is_pending(), job.id()));
            if !job.is_pending() {
                *self.running.entry(part.array).or_default() += 1;
            }
        }
        self.dependents.extend(job.awaited().map(|awaited| (awaited, job.id())));
        self.namesakes.insert((name(job), job.is_pending(), job.family(), job.id()));
        let mut conditions = job.dependency.iter().flat_map(|dependency| &dependency.conditions);
        if conditions.any(|condition| condition.kind() == Kind::Singleton) {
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
        for awaited in job.awaited() {
            self.dependents.remove(&(awaited, job.id()));
        }
        self.namesakes.remove(&(name(job), job.is_pending(), job.family(), job.id()));
        self.singletons.remove(&(name(job), job.family(), job.id()));
    }
}

fn name(job: &Job) -> Name {
    (job.uid(), BuildHasherDefault::<DefaultHasher>::default().hash_one(&job.spec.name))
}
