//! Commands that change live jobs: cancel, signal, hold and release.

use muster_proto::v1::event::Kind;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::signal::Scope;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{
    Cancel, Hold, JobEnded, JobFilter, JobHeld, JobRefusal, JobState, JobsChanged, Refusal,
    SetHold, Signal, Signalled, Stop, Stopping, User, reply,
};

use super::Decision;
use crate::access::{Act, permit};
use crate::filter::Filter;
use crate::limits::{JOBS_PER_COMMAND, SIGNALS_PER_UNIT};
use crate::refusal::{Code, refuse_with};
use crate::state::{Job, Live, Phase, State};
use crate::units::{JobId, StepId, Unit};

/// The highest real-time signal on Linux.
const LAST_SIGNAL: u32 = 64;

/// What a command does to one job; nothing if the job is already as it should be.
type Change = Result<Vec<Kind>, Code>;

pub(super) fn cancel(state: &State, user: &User, request: Cancel) -> Result<Decision, Refusal> {
    if request.signal.is_some_and(|signal| signal.number > LAST_SIGNAL) {
        return Err(refuse_with(Code::Malformed, format!("signals go up to {LAST_SIGNAL}")));
    }
    change_jobs(state, user, request.filter, JobId(request.after), |job| {
        match (request.step, request.signal) {
            (Some(step), signal) => change_step(state, user, job, StepId(step), signal),
            (None, Some(signal)) => signal_job(state, job, signal),
            (None, None) => match job.running().and_then(|run| run.progress.stop.as_ref()) {
                // A job that is about to be requeued can still be cancelled.
                Some(stop) if stop.cause() != Cause::NodeLost => Err(Code::AlreadyEnded),
                _ => Ok(vec![stop_job(state, job, cancellation(user))]),
            },
        }
    })
}

pub(super) fn cancellation(user: &User) -> Stop {
    Stop { cause: Cause::Cancelled.into(), by_uid: Some(user.uid), ..Stop::default() }
}

/// A pending job ends at once.
pub(super) fn stop_job(state: &State, job: &Job, stop: Stop) -> Kind {
    if job.running().is_some() {
        return Kind::Stopping(Stopping {
            unit: Some(Unit::from(job.attempt).into()),
            stop: Some(stop),
        });
    }
    let (attempt, end_ms) = (Some(job.attempt.into()), state.now().0);
    Kind::JobEnded(JobEnded {
        attempt,
        state: JobState::Cancelled.into(),
        end_ms,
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
            stop: Some(cancellation(user)),
        }),
    }])
}

fn signal_job(state: &State, job: &Job, signal: Signal) -> Change {
    if job.running().ok_or(Code::NotRunning)?.progress.stop.is_some() {
        return Err(Code::AlreadyEnded);
    }
    let is_meant = |live: &Live| match live.step {
        Some(_) => signal.scope() != Scope::Script,
        None => signal.scope() != Scope::Steps && job.spec.kind() == JobKind::Batch,
    };
    state.live_units(job.attempt).filter(is_meant).map(|live| send(live, signal)).collect()
}

fn send(live: Live, signal: Signal) -> Result<Kind, Code> {
    let has_room = live.progress().signals.len() < SIGNALS_PER_UNIT;
    has_room
        .then(|| Kind::Signalled(Signalled { unit: Some(live.unit.into()), signal: Some(signal) }))
        .ok_or(Code::TooLarge)
}

/// The refusal for a job that is not live.
pub(super) fn why_absent(state: &State, id: JobId) -> Code {
    if state.has_issued(id) { Code::AlreadyEnded } else { Code::InvalidJobId }
}

pub(super) fn set_hold(state: &State, user: &User, request: SetHold) -> Result<Decision, Refusal> {
    let may_overrule = permit(state, user, Act::Overrule, None).is_ok();
    let hold = match request.hold() {
        Hold::None => Hold::None,
        Hold::Admin if may_overrule => Hold::Admin,
        Hold::Admin | Hold::User | Hold::RequeueLimit => Hold::User,
    };
    change_jobs(state, user, request.filter, JobId(request.after), |job| match job.phase {
        Phase::Pending(held) if held == hold => Ok(Vec::new()),
        Phase::Pending(Hold::Admin) if !may_overrule => Err(Code::AccessDenied),
        Phase::Pending(_) => {
            Ok(vec![Kind::JobHeld(JobHeld { job: job.id().0, hold: hold.into() })])
        }
        _ if hold == Hold::None => Ok(Vec::new()),
        _ => Err(Code::NotPending),
    })
}

/// Puts `change` to each job that the filter picks. Only a job that it names by id is refused aloud.
fn change_jobs(
    state: &State,
    user: &User,
    filter: Option<JobFilter>,
    after: JobId,
    change: impl Fn(&Job) -> Change,
) -> Result<Decision, Refusal> {
    let filter = Filter::new(filter)?;
    let change = |job: &Job| match permit(state, user, Act::ChangeJob, Some(job.uid())) {
        _ if !filter.matches(job) => Ok(Vec::new()),
        Ok(()) => change(job),
        Err(refusal) => Err(refusal.code()),
    };
    let named = filter.ids.iter().filter(|id| **id > after).map(|&id| match state.job(id) {
        Some(job) => (id, change(job)),
        None => (id, Err(why_absent(state, id))),
    });
    let matching =
        filter.ids.is_empty().then(|| filter.candidates(state, after)).into_iter().flatten();
    let matching = matching.map(|job| (job.id(), Ok(change(job).unwrap_or_default())));

    let (mut events, mut changed) = (Vec::new(), JobsChanged::default());
    for (id, change) in named.chain(matching) {
        match change {
            Ok(caused) => {
                changed.count += u32::from(!caused.is_empty());
                events.extend(caused);
            }
            Err(code) => changed.refusals.push(JobRefusal { job: id.0, code: code.into() }),
        }
        if events.len() + changed.refusals.len() >= JOBS_PER_COMMAND {
            changed.resume_after = Some(id.0);
            break;
        }
    }
    Ok(Decision { events, result: reply::Result::JobsChanged(changed) })
}
