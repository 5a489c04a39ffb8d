//! `scontrol show` for what a cluster sets aside or lends: reservations and licences.

use std::collections::BTreeMap;
use std::io;

use muster_proto::v1::{Answer, Counted, NodeConfig, Reservation};

use super::Switches;
use super::record::{Record, pairs};
use super::show::not_found;
use crate::json;
use crate::table::{NULL, Page, Value};
use crate::views::reservation::{self, duration, state};

/// Says whether the one that is named was found.
pub fn reservations(
    answer: &Answer,
    name: Option<&str>,
    switches: &Switches,
    page: &mut Page,
) -> io::Result<bool> {
    let configs = answer.config.iter().flat_map(|config| &config.nodes);
    let nodes = configs.map(|node| (&node.name, node)).collect();
    let all = answer.reservations.iter();
    let shown = Vec::from_iter(all.filter(|it| name.is_none_or(|name| name == it.name)));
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
    it: &'a Reservation,
    all: &BTreeMap<&String, &NodeConfig>,
    now_ms: i64,
) -> Record<'a> {
    let nodes = || it.nodes.iter().filter_map(|name| all.get(name));
    let cpus: u64 = nodes().map(|node| u64::from(node.cpus)).sum();
    let cores: u64 = nodes().map(|n| u64::from(n.sockets) * u64::from(n.cores_per_socket)).sum();
    let set = it.flags.unwrap_or_default();
    let flags = [
        (set.maintenance, "MAINT"),
        (set.overlap, "OVERLAP"),
        (set.ignore_jobs, "IGNORE_JOBS"),
        (true, "SPEC_NODES"),
        (it.nodes.len() == all.len(), "ALL_NODES"),
    ];
    let flags = Vec::from_iter(flags.into_iter().filter_map(|(set, name)| set.then_some(name)));
    let list = |names: &[String]| Value::from(names.join(",")).or(NULL);
    let mut record = Record::default();
    pairs!(record,
        "ReservationName" => &it.name, "StartTime" => Value::time(it.start_ms),
        "EndTime" => Value::time(it.end_ms), "Duration" => duration(it));
    pairs!(record,
        "Nodes" => Value::hosts(&it.nodes).or(NULL), "NodeCnt" => it.nodes.len(), "CoreCnt" => cores,
        "Features" => NULL, "PartitionName" => Value::from(&it.partition).or(NULL),
        "Flags" => flags.join(","));
    pairs!(record, "TRES" => format!("cpu={cpus}"));
    pairs!(record,
        "Users" => list(&it.users), "Groups" => NULL, "Accounts" => list(&it.accounts),
        "Licenses" => NULL, "State" => state(it, now_ms), "BurstBuffer" => NULL, "Watts" => "n/a");
    pairs!(record, "MaxStartDelay" => NULL);
    record
}

/// Says whether the one that is named was found.
pub fn licenses(
    answer: &Answer,
    wanted: Option<&str>,
    switches: &Switches,
    page: &mut Page,
) -> io::Result<bool> {
    let all = answer.config.as_ref().map_or(&[][..], |config| &config.licenses);
    let shown = Vec::from_iter(all.iter().filter(|it| wanted.is_none_or(|name| name == it.name)));
    if switches.json {
        let records = shown.iter().map(|it| json::cluster::license(it, answer));
        return json::write(page, "licenses", records)
            .and(Ok(wanted.is_none() || !shown.is_empty()));
    }
    if all.is_empty() {
        return page.line("No licenses configured in Slurm.").and(Ok(true));
    }
    for Counted { name, count, .. } in &shown {
        let used = answer.licenses_used.iter().find(|it| it.name == *name).map_or(0, |it| it.count);
        let free = count.saturating_sub(used);
        page.value(&format!("LicenseName={name}").into())?;
        page.literal(if switches.one_line { " " } else { "\n    " })?;
        page.line(format!("Total={count} Used={used} Free={free} Reserved=0 Remote=no"))?;
    }
    match wanted.filter(|_| shown.is_empty()) {
        Some(name) => not_found("License", name, switches, page).and(Ok(false)),
        None => Ok(true),
    }
}
