//! `scontrol show licenses`.

use std::io;

use muster_proto::v1::{Answer, Counted};

use super::ScontrolSettings;
use super::record::not_found;
use crate::json;
use crate::table::TableWriter;

/// Prints the licences. Returns false if a name was given and not found, unless the plain listing
/// has no licences at all.
pub fn licenses(
    answer: &Answer,
    wanted: Option<&str>,
    switches: &ScontrolSettings,
    page: &mut TableWriter,
) -> io::Result<bool> {
    let all = answer.config.as_ref().map_or(&[][..], |config| &config.licenses);
    let shown =
        Vec::from_iter(all.iter().filter(|license| wanted.is_none_or(|name| name == license.name)));
    if switches.json {
        let records = shown.iter().map(|license| json::cluster::license(license, answer));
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
