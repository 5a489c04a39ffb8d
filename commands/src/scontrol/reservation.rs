//! `scontrol show reservations`.

use std::io;

use muster_proto::v1::Answer;
use muster_slurm::syntax::duration;

use super::ScontrolSettings;
use super::record::{ScontrolRecord, not_found, pairs};
use crate::json;
use crate::table::{CellValue, MemoryUnits, NULL, TableWriter};
use crate::views::reservation::{self, DisplayedReservation};

/// Prints the reservations. Returns false if a name was given and not found.
pub fn reservations(
    answer: &Answer,
    name: Option<&str>,
    switches: &ScontrolSettings,
    page: &mut TableWriter,
) -> io::Result<bool> {
    let all = DisplayedReservation::all(answer);
    let shown =
        Vec::from_iter(all.filter(|it| name.is_none_or(|name| name == it.reservation.name)));
    if switches.json {
        let records = shown.iter().map(json::cluster::reservation);
        return json::write(page, answer, json::RESERVATIONS, records).and(Ok(true));
    }
    match name {
        Some(name) if shown.is_empty() => not_found("Reservation", name, switches, page)?,
        None if shown.is_empty() && !switches.quiet => page.line(reservation::NONE)?,
        _ => {}
    }
    for reservation in &shown {
        record(reservation).write(page, switches.one_line)?;
    }
    Ok(name.is_none() || !shown.is_empty())
}

fn record<'a>(shown: &DisplayedReservation<'a>) -> ScontrolRecord<'a> {
    let reserved = shown.reservation;
    let purge = format!("PURGE_COMP={}", duration::padded(reserved.purge_after_s().into()));
    let list = |names: &[String]| CellValue::from(names.join(",")).or(NULL);
    let mut record = ScontrolRecord::default();
    pairs!(record,
        "ReservationName" => &reserved.name, "StartTime" => CellValue::time(shown.span.start.0),
        "EndTime" => CellValue::time(shown.span.end.0), "Duration" => shown.duration());
    pairs!(record,
        "Nodes" => CellValue::hosts(&reserved.nodes).or(NULL), "NodeCnt" => reserved.nodes.len(),
        "CoreCnt" => shown.cores(), "Features" => CellValue::from(&reserved.features).or(NULL),
        "PartitionName" => CellValue::from(&reserved.partition).or(NULL),
        "Flags" => shown.flags().join(",").replace("PURGE_COMP", &purge));
    for (node, ids) in shown.core_ids() {
        pairs!(record, "  NodeName" => node, "CoreIDs" => ids);
    }
    pairs!(record, "TRES" => CellValue::from(shown.tres().list(MemoryUnits::Fitting)).or(NULL));
    pairs!(record,
        "Users" => list(&reserved.users), "Groups" => NULL, "Accounts" => list(&reserved.accounts),
        "Licenses" => shown.licenses().or(NULL), "State" => shown.state(), "BurstBuffer" => NULL);
    pairs!(record, "MaxStartDelay" => NULL);
    record
}
