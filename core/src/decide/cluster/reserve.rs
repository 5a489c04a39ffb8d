//! Making, changing and deleting reservations.

use std::collections::BTreeSet;

use muster_proto::v1::event::Kind;
use muster_proto::v1::name_change::How;
use muster_proto::v1::reserve::{End, Where};
use muster_proto::v1::{NameChange, Refusal, Reservation, Reserve, reply};
use muster_slurm::config;
use muster_slurm::limits::{RESERVATION_NAMES, RESERVATIONS};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::syntax::hostlist;
use muster_slurm::units::{Minutes, Time};

use crate::decide::Decision;
use crate::facts::Job;
use crate::index::{NodePosition, Partition, is_maintenance, overlaps};
use crate::state::State;

pub(in crate::decide) fn reserve(state: &State, request: Reserve) -> Result<Decision, Refusal> {
    let old = state.reservation(&request.name);
    let mut new = match old {
        Some(_) if request.create => return Err(refuse(Code::ReservationNameTaken)),
        Some(old) => old.clone(),
        None if !request.create => return Err(refuse(Code::InvalidReservation)),
        None if state.reservations().count() >= RESERVATIONS => {
            return Err(refuse_with(
                Code::TooLarge,
                format!("there may be {RESERVATIONS} reservations"),
            ));
        }
        None => Reservation { name: request.name.clone(), ..Reservation::default() },
    };
    set_people(state, &mut new, &request)?;
    set_times(state, &mut new, old, &request)?;
    let flags = new.flags.get_or_insert_default();
    flags.maintenance = request.maintenance.unwrap_or(flags.maintenance);
    flags.ignore_jobs = request.ignore_jobs.unwrap_or(flags.ignore_jobs);
    flags.overlap = request.overlap.unwrap_or(flags.overlap);
    new.partition = request.partition.unwrap_or(new.partition);

    let nodes = nodes(state, &new, request.r#where.as_ref())?;
    // Nodes and times that were already reserved are not checked again, since an administrator may
    // have extended a job there since.
    let is_newly_reserved = |node: &&NodePosition| {
        let had =
            |old: &Reservation| state.reservations_on(**node).iter().any(|it| it.name == old.name);
        !old.is_some_and(|old| had(old) && old.start_ms <= new.start_ms && new.end_ms <= old.end_ms)
    };
    nodes
        .iter()
        .filter(is_newly_reserved)
        .try_for_each(|node| is_free(state, &new, *node))
        .map_err(refuse)?;
    new.nodes = nodes.iter().map(|node| state.layout().node(*node).name.clone()).collect();
    let is_kept = |node: &str| state.layout().find_node(node).is_some_and(|it| nodes.contains(&it));
    let mut jobs = old.map(|old| running_in(state, old)).into_iter().flatten();
    if jobs.any(|job| job.running().is_some_and(|run| !run.nodes().all(is_kept))) {
        return Err(refuse(Code::ReservationInUse));
    }
    Ok(Decision {
        result: reply::Result::Reserved(new.name.clone()),
        events: vec![Kind::Reserved(new)],
    })
}

pub(in crate::decide) fn unreserve(state: &State, name: String) -> Result<Decision, Refusal> {
    state.reservation(&name).ok_or_else(|| refuse(Code::InvalidReservation))?;
    if state.jobs(..).any(|job| job.spec.reservation == name) {
        return Err(refuse(Code::ReservationInUse));
    }
    Ok(Decision::done(vec![Kind::Unreserved(name)]))
}

pub(in crate::decide) fn running_in<'a>(
    state: &'a State,
    reservation: &Reservation,
) -> Vec<&'a Job> {
    let ids = reservation.nodes.iter().flat_map(|node| state.jobs_on(node)).map(|job| job.id());
    let jobs = BTreeSet::from_iter(ids).into_iter().filter_map(|id| state.job(id));
    jobs.filter(|job| job.spec.reservation == reservation.name).map(|job| &**job).collect()
}

fn set_people(state: &State, new: &mut Reservation, request: &Reserve) -> Result<(), Refusal> {
    change_names(&mut new.users, request.users.as_ref())?;
    change_names(&mut new.accounts, request.accounts.as_ref())?;
    new.accounts.iter_mut().for_each(|account| account.make_ascii_lowercase());
    // An account that has been deleted since can still be removed.
    let added = request.accounts.iter().filter(|change| change.how() != How::Remove);
    let mut added = added.flat_map(|change| &change.names).map(|name| name.to_ascii_lowercase());
    let is_checked = state.config().enforce_associations;
    if is_checked && added.any(|account| state.directory().own(&account).is_none()) {
        return Err(refuse(Code::InvalidAccount));
    }
    let invalid = |detail: String| refuse_with(Code::InvalidReservation, detail);
    let first = new.accounts.iter().chain(&new.users).next();
    let first = first.ok_or_else(|| invalid("a reservation needs Users or Accounts".into()))?;
    if new.name.is_empty() {
        let mut names = (1..).map(|number| format!("{first}_{number}"));
        new.name = names.find(|name| state.reservation(name).is_none()).unwrap_or_default();
    }
    config::name(&new.name).map(drop).map_err(|expected| invalid(expected.to_string()))
}

