//! Commands that change live jobs: cancel, signal, hold and release.

use muster_proto::v1::event::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{
    Cancel, Hold, JobEnded, JobFilter, JobHeld, JobRefusal, JobSignalled, JobState, JobStopping,
    JobsChanged, Refusal, SetHold, Signal, Stop, User, reply,
};

use super::Decision;
use crate::access::{Act, permit};
use crate::filter::Filter;
use crate::limits::{JOBS_PER_COMMAND, SIGNALS_PER_ATTEMPT};
use crate::refusal::{Code, refuse_with};
use crate::state::{Job, Phase, State};
use crate::units::JobId;

/// The highest real-time signal on Linux.
const LAST_SIGNAL: u32 = 64;

/// What a command does to one job; `None` if the job is already as it should be.
type Change = Result<Option<Kind>, Code>;

pub(super) fn cancel(state: &State, user: &User, request: Cancel) -> Result<Decision, Refusal> {
    if request.signal.is_some_and(|signal| signal.number > LAST_SIGNAL) {
        return Err(refuse_with(Code::Malformed, format!("signals go up to {LAST_SIGNAL}")));
    }
    change_jobs(state, user, request.filter, JobId(request.after), |job| match request.signal {
        Some(signal) => send(job, signal),
        None => stop(state, user, job),
    })
}

fn stop(state: &State, user: &User, job: &Job) -> Change {
    let attempt = Some(job.attempt.into());
    let stop =
        Some(Stop { cause: Cause::Cancelled.into(), by_uid: Some(user.uid), node: String::new() });
    Ok(Some(match job.running() {
        Some(run) if run.stop.as_ref().is_some_and(|stop| stop.cause() == Cause::Cancelled) => {
            return Err(Code::AlreadyEnded);
        }
        Some(_) => Kind::JobStopping(JobStopping { attempt, stop }),
        None => {
            let (state, end_ms) = (JobState::Cancelled.into(), state.now().0);
            Kind::JobEnded(JobEnded { attempt, state, end_ms, outcome: None, stop, requeue: false })
        }
    }))
}

fn send(job: &Job, signal: Signal) -> Change {
    match job.running() {
        None => Err(Code::NotRunning),
        Some(run) if run.stop.is_some() => Err(Code::AlreadyEnded),
        Some(run) if run.signals.len() >= SIGNALS_PER_ATTEMPT => Err(Code::TooLarge),
        Some(_) => Ok(Some(Kind::JobSignalled(JobSignalled {
            attempt: Some(job.attempt.into()),
            signal: Some(signal),
        }))),
    }
}

pub(super) fn set_hold(state: &State, user: &User, request: SetHold) -> Result<Decision, Refusal> {
    let may_overrule = permit(state, user, Act::Overrule, None).is_ok();
    let hold = match request.hold() {
        Hold::None => Hold::None,
        Hold::Admin if may_overrule => Hold::Admin,
        Hold::Admin | Hold::User | Hold::RequeueLimit => Hold::User,
    };
    change_jobs(state, user, request.filter, JobId(request.after), |job| match job.phase {
        Phase::Pending(held) if held == hold => Ok(None),
        Phase::Pending(Hold::Admin) if !may_overrule => Err(Code::AccessDenied),
        Phase::Pending(_) => {
            Ok(Some(Kind::JobHeld(JobHeld { job: job.id().0, hold: hold.into() })))
        }
        _ if hold == Hold::None => Ok(None),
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
        _ if !filter.matches(job) => Ok(None),
        Ok(()) => change(job),
        Err(refusal) => Err(refusal.code()),
    };
    let named = filter.ids.iter().filter(|id| **id > after).map(|&id| match state.job(id) {
        Some(job) => (id, change(job)),
        None => {
            (id, Err(if state.has_issued(id) { Code::AlreadyEnded } else { Code::InvalidJobId }))
        }
    });
    let matching =
        filter.ids.is_empty().then(|| filter.candidates(state, after)).into_iter().flatten();
    let matching = matching.map(|job| (job.id(), Ok(change(job).unwrap_or(None))));

    let (mut events, mut changed) = (Vec::new(), JobsChanged::default());
    for (id, change) in named.chain(matching) {
        match change {
            Ok(event) => events.extend(event),
            Err(code) => changed.refusals.push(JobRefusal { job: id.0, code: code.into() }),
        }
        if events.len() + changed.refusals.len() == JOBS_PER_COMMAND {
            changed.resume_after = Some(id.0);
            break;
        }
    }
    changed.count = events.len() as u32;
    Ok(Decision { events, result: reply::Result::JobsChanged(changed) })
}
