//! What reservations allow: who may use one, and what a job may have of a node or of the licences when.

use std::ops::Range;
use std::time::Duration;

use muster_proto::v1::{JobSpec, Reservation, ReservationFlags, User};
use muster_slurm::units::Time;

use super::demand::JobDemand;
use super::kept::kept_until;
use crate::facts::Job;
use crate::index::resources::IndexedFacts;
use crate::index::resources::amounts::ResourceAmounts;
use crate::index::resources::node_position::NodePosition;

/// Sums what some jobs hold. It is given a test of the name of each job's reservation.
pub type LoadOf<'a> = &'a dyn Fn(&dyn Fn(&str) -> bool) -> ResourceAmounts;

/// Whether the user and the job's account may use the reservation. An account includes its
/// subaccounts. No job may use a reservation that floats, since it never begins.
pub fn admits(
    state: &IndexedFacts,
    reservation: &Reservation,
    user: &User,
    spec: &JobSpec,
) -> bool {
    let Reservation { users, accounts, floating, .. } = reservation;
    floating.is_none()
        && !has_ended(reservation)
        && (users.is_empty() || users.contains(&user.name))
        && (accounts.is_empty() || state.directory().is_among(&spec.account, accounts))
}

/// Whether the reservation is over, and is kept only for the jobs that `ResvOverRun` lets run on.
pub fn has_ended(reservation: &Reservation) -> bool {
    reservation.overrun_end_ms >= Some(reservation.end_ms)
}

/// When the reservation's present occurrence ends, or the overrun of its last.
pub fn next_end(reservation: &Reservation) -> Time {
    Time(reservation.overrun_end_ms.unwrap_or(reservation.end_ms))
}

pub fn overlaps(reservation: &Reservation, span: &Range<Time>) -> bool {
    match reservation.floating {
        Some(floating) => {
            let start = span.start + Duration::from_secs(floating.lead_s.into());
            start < span.end.min(Time(reservation.end_ms))
        }
        None => Time(reservation.start_ms) < span.end && span.start < Time(reservation.end_ms),
    }
}

pub fn flags(reservation: &Reservation) -> ReservationFlags {
    reservation.flags.unwrap_or_default()
}

pub fn is_maintenance(reservation: &Reservation) -> bool {
    flags(reservation).maintenance
}

/// The time at which the jobs in a reservation are ended, if they are.
pub fn end_of_jobs(state: &IndexedFacts, reservation: &str) -> Option<Time> {
    state.reservation(reservation).filter(|it| !flags(it).flex).map(|it| Time(it.end_ms))
}

/// The time that a job could occupy if it began at `start`.
pub fn span(state: &IndexedFacts, demand: &JobDemand, start: Time) -> Range<Time> {
    let last = end_of_jobs(state, &demand.reservation).unwrap_or(Time::FOR_EVER);
    let last = demand.deadline.map_or(last, |deadline| deadline.end.min(last));
    start..last.min(start + demand.time_limit.horizon())
}

fn holds(state: &IndexedFacts, reservation: &str, node: NodePosition) -> bool {
    state.claims_on(node).any(|it| it.name == reservation)
}

/// Whether the job may ever use the node. A job that names a reservation may use only the
/// reservation's nodes, unless it roams.
pub fn is_within(state: &IndexedFacts, demand: &JobDemand, node: NodePosition) -> bool {
    demand.reservation.is_empty() || demand.roams || holds(state, &demand.reservation, node)
}

/// A reservation that keeps the job off the whole node for some of `span`.
pub fn barrier<'a>(
    state: &'a IndexedFacts,
    demand: &JobDemand,
    node: NodePosition,
    span: &Range<Time>,
) -> Option<&'a Reservation> {
    let bars = |other: &Reservation| match state.reservation(&demand.reservation) {
        Some(own) if holds(state, &own.name, node) => {
            // A job that outlasts its reservation must not run into another.
            let is_outside = other.end_ms <= own.start_ms || own.end_ms <= other.start_ms;
            other.name != own.name && (is_outside || is_maintenance(other) && !is_maintenance(own))
        }
        _ => true,
    };
    let reservations = state.reservations_on(node).iter().map(|reservation| &**reservation);
    reservations.filter(|it| overlaps(it, span)).find(|it| bars(it))
}

