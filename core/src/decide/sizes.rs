//! The limits on what a job or a step may bring with it.

use muster_proto::v1::{Counted, JobSpec, Payload, Refusal, Resources, StepSpec};
use muster_slurm::limits::{
    ENVIRONMENT_BYTES, HOSTLIST_BYTES, INVOCATION_BYTES, LIST_BYTES, LIVE_LIST_BYTES, NAME_BYTES,
    PATH_BYTES, SCRIPT_BYTES, STEP_NAME_BYTES, TASK_OPTION_BYTES,
};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::Uid;
use prost::Message;

use crate::state::State;

pub(super) fn check_spec(spec: &JobSpec) -> Result<(), Refusal> {
    let nothing = Resources::default();
    let asked = spec.resources.as_ref().unwrap_or(&nothing);
    let model = asked.gpus.as_ref().map_or(0, |gpus| gpus.model.len());
    let counted = |counted: &[Counted]| counted.iter().map(Message::encoded_len).sum();
    check(&[
        ("the array's indexes", spec.array.len(), LIST_BYTES),
        ("the dependency", spec.dependency.len(), LIST_BYTES),
        ("the list of required nodes", asked.required_nodes.len(), HOSTLIST_BYTES),
        ("the list of excluded nodes", asked.excluded_nodes.len(), HOSTLIST_BYTES),
        ("the constraint", asked.constraint.len(), NAME_BYTES),
        ("the reservation's name", spec.reservation.len(), NAME_BYTES),
        ("the list of licences", counted(&spec.licenses), PATH_BYTES),
        ("the list of resources", counted(&asked.counted), PATH_BYTES),
        ("the job's name", spec.name.len(), NAME_BYTES),
        ("the comment", spec.comment.len(), NAME_BYTES),
        ("the account", spec.account.len(), NAME_BYTES),
        ("the wckey", spec.wckey.len(), NAME_BYTES),
        ("the GPU model", model, NAME_BYTES),
        ("the mail address", spec.mail_user.len(), NAME_BYTES),
        ("the mail types", spec.mail_types.len(), NAME_BYTES),
        ("the submitting host's name", spec.submit_host.len(), NAME_BYTES),
        ("the working directory", spec.work_dir.len(), PATH_BYTES),
        ("the submitting directory", spec.submit_dir.len(), PATH_BYTES),
        ("the script's path", spec.command.len(), PATH_BYTES),
        ("the input path", spec.stdin.len(), PATH_BYTES),
        ("the output path", spec.stdout.len(), PATH_BYTES),
        ("the error path", spec.stderr.len(), PATH_BYTES),
    ])?;
    crate::mail::check_address(&spec.mail_user)
}

/// Refuses lists of this [weight](muster_slurm::lists::weight) if the owner's live jobs have too many.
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

pub(super) fn check(sizes: &[(&str, usize, usize)]) -> Result<(), Refusal> {
    match sizes.iter().find(|(_, size, limit)| size > limit) {
        Some((what, size, limit)) => Err(refuse_with(
            Code::TooLarge,
            format!("{what} has {size} bytes; the limit is {limit}"),
        )),
        None => Ok(()),
    }
}

pub(super) fn check_counts(counts: [Option<u32>; 5]) -> Result<(), Refusal> {
    if counts.contains(&Some(0)) {
        return Err(refuse_with(
            Code::Malformed,
            "counts of nodes, tasks and CPUs must be at least 1",
        ));
    }
    Ok(())
}
