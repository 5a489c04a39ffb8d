//! `muster config`: checks a `slurm.conf`, commits it as the cluster's configuration, or writes that
//! out again.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Subcommand;
use muster_audit::{LogSource, log_time};
use muster_client::{BlockingClient, DEFAULT_CONF, block_on};
use muster_commands::reconfigure::{
    self, ExportedConfig, apply, print_lines, read_config, refusal_reasons,
};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{ClusterQuery, Moment};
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
        /// Commit nothing, and also say what the change would do to the queue
        #[arg(long)]
        dry_run: bool,
    },
    /// Write the cluster's configuration as files, and check that they give it back
    Export {
        /// Where to. No file is replaced
        folder: PathBuf,
        #[command(flatten)]
        source: LogSource,
        /// As of a time that sacct takes, or '#INDEX'
        #[arg(long, value_name = "WHEN", value_parser = log_time::moment)]
        at: Option<Moment>,
    },
}

impl ConfigCommand {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Check { file } => check(&read_config(&file)?),
            Self::Apply { file, dry_run } => {
                apply(&mut BlockingClient::connect()?, file.as_deref(), dry_run)
            }
            Self::Export { folder, source, at } => export(&folder, &source, at),
        }
    }
}

fn export(folder: &Path, source: &LogSource, at: Option<Moment>) -> Result<()> {
    if source.is_copy() || at.is_some() {
        block_on(source.read_as_of(at.unwrap_or_default())).map_err(|exit| anyhow!("{exit}"))?;
    }
    let answer = BlockingClient::connect()?.read(Subject::Cluster(ClusterQuery::default()))?;
    let committed = answer.config.filter(|config| !config.cluster_name.is_empty());
    let committed = committed.context("the cluster has no configuration")?;
    let ExportedConfig { files, faults } = reconfigure::export(&committed, folder)?;
    print_lines(&Vec::from_iter(files.iter().map(|path| path.display().to_string())))?;
    ensure!(
        faults.is_empty(),
        "the files are written, and read back differently:\n{}",
        faults.join("\n")
    );
    Ok(())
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
