//! Commands that stop, signal, hold and suspend jobs.

use std::collections::BTreeSet;

use muster_proto::v1::event::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{
    Cancel, Hold, JobEnded, JobHeld, JobSpec, JobState, JobSuspended, JobUpdated, Refusal, SetHold,
    Signal, Stop, Stopping, Suspend, User,
};
use muster_slurm::refusal::Code;
use muster_slurm::shape::held_cpus;
use muster_slurm::units::{StepId, Time, Unit};

use crate::decide::Decision;
use crate::decide::select::{Change, CommandContext};
use crate::facts::Job;
use crate::policy::access::Permission;
use crate::policy::signal::{check_signal, signal_job, signal_unit};
use crate::state::State;

pub(in crate::decide) fn cancel(
    context: CommandContext,
    request: Cancel,
) -> Result<Decision, Refusal> {
    let CommandContext { state, user, .. } = context;
    request.signal.iter().try_for_each(check_signal)?;
    let spares_cron_jobs = state.config().guards_cron_jobs && !request.cron;
    let change = |job: &Job, is_with_first: bool| match (request.step, request.signal) {
        (None, None) if spares_cron_jobs && state.cron_entry(job).is_some() => Err(Code::CronJob),
        (None, None) if job.is_later_component() && job.is_pending() && !is_with_first => {
            Err(Code::Disabled)
        }
        (Some(step), signal) if is_with_first => {
            change_step(state, user, job, StepId(step), signal).or(Ok(Vec::new()))
        }
        (Some(step), signal) => change_step(state, user, job, StepId(step), signal),
        (None, Some(signal)) => signal_job(state, job, signal),
        (None, None) => match job.running().and_then(|run| run.progress.stop.as_ref()) {
            // A job that is about to be requeued can still be cancelled.
            Some(stop)
                if !matches!(
                    stop.cause(),
                    Cause::NodeLost | Cause::Requeued | Cause::Preempted
                ) =>
            {
                Err(Code::AlreadyEnded)
            }
            _ => Ok(vec![stop_job(state, job, stop_by(user, Cause::Cancelled))]),
        },
    };
    let mut first = None;
    context.change_jobs(request.filter, request.after, |job| {
        if !job.is_later_component() {
            first = job.first_component();
        }
        change(job, job.is_later_component() && first == job.first_component())
    })
}

pub(in crate::decide) fn stop_by(user: &User, cause: Cause) -> Stop {
    Stop { by_uid: Some(user.uid), ..stop_for(cause) }
}

pub(in crate::decide) fn stop_for(cause: Cause) -> Stop {
    Stop { cause: cause.into(), ..Stop::default() }
}

/// The event that stops a running job, or ends a pending job at once.
pub(in crate::decide) fn stop_job(state: &State, job: &Job, stop: Stop) -> Kind {
    if job.running().is_some() {
        let unit = Some(Unit::from(job.attempt).into());
        return Kind::Stopping(Stopping { unit, stop: Some(stop) });
    }
    let ending =
        if stop.cause() == Cause::Deadline { JobState::Deadline } else { JobState::Cancelled };
    Kind::JobEnded(JobEnded {
        attempt: Some(job.attempt.into()),
        state: ending.into(),
        end_ms: state.now().0,
        outcome: None,
        stop: Some(stop),
        requeue: false,
    })
}

fn change_step(
    state: &State,
    user: &User,
    job: &Job,
    id: StepId,
    signal: Option<Signal>,
) -> Change {
    let run = job.running().ok_or(Code::NotRunning)?;
    let absent = if id < run.next_step() { Code::AlreadyEnded } else { Code::InvalidJobId };
    let step = state.live(job.attempt.step(id)).ok_or(absent)?;
    Ok(vec![match signal {
        _ if step.stop().is_some() => return Err(Code::AlreadyEnded),
        Some(signal) => signal_unit(step, signal)?,
        None => Kind::Stopping(Stopping {
            unit: Some(step.unit.into()),
            stop: Some(stop_by(user, Cause::Cancelled)),
        }),
    }])
}

pub(in crate::decide) fn set_hold(
    context: CommandContext,
    request: SetHold,
) -> Result<Decision, Refusal> {
    let hold = match request.hold() {
        Hold::None => Hold::None,
        Hold::Admin if context.may(Permission::AdminHold) => Hold::Admin,
        _ => Hold::User,
    };
    context.change_jobs(request.filter, request.after, |job| match job.hold {
        same if same == hold => Ok(Vec::new()),
        Hold::Admin if !context.may(Permission::AdminHold) => Err(Code::AccessDenied),
        _ => Ok(vec![held(job, hold)]),
    })
}

pub(in crate::decide) fn held(job: &Job, hold: Hold) -> Kind {
    Kind::JobHeld(JobHeld { job: job.id().0, hold: hold.into() })
}

/// The event that keeps a job, or its next attempt, from starting before `begin`.
pub(in crate::decide) fn postponed(job: &Job, begin: Time) -> Kind {
    let spec = Some(JobSpec { begin_ms: Some(begin.0), ..job.whole_spec() });
    Kind::JobUpdated(Box::new(JobUpdated { job: job.id().0, spec, ..JobUpdated::default() }))
}

pub(in crate::decide) fn suspend(
    context: CommandContext,
    request: Suspend,
) -> Result<Decision, Refusal> {
    let state = context.state;
    let suspended = !request.resume;
    // Two suspended jobs may have had the same CPU.
    let mut given_back = BTreeSet::new();
    context.change_jobs(request.filter, request.after, |job| {
        let run = job.running().ok_or(Code::NotRunning)?;
        match (job.state(), suspended) {
            (JobState::Completing, _) => return Err(Code::AlreadyEnded),
            (JobState::Suspended | JobState::Configuring, true) => return Err(Code::Disabled),
            (JobState::Running | JobState::Configuring, false) => return Err(Code::NotSuspended),
            _ => {}
        }
        let shares = run.allocation.shares.iter().filter(|_| !suspended);
        let shares =
            shares.filter_map(|share| Some((state.layout().find_node(&share.node)?, share)));
        let cpus = shares.flat_map(|(node, share)| held_cpus(share).map(move |cpu| (node, cpu)));
        if cpus
            .clone()
            .any(|(node, cpu)| state.usage(node).has_cpu(cpu) || given_back.contains(&(node, cpu)))
        {
            return Err(Code::NodesBusy);
        }
        given_back.extend(cpus);
        Ok(vec![Kind::JobSuspended(JobSuspended { attempt: Some(job.attempt.into()), suspended })])
    })
}
