//! Reads a site's `slurm.conf`, and makes it the cluster's configuration.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use muster_client::visible::visible;
use muster_client::{Client, DEFAULT_CONF};
use muster_proto::format;
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{self, ClusterQuery, Refusal, reply};
use muster_slurm::config;
use muster_slurm::config::{Files, Note, NoteKind, Parsed, Place};
use muster_slurm::refusal::Code;
use rustix::fs::Access;

/// Reads a `slurm.conf` and the files beside it. What is wrong with them is in the result.
pub fn read_config(path: &Path) -> Result<Parsed> {
    let mut parsed = config::inspect(path, Files { read: &mut read_bounded, glob: &matching });
    config::set_source(&mut parsed.config, &std::path::absolute(path)?);
    for (key, program) in config::named_programs(&parsed.config) {
        let Some(fault) = program_fault(key, Path::new(program)) else { continue };
        let named = parsed.supported.iter().find(|(_, it)| it.eq_ignore_ascii_case(key));
        let place = named.map_or_else(|| Place::whole(path), |(place, _)| place.clone());
        let effect = format!("names {program}, which {fault} on this host");
        parsed.notes.push(Note::warning(place, key, effect));
    }
    parsed.notes.sort_by_key(|note| note.kind);
    Ok(parsed)
}

fn program_fault(key: &str, program: &Path) -> Option<&'static str> {
    let found = match key {
        "Prolog" | "Epilog" => matching(program),
        _ => Vec::from_iter(program.exists().then(|| program.to_owned())),
    };
    let runs = |path: &PathBuf| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    match found.is_empty() {
        true => Some("does not exist"),
        false => (!found.iter().all(runs)).then_some("cannot be run"),
    }
}

/// As a shell would find them, which leaves out hidden files.
fn matching(pattern: &Path) -> Vec<PathBuf> {
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    glob::glob_with(&pattern.to_string_lossy(), options).into_iter().flatten().flatten().collect()
}

/// Why the file is refused, worst first.
pub fn faults(parsed: &Parsed, takes_losses: bool) -> Vec<String> {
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
#[error("{}", crate::refusals::words(.0))]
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

pub fn print_lines(lines: &[String]) -> Result<()> {
    let text =
        String::from_iter(lines.iter().map(|line| format!("{}\n", visible(line.as_bytes()))));
    Ok(io::stdout().write_all(text.as_bytes())?)
}

/// One byte more than the parser accepts is enough for it to refuse the file.
fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(config::FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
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
