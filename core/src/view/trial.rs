//! What would become of a submission, tried on a copy of the state.

use muster_proto::v1::command::Action;
use muster_proto::v1::{Event, JobView, Refusal, Transaction, User};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::units::Time;

use super::{Outlook, Steps, Viewer};
use crate::decide::{self, Past};
use crate::state::{PayloadNames, State};

/// The job, with a forecast that takes no account of a hold or a dependency.
pub fn trial(
    state: &State,
    past: &Past,
    outlook: &Outlook,
    now: Time,
    user: &User,
    submit: Action,
) -> Result<JobView, Refusal> {
    let (mut state, id) = (state.clone(), state.next_job_id());
    state.advance(now);
    let decision = decide::command(&state, past, user, submit, |_| PayloadNames::default())?;
    let events = decision.events.into_iter().map(|kind| Event { kind: Some(kind) }).collect();
    let applied = state.transact(&Transaction { origin: None, events }).ok();
    let job = applied.and(state.job(id)).ok_or_else(|| refuse(Code::Malformed))?;
    let forecast = outlook.replanned(&state, now, Some(id)).forecasts.get(&id).cloned();
    let forecast = Some(forecast.ok_or_else(|| refuse(Code::NodesUnavailable))?);
    Ok(JobView { forecast, ..Viewer::new(&state, outlook, now).job(job, Steps::None) })
}
