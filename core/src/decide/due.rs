//! Turns the deadlines that have passed into events.

use muster_proto::v1::event::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Stop, UsageDecayed};
use muster_slurm::limits::JOBS_PER_COMMAND;
use muster_slurm::units::Minutes;

use super::cluster::reserve::running_in;
use super::jobs::control::{stop_for, stop_job};
use crate::index::JobAlarm;
use crate::policy::decay::remainder;
use crate::policy::signal::signal_job;
use crate::state::State;

/// The events for one deadline that has passed. Apply them and call again, until the result is
/// empty.
pub fn due(state: &State) -> Vec<Kind> {
    if let Some(ended) = state.reservations().find(|it| it.end_ms <= state.now().0) {
        let jobs = running_in(state, ended).into_iter();
        let unstopped =
            jobs.filter(|job| job.running().is_some_and(|run| run.progress.stop.is_none()));
        let stops = unstopped.map(|job| stop_job(state, job, stop_for(Cause::ReservationEnded)));
        return stops
            .chain([Kind::Unreserved(ended.name.clone())])
            .take(JOBS_PER_COMMAND)
            .collect();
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
        JobAlarm::Deadline => vec![stop_job(state, job, stop_for(Cause::Deadline))],
        JobAlarm::Warning => {
            let signal = job.spec.warning.and_then(|warning| warning.signal);
            let sent = signal.and_then(|signal| signal_job(state, job, signal).ok());
            sent.into_iter().flatten().chain([Kind::JobWarned(job.attempt.into())]).collect()
        }
    }
}

/// One event each period decays all usage, by the time that has really passed.
fn decay(state: &State) -> Option<UsageDecayed> {
    state.next_decay().filter(|due| *due <= state.now())?;
    let half_life = Minutes(state.config().priorities?.half_life_minutes).horizon();
    let elapsed = state.now().since(state.meters().last_decay()?);
    Some(UsageDecayed { factor_billionths: remainder(elapsed, half_life) })
}
