//! `scontrol show reservations`.

use std::collections::BTreeMap;
use std::io;

use muster_proto::v1::{Answer, NodeConfig, Reservation};

use super::ScontrolSettings;
use super::record::{ScontrolRecord, not_found, pairs};
use crate::json;
use crate::table::{CellValue, NULL, TableWriter};
use crate::views::reservation::{self, duration, state};

/// Prints the reservations. Returns false if a name was given and not found.
pub fn reservations(
    answer: &Answer,
    name: Option<&str>,
    switches: &ScontrolSettings,
    page: &mut TableWriter,
) -> io::Result<bool> {
    let configs = answer.config.iter().flat_map(|config| &config.nodes);
    let nodes = configs.map(|node| (&node.name, node)).collect();
    let all = answer.reservations.iter();
    let shown =
        Vec::from_iter(all.filter(|reservation| name.is_none_or(|name| name == reservation.name)));
    let found = name.is_none() || !shown.is_empty();
    if switches.json {
        return json::write(
            page,
            "reservations",
            shown.into_iter().map(json::cluster::reservation),
        )
        .and(Ok(found));
    }
    match name {
        Some(name) if shown.is_empty() => not_found("Reservation", name, switches, page)?,
        None if shown.is_empty() && !switches.quiet => page.line(reservation::NONE)?,
        _ => {}
    }
    for reservation in &shown {
        record(reservation, &nodes, answer.now_ms).write(page, switches.one_line)?;
    }
    Ok(found)
}

fn record<'a>(
    reserved: &'a Reservation,
    all: &BTreeMap<&String, &NodeConfig>,
    now_ms: i64,
) -> ScontrolRecord<'a> {
    let nodes = || reserved.nodes.iter().filter_map(|name| all.get(name));
    let cpus: u64 = nodes().map(|node| u64::from(node.cpus)).sum();
    let cores: u64 = nodes().map(|n| u64::from(n.sockets) * u64::from(n.cores_per_socket)).sum();
    let set = reserved.flags.unwrap_or_default();
    let flags = [
        (set.maintenance, "MAINT"),
        (set.overlap, "OVERLAP"),
        (set.ignore_jobs, "IGNORE_JOBS"),
        (true, "SPEC_NODES"),
        (reserved.nodes.len() == all.len(), "ALL_NODES"),
    ];
    let flags = Vec::from_iter(flags.into_iter().filter_map(|(set, name)| set.then_some(name)));
    let list = |names: &[String]| CellValue::from(names.join(",")).or(NULL);
    let mut record = ScontrolRecord::default();
    pairs!(record,
        "ReservationName" => &reserved.name, "StartTime" => CellValue::time(reserved.start_ms),
        "EndTime" => CellValue::time(reserved.end_ms), "Duration" => duration(reserved));
    pairs!(record,
        "Nodes" => CellValue::hosts(&reserved.nodes).or(NULL), "NodeCnt" => reserved.nodes.len(), "CoreCnt" => cores,
        "Features" => NULL, "PartitionName" => CellValue::from(&reserved.partition).or(NULL),
        "Flags" => flags.join(","));
    pairs!(record, "TRES" => format!("cpu={cpus}"));
    pairs!(record,
        "Users" => list(&reserved.users), "Groups" => NULL, "Accounts" => list(&reserved.accounts),
        "Licenses" => NULL, "State" => state(reserved, now_ms), "BurstBuffer" => NULL, "Watts" => "n/a");
    pairs!(record, "MaxStartDelay" => NULL);
    record
}
