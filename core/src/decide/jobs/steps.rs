//! Decides the start of a step, and the end of an allocation that has no script.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::event::Kind;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::memory::Per;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{
    JobSpec, Payload, Refusal, Release, Share, StartStep, StepResources, StepShare, StepSpec,
    StepStarted, Stop, User, World, reply,
};
use muster_slurm::limits::{COMPONENTS, STEP_LAUNCH_BYTES};
use muster_slurm::lists::LONG_BYTES;
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::syntax::{hostlist, runs};
use muster_slurm::units::{JobId, StepId};
use prost::Message;

use super::{control, ports};
use crate::decide::admission::submit;
use crate::decide::{Decision, select, sizes};
use crate::facts::{Job, JobRun, PayloadNames};
use crate::policy::access::{Permission, permit};
use crate::schedule::place_step;
use crate::state::State;

pub(in crate::decide) fn start(
    state: &State,
    user: &User,
    mut request: StartStep,
    mut attach: impl FnMut(Payload) -> PayloadNames,
) -> Result<Decision, Refusal> {
    if request.components.len() >= COMPONENTS {
        return Err(refuse_with(
            Code::TooLarge,
            format!("a step may have {COMPONENTS} components"),
        ));
    }
    let others = std::mem::take(&mut request.components);
    let mut steps = Vec::new();
    for component in [request].into_iter().chain(others) {
        steps.push(accept(state, user, component, &steps)?);
    }
    if steps.len() > 1 {
        join(&mut steps)?;
    }
    // The components of a job number their steps together.
    let related = steps.iter().take(1).flat_map(|step| step.job.component_ids());
    let runs =
        related.filter_map(|id| state.job(id)?.running()).chain(steps.iter().map(|it| it.run));
    let id = runs.map(JobRun::next_step).max().unwrap_or(StepId(0));
    reserve_ports(state, &mut steps, id)?;
    let mut next_ids = BTreeMap::new();
    let events = steps.into_iter().map(|AcceptedStep { job, run, spec, shares, payload }| {
        let own = *next_ids.entry(job.id()).and_modify(|id: &mut StepId| id.0 += 1).or_insert(id);
        let unit = Some(job.attempt.step(own).into());
        let payload = Some(attach(payload).into());
        let inherited_memory_mib = inherited_memory_mib(&job.spec, run, &shares);
        Kind::StepStarted(Box::new(StepStarted {
            unit,
            spec: Some(spec),
            shares,
            payload,
            inherited_memory_mib,
        }))
    });
    Ok(Decision { events: events.collect(), result: reply::Result::Step(id.0) })
}

struct AcceptedStep<'a> {
    job: &'a Job,
    run: &'a JobRun,
    spec: StepSpec,
    shares: Vec<StepShare>,
    payload: Payload,
}

impl AcceptedStep<'_> {
    fn nodes(&self) -> impl Iterator<Item = &str> {
        self.shares.iter().flat_map(|part| &part.share).map(|share| &*share.node)
    }
}

/// As in Slurm, the components of a step within one job have no node in common.
fn accept<'a>(
    state: &'a State,
    user: &User,
    request: StartStep,
    earlier: &[AcceptedStep],
) -> Result<AcceptedStep<'a>, Refusal> {
    let (Some(mut spec), Some(mut payload)) = (request.spec, request.payload) else {
        return Err(refuse_with(Code::Malformed, "a step needs a specification and a command"));
    };
    spec.world = None;
    sizes::check_step(&spec, &payload)?;
    let job = own_job(state, user, JobId(request.job))?;
    let family = |job: &Job| job.first_component().unwrap_or(job.id());
    if earlier.first().is_some_and(|first| family(first.job) != family(job)) {
        return Err(refuse_with(Code::Malformed, "a step's components must be of one job"));
    }
    let asked = spec.resources.get_or_insert_default();
    let siblings = earlier.iter().filter(|step| step.job.id() == job.id());
    let taken = BTreeSet::from_iter(siblings.flat_map(AcceptedStep::nodes));
    if !taken.is_empty() {
        let lists = [hostlist::fold(&taken), std::mem::take(&mut asked.excluded_nodes)];
        asked.excluded_nodes = lists.join(",").trim_end_matches(',').into();
    }
    let (run, shares) = place(state, job, asked)?;
    if shares.iter().flat_map(|part| &part.share).any(|share| taken.contains(&*share.node)) {
        return Err(refuse(Code::NoSuchNodes));
    }
    // Long host lists are not logged, since the shares record which nodes were chosen.
    if asked.required_nodes.len() + asked.excluded_nodes.len() + asked.task_nodes.len() > LONG_BYTES
    {
        asked.required_nodes.clear();
        asked.excluded_nodes.clear();
        asked.task_nodes.clear();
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
    Ok(AcceptedStep { job, run, spec, shares, payload })
}

