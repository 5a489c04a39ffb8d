//! `muster config`: what Muster makes of a `slurm.conf`, and making it the cluster's.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Subcommand;
use muster_core::config::{self, NoteKind, Parsed};
use muster_core::syntax::counted;
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{self, ClusterQuery};

use super::{execute, print};
use crate::client::{Client, DEFAULT_CONF};
use crate::local::{parse_config, read_any_config};
use crate::table::visible;

#[derive(Subcommand)]
pub enum Config {
    /// Sort each key into supported, not needed and unsupported. It needs no cluster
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
            Self::Check { file } => print(sorted(&parse_config(&file)?)),
            Self::Apply { file, dry_run } => {
                apply(&mut Client::connect()?, file.as_deref(), dry_run)
            }
        }
    }
}

fn sorted(Parsed { config, notes, supported, .. }: &Parsed) -> String {
    let noted = |kind| {
        let notes = notes.iter().filter(|note| note.kind == kind);
        Vec::from_iter(notes.map(|note| (note.place.clone(), note.subject.clone())))
    };
    let groups = [
        ("supported", supported.clone()),
        ("not needed", noted(NoteKind::NotNeeded)),
        ("unsupported", noted(NoteKind::Unsupported)),
    ];
    let mut text = String::new();
    for (verdict, keys) in &groups {
        for (place, key) in keys {
            text += &format!("{}\n", visible(format!("{verdict:12} {place}: {key}").as_bytes()));
        }
    }
    let counts = groups.map(|(verdict, keys)| format!("{} {verdict}", keys.len())).join(", ");
    let (nodes, partitions) = (config.nodes.len() as u64, config.partitions.len() as u64);
    text + &format!(
        "{} in {}. Keys: {counts}.\n",
        counted(nodes, "node"),
        counted(partitions, "partition")
    )
}

pub fn apply(client: &mut Client, file: Option<&Path>, dry_run: bool) -> Result<()> {
    let old = client.read(Subject::Cluster(ClusterQuery::default()))?.config.unwrap_or_default();
    let last = config::source(&old).unwrap_or(Path::new(DEFAULT_CONF));
    let new = read_any_config(file.unwrap_or(last))?;
    let lines = match old.cluster_name.is_empty() {
        true => config::differences(
            &v1::Config { nodes: vec![], partitions: vec![], ..new.clone() },
            &new,
        ),
        false => config::differences(&old, &new),
    };
    let shown =
        String::from_iter(lines.iter().map(|line| format!("{}\n", visible(line.as_bytes()))));
    print(if lines.is_empty() { "No change.\n".into() } else { shown })?;
    if !dry_run && new != old {
        execute(client, Action::Configure(new)).context("nothing was changed")?;
    }
    Ok(())
}
