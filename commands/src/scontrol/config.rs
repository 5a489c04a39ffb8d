//! `scontrol show config` and `scontrol write config`.

use std::fs::File;
use std::io::Write;

use muster_client::console::Exit;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, ClusterQuery};
use muster_slurm::config;
use muster_slurm::syntax::moment;
use muster_slurm::units::Time;

use super::{NAME, ScontrolShell, cluster};
use crate::table::CellValue;
use crate::views::settings::settings;
use crate::{json, output};

fn load(shell: &mut ScontrolShell) -> Result<Answer, Exit> {
    shell.load("slurm_load_ctl_conf", Subject::Cluster(ClusterQuery::default()))
}

pub fn show(shell: &mut ScontrolShell, _: Option<&str>) -> Result<(), Exit> {
    let answer = load(shell)?;
    let controllers = shell.client()?.known_controllers()?;
    let config = answer.config.clone().unwrap_or_default();
    let settings = settings(&answer, &controllers);
    shell.print(answer.now_ms, |page| {
        if shell.switches.json {
            let records = settings.into_iter().map(json::cluster::setting);
            return json::write(page, &answer, json::plain("settings"), records);
        }
        page.literal("Configuration data as of ")?;
        page.line(CellValue::time(answer.now_ms))?;
        for (key, value) in settings {
            page.line(format!("{key:23} = {value}"))?;
        }
        page.literal("\nCgroup Support Configuration:\n")?;
        for (key, value) in config::describe_cgroups(&config) {
            page.line(format!("{key:23} = {value}"))?;
        }
        page.literal("\n")?;
        cluster::ping(&controllers, page)
    })
}

/// As in Slurm, the file's name is `path`, or else that of `slurm.conf`, with the time after it.
pub fn write(shell: &mut ScontrolShell, path: Option<&String>) -> Result<(), Exit> {
    let answer = load(shell)?;
    let config = answer.config.unwrap_or_default();
    let source = Some(String::from_utf8_lossy(&config.source)).filter(|path| !path.is_empty());
    let base = path.map(Into::into).or(source).unwrap_or("slurm.conf".into());
    let path = format!("{base}.{}", moment::format(Time(answer.now_ms), &output::style(NAME).zone));
    let written = File::create_new(&path)
        .and_then(|mut file| file.write_all(config::write(&config).as_bytes()));
    written.map_err(|error| Exit::error(format_args!("cannot write {path}: {error}")))?;
    shell.print(0, |page| page.line(format!("Slurm config saved to {path}")))
}
