//! Decides how a job stops configuring: it is launched, or it ends without any node having heard of it.

use std::time::Duration;

use muster_proto::v1::event::Kind;
use muster_proto::v1::outcome::Kind as Ending;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Hold, JobState, Outcome};
use muster_slurm::units::Attempt;

use super::control::{held, postponed, stop_for, stop_job};
use super::ending::{EndedShare, settle};
use crate::facts::Job;
use crate::state::State;

/// How long a job waits after its `PrologSlurmctld` has failed, as it does under Slurm's defaults.
const RETRY_PAUSE: Duration = Duration::from_mins(2);

/// Launches the job, with the other components of its heterogeneous job, if nothing is left to wait
/// for. `ready` tells whether a node's agent can be given a job.
pub fn launch_if_ready(state: &State, job: &Job, ready: impl Fn(&str) -> bool) -> Vec<Kind> {
    let others = job.component_ids().filter(|id| *id != job.id()).filter_map(|id| state.job(id));
    let all = [job].into_iter().chain(others.map(|other| &**other));
    let waiting = Vec::from_iter(all.filter(|job| job.state() == JobState::Configuring));
    let is_ready = |job: &&Job| {
        let Some(run) = job.running() else { return false };
        run.setup.is_some_and(|setup| !setup.awaits_prolog)
            && run.nodes().all(|node| state.is_on(node) && ready(node))
    };
    match waiting.iter().all(is_ready) {
        true => waiting.into_iter().map(|job| Kind::JobReady(job.attempt.into())).collect(),
        false => Vec::new(),
    }
}

/// A job that can be requeued is, and any other is cancelled.
pub(in crate::decide) fn fail_prolog(state: &State, attempt: Attempt) -> Vec<Kind> {
    let is_waiting = |job: &&Job| job.attempt == attempt && job.state() == JobState::Configuring;
    let Some(job) = state.job(attempt.job).map(|job| &**job).filter(is_waiting) else {
        return Vec::new();
    };
    if !job.spec.requeue() && state.cron_entry(job).is_none() {
        return vec![stop_job(state, job, stop_for(Cause::Cancelled))];
    }
    let is_spent = job.restarts() >= state.config().max_requeues && state.cron_entry(job).is_none();
    let hold = (is_spent && job.hold == Hold::None).then(|| held(job, Hold::RequeueLimit));
    let stop = stop_job(state, job, stop_for(Cause::Requeued));
    [postponed(job, state.now() + RETRY_PAUSE), stop].into_iter().chain(hold).collect()
}

/// Ends a job that was told to stop while it was configuring.
pub(in crate::decide) fn end_unlaunched(state: &State, job: &Job) -> Vec<Kind> {
    let Some(run) = job.running() else { return Vec::new() };
    let was_failed = run.setup.is_some_and(|setup| setup.awaits_prolog)
        && run.progress.stop == Some(stop_for(Cause::Cancelled));
    let outcome = Outcome {
        kind: Ending::NotStarted.into(),
        detail: if was_failed {
            "PrologSlurmctld failed, job killed".into()
        } else {
            String::new()
        },
        end_ms: state.now().0,
        ..Outcome::default()
    };
    let left = run.nodes().filter(|node| !run.progress.ended.contains_key(*node));
    let part = |node| EndedShare { unit: job.attempt.into(), node, outcome: outcome.clone() };
    settle(state, job.attempt, &Vec::from_iter(left.map(part)))
}
