//! Ends a running job without waiting for its nodes, as a rehearsal must.

use muster_proto::v1::event::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Outcome, outcome};
use muster_slurm::syntax::signal;

use super::control::{stop_for, stop_job};
use super::ending::{EndedShare, settle};
use crate::facts::Job;
use crate::state::State;

/// The next events for a job that is being stopped or preempted, if no time had to pass: a grace time
/// runs out, or else every node reports that SIGTERM has ended its parts.
pub(crate) fn hasten_end(state: &State, job: &Job) -> Vec<Kind> {
    let Some(run) = job.running().filter(|run| run.is_leaving()) else { return Vec::new() };
    if run.progress.stop.is_none() {
        return vec![stop_job(state, job, stop_for(Cause::Preempted))];
    }
    let outcome = &Outcome {
        kind: outcome::Kind::Ran.into(),
        signal: signal::TERM,
        end_ms: state.now().0,
        ..Outcome::default()
    };
    let parts = state.live_units(job.attempt).flat_map(|live| {
        let nodes = live.nodes().into_iter().filter(move |node| live.is_on(node));
        nodes.map(move |node| EndedShare { unit: live.unit, node, outcome: outcome.clone() })
    });
    settle(state, job.attempt, &Vec::from_iter(parts))
}
