//! `muster repair`: a stopped controller starts again from nothing, as a new member.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use muster_controller::{Address, Options};

use super::Folder;
use super::status::await_leader;
use crate::local::{CONTROLLERS, Launcher, Process, Site};

#[derive(Args)]
pub struct Repair {
    /// The controller's data folder, or its name in a local cluster
    #[arg(value_name = "CONTROLLER")]
    data: PathBuf,
    #[command(flatten)]
    folder: Folder,
    /// Outside a local cluster: as for `muster controller`
    #[arg(long, value_name = "FOLDER", requires = "controllers")]
    credentials: Option<PathBuf>,
    /// Outside a local cluster: as for `muster controller`
    #[arg(long = "controller", value_name = "NAME=HOST:PORT", requires = "credentials")]
    controllers: Vec<Address>,
}

impl Repair {
    pub fn run(self) -> Result<()> {
        if let Some(credentials) = self.credentials {
            reset(&Options { data: self.data, credentials, controllers: self.controllers })?;
            eprintln!("muster: start the controller, and it will rejoin and copy the log");
            return Ok(());
        }
        let name = CONTROLLERS.into_iter().find(|name| self.data.ends_with(name));
        let name =
            name.context("outside a local cluster, give --credentials and --controller too")?;
        let site = match self.data.parent().filter(|parent| !parent.as_os_str().is_empty()) {
            Some(parent) => Site::at(Some(parent))?,
            None => self.folder.site()?,
        };
        let options = site.controller_options(name)?;
        ensure!(Process::find(&site.pid_file(name))?.is_none(), "{name} is running; stop it first");
        let leader = await_leader(&mut site.client(Duration::from_secs(1))?);
        leader.context("there is nobody to copy the log from; run `muster up` first")?;
        reset(&options)?;
        Launcher::new(&site).bring_back(name)?;
        eprintln!("muster: {name} has rejoined");
        Ok(())
    }
}

fn reset(options: &Options) -> Result<()> {
    if let Some(kept) = muster_controller::repair(options)? {
        eprintln!(
            "muster: the old files are in {}; delete them when you have no more use for them",
            kept.display()
        );
    }
    Ok(())
}
