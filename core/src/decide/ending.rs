//! What the end of an attempt means: the job's final state or another attempt, and perhaps a drained node.

use muster_proto::v1::event::Kind;
use muster_proto::v1::outcome::Kind as Ending;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Hold, JobEnded, JobHeld, JobState, NodeChanged, Outage, Outcome};

use crate::limits::NAME_BYTES;
use crate::state::{Job, Run, State};
use crate::units::{Attempt, Time};

/// Decides a node's report that an attempt has ended. A report of anything but the attempt that runs
/// its script on that node is stale, and changes nothing about the job.
pub fn ended(state: &State, node: &str, attempt: Attempt, mut outcome: Outcome) -> Vec<Kind> {
    outcome.detail.truncate(outcome.detail.floor_char_boundary(NAME_BYTES));
    let mut events = Vec::from_iter(fault(&outcome).and_then(|reason| drain(state, node, reason)));
    match state.running(attempt).filter(|(_, run)| run.host() == node) {
        Some((job, run)) => events.extend(end(state, job, run, outcome)),
        // A launch that failed is old news by now, but processes that would not die are still there.
        None if !outcome.unkillable => events.clear(),
        None => {}
    }
    events
}

/// Why the node should take no more jobs.
fn fault(outcome: &Outcome) -> Option<String> {
    if outcome.unkillable {
        Some("Kill task failed".to_owned())
    } else {
        (outcome.kind() == Ending::NodeFault)
            .then(|| format!("Job launch failed: {}", outcome.detail))
    }
}

fn drain(state: &State, node: &str, reason: String) -> Option<Kind> {
    let before = state.outage(node).cloned().unwrap_or_default();
    let outage =
        Outage { drained: true, reason, by: String::new(), since_ms: state.now().0, ..before };
    (!before.drained)
        .then(|| Kind::NodeChanged(NodeChanged { node: node.to_owned(), outage: Some(outage) }))
}

pub(super) fn end(state: &State, job: &Job, run: &Run, outcome: Outcome) -> Vec<Kind> {
    let final_state = verdict(run, &outcome);
    let requeue = final_state == JobState::NodeFail && job.spec.requeue();
    let ended = JobEnded {
        attempt: Some(job.attempt.into()),
        state: final_state.into(),
        // The node's clock knows when a job ended during an outage, but may be wrong.
        end_ms: Time(outcome.end_ms).clamp(run.started, state.now()).0,
        outcome: Some(outcome),
        stop: run.stop.clone(),
        requeue,
    };
    let exhausted = requeue && job.attempt.number >= state.config().max_requeues;
    let held = exhausted
        .then(|| Kind::JobHeld(JobHeld { job: job.id().0, hold: Hold::RequeueLimit.into() }));
    [Kind::JobEnded(ended)].into_iter().chain(held).collect()
}

fn verdict(run: &Run, outcome: &Outcome) -> JobState {
    match (run.stop.as_ref().map(|stop| stop.cause()), outcome.kind()) {
        (Some(Cause::Cancelled), _) => JobState::Cancelled,
        _ if outcome.timed_out => JobState::Timeout,
        _ if outcome.out_of_memory => JobState::OutOfMemory,
        (Some(_), _) => JobState::NodeFail,
        (None, Ending::Ran) if (outcome.exit_code, outcome.signal) == (0, 0) => JobState::Completed,
        (None, Ending::Ran | Ending::JobFault) => JobState::Failed,
        (None, Ending::NodeFault | Ending::Lost | Ending::NotStarted | Ending::Unspecified) => {
            JobState::NodeFail
        }
    }
}
