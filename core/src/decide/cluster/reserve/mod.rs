//! Making, changing and deleting reservations.

mod choice;
mod conflicts;
pub(in crate::decide) mod upkeep;

use muster_proto::v1::event::Kind;
use muster_proto::v1::name_change::How;
use muster_proto::v1::recurrence::Period;
use muster_proto::v1::reserve::{End, Where};
use muster_proto::v1::{Floating, NameChange, Refusal, Reservation, Reserve, reply};
use muster_slurm::config;
use muster_slurm::limits::{NAME_BYTES, RESERVATION_NAMES, RESERVATIONS};
use muster_slurm::recurrence::{self, MOST_OFFSETS};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::syntax::{constraint, hostlist};
use muster_slurm::units::{Minutes, Time};

use self::conflicts::Conflicts;
use crate::decide::Decision;
use crate::facts::Job;
use crate::index::reserved::flags;
use crate::state::State;

/// Stands for the start and the end of a floating reservation that has no end: the year 3000.
const NEVER: Time = Time(32_503_680_000_000);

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
    if let Some(old) = old.filter(|_| request.skips) {
        let cause = "only a reservation that repeats can be skipped";
        old.recurrence.as_ref().ok_or_else(|| refuse_with(Code::InvalidReservation, cause))?;
        if !running_in(state, old).is_empty() {
            return Err(refuse(Code::ReservationInUse));
        }
        let next = recurrence::next_after(old, Time(old.end_ms));
        return Ok(Decision::done(Vec::from_iter(next.map(Kind::Reserved))));
    }
    set_people(state, &mut new, &request)?;
    set_times(state, &mut new, old, &request)?;
    if old.is_some_and(|old| (old.start_ms, old.end_ms) != (new.start_ms, new.end_ms)) {
        new.overrun_end_ms = None;
    }
    set_terms(state, &mut new, &request)?;
    let conflicts = Conflicts::new(state, &new, old);
    let held = choice::choose(state, &conflicts, &request)?;
    conflicts.check_licenses()?;
    held.store_in(state, &mut new);
    check_flags(&new, &request)?;
    if new.nodes.is_empty() {
        new.flags.get_or_insert_default().any_nodes = true;
    }
    let roams = flags(&new).flex || flags(&new).any_nodes || flags(&new).replaces_busy;
    let loses_a_node = |job: &Job| {
        let is_lost = |node: &str| {
            let has = |it: &Reservation| it.nodes.iter().any(|name| name == node);
            old.is_some_and(has) && !has(&new)
        };
        job.running().is_some_and(|run| run.nodes().any(is_lost))
    };
    let has_moved = old.is_some_and(|old| old.nodes != new.nodes);
    if has_moved && !roams && running_in(state, &new).into_iter().any(loses_a_node) {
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

fn running_in<'a>(state: &'a State, reservation: &Reservation) -> Vec<&'a Job> {
    state.running().filter(|job| job.spec.reservation == reservation.name).collect()
}

/// Sets all that is neither a person, a time nor a node.
fn set_terms(state: &State, new: &mut Reservation, request: &Reserve) -> Result<(), Refusal> {
    let flags = new.flags.get_or_insert_default();
    let asked = [
        (&mut flags.maintenance, request.maintenance),
        (&mut flags.ignore_jobs, request.ignore_jobs),
        (&mut flags.overlap, request.overlap),
        (&mut flags.magnetic, request.magnetic),
        (&mut flags.flex, request.flex),
        (&mut flags.any_nodes, request.any_nodes),
        (&mut flags.follows_partition, request.follows_partition),
        (&mut flags.is_static, request.is_static),
        (&mut flags.replaces_down, request.replaces_down),
        (&mut flags.replaces_busy, request.replaces_busy),
    ];
    asked.into_iter().for_each(|(flag, value)| *flag = value.unwrap_or(*flag));
    new.partition = request.partition.clone().unwrap_or(new.partition.clone());
    new.purge_after_s = request.purge_after_s.or(new.purge_after_s).filter(|after| *after > 0);
    if let Some(asked) = &request.recurrence {
        if asked.offsets.len() > MOST_OFFSETS {
            return Err(refuse(Code::TooLarge));
        }
        new.recurrence = (asked.period() != Period::None).then(|| asked.clone());
    }
    if let Some(features) = &request.features {
        let is_sound = features.len() <= NAME_BYTES
            && constraint::parse(features)
                .is_ok_and(|it| it.alike.is_empty() && it.counts.is_empty());
        new.features = is_sound.then(|| features.clone()).ok_or(refuse(Code::InvalidFeature))?;
    }
    if let Some(asked) = &request.licenses {
        let known = &state.config().licenses;
        let exists = |name: &String| known.iter().any(|license| license.name == *name);
        if asked.counted.len() > known.len() || !asked.counted.iter().all(|it| exists(&it.name)) {
            return Err(refuse(Code::InvalidLicense));
        }
        new.licenses.clone_from(&asked.counted);
    }
    Ok(())
}

fn check_flags(new: &Reservation, request: &Reserve) -> Result<(), Refusal> {
    let set = flags(new);
    let replaces = set.replaces_down || set.replaces_busy;
    let is_whole_partition = !new.partition.is_empty()
        && match &request.r#where {
            Some(Where::Nodes(list)) => list.eq_ignore_ascii_case("ALL"),
            other => other.is_none() && request.follows_partition.is_none(),
        };
    let (code, cause) = if replaces && !new.is_chosen {
        (Code::InvalidNodeName, "REPLACE and REPLACE_DOWN need NodeCnt, not Nodes")
    } else if replaces && (set.is_static || set.maintenance || !new.parts.is_empty()) {
        (
            Code::InvalidReservation,
            "REPLACE and REPLACE_DOWN exclude STATIC_ALLOC, MAINT and CoreCnt",
        )
    } else if set.follows_partition && !(is_whole_partition && new.parts.is_empty()) {
        (Code::InvalidReservation, "PART_NODES needs a PartitionName and Nodes=ALL")
    } else if new.floating.is_some() && new.recurrence.is_some() {
        (Code::InvalidReservation, "a reservation cannot both float and repeat")
    } else if new.nodes.is_empty() && new.licenses.is_empty() {
        (Code::InvalidReservation, "a reservation needs Nodes or a NodeCnt")
    } else {
        return Ok(());
    };
    Err(refuse_with(code, cause))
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
    if request.floats && old.is_some_and(|old| old.floating.is_none()) {
        return invalid("only a new reservation can be made to float");
    }
    if request.floats || new.floating.is_some() {
        set_floating_times(now, new, asked, request.end);
        return if Time(new.end_ms) > now { Ok(()) } else { invalid("the end has passed") };
    }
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

fn set_floating_times(now: Time, new: &mut Reservation, start: Option<Time>, end: Option<End>) {
    // The command's clock was read a moment before the leader's.
    let seconds = |ms: u128| ms.div_ceil(1000).try_into().unwrap_or(u32::MAX);
    let Floating { lead_s, duration_s } = new.floating.get_or_insert_default();
    *lead_s = start.map_or(*lead_s, |start| seconds(start.since(now).as_millis()));
    (new.end_ms, *duration_s) = match end {
        Some(End::EndMs(end)) => (end, None),
        Some(End::DurationMinutes(minutes)) => {
            (NEVER.0, Some(seconds(Minutes(minutes).horizon().as_millis())))
        }
        None => (new.end_ms, *duration_s),
    };
    new.start_ms = new.end_ms;
}
