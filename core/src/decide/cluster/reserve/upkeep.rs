//! What happens to reservations with no command: they end or repeat, and their nodes are replaced.

use std::time::Duration;

use muster_proto::v1::event::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{JobSpec, JobUpdated, Reservation};
use muster_slurm::limits::JOBS_PER_COMMAND;
use muster_slurm::recurrence;
use muster_slurm::units::{Minutes, Time};

use super::choice::{HeldNodes, candidates};
use super::conflicts::Conflicts;
use super::running_in;
use crate::decide::jobs::control::{stop_for, stop_job};
use crate::facts::Job;
use crate::index::NodePosition;
use crate::index::reserved::{flags, has_ended};
use crate::state::State;

/// The events for a reservation whose [`next_end`](crate::index::reserved::next_end) has come.
pub(in crate::decide) fn expire(state: &State, reservation: &Reservation) -> Vec<Kind> {
    match reservation.overrun_end_ms {
        None => overrun(state, reservation)
            .map_or_else(|| end(state, reservation), |it| vec![Kind::Reserved(it)]),
        Some(_) if has_ended(reservation) => end(state, reservation),
        Some(_) => {
            let last = Kind::Reserved(Reservation { overrun_end_ms: None, ..reservation.clone() });
            stops(state, reservation).chain([last]).take(JOBS_PER_COMMAND).collect()
        }
    }
}

/// What becomes of a reservation at its end, if `ResvOverRun` lets some jobs run on. Those that
/// could run until the next occurrence begins go on as jobs of that one.
fn overrun(state: &State, ended: &Reservation) -> Option<Reservation> {
    let until = Time(ended.end_ms) + Minutes(state.config().reservation_overrun_minutes).horizon();
    (until > state.now() && !flags(ended).flex).then_some(())?;
    unstopped(state, ended).next()?;
    Some(match recurrence::next_after(ended, state.now()) {
        Some(next) => {
            Reservation { overrun_end_ms: Some(until.0).filter(|it| *it < next.start_ms), ..next }
        }
        None => {
            let mut kept = Reservation { overrun_end_ms: Some(until.0), ..ended.clone() };
            kept.flags.iter_mut().for_each(|flags| flags.magnetic = false);
            kept
        }
    })
}

fn unstopped<'a>(
    state: &'a State,
    reservation: &Reservation,
) -> impl Iterator<Item = &'a Job> + use<'a> {
    let is_unstopped = |job: &&Job| job.running().is_some_and(|it| it.progress.stop.is_none());
    running_in(state, reservation).into_iter().filter(is_unstopped)
}

fn stops<'a>(state: &'a State, ended: &Reservation) -> impl Iterator<Item = Kind> + use<'a> {
    unstopped(state, ended).map(|job| stop_job(state, job, stop_for(Cause::ReservationEnded)))
}

/// Ends the present occurrence. If it has many jobs, the events deal with only some of them, and the
/// reservation stays as it is until the rest have had their turn.
fn end(state: &State, ended: &Reservation) -> Vec<Kind> {
    let next = recurrence::next_after(ended, state.now().max(Time(ended.end_ms)));
    let next = next.map(|next| Reservation { overrun_end_ms: None, ..next });
    let of_jobs: Vec<Kind> = match (flags(ended).flex, &next) {
        (false, _) => stops(state, ended).collect(),
        (true, Some(_)) => Vec::new(),
        (true, None) => {
            let waits = |job: &Job| job.is_pending() && job.spec.reservation == ended.name;
            let jobs = state.jobs(..).filter(|job| waits(job)).take(JOBS_PER_COMMAND);
            jobs.map(|job| leave(job)).collect()
        }
    };
    let last = next.map_or_else(|| Kind::Unreserved(ended.name.clone()), Kind::Reserved);
    of_jobs.into_iter().chain([last]).take(JOBS_PER_COMMAND).collect()
}

/// Takes a pending job out of its reservation.
pub(in crate::decide) fn leave(job: &Job) -> Kind {
    let spec = Some(JobSpec { reservation: String::new(), is_drawn_in: false, ..job.whole_spec() });
    Kind::JobUpdated(Box::new(JobUpdated { job: job.id().0, spec, ..JobUpdated::default() }))
}

/// Ends the reservations with `PURGE_COMP` that have had no job for their time, and those that were
/// kept only for jobs that have ended since.
pub(in crate::decide) fn purge(state: &State) -> Vec<Kind> {
    let is_unused = |reservation: &&Reservation| {
        if has_ended(reservation) {
            return unstopped(state, reservation).next().is_none();
        }
        let Some(after_s) = reservation.purge_after_s else { return false };
        let since = Time(reservation.start_ms)
            .max(state.last_use_of(&reservation.name).unwrap_or_default());
        since + Duration::from_secs(after_s.into()) <= state.now()
            && state.jobs(..).all(|job| job.spec.reservation != reservation.name)
    };
    state.reservations().filter(is_unused).flat_map(|unused| end(state, unused)).collect()
}

/// Brings the nodes of one reservation up to date. Another could want the same nodes, so it waits for
/// the next review.
pub(in crate::decide) fn renew_nodes(state: &State) -> Vec<Kind> {
    let renewed = |old: &Reservation| {
        let mut new = old.clone();
        HeldNodes::whole(wanted_nodes(state, old)?, None).store_in(state, &mut new);
        (new.nodes != old.nodes).then_some(Kind::Reserved(new))
    };
    Vec::from_iter(state.reservations().find_map(renewed))
}

/// `None` if the reservation keeps the nodes that it has.
fn wanted_nodes(state: &State, reservation: &Reservation) -> Option<Vec<NodePosition>> {
    let layout = state.layout();
    let set = flags(reservation);
    if has_ended(reservation) {
        return None;
    }
    if set.follows_partition {
        return Some(layout.find_partition(&reservation.partition)?.nodes.clone());
    }
    if !reservation.is_chosen || !reservation.parts.is_empty() || set.is_static || set.maintenance {
        return None;
    }
    let is_fit = |node: &NodePosition| {
        state.outage(&layout.node(*node).name).is_none()
            && !(set.replaces_busy && state.usage(*node).jobs().next().is_some())
    };
    let own = reservation.nodes.iter().filter_map(|name| layout.find_node(name));
    let (mut nodes, unfit): (Vec<_>, Vec<_>) = own.partition(is_fit);
    unfit.first()?;
    let conflicts = Conflicts::new(state, reservation, Some(reservation));
    let spare = candidates(state, &conflicts).ok()?.into_iter().filter(|node| {
        !conflicts.has(*node) && is_fit(node) && conflicts.check_whole(*node).is_ok()
    });
    // A node for which there is no replacement stays.
    nodes.extend(spare.chain(unfit.iter().copied()).take(unfit.len()));
    Some(nodes)
}
