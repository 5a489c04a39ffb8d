//! `scontrol show licenses`.

use std::io;

use muster_proto::v1::{Answer, Counted};

use super::ScontrolSettings;
use crate::json;
use crate::table::TableWriter;
use crate::views::license::DisplayedLicense;

/// Prints the licences. As in Slurm, a name that matches none is no error.
pub fn licenses(
    answer: &Answer,
    wanted: Option<&str>,
    switches: &ScontrolSettings,
    page: &mut TableWriter,
) -> io::Result<()> {
    let shown =
        DisplayedLicense::all(answer).filter(|it| wanted.is_none_or(|name| name == it.all.name));
    if switches.json {
        return json::write(page, answer, json::LICENSES, shown.map(json::cluster::license));
    }
    if DisplayedLicense::all(answer).next().is_none() {
        return page.line("No licenses configured in Slurm.");
    }
    for DisplayedLicense { all: Counted { name, count, .. }, used, reserved } in shown {
        let free = count.saturating_sub(used);
        page.value(&format!("LicenseName={name}").into())?;
        page.literal(if switches.one_line { " " } else { "\n    " })?;
        page.line(format!("Total={count} Used={used} Free={free} Reserved={reserved} Remote=no"))?;
    }
    Ok(())
}
