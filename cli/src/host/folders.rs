//! The folders in which a host of a real cluster keeps its state and credentials.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use muster_proto::Address;
use muster_proto::tls::TlsFolder;

#[derive(Args)]
pub struct StateFolder {
    /// The folder for all that Muster keeps on this host
    #[arg(long, value_name = "FOLDER", env = "MUSTER_STATE", default_value = "/var/lib/muster")]
    pub state: PathBuf,
}

impl StateFolder {
    /// Creates the state folder. Every user may enter it, since jobs read their scripts from below it.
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

    pub fn of_controller(&self) -> TlsFolder {
        TlsFolder::at(self.state.join("credentials/controller"))
    }

    pub fn of_agent(&self) -> TlsFolder {
        TlsFolder::at(self.state.join("credentials/agent"))
    }
}

#[derive(Args)]
pub struct ControllerFolders {
    #[command(flatten)]
    pub home: StateFolder,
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

    pub fn credentials(&self) -> TlsFolder {
        self.credentials.clone().map_or_else(|| self.home.of_controller(), TlsFolder::at)
    }
}

/// Gives a controller an empty log, and tells the user where any old files were moved.
pub fn reset_controller_data(data: &Path, address: &Address) -> Result<()> {
    if let Some(kept) = muster_controller::data::reset(data, address)? {
        eprintln!(
            "muster: the old files are in {}; delete them when you have no more use for them",
            kept.display()
        );
    }
    Ok(())
}
