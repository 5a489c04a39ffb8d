//! `muster up`: a cluster on this machine, and perhaps a script to run on it.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use clap::Args;
use muster_client::Client;
use muster_client::visible::visible;
use muster_commands::reconfigure::{Change, admit, log_format, read_config};
use muster_proto::Address;
use muster_proto::v1::Config;
use muster_slurm::config::Parsed;
use muster_slurm::syntax::hostlist;
use rustix::fs::Access;

use super::Folder;
use crate::local::{Launcher, Site, check_local};

#[derive(Args)]
pub struct Up {
    #[command(flatten)]
    folder: Folder,
    /// The slurm.conf to apply [default: what the cluster has, or one node that fits this machine]
    #[arg(long, value_name = "FILE")]
    conf: Option<PathBuf>,
    /// Run a script with the cluster's environment, and exit as it does
    #[arg(long, value_name = "SCRIPT")]
    run: Option<PathBuf>,
    /// For a new cluster: the addresses of ctl1, ctl2 and ctl3 [default: free ports on loopback]
    #[arg(long = "controller", value_name = "NAME=HOST:PORT")]
    controllers: Option<Vec<Address>>,
}

impl Up {
    pub fn run(self) -> Result<()> {
        let parsed = self.conf.as_deref().map(read_config).transpose()?;
        if let Some(script) = &self.run {
            script.metadata().with_context(|| format!("cannot run {}", script.display()))?;
        }
        let site = self.folder.site()?;
        let is_new = !site.exists();
        // A cluster that exists starts whatever the file says, since it has a configuration.
        if let Some(parsed) = parsed.as_ref().filter(|_| is_new) {
            admit(parsed, false)?;
            check_local(&parsed.config)?;
        }
        let launcher = Launcher::new(&site);
        launcher.prepare(&std::env::current_exe()?, self.controllers)?;
        let config = match parsed {
            Some(parsed) => launcher.up_with(|client, old| configure(client, old, parsed))?,
            None => launcher.up(None)?,
        };
        if let Some(shortfall) = muster_agent::unenforced().filter(|_| is_new) {
            eprintln!("muster: note: {shortfall}");
        }
        let nodes = hostlist::fold(config.nodes.iter().map(|node| &node.name));
        eprintln!(
            "muster: cluster {} is up, with three controllers and {nodes}",
            config.cluster_name
        );
        match self.run {
            Some(script) => Err(run_script(&site, &script)).context("cannot run /bin/sh"),
            None => {
                eprintln!("muster: to use it: source {}", site.env_file().display());
                Ok(())
            }
        }
    }
}

fn configure(client: &mut Client, old: &Config, parsed: Parsed) -> Result<Config> {
    let applied = Change::new(log_format(client)?, old, parsed, true).and_then(|change| {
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

/// Becomes the script, so its exit status and its signals need no passing on. Returns only on failure.
fn run_script(site: &Site, script: &Path) -> std::io::Error {
    let is_executable = rustix::fs::access(script, Access::EXEC_OK).is_ok();
    let mut command = Command::new("/bin/sh");
    command.args(["-c", r#". "$1" && shift && exec "$@""#, "sh"]).arg(site.env_file());
    command.args((!is_executable).then_some("bash")).arg(Path::new(".").join(script)).exec()
}
