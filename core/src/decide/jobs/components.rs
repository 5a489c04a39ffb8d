//! Keeps the components of a heterogeneous job in step: the others stop with the first, and all go
//! back to the queue if one does.

use std::collections::BTreeMap;

use muster_proto::v1::event::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Event, JobState, Stop};
use muster_slurm::units::JobId;

use super::control::{stop_for, stop_job};
use super::credit::lost_node;
use crate::facts::{Job, JobEnd};
use crate::state::State;

/// The events that follow for other components, once `events` have been applied and have `ended`
/// these attempts.
pub fn follow_components(state: &State, events: &[Event], ended: &[Job]) -> Vec<Kind> {
    let mut stops = BTreeMap::new();
    for job in ended.iter().filter(|job| job.spec.component.is_some()) {
        let Some(end) = job.end() else { continue };
        let is_broken = job.component_ids().any(|id| state.job(id).is_none());
        for other in job.component_ids().filter_map(|id| state.job(id)) {
            let stop = match other.is_pending() {
                true => is_broken.then(|| cancellation(end)),
                false => after_end(job, end),
            };
            stops.extend(stop.map(|stop| (other.id(), stop)));
        }
    }
    for event in events {
        if let Some(Kind::Stopping(stopping)) = &event.kind
            && let Some(unit) = stopping.unit.filter(|unit| unit.step.is_none())
            && let Some(stop) = stopping.stop.as_ref().filter(|it| it.cause() == Cause::Cancelled)
            && let Some(first) = state.job(JobId(unit.job))
            && !first.is_later_component()
        {
            stops.extend(first.component_ids().map(|id| (id, stop.clone())));
        }
    }
    let stops = stops.into_iter().filter_map(|(id, stop)| Some((state.job(id)?, stop)));
    let is_due = |job: &Job| job.running().is_none_or(|run| run.progress.stop.is_none());
    stops.filter(|(job, _)| is_due(job)).map(|(job, stop)| stop_job(state, job, stop)).collect()
}

/// Why the components that wait can never start.
fn cancellation(end: &JobEnd) -> Stop {
    let of_pending = end.stop.clone().filter(|_| end.run.is_none());
    of_pending.unwrap_or_else(|| stop_for(Cause::Cancelled))
}

/// Why the components that run must stop. A later component may be cancelled or run out of time
/// alone.
fn after_end(job: &Job, end: &JobEnd) -> Option<Stop> {
    let node = lost_node(job).unwrap_or_default().to_owned();
    match end.state {
        _ if end.requeued => Some(Stop { node, ..stop_for(Cause::Requeued) }),
        JobState::NodeFail | JobState::Preempted => {
            let by_job = end.stop.as_ref().map_or(0, |stop| stop.by_job);
            Some(Stop { node, by_job, ..stop_for(Cause::Cancelled) })
        }
        _ if job.is_later_component() => None,
        _ => {
            let (exit_code, signal) = end.outcome.as_ref().map(|it| (it.exit_code, it.signal))?;
            Some(Stop { exit_code, signal, ..stop_for(Cause::Finished) })
        }
    }
}
