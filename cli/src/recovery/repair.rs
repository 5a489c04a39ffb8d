//! `muster repair`: gives a stopped controller an empty log, so that it rejoins as a new member.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use muster_proto::Address;
use muster_proto::tls::{self, Credentials};

use crate::health::status::await_leader;
use crate::host::{ControllerFolders, reset_controller_data};
use crate::local::{CONTROLLERS, DaemonLauncher, DaemonProcess, LocalCluster, LocalClusterArgs};

#[derive(Args)]
pub struct RepairArgs {
    /// The controller's data folder, or its name in a local cluster [default: this host's]
    #[arg(value_name = "CONTROLLER", conflicts_with = "data")]
    controller: Option<PathBuf>,
    #[command(flatten)]
    folders: ControllerFolders,
    #[command(flatten)]
    local: LocalClusterArgs,
}

impl RepairArgs {
    pub fn run(self) -> Result<()> {
        if let Some((cluster, name)) = self.in_local_cluster()? {
            ensure!(
                DaemonProcess::find(&cluster.pid_file(name))?.is_none(),
                "{name} is running; stop it first"
            );
            let leader = await_leader(&mut cluster.client(Duration::from_secs(1))?);
            leader.context("there is nobody to copy the log from; run `muster up` first")?;
            reset_controller_data(&cluster.data(name), &own_address(&cluster.credentials(name))?)?;
            DaemonLauncher::new(&cluster).bring_back(name)?;
            eprintln!("muster: {name} has rejoined");
        } else {
            let data = self.controller.unwrap_or_else(|| self.folders.data());
            ensure!(data.is_absolute() || data.exists(), "there is no {}", data.display());
            reset_controller_data(&data, &own_address(&self.folders.credentials())?)?;
            eprintln!("muster: start the controller, and it will rejoin and copy the log");
        }
        Ok(())
    }

    fn in_local_cluster(&self) -> Result<Option<(LocalCluster, &'static str)>> {
        let Some(path) = self.controller.as_ref().filter(|_| self.folders.credentials.is_none())
        else {
            return Ok(None);
        };
        let cluster = match path.parent().filter(|parent| !parent.as_os_str().is_empty()) {
            Some(parent) => LocalCluster::at(Some(parent))?,
            None => self.local.cluster()?,
        };
        let name = CONTROLLERS.into_iter().find(|name| path.ends_with(name));
        Ok(name.filter(|_| cluster.exists()).map(|name| (cluster, name)))
    }
}

fn own_address(folder: &tls::TlsFolder) -> Result<Address> {
    let name = Credentials::load(folder)?.identity().host.clone();
    let all = folder.controllers()?;
    ensure!(all.len() > 1, "{name} is the only controller; see `muster restore --help`");
    let own = all.into_iter().find(|address| address.name == name);
    own.with_context(|| format!("{name} is not among the controllers; see `muster join --help`"))
}
