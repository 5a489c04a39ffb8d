//! What reservations allow: who may use one, and which nodes a job may have when.

use std::ops::Range;

use muster_proto::v1::{JobSpec, Reservation, User};
use muster_slurm::units::Time;

use super::Demand;
use crate::state::{NodeIndex, State};

/// An account stands for those below it too.
pub fn admits(state: &State, reservation: &Reservation, user: &User, spec: &JobSpec) -> bool {
    let Reservation { users, accounts, .. } = reservation;
    (users.is_empty() || users.contains(&user.name))
        && (accounts.is_empty() || state.directory().is_among(&spec.account, accounts))
}

pub fn overlaps(reservation: &Reservation, span: &Range<Time>) -> bool {
    Time(reservation.start_ms) < span.end && span.start < Time(reservation.end_ms)
}

pub fn is_maintenance(reservation: &Reservation) -> bool {
    reservation.flags.is_some_and(|flags| flags.maintenance)
}

/// The time that a job could take if it began at `start`. A reservation's end is its jobs' too.
pub fn span(state: &State, demand: &Demand, start: Time) -> Range<Time> {
    let last = state.reservation(&demand.reservation).map_or(Time::FOR_EVER, |it| Time(it.end_ms));
    let last = demand.deadline.map_or(last, |deadline| deadline.end.min(last));
    start..last.min(start + demand.time_limit.horizon())
}

/// Whether the job may ever have the node. One that names a reservation has only that one's.
pub fn is_within(state: &State, demand: &Demand, node: NodeIndex) -> bool {
    demand.reservation.is_empty()
        || state.reservations_on(node).iter().any(|it| it.name == demand.reservation)
}

/// A reservation that keeps the job off the node for some of `span`.
pub fn barrier<'a>(
    state: &'a State,
    demand: &Demand,
    node: NodeIndex,
    span: &Range<Time>,
) -> Option<&'a Reservation> {
    let bars = |other: &Reservation| match state.reservation(&demand.reservation) {
        Some(own) => is_maintenance(other) && !is_maintenance(own),
        None => true,
    };
    let reservations = state.reservations_on(node).iter().map(|reservation| &**reservation);
    reservations.filter(|it| overlaps(it, span)).find(|it| bars(it))
}

pub fn is_open(state: &State, demand: &Demand, node: NodeIndex, span: &Range<Time>) -> bool {
    !span.is_empty()
        && is_within(state, demand, node)
        && barrier(state, demand, node, span).is_none()
}
