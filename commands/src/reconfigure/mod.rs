//! Makes a site's `slurm.conf` the cluster's configuration, for `scontrol reconfigure` and `muster
//! config apply`.
//!
//! [`apply`] does all of it, in this order: [`read_config`], [`ConfigChange::new`],
//! [`ConfigChange::commit`]. [`export`] goes the other way, from a configuration to its files.

mod change;
mod check;
mod export;
mod read;
mod trust;

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;
use muster_client::visible::visible;
use muster_client::{BlockingClient, DEFAULT_CONF};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{self, ClusterQuery};
use muster_slurm::config;

pub use self::change::{ConfigChange, ConfigRefused, log_format};
use self::check::warn;
pub use self::check::{ensure_acceptable, refusal_reasons};
pub use self::export::{ExportedConfig, export};
pub use self::read::read_config;
use crate::rehearsal;

/// Reads a configuration that will only be simulated. An unsupported setting draws a warning in
/// place of a refusal.
pub fn read_for_trial(path: &Path) -> Result<v1::Config> {
    let parsed = read_config(path)?;
    ensure_acceptable(&parsed, true)?;
    warn(&parsed);
    Ok(parsed.config)
}

/// Reads `file`, or else the file that was last applied, commits it, and prints what differs. A
/// `dry_run` commits nothing, and also prints what the change would do to jobs.
pub fn apply(client: &mut BlockingClient, file: Option<&Path>, dry_run: bool) -> Result<()> {
    let old = client.read(Subject::Cluster(ClusterQuery::default()))?.config.unwrap_or_default();
    let last = config::source(&old).unwrap_or(Path::new(DEFAULT_CONF));
    let parsed = read_config(file.unwrap_or(last))?;
    let change = ConfigChange::new(log_format(client)?, &old, parsed, false)?;
    let losses = trust::losses(client, &old, &change.config)?;
    // The configuration is sent even if nothing differs, so that a user who may not apply it is
    // refused.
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
    lines.extend(change.notices.iter().cloned());
    lines.extend(losses);
    print_lines(&lines)?;
    if dry_run {
        print_lines(&rehearsal::lines(&change.rehearse(client)?))?;
    }
    Ok(())
}

pub fn print_lines(lines: &[String]) -> Result<()> {
    let text =
        String::from_iter(lines.iter().map(|line| format!("{}\n", visible(line.as_bytes()))));
    Ok(io::stdout().write_all(text.as_bytes())?)
}
