//! Finds the live jobs that have each dependency, and tells which jobs are waited for. The fold needs
//! this to know how long to keep an [`ArrayOutcome`](crate::facts::ArrayOutcome).

use imbl::{OrdMap, OrdSet};
use muster_slurm::units::JobId;

use crate::facts::records::job::Job;
use crate::facts::waits::dependency::DependencyId;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct DependentJobs {
    /// The jobs that have each dependency: one job, or the pending parts of an array.
    holders: OrdSet<(DependencyId, JobId)>,
    /// For each job or array, how many conditions of those dependencies name it. No count is 0.
    awaited: OrdMap<JobId, u32>,
}

impl DependentJobs {
    /// Whether any live job's dependency names this job or array.
    pub fn is_awaited(&self, job: JobId) -> bool {
        self.awaited.contains_key(&job)
    }

    /// The live jobs that have a dependency.
    pub fn holders(&self, id: DependencyId) -> impl Iterator<Item = JobId> {
        self.holders.range((id, JobId(0))..=(id, JobId(u64::MAX))).map(|(_, job)| *job)
    }

    pub fn has_holders(&self, id: DependencyId) -> bool {
        self.holders(id).next().is_some()
    }

    pub(in crate::facts) fn insert(&mut self, job: &Job) {
        let Some(dependency) = &job.dependency else { return };
        if !self.has_holders(dependency.id) {
            dependency.jobs().for_each(|named| *self.awaited.entry(named).or_default() += 1);
        }
        self.holders.insert((dependency.id, job.id()));
    }

    /// Returns the jobs and arrays that no job waits for any longer.
    pub(in crate::facts) fn remove(&mut self, job: &Job) -> Vec<JobId> {
        let mut released = Vec::new();
        let Some(dependency) = &job.dependency else { return released };
        self.holders.remove(&(dependency.id, job.id()));
        if self.has_holders(dependency.id) {
            return released;
        }
        for named in dependency.jobs() {
            match self.awaited.get_mut(&named) {
                Some(count @ 2..) => *count -= 1,
                _ => released.extend(self.awaited.remove(&named).map(|_| named)),
            }
        }
        released
    }
}
