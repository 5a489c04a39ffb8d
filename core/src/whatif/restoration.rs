//! Undoes a job's cancellation in a rerun, where the job has its own id and times.

use muster_proto::v1::event::Kind;
use muster_proto::v1::{JobAge, JobRevived, Restoration, Tally};
use muster_slurm::units::Attempt;

use crate::facts::Job;

/// The event that brings back a job that ended while it waited, without its dependency. `past` is
/// the outcome of its array, if all of that had ended.
pub(super) fn restoration(job: &Job, past: Option<Tally>) -> Kind {
    let number = job.attempt.number + 1;
    let eligible_ms = job.eligible.map(|time| time.0);
    Kind::JobRevived(Box::new(JobRevived {
        attempt: Some(Attempt { number, ..job.attempt }.into()),
        owner: Some((*job.owner).clone()),
        spec: Some(job.spec_after_undo(job.whole_spec())),
        payload: Some(job.payload.into()),
        tasks: job.part.as_deref().map(Into::into),
        past,
        restored: Some(Restoration {
            submit_ms: job.submitted.0,
            age: Some(JobAge { job: job.id().0, eligible_ms, accrue_ms: None }),
            hold: job.hold.into(),
            unbegun: job.part.as_ref().map(|part| part.tasks.ranges()).unwrap_or_default(),
            ..Restoration::default()
        }),
    }))
}