/// The components of a step pool their ports.
fn reserve_ports(state: &State, steps: &mut [AcceptedStep], id: StepId) -> Result<(), Refusal> {
    let wanted = |step: &AcceptedStep| {
        step.spec.resources.as_ref().map_or(0, |asked| ports::wanted(state, asked, &step.shares))
    };
    let shares = steps.iter().flat_map(|step| &step.shares);
    let turn = steps[0].job.id().0 + u64::from(id.0);
    let chosen = ports::choose(state, steps.iter().map(wanted).sum(), shares, turn)?;
    steps.iter_mut().for_each(|step| step.spec.ports.clone_from(&chosen));
    Ok(())
}

/// Numbers the ranks and nodes of several steps as those of one.
fn join(steps: &mut [AcceptedStep]) -> Result<(), Refusal> {
    let parts = || steps.iter().flat_map(|step| &step.shares);
    let tasks = Vec::from_iter(parts().map(|part| part.ranks.len() as u32));
    let mut world = World {
        nodes: hostlist::fold(steps.iter().flat_map(AcceptedStep::nodes)),
        tasks_per_node: runs(tasks.iter().copied()),
        node_count: tasks.len() as u32,
        tasks: tasks.iter().sum(),
        first_node: 0,
    };
    let sent = world.encoded_len() * tasks.len();
    sizes::check(&[("what all the step's nodes would be sent", sent, STEP_LAUNCH_BYTES)])?;
    let mut first_rank = 0;
    for step in steps {
        step.spec.world = Some(world.clone());
        let ranks = step.shares.iter_mut().flat_map(|part| &mut part.ranks);
        first_rank += ranks.map(|rank| *rank += first_rank).count() as u32;
        world.first_node += step.shares.len() as u32;
    }
    Ok(())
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
    if run.suspension.is_on || run.setup.is_some() {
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
        asked.threads_per_core,
        asked.tasks_per_core,
        asked.tasks_per_gpu,
    ])?;
    Ok((run, place_step(state, &job.spec, run, asked)?))
}

/// Whether a step that asks for this would be told to wait.
pub fn step_must_wait(state: &State, job: &Job, asked: &StepResources) -> bool {
    place(state, job, asked)
        .and_then(|(_, shares)| {
            ports::choose(state, ports::wanted(state, asked, &shares), &shares, 0)
        })
        .is_err_and(|refusal| refusal.code() == Code::NodesBusy)
}

/// As in Slurm, a step that asks for no memory gets the job's memory for the step's CPUs, GPUs or
/// nodes.
fn inherited_memory_mib(spec: &JobSpec, run: &JobRun, parts: &[StepShare]) -> u64 {
    let asked = spec.resources.as_ref().and_then(|asked| asked.memory).filter(|it| it.mib > 0);
    let of_job = run.allocation.shares.iter().map(|share| (&share.node, share.memory_mib));
    let of_job = BTreeMap::from_iter(of_job);
    let inherited = |(part, spare_cpus): (&Share, u32)| {
        let all = of_job.get(&part.node).copied().unwrap_or(0);
        match asked.map(|memory| (memory.per(), memory.mib)) {
            Some((Per::Cpu, each)) => {
                all.min(each.saturating_mul(part.cpus.len() as u64 - u64::from(spare_cpus)))
            }
            Some((Per::Gpu, each)) => all.min(each.saturating_mul(part.gpus.len() as u64)),
            Some((Per::Node, _)) | None => all,
        }
    };
    parts
        .iter()
        .filter_map(|part| Some((part.share.as_ref()?, part.spare_cpus)))
        .filter(|(part, _)| part.memory_mib == 0)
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
