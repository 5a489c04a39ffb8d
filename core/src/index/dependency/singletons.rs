//! Groups live jobs by owner and name, to tell whose turn it is under `--dependency=singleton`.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use imbl::OrdSet;
use muster_slurm::units::{JobId, Uid};

use crate::facts::{Facts, Job};
use crate::index::sorted_set::sorted_set;

const FIRST: JobId = JobId(0);
const LAST: JobId = JobId(u64::MAX);

/// An owner and the hash of a name. Only that owner could make two names collide.
pub(crate) type OwnerAndName = (Uid, u64);

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct SingletonIndex {
    /// Each entry is the name, whether the job is pending, the job's submitted id, and the job.
    by_name: OrdSet<(OwnerAndName, bool, JobId, JobId)>,
    /// Each entry is the name, submitted id and id of a job with a `singleton` condition.
    singletons: OrdSet<(OwnerAndName, JobId, JobId)>,
}

impl SingletonIndex {
    pub(crate) fn new(facts: &Facts) -> Self {
        let singletons = facts.jobs(..).filter(|job| is_singleton(job));
        Self {
            by_name: sorted_set(
                facts
                    .jobs(..)
                    .map(|job| (name(job), job.is_pending(), job.submitted_id(), job.id())),
            ),
            singletons: singletons.map(|job| (name(job), job.submitted_id(), job.id())).collect(),
        }
    }

    /// Among the jobs with this job's owner and name, the lowest submitted id that runs, or else
    /// the lowest that is pending.
    pub fn first_with_name(&self, job: &Job) -> Option<JobId> {
        self.first_of(name(job))
    }

    pub(crate) fn first_of(&self, name: OwnerAndName) -> Option<JobId> {
        let all = (name, false, FIRST, FIRST)..=(name, true, LAST, LAST);
        self.by_name.range(all).next().map(|(.., submitted_id, _)| *submitted_id)
    }

    /// The job's name and the submitted id whose turn it is. `None` unless some job of that name
    /// has a `singleton` condition.
    pub(crate) fn turn(&self, job: &Job) -> Option<(OwnerAndName, Option<JobId>)> {
        let name = (!self.singletons.is_empty()).then(|| name(job))?;
        self.singletons.range((name, FIRST, FIRST)..=(name, LAST, LAST)).next()?;
        Some((name, self.first_of(name)))
    }

    pub(crate) fn singletons(
        &self,
        name: OwnerAndName,
        submitted_id: JobId,
    ) -> impl Iterator<Item = JobId> {
        self.singletons
            .range((name, submitted_id, FIRST)..=(name, submitted_id, LAST))
            .map(|(.., job)| *job)
    }

    pub(crate) fn insert(&mut self, job: &Job) {
        self.by_name.insert((name(job), job.is_pending(), job.submitted_id(), job.id()));
        if is_singleton(job) {
            self.singletons.insert((name(job), job.submitted_id(), job.id()));
        }
    }

    pub(crate) fn remove(&mut self, job: &Job) {
        self.by_name.remove(&(name(job), job.is_pending(), job.submitted_id(), job.id()));
        self.singletons.remove(&(name(job), job.submitted_id(), job.id()));
    }
}

fn is_singleton(job: &Job) -> bool {
    job.dependency.as_ref().is_some_and(|awaited| awaited.is_singleton)
}

fn name(job: &Job) -> OwnerAndName {
    (job.uid(), BuildHasherDefault::<DefaultHasher>::default().hash_one(job.labels.name()))
}
