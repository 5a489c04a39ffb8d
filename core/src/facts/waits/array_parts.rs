//! Finds the live jobs that are parts of each array.

use std::ops::Bound::{Excluded, Included};

use imbl::{OrdMap, OrdSet};
use muster_slurm::units::JobId;

use crate::facts::records::job::Job;

const FIRST: JobId = JobId(0);
const LAST: JobId = JobId(u64::MAX);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ArrayParts {
    /// Each entry is an array, whether the part is pending, and the part.
    parts: OrdSet<(JobId, bool, JobId)>,
    /// For each array, how many of its tasks have started and not ended.
    running: OrdMap<JobId, u32>,
}

impl ArrayParts {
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

    /// The pending parts or the started parts with ids above `after`, in ascending order.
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

    pub(in crate::facts) fn insert(&mut self, job: &Job) {
        let Some(part) = &job.part else { return };
        self.parts.insert((part.array, job.is_pending(), job.id()));
        if !job.is_pending() {
            *self.running.entry(part.array).or_default() += 1;
        }
    }

    pub(in crate::facts) fn remove(&mut self, job: &Job) {
        let Some(part) = &job.part else { return };
        self.parts.remove(&(part.array, job.is_pending(), job.id()));
        if !job.is_pending()
            && let Some(count @ 2..) = self.running.remove(&part.array)
        {
            self.running.insert(part.array, count - 1);
        }
    }
}
