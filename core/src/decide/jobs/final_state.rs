//! Works out the final state and the combined outcome of a job or a step from the outcome on each
//! of its nodes.

use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::outcome::Kind as Ending;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{GpuUsage, JobSpec, JobState, Outcome, Stop, Usage};
use muster_slurm::curves;
use muster_slurm::shape::has_script;
use muster_slurm::usage::add_peaks;

const SIGTERM: u32 = 15;
/// How much later than its tasks a supervisor may get SIGTERM, including the difference between two
/// nodes' clocks.
const SHUTDOWN_SLACK_MS: i64 = 1000;

pub(in crate::decide) fn is_node_failure(outcome: &Outcome) -> bool {
    matches!(
        outcome.kind(),
        Ending::NodeFault | Ending::PrologFailed | Ending::Lost | Ending::Unspecified
    )
}

/// A batch job's result is that of its script, on the first node. An allocation's result is given
/// when it is released.
pub(in crate::decide) fn of_job(
    spec: &JobSpec,
    stop: Option<&Stop>,
    outcomes: &[&Outcome],
) -> (JobState, Outcome) {
    let first = outcomes.first().copied().cloned().unwrap_or_default();
    let own = match stop.filter(|stop| stop.cause() == Cause::Finished && !has_script(spec)) {
        Some(stop) if outcomes.iter().all(|outcome| outcome.kind() != Ending::JobFault) => {
            Outcome {
                kind: Ending::Ran.into(),
                exit_code: stop.exit_code,
                signal: stop.signal,
                ..first
            }
        }
        _ => first,
    };
    let was_shut_down = outcomes.iter().any(|part| is_ended_by_shutdown(spec, &own, part));
    let mut outcome = with_faults(own, outcomes);
    if let Some(gpus) = outcomes.iter().filter_map(|it| it.usage?.gpus).reduce(add_gpus) {
        outcome.usage.get_or_insert_default().gpus = Some(gpus);
    }
    let state = match stop.map(Stop::cause) {
        Some(Cause::Cancelled | Cause::IdleGpus) => JobState::Cancelled,
        Some(Cause::Preempted) => JobState::Preempted,
        Some(Cause::Requeued) => JobState::Requeued,
        Some(Cause::Abandoned | Cause::ReservationEnded | Cause::BudgetSpent) => JobState::Timeout,
        _ if outcome.timed_out => JobState::Timeout,
        _ if outcome.out_of_memory => JobState::OutOfMemory,
        Some(Cause::NodeLost) => JobState::NodeFail,
        _ if was_shut_down => JobState::NodeFail,
        _ if outcomes.iter().any(|outcome| outcome.kind() == Ending::JobFault) => JobState::Failed,
        _ if outcome.kind() == Ending::Ran => by_exit(&outcome),
        _ => JobState::NodeFail,
    };
    (state, outcome)
}

pub(in crate::decide) fn of_step(outcomes: &[&Outcome]) -> (JobState, Outcome) {
    let highest =
        |field: fn(&Outcome) -> u32| outcomes.iter().copied().map(field).max().unwrap_or(0);
    let usage = outcomes.iter().filter_map(|outcome| outcome.usage).reduce(|sum, usage| Usage {
        user_us: sum.user_us.saturating_add(usage.user_us),
        system_us: sum.system_us.saturating_add(usage.system_us),
        peak_memory_bytes: sum.peak_memory_bytes.max(usage.peak_memory_bytes),
        gpus: None,
        // A node of an earlier release measures no tasks, and a figure for only some tasks would
        // mislead.
        resident: add_peaks(sum.resident, usage.resident),
        virtual_size: add_peaks(sum.virtual_size, usage.virtual_size),
        read: add_peaks(sum.read, usage.read),
        written: add_peaks(sum.written, usage.written),
    });
    // The kinds are numbered from the most ordinary to the worst.
    let kind = outcomes.iter().map(|outcome| outcome.kind).max().unwrap_or_default();
    let exit_code = highest(|outcome| outcome.exit_code);
    let signal = highest(|outcome| outcome.signal);
    let failures = outcomes.iter().filter_map(|outcome| outcome.first_failure.as_ref());
    let first_failure = failures.min_by_key(|task| muster_slurm::failure::order(task)).cloned();
    let own = Outcome { kind, exit_code, signal, usage, first_failure, ..Outcome::default() };
    let outcome = with_faults(own, outcomes);
    let state = match outcome.kind() {
        _ if is_node_failure(&outcome) => JobState::NodeFail,
        _ if outcome.timed_out => JobState::Timeout,
        _ if outcome.out_of_memory => JobState::OutOfMemory,
        Ending::JobFault => JobState::Failed,
        // A step that exited before a stop reached it keeps its own result.
        Ending::Ran if signal == 0 => by_exit(&outcome),
        // As in Slurm, a step whose task was killed by a signal counts as cancelled.
        _ => JobState::Cancelled,
    };
    (state, outcome)
}

/// Whether a node's shutdown may have caused the outcome `own`: the job's tasks on that node got
/// SIGTERM, and the script or `srun` reported their failure as its own result.
fn is_ended_by_shutdown(spec: &JobSpec, own: &Outcome, part: &Outcome) -> bool {
    let came_first = match spec.kind() {
        JobKind::Batch => part.end_ms <= own.end_ms.saturating_add(SHUTDOWN_SLACK_MS),
        _ => by_exit(own) == JobState::Failed,
    };
    came_first && is_shutdown(part)
}

/// Whether the part's node went down, rebooted or was shut down. A failed Prolog or launch, or a
/// supervisor that died on a sound node, may be the job's own doing.
pub(super) fn has_lost_its_node(part: &Outcome) -> bool {
    part.is_lost_with_node || is_shutdown(part)
}

fn is_shutdown(part: &Outcome) -> bool {
    part.kind() == Ending::Lost && part.signal == SIGTERM
}

fn add_gpus(sum: GpuUsage, usage: GpuUsage) -> GpuUsage {
    GpuUsage {
        busy_ms: sum.busy_ms.saturating_add(usage.busy_ms),
        peak_memory_bytes: sum.peak_memory_bytes.max(usage.peak_memory_bytes),
    }
}

fn by_exit(outcome: &Outcome) -> JobState {
    if (outcome.exit_code, outcome.signal) == (0, 0) {
        JobState::Completed
    } else {
        JobState::Failed
    }
}

/// Adds what went wrong on any node, sums the curves, and takes the latest end.
fn with_faults(own: Outcome, outcomes: &[&Outcome]) -> Outcome {
    let any = |flag: fn(&Outcome) -> bool| outcomes.iter().copied().any(flag);
    Outcome {
        timed_out: any(|outcome| outcome.timed_out),
        out_of_memory: any(|outcome| outcome.out_of_memory),
        unkillable: any(|outcome| outcome.unkillable),
        epilog_failed: any(|outcome| outcome.epilog_failed),
        detail: outcomes
            .iter()
            .map(|outcome| &outcome.detail)
            .find(|detail| !detail.is_empty())
            .cloned()
            .unwrap_or_default(),
        end_ms: outcomes.iter().map(|outcome| outcome.end_ms).max().unwrap_or_default(),
        container: super::images::combined(outcomes.iter().copied()),
        curves: curves::of_nodes(outcomes.iter().filter_map(|it| it.curves.as_deref()))
            .map(Box::new),
        ..own
    }
}
