//! `scontrol show licenses`.

use std::io;

use muster_proto::v1::{Answer, Counted};

use super::ScontrolSettings;
use crate::json;
use crate::table::TableWriter;

/// Prints the licences. As in Slurm, a name that matches none is no error.
pub fn licenses(
    answer: &Answer,
    wanted: Option<&str>,
    switches: &ScontrolSettings,
    page: &mut TableWriter,
) -> io::Result<()> {
    let all = answer.config.as_ref().map_or(&[][..], |config| &config.licenses);
    let shown =
        Vec::from_iter(all.iter().filter(|license| wanted.is_none_or(|name| name == license.name)));
    if switches.json {
        let records = shown.iter().map(|license| json::cluster::license(license, answer));
        return json::write(page, "licenses", records);
    }
    if all.is_empty() {
        return page.line("No licenses configured in Slurm.");
    }
    for Counted { name, count, .. } in &shown {
        let used = answer.licenses_used.iter().find(|it| it.name == *name).map_or(0, |it| it.count);
        let free = count.saturating_sub(used);
        page.value(&format!("LicenseName={name}").into())?;
        page.literal(if switches.one_line { " " } else { "\n    " })?;
        page.line(format!("Total={count} Used={used} Free={free} Reserved=0 Remote=no"))?;
    }
    Ok(())
}
