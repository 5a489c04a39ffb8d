//! Decides what follows when a node's part of a job or a step ends. The other parts are stopped if
//! they cannot continue, and the last part to end ends the unit. A node that is at fault is
//! drained.

use std::collections::BTreeMap;

use muster_proto::v1::event::Kind;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::outcome::Kind as Ending;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{
    Config, Hold, JobEnded, JobState, Outcome, ShareEnded, StepEnded, Stop, Stopping,
};
use muster_slurm::curves;
use muster_slurm::limits::NAME_BYTES;
use muster_slurm::units::{Attempt, Time, Unit};

use super::control::{held, postponed, stop_for};
use super::{cron, expedite, final_state, images, shrink, step_curves};
use crate::decide::outage::drain_for_fault;
use crate::facts::{Job, LiveUnit};
use crate::state::State;

/// One node's part of a unit that is live there, and how it ended.
pub(in crate::decide) struct EndedShare<'a> {
    pub unit: Unit,
    pub node: &'a str,
    pub outcome: Outcome,
}

/// Decides a node's report that a unit has ended. A report of a unit that the log does not have on that
/// node is stale, and changes no job.
pub fn ended(state: &State, node: &str, unit: Unit, mut outcome: Outcome) -> Vec<Kind> {
    outcome.detail.truncate(outcome.detail.floor_char_boundary(NAME_BYTES));
    outcome.curves.take_if(|sent| !curves::is_sound(sent));
    outcome.container = images::combined([&outcome].into_iter());
    outcome.is_lost_with_node = false;
    outcome.first_failure.iter_mut().for_each(|task| task.node = node.into());
    let is_current = state.live(unit).is_some_and(|live| live.is_on(node));
    let fault = match outcome.kind() {
        // Unkillable processes still occupy the node, even if the report is stale.
        _ if outcome.unkillable => Some("Kill task failed".to_owned()),
        _ if outcome.epilog_failed && is_current => Some("Epilog error".to_owned()),
        Ending::PrologFailed if is_current && !outcome.spares_node => {
            Some("Prolog error".to_owned())
        }
        Ending::NodeFault if is_current => Some(format!("Job launch failed: {}", outcome.detail)),
        _ => None,
    };
    let mut events = fault.map(|reason| drain_for_fault(state, node, reason)).unwrap_or_default();
    if is_current {
        events.extend(settle(state, unit.attempt, &[EndedShare { unit, node, outcome }]));
    }
    events
}

/// The events that follow from the end of some parts of one attempt and its steps.
pub(in crate::decide) fn settle(
    state: &State,
    attempt: Attempt,
    parts: &[EndedShare],
) -> Vec<Kind> {
    let Some(whole) = state.live(attempt.into()) else { return Vec::new() };
    let own = Vec::from_iter(parts.iter().filter(|part| part.unit == whole.unit));
    let ended = Vec::from_iter(own.iter().map(|part| (part.node, &part.outcome)));
    if let Some(shrunk) = shrink::outlive(state, whole, &ended) {
        let (of_steps, _) = settle_steps(state, &lost_with(state, attempt, &own));
        return [Kind::JobShrunk(shrunk)].into_iter().chain(of_steps).collect();
    }
    let (mut events, steps_ended) = settle_steps(state, parts);
    match outcomes(whole, &own).filter(|_| steps_ended == whole.run.steps.len()) {
        Some(outcomes) => events.extend(end_job(state, whole, &outcomes, &events)),
        None => events.extend(end_parts(state, whole, &own)),
    }
    events
}

/// The events for those of `parts` that are of steps, and how many steps they end.
fn settle_steps(state: &State, parts: &[EndedShare]) -> (Vec<Kind>, usize) {
    let mut by_step = BTreeMap::<_, Vec<_>>::new();
    for part in parts.iter().filter(|part| part.unit.step.is_some()) {
        by_step.entry(part.unit).or_default().push(part);
    }
    let (mut events, mut ended) = (Vec::new(), 0);
    for (step, parts) in
        by_step.iter().filter_map(|(unit, parts)| Some((state.live(*unit)?, parts)))
    {
        match outcomes(step, parts) {
            Some(outcomes) => {
                ended += 1;
                events.push(end_step(state, step, &outcomes));
            }
            None => events.extend(end_parts(state, step, parts)),
        }
    }
    (events, ended)
}

