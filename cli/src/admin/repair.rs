//! `muster repair`: a stopped controller starts again from nothing, as a new member.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use muster_proto::Address;
use muster_proto::tls::{self, Credentials};

use super::Folder;
use super::home::ControllerFolders;
use super::status::await_leader;
use crate::local::{CONTROLLERS, Launcher, Process, Site};

#[derive(Args)]
pub struct Repair {
    /// The controller's data folder, or its name in a local cluster [default: this host's]
    #[arg(value_name = "CONTROLLER", conflicts_with = "data")]
    controller: Option<PathBuf>,
    #[command(flatten)]
    folders: ControllerFolders,
    #[command(flatten)]
    local: Folder,
}

impl Repair {
    pub fn run(self) -> Result<()> {
        if let Some((site, name)) = self.in_local_cluster()? {
            ensure!(
                Process::find(&site.pid_file(name))?.is_none(),
                "{name} is running; stop it first"
            );
            let leader = await_leader(&mut site.client(Duration::from_secs(1))?);
            leader.context("there is nobody to copy the log from; run `muster up` first")?;
            reset(&site.data(name), &own_address(&site.credentials(name))?)?;
            Launcher::new(&site).bring_back(name)?;
            eprintln!("muster: {name} has rejoined");
        } else {
            let data = self.controller.unwrap_or_else(|| self.folders.data());
            ensure!(data.is_absolute() || data.exists(), "there is no {}", data.display());
            reset(&data, &own_address(&self.folders.credentials())?)?;
            eprintln!("muster: start the controller, and it will rejoin and copy the log");
        }
        Ok(())
    }

    fn in_local_cluster(&self) -> Result<Option<(Site, &'static str)>> {
        let Some(path) = self.controller.as_ref().filter(|_| self.folders.credentials.is_none())
        else {
            return Ok(None);
        };
        let site = match path.parent().filter(|parent| !parent.as_os_str().is_empty()) {
            Some(parent) => Site::at(Some(parent))?,
            None => self.local.site()?,
        };
        let name = CONTROLLERS.into_iter().find(|name| path.ends_with(name));
        Ok(name.filter(|_| site.exists()).map(|name| (site, name)))
    }
}

fn own_address(folder: &tls::Folder) -> Result<Address> {
    let (name, all) = (Credentials::load(folder)?.identity().host.clone(), folder.controllers()?);
    ensure!(all.len() > 1, "{name} is the only controller; see `muster restore --help`");
    let own = all.into_iter().find(|address| address.name == name);
    own.with_context(|| format!("{name} is not among the controllers; see `muster join --help`"))
}

pub fn reset(data: &Path, address: &Address) -> Result<()> {
    if let Some(kept) = muster_controller::data::reset(data, address)? {
        eprintln!(
            "muster: the old files are in {}; delete them when you have no more use for them",
            kept.display()
        );
    }
    Ok(())
}
