//! The fields of reservations and of the state of nodes, as `scontrol update` takes them.

use muster_proto::v1::node_power::Wish;
use muster_proto::v1::recurrence::Period;
use muster_proto::v1::{NodePower, NodeRemarks, Outage, Reservation, ReservationFlags};

use super::{RecordFields, counted, joined, optional, time};
use crate::syntax::{duration, hostlist};

pub fn of_reservation(reservation: &Reservation) -> RecordFields {
    let Reservation {
        name: _,
        start_ms,
        end_ms,
        nodes,
        users,
        accounts,
        partition,
        flags,
        parts,
        licenses,
        is_chosen,
        features,
        recurrence,
        floating,
        purge_after_s,
        overrun_end_ms,
    } = reservation;
    let ReservationFlags {
        maintenance,
        ignore_jobs,
        overlap,
        magnetic,
        flex,
        any_nodes,
        follows_partition,
        is_static,
        replaces_down,
        replaces_busy,
    } = flags.unwrap_or_default();
    let seconds = |seconds: u32| duration::padded(seconds.into());
    let period = recurrence.as_ref().map_or(Period::None, |recurrence| recurrence.period());
    let purge = format!("PURGE_COMP={}", seconds(purge_after_s.unwrap_or(0)));
    let flags = [
        (maintenance, "MAINT"),
        (flex, "FLEX"),
        (overlap, "OVERLAP"),
        (ignore_jobs, "IGNORE_JOBS"),
        (period != Period::None, period.as_str_name()),
        (any_nodes, "ANY_NODES"),
        (is_static, "STATIC_ALLOC"),
        (follows_partition, "PART_NODES"),
        (floating.is_some(), "TIME_FLOAT"),
        (replaces_busy, "REPLACE"),
        (replaces_down, "REPLACE_DOWN"),
        (purge_after_s.is_some(), &purge),
        (magnetic, "MAGNETIC"),
    ];
    let cpus: u64 = parts.iter().map(|part| u64::from(part.cpus)).sum();
    let gpus: u64 = parts.iter().flat_map(|part| &part.gpus).map(|gpus| u64::from(*gpus)).sum();
    let amounts = [("cpu", cpus), ("gres/gpu", gpus)].into_iter().filter(|(_, count)| *count > 0);
    let start = floating.map_or(time(Some(*start_ms)), |it| format!("now+{}", it.lead_s));
    let length = floating.and_then(|floating| floating.duration_s);
    vec![
        ("StartTime", start),
        ("EndTime", time(length.is_none().then_some(*end_ms))),
        ("Duration", optional(length.map(seconds))),
        ("Nodes", hostlist::fold(nodes)),
        ("NodeCnt", optional(is_chosen.then_some(nodes.len()))),
        ("TRES", joined(amounts.map(|(tres, count)| format!("{tres}={count}")))),
        ("Licenses", counted(licenses)),
        ("Features", features.clone()),
        ("PartitionName", partition.clone()),
        ("Users", joined(users)),
        ("Accounts", joined(accounts)),
        ("Flags", joined(flags.iter().filter(|(is_set, _)| *is_set).map(|(_, name)| name))),
        ("OverRunEnd", time(*overrun_end_ms)),
    ]
}

/// A node without an outage has the state `UP`.
pub fn of_outage(outage: Option<&Outage>) -> RecordFields {
    let Some(outage) = outage else { return vec![("State", "UP".into())] };
    // The event's own caller and time say who and since when.
    let Outage {
        down,
        drained,
        silent,
        reason,
        by: _,
        since_ms: _,
        unfit,
        failing,
        future,
        resume_ms,
    } = outage;
    let states = [
        (*down, if *future { "FUTURE" } else { "DOWN" }),
        (*drained, if *failing { "FAIL" } else { "DRAIN" }),
        (*unfit, "INVALID_REG"),
        (*silent, "NOT_RESPONDING"),
    ];
    let states = states.into_iter().filter_map(|(is_set, name)| is_set.then_some(name));
    vec![
        ("State", Vec::from_iter(states).join("+")),
        ("Reason", reason.clone()),
        ("ResumeAfter", time(*resume_ms)),
    ]
}

pub fn of_remarks(remarks: &NodeRemarks) -> RecordFields {
    let NodeRemarks { node: _, comment, extra, instance_id, instance_type } = remarks;
    vec![
        ("Comment", comment.clone()),
        ("Extra", extra.clone()),
        ("InstanceId", instance_id.clone()),
        ("InstanceType", instance_type.clone()),
    ]
}

/// `NextState` is what has been asked for and has yet to begin.
pub fn of_power(power: &NodePower) -> RecordFields {
    let NodePower { phase: _, since_ms: _, wish: _, reboot: _ } = power;
    let wish = Some(power.wish()).filter(|wish| *wish != Wish::None);
    vec![
        ("State", power.phase().as_str_name().into()),
        ("NextState", optional(wish.map(|wish| wish.as_str_name()))),
    ]
}