/// The parts of steps that are lost with these parts of their attempt.
fn lost_with<'a>(state: &State, attempt: Attempt, lost: &[&EndedShare<'a>]) -> Vec<EndedShare<'a>> {
    let steps = state.live_units(attempt).filter(|live| live.step.is_some());
    let parts = steps.flat_map(|step| {
        lost.iter().filter(move |part| step.is_on(part.node)).map(move |part| {
            let Outcome { kind, end_ms, ref detail, .. } = part.outcome;
            let outcome = Outcome { kind, end_ms, detail: detail.clone(), ..Outcome::default() };
            EndedShare { unit: step.unit, node: part.node, outcome }
        })
    });
    parts.collect()
}

/// The outcome on each of the unit's nodes, in order. `None` unless these `parts` are the last to
/// end.
fn outcomes<'a>(live: LiveUnit<'a>, parts: &[&'a EndedShare]) -> Option<Vec<&'a Outcome>> {
    let earlier = &live.progress().ended;
    (earlier.len() + parts.len() >= live.node_count()).then_some(())?;
    let fresh = BTreeMap::from_iter(parts.iter().map(|part| (part.node, &part.outcome)));
    live.nodes().into_iter().map(|node| earlier.get(node).or(fresh.get(node).copied())).collect()
}

/// Records the end of some parts, and stops the rest if needed. An attempt stops once any of its
/// parts ends. A step stops only if a part never ran, was lost without `--no-kill`, or ran out of
/// memory under `OOMKillStep`.
fn end_parts(state: &State, live: LiveUnit, parts: &[&EndedShare]) -> Vec<Kind> {
    let unit = Some(live.unit.into());
    let outlives = live.step.is_some_and(|step| step.spec.no_kill);
    let own = || parts.iter().filter(|part| !outlives || part.outcome.kind() != Ending::Lost);
    let stop = match own().find(|part| final_state::is_node_failure(&part.outcome)) {
        _ if live.stop().is_some() => None,
        Some(lost) => Some(Stop {
            cause: Cause::NodeLost.into(),
            node: lost.node.to_owned(),
            ..Stop::default()
        }),
        None if own().any(|part| live.step.is_none() || part.outcome.kind() != Ending::Ran) => {
            Some(stop_for(Cause::Finished))
        }
        None if own().any(|part| part.outcome.out_of_memory) && oom_kills_step(state, live) => {
            Some(stop_for(Cause::Finished))
        }
        None => None,
    };
    let ends = parts.iter().map(|part| {
        Kind::ShareEnded(ShareEnded {
            unit,
            node: part.node.to_owned(),
            outcome: Some(part.outcome.clone()),
        })
    });
    ends.chain(stop.map(|stop| Kind::Stopping(Stopping { unit, stop: Some(stop) }))).collect()
}

fn oom_kills_step(state: &State, live: LiveUnit) -> bool {
    let of_step = live.step.and_then(|step| step.spec.tasks.as_ref()?.oom_kills_step);
    let by_default = state.config().enforcement.is_some_and(|rules| rules.oom_kills_step);
    of_step.or(live.job.spec.oom_kills_step).unwrap_or(by_default)
}

fn end_step(state: &State, step: LiveUnit, outcomes: &[&Outcome]) -> Kind {
    let (final_state, mut outcome) = final_state::of_step(outcomes);
    outcome.container = outcome.container.or_else(|| images::as_asked(&step.step?.spec));
    let end_ms =
        end_time(state, step.step.map_or(step.run.started, |step| step.started), &outcome).0;
    Kind::StepEnded(StepEnded {
        unit: Some(step.unit.into()),
        state: final_state.into(),
        end_ms,
        outcome: Some(outcome),
    })
}

fn end_job(state: &State, whole: LiveUnit, outcomes: &[&Outcome], earlier: &[Kind]) -> Vec<Kind> {
    let job = whole.job;
    let (ended_state, mut outcome) = final_state::of_job(&job.spec, whole.stop(), outcomes);
    step_curves::add(&mut outcome, whole.run, earlier);
    images::take_from_steps(&mut outcome, &job.spec, whole.run, earlier);
    let next_run = cron::next_run(state, job).filter(|_| ended_state != JobState::Cancelled);
    let requeued_with = match requeue_hold(state.config(), job, ended_state, &outcome, outcomes) {
        // A job of a crontab may run any number of times.
        None | Some(Hold::RequeueLimit) if next_run.is_some() => Some(Hold::None),
        hold => hold,
    };
    let final_state = match ended_state {
        JobState::Failed | JobState::Completed if requeued_with.is_some() => JobState::Requeued,
        ended_state => ended_state,
    };
    let expedited = (requeued_with == Some(Hold::None) && next_run.is_none())
        .then(|| expedite::next_attempt(state, whole, (ended_state, &outcome), outcomes));
    let ended = JobEnded {
        attempt: Some(job.attempt.into()),
        state: final_state.into(),
        end_ms: end_time(state, whole.run.allocated_since(), &outcome).0,
        outcome: Some(outcome),
        stop: whole.stop().cloned(),
        requeue: requeued_with.is_some(),
    };
    let hold = requeued_with.filter(|hold| *hold != Hold::None && job.hold == Hold::None);
    let afterwards = [
        hold.map(|hold| held(job, hold)),
        next_run.map(|time| postponed(job, time)),
        expedited.flatten(),
    ];
    [Kind::JobEnded(ended)].into_iter().chain(afterwards.into_iter().flatten()).collect()
}

/// Whether the job goes back to the queue, and if so under which hold.
fn requeue_hold(
    config: &Config,
    job: &Job,
    ended_state: JobState,
    outcome: &Outcome,
    parts: &[&Outcome],
) -> Option<Hold> {
    let limited =
        |count| if count >= config.max_requeues { Hold::RequeueLimit } else { Hold::None };
    let exited_with = |codes: &[u32]| {
        (outcome.kind(), outcome.signal) == (Ending::Ran, 0) && codes.contains(&outcome.exit_code)
    };
    let prolog_failed = parts.iter().any(|part| part.kind() == Ending::PrologFailed);
    let is_forced =
        prolog_failed && config.hooks.as_ref().is_some_and(|hooks| hooks.forces_requeue);
    match ended_state {
        JobState::Requeued => Some(Hold::None),
        _ if job.spec.kind() != JobKind::Batch => None,
        JobState::Failed | JobState::Completed if exited_with(&config.requeue_hold_exits) => {
            Some(Hold::SpecialExit)
        }
        JobState::Failed | JobState::Completed if exited_with(&config.requeue_exits) => {
            Some(limited(job.restarts()))
        }
        _ if expedite::failed_on_bad_node(job, ended_state, outcome) => {
            Some(limited(job.restarts()))
        }
        JobState::NodeFail if !job.spec.requeue() && !is_forced => None,
        JobState::Preempted if !job.spec.requeue() => None,
        JobState::Preempted => job.running()?.preemption?.requeue.then_some(Hold::None),
        JobState::NodeFail if prolog_failed && !config.no_hold_on_prolog_failure => {
            Some(Hold::PrologFailed)
        }
        JobState::NodeFail => Some(limited(job.node_failures)),
        _ => None,
    }
}

/// The node's clock gives the true end of a job that ended during an outage. The clock may be
/// wrong, so its time is clamped.
fn end_time(state: &State, started: Time, outcome: &Outcome) -> Time {
    Time(outcome.end_ms).clamp(started, state.now())
}
