//! What reservations allow: who may use one, and which nodes a job may have when.

use std::ops::Range;

use muster_proto::v1::{JobSpec, Reservation, User};
use muster_slurm::units::Time;

use super::demand::JobDemand;
use crate::index::resources::IndexedFacts;
use crate::index::resources::node_position::NodePosition;

/// Whether the user and the job's account may use the reservation. An account includes its
/// subaccounts.
pub fn admits(
    state: &IndexedFacts,
    reservation: &Reservation,
    user: &User,
    spec: &JobSpec,
) -> bool {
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

/// The time that a job could occupy if it began at `start`. A job in a reservation ends with the
/// reservation.
pub fn span(state: &IndexedFacts, demand: &JobDemand, start: Time) -> Range<Time> {
    let last = state.reservation(&demand.reservation).map_or(Time::FOR_EVER, |it| Time(it.end_ms));
    let last = demand.deadline.map_or(last, |deadline| deadline.end.min(last));
    start..last.min(start + demand.time_limit.horizon())
}

/// Whether the job may ever use the node. A job that names a reservation may use only the
/// reservation's nodes.
pub fn is_within(state: &IndexedFacts, demand: &JobDemand, node: NodePosition) -> bool {
    demand.reservation.is_empty()
        || state.reservations_on(node).iter().any(|it| it.name == demand.reservation)
}

/// A reservation that keeps the job off the node for some of `span`.
pub fn barrier<'a>(
    state: &'a IndexedFacts,
    demand: &JobDemand,
    node: NodePosition,
    span: &Range<Time>,
) -> Option<&'a Reservation> {
    let bars = |other: &Reservation| match state.reservation(&demand.reservation) {
        Some(own) => is_maintenance(other) && !is_maintenance(own),
        None => true,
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
    !span.is_empty()
        && is_within(state, demand, node)
        && barrier(state, demand, node, span).is_none()
}