fn change_names(names: &mut Vec<String>, change: Option<&NameChange>) -> Result<(), Refusal> {
    let Some(change) = change else { return Ok(()) };
    let is_sane = |name: &String| (1..=hostlist::HOST_BYTES).contains(&name.len());
    if names.len() + change.names.len() > RESERVATION_NAMES || !change.names.iter().all(is_sane) {
        let detail =
            format!("a reservation may list {RESERVATION_NAMES} names, each of 1 to 255 bytes");
        return Err(refuse_with(Code::TooLarge, detail));
    }
    names.retain(|name| change.how() != How::Set && !change.names.contains(name));
    if change.how() != How::Remove {
        names.extend_from_slice(&change.names);
    }
    Ok(())
}

/// A start in the past means now. The start of a reservation that has begun cannot change.
fn set_times(
    state: &State,
    new: &mut Reservation,
    old: Option<&Reservation>,
    request: &Reserve,
) -> Result<(), Refusal> {
    let now = state.now();
    let invalid = |detail| Err(refuse_with(Code::InvalidTime, detail));
    let asked = request.start_ms.map(Time).map(|start| start.max(now));
    let start = match old.map(|old| Time(old.start_ms)) {
        Some(begun) if begun <= now && asked > Some(now) => {
            return invalid("the reservation has begun");
        }
        Some(begun) if begun <= now => begun,
        old => asked.or(old).unwrap_or(now),
    };
    let end = match (request.end, old) {
        (Some(End::EndMs(end)), _) => Time(end),
        (Some(End::DurationMinutes(minutes)), _) => start + Minutes(minutes).horizon(),
        (None, Some(old)) => start + Time(old.end_ms).since(Time(old.start_ms)),
        (None, None) => return invalid("a reservation needs an EndTime or a Duration"),
    };
    new.start_ms = start.0;
    new.end_ms = end.0;
    if end <= start || old.is_none() && end <= now {
        invalid("a reservation must end after it starts")
    } else {
        Ok(())
    }
}

fn nodes(
    state: &State,
    new: &Reservation,
    asked: Option<&Where>,
) -> Result<BTreeSet<NodePosition>, Refusal> {
    let layout = state.layout();
    let partition = (!new.partition.is_empty()).then(|| layout.find_partition(&new.partition));
    let partition =
        partition.map(|found| found.ok_or(refuse(Code::InvalidPartition))).transpose()?;
    let members = |partition: Option<&Partition>| match partition {
        Some(partition) => partition.nodes.clone(),
        None => layout.nodes().map(|(node, _)| node).collect(),
    };
    let nodes = match asked {
        None => new.nodes.iter().filter_map(|name| layout.find_node(name)).collect(),
        Some(Where::Nodes(all)) if all.eq_ignore_ascii_case("ALL") => members(partition),
        Some(Where::Nodes(list)) => {
            let names = hostlist::expand(list).ok();
            let nodes =
                names.and_then(|names| names.iter().map(|name| layout.find_node(name)).collect());
            nodes.ok_or(refuse(Code::InvalidNodeName))?
        }
        Some(Where::NodeCount(count)) => {
            let default = layout.partitions().iter().find(|it| it.config.is_default);
            choose(state, new, members(partition.or(default)), *count as usize)?
        }
    };
    if nodes.is_empty() {
        return Err(refuse_with(
            Code::InvalidReservation,
            "a reservation needs Nodes or a NodeCnt",
        ));
    }
    Ok(nodes.into_iter().collect())
}

/// Chooses `count` nodes, preferring those already in the reservation and then idle nodes.
fn choose(
    state: &State,
    new: &Reservation,
    mut nodes: Vec<NodePosition>,
    count: usize,
) -> Result<Vec<NodePosition>, Refusal> {
    let name = |node: &NodePosition| &state.layout().node(*node).name;
    let has =
        |node: &NodePosition| state.reservations_on(*node).iter().any(|it| it.name == new.name);
    nodes.retain(|node| {
        has(node) || state.outage(name(node)).is_none() && is_free(state, new, *node).is_ok()
    });
    nodes.sort_by_key(|node| (!has(node), has(node) == state.usage(*node).jobs().next().is_none()));
    nodes.truncate(count);
    if nodes.len() == count { Ok(nodes) } else { Err(refuse(Code::NodesBusy)) }
}

fn is_free(state: &State, new: &Reservation, node: NodePosition) -> Result<(), Code> {
    let span = Time(new.start_ms)..Time(new.end_ms);
    let flags = new.flags.unwrap_or_default();
    let may_share = |reservation: &Reservation| {
        is_maintenance(reservation) || reservation.flags.is_some_and(|flags| flags.overlap)
    };
    let clashes =
        |other: &Reservation| other.name != new.name && overlaps(other, &span) && !may_share(other);
    if !may_share(new) && state.reservations_on(node).iter().any(|other| clashes(other)) {
        return Err(Code::ReservationOverlap);
    }
    let mut jobs = state.usage(node).jobs().filter_map(|id| state.job(id));
    let is_in_the_way = |job: &Job| {
        let own_end = state.reservation(&job.spec.reservation).map(|it| Time(it.end_ms));
        let end = job.expiry(state.now()).min(own_end.or(Some(Time::FOR_EVER)));
        job.spec.reservation != new.name && end > Some(span.start)
    };
    if !flags.ignore_jobs && jobs.any(|job| is_in_the_way(job)) {
        Err(Code::NodesBusy)
    } else {
        Ok(())
    }
}
