//! What keeps a pending job out of the queue, and when the leader next has to act on a job.

use std::time::Duration;

use muster_proto::v1::MailType;
use muster_slurm::units::Time;

use super::dependency;
use super::reserved::admits;
use crate::mail::next_milestone;
use crate::policy::sizing;
use crate::state::{Job, Run, State};

/// A warning leaves a job this long to set its traps, or half its time if that is less.
const SETTLING: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Held,
    /// With the time at which it is met, if only a delay is left.
    Dependency(Option<Time>),
    Begin(Time),
    /// Its reservation has not begun.
    Reservation(Time),
    /// Its reservation has ended, or no longer admits it.
    NoReservation,
    /// As many of its array run as may.
    Throttle,
}

impl Wait {
    pub fn until(self) -> Option<Time> {
        match self {
            Self::Begin(time) | Self::Reservation(time) => Some(time),
            Self::Dependency(time) => time,
            Self::Held | Self::NoReservation | Self::Throttle => None,
        }
    }
}

/// A job that waits only for its turn.
#[derive(Clone, Copy, Debug)]
pub struct Ready {
    pub since: Time,
    /// For an array, the task that is to start.
    pub task: Option<u32>,
}

pub fn wait(state: &State, job: &Job) -> Result<Ready, Wait> {
    let (now, begin) = (state.now(), job.eligible.ok_or(Wait::Held)?);
    let met = dependency::met(state, job).ok_or(Wait::Dependency(None))?;
    if met.since > now {
        return Err(Wait::Dependency(Some(met.since)));
    }
    if begin > now {
        return Err(Wait::Begin(begin));
    }
    if !job.spec.reservation.is_empty() {
        let reservation = state.reservation(&job.spec.reservation);
        let reservation = reservation.filter(|it| admits(state, it, &job.owner, &job.spec));
        let start = Time(reservation.ok_or(Wait::NoReservation)?.start_ms);
        if start > now {
            return Err(Wait::Reservation(start));
        }
    }
    if throttle_room(state, job) == 0 {
        return Err(Wait::Throttle);
    }
    Ok(Ready { since: met.since.max(begin), ..met })
}

/// How many more of its array may run at once.
pub(crate) fn throttle_room(state: &State, job: &Job) -> u32 {
    match state.array(job.family()).map(|array| array.throttle) {
        None | Some(0) => u32::MAX,
        Some(throttle) => throttle.saturating_sub(state.kin().running(job.family())),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    /// It asked for a signal before its time limit.
    Warning,
    /// It is to make way for another, and its grace is over.
    Preempted,
    /// It can no longer finish by its deadline.
    Deadline,
    /// Its dependency can never be met, and it is not to wait for ever.
    Hopeless,
    /// It asked for mail at this point.
    Milestone(MailType),
}

/// Of two at one time the mail is first, since the other may end the job.
pub fn alarm(state: &State, job: &Job) -> Option<(Time, Alarm)> {
    let mail = next_milestone(state, job).map(|(time, kind)| (time, Alarm::Milestone(kind)));
    mail.into_iter().chain(intervention(state, job)).min_by_key(|(time, _)| *time)
}

fn intervention(state: &State, job: &Job) -> Option<(Time, Alarm)> {
    if let Some(run) = job.running() {
        let displaced = run.preemption.filter(|_| run.progress.stop.is_none());
        let displaced = displaced.map(|preemption| (preemption.grace_end, Alarm::Preempted));
        return warning(state, job, run).into_iter().chain(displaced).min_by_key(|(time, _)| *time);
    }
    let by_default = state.config().kill_on_invalid_dependency;
    if job.spec.kill_on_invalid_dependency.unwrap_or(by_default)
        && dependency::is_hopeless(state, job)
    {
        return Some((job.submitted, Alarm::Hopeless));
    }
    let deadline = Time(job.spec.deadline_ms?);
    let partitions = job.partitions().iter().filter_map(|it| state.layout().find_partition(it));
    let least = partitions.map(|it| sizing::least_time(&job.spec, &it.config)).min();
    let last_start = deadline - least.unwrap_or(job.time_limit()).duration().unwrap_or_default();
    Some((last_start + Duration::from_millis(1), Alarm::Deadline))
}

fn warning(state: &State, job: &Job, run: &Run) -> Option<(Time, Alarm)> {
    let lead = Duration::from_secs(job.spec.warning?.lead_s.into());
    let earliest = run.started + SETTLING.min(job.time_limit().duration()? / 2);
    let time = earliest.max(job.expiry(state.now())? - lead);
    (!run.was_warned && !run.suspension.is_on).then_some((time, Alarm::Warning))
}
