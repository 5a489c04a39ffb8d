//! Adds what a job's steps used to the curves with which the job ends.

use muster_proto::v1::event::Kind;
use muster_proto::v1::{Outcome, StepView};
use muster_slurm::curves;
use muster_slurm::units::StepId;

use crate::facts::JobRun;

/// `earlier` are the events that come before the job's end in its transaction. The steps that they
/// end are still running in `run`.
pub(super) fn add(job: &mut Outcome, run: &JobRun, earlier: &[Kind]) {
    let ended_step = |event: &Kind| {
        let Kind::StepEnded(ended) = event else { return None };
        let id = StepId(ended.unit?.step?);
        let running = run.steps.get(&id)?.view(id);
        Some(StepView { end_ms: Some(ended.end_ms), outcome: ended.outcome.clone(), ..running })
    };
    let last = Vec::from_iter(earlier.iter().filter_map(ended_step));
    let steps = Vec::from_iter(run.past_steps.values().map(|step| &**step).chain(&last));
    curves::add_steps(job, run.started, &steps);
}
