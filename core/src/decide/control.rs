//! Commands that stop, signal, hold and suspend jobs.

use std::collections::BTreeSet;

use muster_proto::v1::event::Kind;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::signal::Scope;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{
    Cancel, Hold, JobEnded, JobHeld, JobState, JobSuspended, Refusal, SetHold, Signal, Signalled,
    Stop, Stopping, Suspend, User,
};
use muster_slurm::limits::SIGNALS_PER_UNIT;
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::syntax::signal;
use muster_slurm::units::{StepId, Unit};

use super::Decision;
use super::select::{Asking, Change};
use crate::access::Act;
use crate::state::{Job, Live, State};

pub(super) fn cancel(asking: Asking, request: Cancel) -> Result<Decision, Refusal> {
    let Asking { state, user, .. } = asking;
    request.signal.iter().try_for_each(check_signal)?;
    asking.change_jobs(request.filter, request.after, |job| match (request.step, request.signal) {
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
    })
}

pub(super) fn check_signal(signal: &Signal) -> Result<(), Refusal> {
    if signal.number > signal::MOST {
        return Err(refuse_with(Code::Malformed, format!("signals go up to {}", signal::MOST)));
    }
    Ok(())
}

pub(super) fn stop_by(user: &User, cause: Cause) -> Stop {
    Stop { by_uid: Some(user.uid), ..stop_for(cause) }
}

pub(super) fn stop_for(cause: Cause) -> Stop {
    Stop { cause: cause.into(), ..Stop::default() }
}

/// A pending job ends at once.
pub(super) fn stop_job(state: &State, job: &Job, stop: Stop) -> Kind {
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
        Some(signal) => send(step, signal)?,
        None => Kind::Stopping(Stopping {
            unit: Some(step.unit.into()),
            stop: Some(stop_by(user, Cause::Cancelled)),
        }),
    }])
}

pub(crate) fn signal_job(state: &State, job: &Job, signal: Signal) -> Change {
    if job.running().ok_or(Code::NotRunning)?.progress.stop.is_some() {
        return Err(Code::AlreadyEnded);
    }
    let is_meant = |live: &Live| match live.step {
        Some(_) => signal.scope() != Scope::Script,
        None => signal.scope() != Scope::Steps && job.spec.kind() == JobKind::Batch,
    };
    muster_slurm::cost::charge(
        muster_slurm::cost::Work::Entry,
        state.live_units(job.attempt).map(Live::node_count).sum(),
    );
    state.live_units(job.attempt).filter(is_meant).map(|live| send(live, signal)).collect()
}

fn send(live: Live, signal: Signal) -> Result<Kind, Code> {
    let has_room = live.progress().signals.len() < SIGNALS_PER_UNIT;
    has_room
        .then(|| Kind::Signalled(Signalled { unit: Some(live.unit.into()), signal: Some(signal) }))
        .ok_or(Code::TooLarge)
}

pub(super) fn set_hold(asking: Asking, request: SetHold) -> Result<Decision, Refusal> {
    let hold = match request.hold() {
        Hold::None => Hold::None,
        Hold::Admin if asking.may(Act::Overrule) => Hold::Admin,
        _ => Hold::User,
    };
    asking.change_jobs(request.filter, request.after, |job| match job.hold {
        same if same == hold => Ok(Vec::new()),
        Hold::Admin if !asking.may(Act::Overrule) => Err(Code::AccessDenied),
        _ => Ok(vec![held(job, hold)]),
    })
}

pub(super) fn held(job: &Job, hold: Hold) -> Kind {
    Kind::JobHeld(JobHeld { job: job.id().0, hold: hold.into() })
}

pub(super) fn suspend(asking: Asking, request: Suspend) -> Result<Decision, Refusal> {
    let (state, suspended) = (asking.state, !request.resume);
    // Two suspended jobs may have had the same CPU.
    let mut given_back = BTreeSet::new();
    asking.change_jobs(request.filter, request.after, |job| {
        let run = job.running().ok_or(Code::NotRunning)?;
        match (job.state(), suspended) {
            (JobState::Completing, _) => return Err(Code::AlreadyEnded),
            (JobState::Suspended, true) => return Err(Code::Disabled),
            (JobState::Running, false) => return Err(Code::NotSuspended),
            _ => {}
        }
        let shares = run.allocation.shares.iter().filter(|_| !suspended);
        let shares =
            shares.filter_map(|share| Some((state.layout().find_node(&share.node)?, share)));
        let cpus = shares.flat_map(|(node, share)| share.cpus.iter().map(move |cpu| (node, *cpu)));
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
