//! `muster up`: starts a cluster on this machine, and optionally runs a script against it.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::Args;
use muster_client::BlockingClient;
use muster_client::visible::visible;
use muster_commands::reconfigure::{ConfigChange, ensure_acceptable, log_format, read_config};
use muster_proto::Address;
use muster_proto::v1::Config;
use muster_slurm::config::ParsedConfig;
use muster_slurm::syntax::hostlist;
use nix::unistd::{AccessFlags, access};

use super::settings::check_local;
use super::{DaemonLauncher, LocalCluster, LocalClusterArgs};

#[derive(Args)]
pub struct UpArgs {
    #[command(flatten)]
    folder: LocalClusterArgs,
    /// The slurm.conf to apply [default: what the cluster has, or one node that fits this machine]
    #[arg(long, value_name = "FILE")]
    conf: Option<PathBuf>,
    /// Run a script with the cluster's environment, and exit as it does
    #[arg(long, value_name = "SCRIPT")]
    run: Option<PathBuf>,
    /// For a new cluster: the addresses of ctl1, ctl2 and ctl3 [default: free ports on loopback]
    #[arg(long = "controller", value_name = "NAME=HOST:PORT")]
    controllers: Option<Vec<Address>>,
    /// Let the controllers that this starts run ResumeProgram, SuspendProgram and RebootProgram
    #[arg(long)]
    power_programs: bool,
}

impl UpArgs {
    pub fn run(self) -> Result<()> {
        let parsed = self.conf.as_deref().map(read_config).transpose()?;
        if let Some(script) = &self.run {
            script.metadata().with_context(|| format!("cannot run {}", script.display()))?;
        }
        let cluster = self.folder.cluster()?;
        let is_new = !cluster.exists();
        // An existing cluster has a committed configuration, so it starts even if the file is bad.
        if let Some(parsed) = parsed.as_ref().filter(|_| is_new) {
            ensure_acceptable(parsed, false)?;
            check_local(&parsed.config)?;
        }
        let mut launcher = DaemonLauncher::new(&cluster);
        launcher.runs_power_programs = self.power_programs;
        launcher.prepare(&std::env::current_exe()?, self.controllers)?;
        let config = match parsed {
            Some(parsed) => launcher.up_with(|client, old| configure(client, old, parsed))?,
            None => launcher.up(None)?,
        };
        if let Some(shortfall) = muster_agent::unenforced().filter(|_| is_new) {
            eprintln!("muster: note: {shortfall}");
        }
        if config.power.is_some() && !self.power_programs {
            eprintln!(
                "muster: note: without --power-programs, no node is powered down or rebooted"
            );
        }
        let nodes = hostlist::fold(config.nodes.iter().map(|node| &node.name));
        eprintln!(
            "muster: cluster {} is up, with three controllers and {nodes}",
            config.cluster_name
        );
        match self.run {
            Some(script) => Err(run_script(&cluster, &script)).context("cannot run /bin/sh"),
            None => {
                eprintln!("muster: to use it: source {}", cluster.env_file().display());
                Ok(())
            }
        }
    }
}

fn configure(client: &mut BlockingClient, old: &Config, parsed: ParsedConfig) -> Result<Config> {
    let applied = ConfigChange::new(log_format(client)?, old, parsed, true).and_then(|change| {
        check_local(&change.config)?;
        if change.config != *old {
            change.commit(client)?;
        }
        Ok(change)
    });
    let change = applied.context("the cluster keeps the configuration that it has")?;
    for notice in &change.notices {
        eprintln!("muster: {}", visible(notice.as_bytes()));
    }
    Ok(change.config)
}

/// Replaces this process with the script, so that no exit status or signal has to be passed on. Returns
/// only on failure.
fn run_script(cluster: &LocalCluster, script: &Path) -> std::io::Error {
    let is_executable = access(script, AccessFlags::X_OK).is_ok();
    let mut command = Command::new("/bin/sh");
    command.args(["-c", r#". "$1" && shift && exec "$@""#, "sh"]).arg(cluster.env_file());
    command.args((!is_executable).then_some("bash")).arg(Path::new(".").join(script)).exec()
}
