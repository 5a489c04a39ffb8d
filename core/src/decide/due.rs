//! Turns the deadlines that have passed into events.

use muster_proto::v1::Stop;
use muster_proto::v1::event::Kind;
use muster_proto::v1::stop::Cause;

use super::cluster::reserve::upkeep;
use super::cluster::usage::decay;
use super::jobs::budget::stop_over_budget;
use super::jobs::control::{stop_for, stop_job};
use super::jobs::expedite;
use super::jobs::setup::end_unlaunched;
use super::outage::node_changed;
use crate::index::{JobAlarm, reserved};
use crate::policy::accrual;
use crate::policy::signal::signal_job;
use crate::state::State;

/// The events for one deadline that has passed. Apply them and call again, until the result is
/// empty.
pub fn due(state: &State) -> Vec<Kind> {
    if let Some(ended) = state.reservations().find(|it| reserved::next_end(it) <= state.now()) {
        return upkeep::expire(state, ended);
    }
    if let Some((_, node)) = state.next_resumption().filter(|(time, _)| *time <= state.now()) {
        return vec![node_changed(node, None)];
    }
    if let Some(decay) = decay(state) {
        return vec![Kind::UsageDecayed(decay)];
    }
    let _outer = state.alarmed().map(|job| crate::index::focus::on(job.submitted_id()));
    let Some((job, (_, alarm))) = state.alarmed().and_then(|job| Some((job, state.alarm_of(job)?)))
    else {
        return Vec::new();
    };
    match alarm {
        JobAlarm::NeverSatisfied => vec![stop_job(state, job, stop_for(Cause::DependencyFailed))],
        JobAlarm::Preempted => {
            let by_job = job.running().and_then(|run| run.preemption).map_or(0, |it| it.by.0);
            vec![stop_job(state, job, Stop { by_job, ..stop_for(Cause::Preempted) })]
        }
        JobAlarm::Milestone(milestone) => vec![crate::decide::mail::pass(job, milestone)],
        JobAlarm::Unreserved => vec![upkeep::leave(job)],
        JobAlarm::Unlaunched => end_unlaunched(state, job),
        JobAlarm::Lapse(cause) => expedite::lapse(state, job, cause),
        JobAlarm::Deadline => vec![stop_job(state, job, stop_for(Cause::Deadline))],
        JobAlarm::Warning => {
            let signal = job.spec.warning.and_then(|warning| warning.signal);
            let sent = signal.and_then(|signal| signal_job(state, job, signal).ok());
            sent.into_iter().flatten().chain([Kind::JobWarned(job.attempt.into())]).collect()
        }
    }
}

/// The checks that no event prompts. Every few seconds, apply the events of each in turn.
pub fn review() -> [fn(&State) -> Vec<Kind>; 5] {
    [stop_over_budget, accrual::grant_places, upkeep::purge, upkeep::renew_nodes, expedite::review]
}
