//! Where a host of a real cluster keeps its state, and what the host is called.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use clap::Args;
use muster_commands::refusals::words;
use muster_core::decide::host_names;
use muster_proto::Address;
use muster_proto::tls::Folder;

#[derive(Args)]
pub struct Home {
    /// The folder for all that Muster keeps on this host
    #[arg(long, value_name = "FOLDER", env = "MUSTER_STATE", default_value = "/var/lib/muster")]
    pub state: PathBuf,
}

impl Home {
    /// Jobs read their scripts from below it.
    pub fn create(&self) -> Result<()> {
        let create = || {
            fs::create_dir_all(&self.state)?;
            fs::set_permissions(&self.state, Permissions::from_mode(0o755))
        };
        create().with_context(|| format!("cannot create {}", self.state.display()))
    }

    pub fn data(&self) -> PathBuf {
        self.state.join("controller")
    }

    pub fn spool(&self) -> PathBuf {
        self.state.join("spool")
    }

    pub fn of_controller(&self) -> Folder {
        Folder::at(self.state.join("credentials/controller"))
    }

    pub fn of_agent(&self) -> Folder {
        Folder::at(self.state.join("credentials/agent"))
    }
}

#[derive(Args)]
pub struct ControllerFolders {
    #[command(flatten)]
    pub home: Home,
    /// The folder with the log [default: controller, under --state]
    #[arg(long, value_name = "FOLDER")]
    pub data: Option<PathBuf>,
    /// The folder with the certificate [default: credentials/controller, under --state]
    #[arg(long, value_name = "FOLDER")]
    pub credentials: Option<PathBuf>,
}

impl ControllerFolders {
    pub fn data(&self) -> PathBuf {
        self.data.clone().unwrap_or_else(|| self.home.data())
    }

    pub fn credentials(&self) -> Folder {
        self.credentials.clone().map_or_else(|| self.home.of_controller(), Folder::at)
    }
}

#[derive(Args)]
pub struct Naming {
    /// What the cluster calls this host: for a node, its NodeName [default: its short name]
    #[arg(long)]
    name: Option<String>,
    /// Where others reach this host's controller [default: its name, and port 6827]
    #[arg(long, value_name = "HOST[:PORT]")]
    address: Option<String>,
}

impl Naming {
    pub fn address(&self) -> Result<Address> {
        let full = nix::unistd::gethostname()?.to_string_lossy().into_owned();
        let name = self.name.as_deref().or(full.split('.').next()).unwrap_or_default();
        let names = host_names(name).map_err(|refusal| anyhow!(words(&refusal)))?;
        anyhow::ensure!(names.contains(name), "{name} is more than one name");
        let place = self.address.as_deref().unwrap_or(name);
        let has_port = place.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']'));
        let port = if has_port { String::new() } else { format!(":{}", Address::DEFAULT_PORT) };
        format!("{name}={place}{port}").parse().map_err(|cause| anyhow!("{place}: {cause}"))
    }
}
