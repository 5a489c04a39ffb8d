//! `muster config`: checks a `slurm.conf`, or commits it as the cluster's configuration.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Subcommand;
use muster_client::{BlockingClient, DEFAULT_CONF};
use muster_commands::reconfigure::{apply, print_lines, read_config, refusal_reasons};
use muster_slurm::config;
use muster_slurm::config::{NoteKind, ParsedConfig};
use muster_slurm::syntax::counted;

#[derive(Subcommand)]
pub enum ConfigCommand {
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

impl ConfigCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Check { file } => check(&read_config(&file)?),
            Self::Apply { file, dry_run } => {
                apply(&mut BlockingClient::connect()?, file.as_deref(), dry_run)
            }
        }
    }
}

fn check(parsed: &ParsedConfig) -> Result<()> {
    let ParsedConfig { config, errors, notes, supported, enforced_by, .. } = parsed;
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
        Vec::from_iter(rows.iter().map(|(category, text)| format!("{category:12} {text}")));
    if errors.is_empty() {
        lines.push(format!("What nodes enforce follows from {enforced_by}."));
        lines.extend(config::enforced(config));
        let counts = ["supported", "not needed", "unsupported", "ignored", "refused"]
            .map(|category| (rows.iter().filter(|row| row.0 == category).count(), category));
        let counts = counts.iter().filter(|(count, _)| *count > 0);
        lines.push(format!(
            "{} in {}. Keys: {}.",
            counted(config.nodes.len() as u64, "node"),
            counted(config.partitions.len() as u64, "partition"),
            Vec::from_iter(counts.map(|(count, category)| format!("{count} {category}")))
                .join(", ")
        ));
    }
    print_lines(&lines)?;
    match &refusal_reasons(parsed, false)[..] {
        [] => Ok(()),
        [only] => bail!("the file is refused: {only}"),
        all @ [worst, ..] => {
            bail!("the file is refused for {} reasons. The first: {worst}", all.len())
        }
    }
}
