//! Decides the start of a step, and the end of an allocation that has no script.

use std::collections::BTreeMap;

use muster_proto::v1::event::Kind;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::memory::Per;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{
    JobSpec, Payload, Refusal, Release, Share, StartStep, StepResources, StepShare, StepStarted,
    Stop, User, reply,
};
use muster_slurm::limits::STEP_LAUNCH_BYTES;
use muster_slurm::lists::LONG_BYTES;
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::units::JobId;
use prost::Message;

use super::control;
use crate::decide::admission::submit;
use crate::decide::{Decision, select, sizes};
use crate::facts::{Job, JobRun, PayloadNames};
use crate::policy::access::{Permission, permit};
use crate::schedule::place_step;
use crate::state::State;

pub(in crate::decide) fn start(
    state: &State,
    user: &User,
    request: StartStep,
    attach: impl FnOnce(Payload) -> PayloadNames,
) -> Result<Decision, Refusal> {
    let (Some(mut spec), Some(mut payload)) = (request.spec, request.payload) else {
        return Err(refuse_with(Code::Malformed, "a step needs a specification and a command"));
    };
    sizes::check_step(&spec, &payload)?;
    let job = own_job(state, user, JobId(request.job))?;
    let asked = spec.resources.get_or_insert_default();
    let (run, shares) = place(state, job, asked)?;
    let id = run.next_step();
    // Long host lists are not logged, since the shares record which nodes were chosen.
    if asked.required_nodes.len() + asked.excluded_nodes.len() > LONG_BYTES {
        asked.required_nodes = Default::default();
        asked.excluded_nodes = Default::default();
    }
    let launched = (payload.encoded_len() + spec.encoded_len()) * shares.len();
    sizes::check(&[("what all the step's nodes would be sent", launched, STEP_LAUNCH_BYTES)])?;
    if let Some(tasks) = &mut spec.tasks {
        // Every `srun` in a job repeats the job's setting, from SLURM_OOM_KILL_STEP. Format 1
        // cannot store it, so it is kept only if it differs.
        let configured = state.config().enforcement.is_some_and(|rules| rules.oom_kills_step);
        let of_job = job.spec.oom_kills_step.unwrap_or(configured);
        tasks.oom_kills_step.take_if(|kills| *kills == of_job);
    }
    if !request.keep_all_limits {
        submit::keep_configured_limits(state, &mut payload);
    }
    let unit = Some(job.attempt.step(id).into());
    let payload = Some(attach(payload).into());
    let inherited_memory_mib = inherited_memory_mib(&job.spec, run, &shares);
    let started = StepStarted { unit, spec: Some(spec), shares, payload, inherited_memory_mib };
    Ok(Decision { events: vec![Kind::StepStarted(started)], result: reply::Result::Step(id.0) })
}

fn place<'a>(
    state: &State,
    job: &'a Job,
    asked: &StepResources,
) -> Result<(&'a JobRun, Vec<StepShare>), Refusal> {
    let run = job.running().ok_or_else(|| refuse(Code::NotRunning))?;
    if run.progress.stop.is_some() {
        return Err(refuse(Code::AlreadyEnded));
    }
    if run.suspension.is_on {
        return Err(refuse(Code::NodesBusy));
    }
    if run.next_step().0 >= state.config().max_step_count {
        return Err(refuse(Code::StepLimit));
    }
    sizes::check_counts([
        asked.min_nodes,
        asked.max_nodes,
        asked.tasks,
        asked.tasks_per_node,
        asked.cpus_per_task,
    ])?;
    Ok((run, place_step(state.config(), &job.spec, run, asked)?))
}

/// Whether a step that asks for this would be told to wait.
pub fn step_must_wait(state: &State, job: &Job, asked: &StepResources) -> bool {
    place(state, job, asked).is_err_and(|refusal| refusal.code() == Code::NodesBusy)
}

/// As in Slurm, a step that asks for no memory gets the job's memory for the step's CPUs, GPUs or
/// nodes.
fn inherited_memory_mib(spec: &JobSpec, run: &JobRun, parts: &[StepShare]) -> u64 {
    let asked = spec.resources.as_ref().and_then(|asked| asked.memory).filter(|it| it.mib > 0);
    let of_job = run.allocation.shares.iter().map(|share| (&share.node, share.memory_mib));
    let of_job = BTreeMap::from_iter(of_job);
    let inherited = |part: &Share| {
        let all = of_job.get(&part.node).copied().unwrap_or(0);
        match asked.map(|memory| (memory.per(), memory.mib)) {
            Some((Per::Cpu, each)) => all.min(each.saturating_mul(part.cpus.len() as u64)),
            Some((Per::Gpu, each)) => all.min(each.saturating_mul(part.gpus.len() as u64)),
            Some((Per::Node, _)) | None => all,
        }
    };
    parts
        .iter()
        .flat_map(|part| &part.share)
        .filter(|part| part.memory_mib == 0)
        .map(inherited)
        .sum()
}

pub(in crate::decide) fn release(
    state: &State,
    user: &User,
    request: Release,
) -> Result<Decision, Refusal> {
    let job = own_job(state, user, JobId(request.job))?;
    if job.spec.kind() == JobKind::Batch {
        return Err(refuse_with(
            Code::Malformed,
            "a batch job ends with its script, or is cancelled",
        ));
    }
    let stop = match job.running() {
        Some(run) if run.progress.stop.is_some() => return Err(refuse(Code::AlreadyEnded)),
        Some(_) => Stop {
            cause: Cause::Finished.into(),
            exit_code: request.exit_code,
            signal: request.signal,
            ..Stop::default()
        },
        None => control::stop_by(user, Cause::Cancelled),
    };
    Ok(Decision::done(vec![control::stop_job(state, job, stop)]))
}

/// Stops a job that no client has watched for `InactiveLimit`. A job with a running step is left
/// alone, since the step has its own limit.
pub fn abandon(state: &State, job: JobId) -> Vec<Kind> {
    let idle = state.job(job).filter(|job| {
        job.running().is_none_or(|run| run.steps.is_empty() && run.progress.stop.is_none())
    });
    Vec::from_iter(
        idle.map(|job| control::stop_job(state, job, control::stop_for(Cause::Abandoned))),
    )
}

fn own_job<'a>(state: &'a State, user: &User, id: JobId) -> Result<&'a Job, Refusal> {
    let job = state.job(id).ok_or_else(|| refuse(select::why_absent(state, id, None)))?;
    permit(state, user, Permission::EnterJob, Some(job))?;
    Ok(job)
}
