//! Tries a submission on a copy of the state, as `sbatch --test-only` does.

use muster_proto::v1::command::Action;
use muster_proto::v1::{Event, JobView, Refusal, Transaction, User};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::Time;

use super::builder::ViewBuilder;
use super::soft_state::SoftState;
use super::steps::StepSelection;
use crate::decide;
use crate::decide::EndedJobs;
use crate::facts::PayloadNames;
use crate::state::State;

/// The view of the job as it would be submitted. Its forecast ignores any hold or dependency.
pub fn trial(
    state: &State,
    past: &EndedJobs,
    soft_state: &SoftState,
    now: Time,
    user: &User,
    submit: Action,
) -> Result<JobView, Refusal> {
    let id = state.next_job_id();
    let mut state = state.clone();
    state.advance(now);
    let decision = decide::command(&state, past, user, submit, |_| PayloadNames::default())?;
    let events = decision.events.into_iter().map(|kind| Event { kind: Some(kind) }).collect();
    let applied = state.transact(&Transaction { origin: None, events }).ok();
    let job = applied.and(state.job(id)).ok_or_else(|| refuse(Code::Malformed))?;
    let forecast = soft_state.replanned(&state, now, Some(id)).forecasts.get(&id).cloned();
    let forecast = Some(forecast.ok_or_else(|| refuse(Code::NodesUnavailable))?);
    Ok(JobView {
        forecast,
        ..ViewBuilder::new(&state, soft_state, now).job(job, StepSelection::None)
    })
}
