//! `muster config`: what Muster makes of a `slurm.conf`, and making it the cluster's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use clap::Subcommand;
use muster_core::config::{self, NoteKind, Parsed};
use muster_core::refusal::Code;
use muster_core::syntax::counted;
use muster_proto::format;
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{self, ClusterQuery, Refusal, reply};

use super::print;
use crate::audit;
use crate::client::{Client, DEFAULT_CONF};
use crate::local::read_config;
use crate::table::visible;

#[derive(Subcommand)]
pub enum Config {
    /// Say what becomes of each setting, worst first, and what is enforced. It needs no cluster
    Check {
        #[arg(default_value = DEFAULT_CONF)]
        file: PathBuf,
    },
    /// Show how a file differs from the cluster's configuration, and commit it
    Apply {
        /// [default: the file that was last applied, or /etc/muster/slurm.conf]
        file: Option<PathBuf>,
        /// Only show the difference
        #[arg(long)]
        dry_run: bool,
    },
}

impl Config {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Check { file } => check(&read_config(&file)?),
            Self::Apply { file, dry_run } => {
                apply(&mut Client::connect()?, file.as_deref(), dry_run)
            }
        }
    }
}

fn check(parsed: &Parsed) -> Result<()> {
    let Parsed { config, errors, notes, supported, enforced_by, .. } = parsed;
    let mut rows = Vec::from_iter(errors.iter().map(|error| ("error", error.to_string())));
    rows.extend(notes.iter().map(|note| {
        let named = format!("{}: {}", note.place, note.subject);
        match note.kind {
            NoteKind::Refused => ("refused", note.to_string()),
            NoteKind::Warning => ("warning", note.to_string()),
            NoteKind::Unsupported => ("unsupported", format!("{named}: {}", note.effect)),
            NoteKind::Ignored => ("ignored", format!("{named}: {}", note.effect)),
            NoteKind::NotNeeded => ("not needed", named),
        }
    }));
    rows.extend(supported.iter().map(|(place, key)| ("supported", format!("{place}: {key}"))));
    let mut lines =
        Vec::from_iter(rows.iter().map(|(verdict, text)| format!("{verdict:12} {text}")));
    if errors.is_empty() {
        lines.push(format!("What nodes enforce follows from {enforced_by}."));
        lines.extend(config::enforced(config));
        let counts = ["supported", "not needed", "unsupported", "ignored", "refused"]
            .map(|verdict| (rows.iter().filter(|row| row.0 == verdict).count(), verdict));
        let counts = counts.iter().filter(|(count, _)| *count > 0);
        lines.push(format!(
            "{} in {}. Keys: {}.",
            counted(config.nodes.len() as u64, "node"),
            counted(config.partitions.len() as u64, "partition"),
            Vec::from_iter(counts.map(|(count, verdict)| format!("{count} {verdict}"))).join(", ")
        ));
    }
    print_lines(&lines)?;
    match &faults(parsed, false)[..] {
        [] => Ok(()),
        [only] => bail!("the file is refused: {only}"),
        all @ [worst, ..] => {
            bail!("the file is refused for {} reasons. The first: {worst}", all.len())
        }
    }
}

/// Why the file is refused, worst first.
fn faults(parsed: &Parsed, takes_losses: bool) -> Vec<String> {
    let losses = parsed.refused().filter(|_| !takes_losses).map(ToString::to_string);
    let all = parsed.errors.iter().map(ToString::to_string).chain(losses);
    all.map(|fault| visible(fault.as_bytes()).to_string()).collect()
}

/// Refuses a file that has errors, or settings whose loss nobody has accepted.
pub fn admit(parsed: &Parsed, takes_losses: bool) -> Result<()> {
    match &faults(parsed, takes_losses)[..] {
        [] => Ok(()),
        [only] => bail!("{only}"),
        all => bail!("the file is refused for {} reasons:\n{}", all.len(), all.join("\n")),
    }
}

/// For a configuration that is only tried. A setting that would refuse it draws a warning.
pub fn read_for_trial(path: &Path) -> Result<v1::Config> {
    let parsed = read_config(path)?;
    admit(&parsed, true)?;
    warn(&parsed);
    Ok(parsed.config)
}

pub fn apply(client: &mut Client, file: Option<&Path>, dry_run: bool) -> Result<()> {
    let old = client.read(Subject::Cluster(ClusterQuery::default()))?.config.unwrap_or_default();
    let last = config::source(&old).unwrap_or(Path::new(DEFAULT_CONF));
    let parsed = read_config(file.unwrap_or(last))?;
    let change = Change::new(log_format(client)?, &old, parsed, false)?;
    // It is sent even if nothing differs, so that whoever may not apply it is told so.
    if !dry_run {
        change.commit(client)?;
    }
    let mut lines = match old.cluster_name.is_empty() {
        true => config::differences(
            &v1::Config { nodes: vec![], partitions: vec![], ..change.config.clone() },
            &change.config,
        ),
        false => config::differences(&old, &change.config),
    };
    if lines.is_empty() {
        lines.push("No change.".into());
    }
    lines.extend(change.notices);
    print_lines(&lines)
}

pub fn log_format(client: &mut Client) -> Result<u32> {
    let formats = client.controllers()?.into_iter().map(|status| status.format);
    formats.filter(|&format| format > 0).max().context("no controller answers")
}

