//! Leaves an array's long lists out of all but the first of its rows in an answer.

use std::sync::Arc;

use muster_proto::v1::JobSpec;
use muster_slurm::lists;
use muster_slurm::units::JobId;

use crate::facts::Job;
use crate::index::LruCache;

/// How many arrays' rows may be interleaved before an array's long lists are sent again.
const ARRAYS: usize = 16;

/// The long lists that an answer has lately sent. Each entry is an array, its specification, and
/// the specification without the lists.
#[derive(Default)]
pub(super) struct GivenLists(LruCache<(JobId, Arc<JobSpec>, JobSpec), ARRAYS>);

impl GivenLists {
    /// The job's specification without its lists, if they are long and an earlier row has them.
    pub fn shorten(&mut self, job: &Job) -> Option<JobSpec> {
        (job.part.is_some() && lists::are_long(&job.spec)).then_some(())?;
        let submitted_id = job.submitted_id();
        if let Some((.., short)) =
            self.0.find(|(array, spec, _)| *array == submitted_id && Arc::ptr_eq(spec, &job.spec))
        {
            return Some(short.clone());
        }
        let is_given = self
            .0
            .find(|(array, spec, _)| *array == submitted_id && lists::are_same(spec, &job.spec))
            .is_some();
        let mut short = (*job.spec).clone();
        lists::leave_out(&mut short);
        self.0.insert((submitted_id, job.spec.clone(), short.clone()));
        is_given.then_some(short)
    }
}
