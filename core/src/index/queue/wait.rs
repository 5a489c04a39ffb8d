//! Works out what keeps a pending job out of the queue.

use std::time::Duration;

use muster_proto::v1::topology::Kind as TopologyKind;
use muster_slurm::network::max_switch_wait_s;
use muster_slurm::units::Time;

use crate::facts::Job;
use crate::index::dependency::DependencyIndex;
use crate::index::dependency::status::{Eligibility, dependency_met};
use crate::index::fit::reserved::{admits, flags};
use crate::index::resources::IndexedFacts;

/// Why a pending job may not be tried yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ineligibility {
    Held,
    /// Holds the time at which the dependency is met, if only a delay remains.
    Dependency(Option<Time>),
    Begin(Time),
    /// The job's reservation has not begun.
    Reservation(Time),
    /// The job's reservation has ended, or no longer admits the job.
    NoReservation,
    /// The job's array has as many tasks running as its throttle allows.
    Throttle,
}

impl Ineligibility {
    pub fn until(self) -> Option<Time> {
        match self {
            Self::Begin(time) | Self::Reservation(time) => Some(time),
            Self::Dependency(time) => time,
            Self::Held | Self::NoReservation | Self::Throttle => None,
        }
    }
}

pub(crate) fn wait(
    state: &IndexedFacts,
    dependencies: &DependencyIndex,
    job: &Job,
) -> Result<Eligibility, Ineligibility> {
    let now = state.now();
    let begin = job.eligible.ok_or(Ineligibility::Held)?;
    let met = dependency_met(state, dependencies, job).ok_or(Ineligibility::Dependency(None))?;
    if met.since > now {
        return Err(Ineligibility::Dependency(Some(met.since)));
    }
    if begin > now {
        return Err(Ineligibility::Begin(begin));
    }
    if !job.spec.reservation.is_empty() {
        let reservation = state.reservation(&job.spec.reservation);
        let reservation = reservation.filter(|it| admits(state, it, &job.owner, &job.spec));
        let reservation = reservation.ok_or(Ineligibility::NoReservation)?;
        let start = Time(reservation.start_ms);
        if start > now && !flags(reservation).flex {
            return Err(Ineligibility::Reservation(start));
        }
    }
    if throttle_room(state, job) == 0 {
        return Err(Ineligibility::Throttle);
    }
    Ok(Eligibility { since: met.since.max(begin), ..met })
}

/// The count in `--switches` and the end of the wait for it, while a job that has been eligible
/// `since` then still waits.
pub(crate) fn switch_wait(state: &IndexedFacts, job: &Job, since: Time) -> Option<(u32, Time)> {
    let asked = job.spec.resources.as_ref()?.switches.filter(|asked| asked.count > 0)?;
    let wait_s = asked.wait_s.unwrap_or(u32::MAX).min(max_switch_wait_s(state.config()));
    let until = since + Duration::from_secs(wait_s.into());
    let has_switches = state.layout().network().kind == TopologyKind::Tree;
    (has_switches && until > state.now()).then_some((asked.count, until))
}

/// How many more tasks of the job's array may start under its throttle.
pub(crate) fn throttle_room(state: &IndexedFacts, job: &Job) -> u32 {
    match state.array(job.submitted_id()).map(|array| array.throttle) {
        None | Some(0) => u32::MAX,
        Some(throttle) => throttle.saturating_sub(state.array_parts().running(job.submitted_id())),
    }
}