/// What a file would make of a cluster's configuration.
pub struct Change {
    pub config: v1::Config,
    /// What it turns off, and which of the file's settings it leaves out.
    pub notices: Vec<String>,
}

impl Change {
    /// Says on standard error which of the file's settings have no effect.
    pub fn new(format: u32, old: &v1::Config, parsed: Parsed, is_start: bool) -> Result<Self> {
        // Format 1 took such settings with a warning. Neither an upgrade nor a start is stopped by them.
        let is_inherited = old.ignored.is_none() && old.source == parsed.config.source;
        admit(&parsed, format == 1 || is_start && is_inherited)?;
        warn(&parsed);

        let has_losses = parsed.refused().next().is_some();
        if has_losses {
            eprintln!(
                "muster: warning: with the log in format 2, `muster config apply` refuses this file \
                 until MusterIgnore accepts these settings"
            );
        }
        let mut file = parsed.config;
        file.ignored.take_if(|_| has_losses || format == 1);
        let mut wanted = file.clone();
        config::keep_partitions(old, &mut wanted);
        let mut config = wanted.clone();
        format::lower(&mut config, format);

        let before = Some(old).filter(|old| !old.cluster_name.is_empty());
        let off = config::turned_off(before, &config).into_iter();
        let mut notices =
            Vec::from_iter(off.map(|it| format!("Turns off the limit on jobs' {it}.")));
        let kept = config::differences(&wanted, &file).into_iter();
        notices.extend(kept.map(|line| format!("Not applied, because of ReconfigFlags: {line}")));
        let waiting = config::differences(&config, &wanted);
        notices.extend(waiting.iter().map(|line| format!("Waits for `muster upgrade`: {line}")));
        if !waiting.is_empty() {
            eprintln!(
                "muster: warning: the log is in format {format}, so the settings that wait do not act, \
                 even those that keep users out. After `muster upgrade`, run `muster config apply` again"
            );
        }
        Ok(Self { config, notices })
    }

    pub fn commit(&self, client: &mut Client) -> Result<()> {
        match client.execute(Action::Configure(self.config.clone()))? {
            reply::Result::Refused(refusal) => Err(Refused(refusal)).context("nothing was changed"),
            _ => Ok(()),
        }
    }
}

/// The leader did not take a configuration.
#[derive(Debug, thiserror::Error)]
#[error("{}", audit::words(.0))]
pub struct Refused(Refusal);

impl Refused {
    /// Whether it is the caller who is refused, wherever they ask from.
    pub fn denies_the_user(&self) -> bool {
        self.0.code() == Code::AccessDenied && self.0.detail.is_empty()
    }
}

fn warn(parsed: &Parsed) {
    let mut not_needed = Vec::new();
    for note in &parsed.notes {
        match note.kind {
            NoteKind::Ignored => {}
            NoteKind::NotNeeded => not_needed.push(note.subject.escape_debug().to_string()),
            _ => eprintln!("muster: warning: {}", visible(note.to_string().as_bytes())),
        }
    }
    if !not_needed.is_empty() {
        eprintln!("muster: not needed: {}", not_needed.join(", "));
    }
}

fn print_lines(lines: &[String]) -> Result<()> {
    print(String::from_iter(lines.iter().map(|line| format!("{}\n", visible(line.as_bytes())))))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "NodeName=n1 RealMemory=9\nPartitionName=p Nodes=n1 ExclusiveUser=YES\n";

    fn change(format: u32, old: &v1::Config, lines: &str, is_start: bool) -> Result<Change> {
        let path = Path::new("/slurm.conf");
        let mut read = |asked: &Path| -> std::io::Result<Vec<u8>> {
            let text = (asked == path).then(|| format!("{FILE}{lines}").into_bytes());
            text.ok_or(std::io::ErrorKind::NotFound.into())
        };
        let mut parsed =
            config::inspect(path, config::Files { read: &mut read, glob: &|_| vec![] });
        config::set_source(&mut parsed.config, path);
        Change::new(format, old, parsed, is_start)
    }

    #[test]
    fn what_waits_for_the_upgrade_is_named_and_is_a_change_after_it() {
        let waiting = "PartitionName=p: ExclusiveUser NO -> YES";
        for flags in ["", "ReconfigFlags=KeepPartInfo"] {
            let early = change(1, &v1::Config::default(), flags, false).unwrap();
            assert!(format::lower(&mut early.config.clone(), 1).is_empty());
            assert_eq!(
                early.notices.last().unwrap(),
                &format!("Waits for `muster upgrade`: {waiting}")
            );
            let again = change(1, &early.config, flags, false).unwrap();
            assert_eq!((&again.config, &again.notices), (&early.config, &early.notices));

            let late = change(2, &early.config, flags, false).unwrap();
            assert!(late.notices.is_empty());
            assert_eq!(config::differences(&early.config, &late.config).last().unwrap(), waiting);
        }
    }

    #[test]
    fn a_loss_that_format_1_took_stops_no_start() {
        let loss = "UsePAM=1";
        let early = change(1, &v1::Config::default(), loss, false).unwrap().config;
        let started = change(2, &early, loss, true).unwrap().config;
        assert_eq!(change(2, &started, loss, true).unwrap().config, started);
        assert!(change(2, &started, loss, false).is_err());

        let checked = change(2, &started, "", false).unwrap().config;
        assert!(change(2, &checked, loss, true).is_err());
    }
}
