//! The pending and running jobs, with the two lookups over them that the fold itself needs.

use std::ops::RangeBounds;
use std::sync::Arc;

use imbl::OrdMap;
use muster_slurm::units::JobId;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::facts::records::job::Job;
use crate::facts::records::saved_jobs;
use crate::facts::waits::array_parts::ArrayParts;
use crate::facts::waits::dependents::DependentJobs;

/// Only the jobs are serialised. The lookups are built again when the jobs are read.
#[derive(Clone, Default)]
pub(in crate::facts) struct LiveJobs {
    by_id: OrdMap<JobId, Arc<Job>>,
    array_parts: ArrayParts,
    dependents: DependentJobs,
}

impl LiveJobs {
    fn new(by_id: OrdMap<JobId, Arc<Job>>) -> Self {
        let mut jobs = Self { by_id, ..Self::default() };
        for job in jobs.by_id.values() {
            jobs.array_parts.insert(job);
            jobs.dependents.insert(job);
        }
        jobs
    }

    pub fn len(&self) -> usize {
        self.by_id.len()
    }

    pub fn get(&self, id: JobId) -> Option<&Arc<Job>> {
        self.by_id.get(&id)
    }

    /// Gives a job for a change that no lookup or index depends on: its steps, signals and revisions.
    pub fn get_mut(&mut self, id: JobId) -> Option<&mut Job> {
        self.by_id.get_mut(&id).map(Arc::make_mut)
    }

    pub fn range(&self, ids: impl RangeBounds<JobId>) -> impl Iterator<Item = &Arc<Job>> {
        self.by_id.range(ids).map(|(_, job)| job)
    }

    pub fn array_parts(&self) -> &ArrayParts {
        &self.array_parts
    }

    pub fn dependents(&self) -> &DependentJobs {
        &self.dependents
    }

    pub fn insert(&mut self, job: Arc<Job>) {
        self.array_parts.insert(&job);
        self.dependents.insert(&job);
        let old = self.by_id.insert(job.id(), job);
        debug_assert!(old.is_none(), "two live jobs have one id");
    }

    /// Replaces a job with a later version, or with `None` removes it. Returns the jobs and arrays that no
    /// job waits for any longer.
    pub fn replace(&mut self, old: &Job, new: Option<Arc<Job>>) -> Vec<JobId> {
        self.array_parts.remove(old);
        let Some(new) = new else {
            self.by_id.remove(&old.id());
            return self.dependents.remove(old);
        };
        debug_assert_eq!(old.id(), new.id());
        self.array_parts.insert(&new);
        let dependency = |job: &Job| job.dependency.as_ref().map(|dependency| dependency.id);
        let mut released = Vec::new();
        if dependency(old) != dependency(&new) {
            // The new dependency is counted first, so that a job that both name is not released.
            self.dependents.insert(&new);
            released = self.dependents.remove(old);
        }
        self.by_id.insert(new.id(), new);
        released
    }

    pub fn has_true_lookups(&self) -> bool {
        let fresh = Self::new(self.by_id.clone());
        self.array_parts == fresh.array_parts && self.dependents == fresh.dependents
    }
}

impl Serialize for LiveJobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        saved_jobs::serialize(&self.by_id, serializer)
    }
}

impl<'de> Deserialize<'de> for LiveJobs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        saved_jobs::deserialize(deserializer).map(Self::new)
    }
}