pub fn is_open(
    state: &IndexedFacts,
    demand: &JobDemand,
    node: NodePosition,
    span: &Range<Time>,
) -> bool {
    let is_early =
        |own: &Reservation| span.start < Time(own.start_ms) && !(demand.roams && flags(own).flex);
    !span.is_empty()
        && is_within(state, demand, node)
        && !state.reservation(&demand.reservation).is_some_and(is_early)
        && barrier(state, demand, node, span).is_none()
        && kept_until(state, demand, node).is_none_or(|until| until <= span.start)
}

/// Lowers a node's room to what the reservations of parts of it leave the job for `span`.
pub fn node_room(
    state: &IndexedFacts,
    demand: &JobDemand,
    (node, span): (NodePosition, &Range<Time>),
    room: ResourceAmounts,
    load_of: LoadOf,
) -> ResourceAmounts {
    let parts =
        state.parts_of(node).iter().map(|(reservation, part)| (&**reservation, part.clone()));
    beside_parts(demand, span, parts, state.layout().capacity(node), room, load_of)
}

/// As [`node_room`], for the cluster's licences.
pub fn license_room(
    state: &IndexedFacts,
    demand: &JobDemand,
    span: &Range<Time>,
    room: ResourceAmounts,
    load_of: LoadOf,
) -> ResourceAmounts {
    let layout = state.layout();
    let holding = state.reservations().filter(|reservation| !reservation.licenses.is_empty());
    let parts = holding.map(|reservation| (reservation, layout.licenses(&reservation.licenses)));
    beside_parts(demand, span, parts, &layout.licenses(&state.config().licenses), room, load_of)
}

/// The jobs outside the parts share what those leave of `all`. A job in a part has no more of a
/// resource than the part does, if the part has any of it and the job does not roam.
fn beside_parts<'a>(
    demand: &JobDemand,
    span: &Range<Time>,
    parts: impl Iterator<Item = (&'a Reservation, ResourceAmounts)>,
    all: &ResourceAmounts,
    mut room: ResourceAmounts,
    load_of: LoadOf,
) -> ResourceAmounts {
    let (own, others): (Vec<_>, Vec<_>) = parts
        .filter(|(reservation, _)| overlaps(reservation, span))
        .partition(|(reservation, _)| reservation.name == demand.reservation);
    if !others.is_empty() {
        let is_outside = |name: &str| others.iter().all(|(other, _)| other.name != name);
        let mut left = all.without(&load_of(&is_outside));
        others.iter().for_each(|(_, part)| left.subtract(part));
        room.lower(&left);
    }
    if let Some((_, part)) = own.iter().find(|(own, _)| !(demand.roams && flags(own).flex)) {
        let left = part.without(&load_of(&|name| name == demand.reservation));
        room.cpus = room.cpus.min(left.cpus);
        for (kind, count) in room.counts.iter_mut().enumerate().filter(|it| part.count(it.0) > 0) {
            *count = left.count(kind).min(*count);
        }
    }
    room
}

/// What the running jobs whose reservations pass `is_counted` hold of a node.
pub(super) fn present_load(
    state: &IndexedFacts,
    node: NodePosition,
    is_counted: &dyn Fn(&str) -> bool,
) -> ResourceAmounts {
    let config = state.layout().node(node);
    let jobs = state.jobs_on(&config.name).filter(|job| is_counted(&job.spec.reservation));
    let mut load = ResourceAmounts::default();
    for share in jobs.filter_map(|job| job.running()).flat_map(|run| run.held()) {
        if share.node == config.name {
            load.add(&ResourceAmounts::of_share(&share, config));
        }
    }
    load
}

/// The licences that are free for the job at present.
pub fn free_licenses(state: &IndexedFacts, demand: &JobDemand) -> ResourceAmounts {
    let layout = state.layout();
    let load_of = |is_counted: &dyn Fn(&str) -> bool| {
        let mut load = ResourceAmounts::default();
        let counts = |job: &&Job| is_counted(&job.spec.reservation);
        state
            .running()
            .filter(counts)
            .for_each(|job| load.add(&layout.licenses(&job.spec.licenses)));
        load
    };
    let free = layout.licenses(&state.config().licenses).without(state.licenses_in_use());
    license_room(state, demand, &span(state, demand, state.now()), free, &load_of)
}
