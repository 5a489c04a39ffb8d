//! Checks the sizes of a job's or a step's specification and payload.

use muster_proto::v1::{JobSpec, Payload, Refusal, StepSpec};
use muster_slurm::job_options;
use muster_slurm::limits::{
    ENVIRONMENT_BYTES, INVOCATION_BYTES, LIVE_LIST_BYTES, NAME_BYTES, SCRIPT_BYTES,
    STEP_NAME_BYTES, TASK_OPTION_BYTES,
};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::syntax::{distribution, hostlist};
use muster_slurm::units::Uid;
use prost::Message;

use crate::state::State;

/// Checks each field against the limit in its row of [`job_options`], and then the mail address.
pub(super) fn check_spec(spec: &JobSpec) -> Result<(), Refusal> {
    for limit in job_options::size_limits() {
        check(&[(limit.what, (limit.measure)(spec), limit.bytes)])?;
    }
    crate::policy::mail_address::check_address(&spec.mail_user)
}

/// Refuses to add `more` to the [weight](muster_slurm::lists::weight) of the lists of the owner's
/// live jobs, if the total would exceed the limit.
pub(super) fn check_lists(state: &State, owner: Uid, more: usize) -> Result<(), Refusal> {
    if more == 0 || state.list_bytes(owner) + more <= LIVE_LIST_BYTES {
        return Ok(());
    }
    let mib = LIVE_LIST_BYTES >> 20;
    let detail =
        format!("the dependencies, arrays and host lists of one user's jobs may take {mib} MiB");
    Err(refuse_with(Code::TooLarge, detail))
}

pub(super) fn check_step(spec: &StepSpec, payload: &Payload) -> Result<(), Refusal> {
    check_payload(payload)?;
    let model = spec
        .resources
        .as_ref()
        .and_then(|asked| asked.gpus.as_ref())
        .map_or(0, |gpus| gpus.model.len());
    check(&[
        ("the step's name", spec.name.len(), STEP_NAME_BYTES),
        ("the GPU model", model, STEP_NAME_BYTES),
        (
            "the tasks' options",
            spec.tasks.as_ref().map_or(0, Message::encoded_len),
            TASK_OPTION_BYTES,
        ),
    ])
}

pub(super) fn check_payload(payload: &Payload) -> Result<(), Refusal> {
    // Each word is counted with its terminator, as the kernel counts it.
    let total = |words: &[bytes::Bytes]| words.iter().map(|word| word.len() + 1).sum::<usize>();
    let limits = payload.environment.iter().flat_map(|environment| &environment.limits);
    let environment =
        payload.environment.as_ref().map_or(0, |environment| total(&environment.variables));
    let invocation = payload
        .invocation
        .as_ref()
        .map_or(0, |words| total(&words.arguments) + total(&words.command_line));
    check(&[
        ("the script", payload.script.len(), SCRIPT_BYTES),
        ("the environment", environment, ENVIRONMENT_BYTES),
        ("the resource limits", limits.map(|limit| limit.name.len() + 1).sum(), NAME_BYTES),
        ("the command line", invocation, INVOCATION_BYTES),
    ])
}

/// Each entry is a description, a size and a limit. The first entry over its limit is refused.
pub(super) fn check(sizes: &[(&str, usize, usize)]) -> Result<(), Refusal> {
    match sizes.iter().find(|(_, size, limit)| size > limit) {
        Some((what, size, limit)) => Err(refuse_with(
            Code::TooLarge,
            format!("{what} has {size} bytes; the limit is {limit}"),
        )),
        None => Ok(()),
    }
}

pub(super) fn check_layout(distribution: &str, task_nodes: &str) -> Result<(), Refusal> {
    distribution::parse(distribution)
        .map_err(|error| refuse_with(Code::Malformed, format!("the distribution: {error}")))?;
    let nodes = hostlist::expand(task_nodes);
    nodes.map(drop).map_err(|error| refuse_with(Code::InvalidNodeName, error.to_string()))
}

pub(super) fn check_counts<const N: usize>(counts: [Option<u32>; N]) -> Result<(), Refusal> {
    if counts.contains(&Some(0)) {
        return Err(refuse_with(
            Code::Malformed,
            "counts of nodes, tasks and CPUs must be at least 1",
        ));
    }
    Ok(())
}
