//! A whole cluster on one machine, kept in one folder: what `muster up` and `muster down` manage.

mod found;
mod pidfile;
mod settings;
mod start;
mod stop;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
pub(crate) use found::replace;
use muster_client::Client;
use muster_proto::Address;
use muster_proto::tls::Folder;
pub use pidfile::{Process, hold};
pub use settings::{built_in_config, check_local};
pub use start::Launcher;

pub const CONTROLLERS: [&str; 3] = ["ctl1", "ctl2", "ctl3"];
/// The agent that commands talk to. It runs no jobs.
pub const LOGIN: &str = "login";

/// The folder of a local cluster, and where everything is in it.
#[derive(Clone, Debug)]
pub struct Site {
    root: PathBuf,
}

impl Site {
    /// With no folder named, each user has one of their own.
    pub fn at(root: Option<&Path>) -> Result<Self> {
        let default =
            || std::env::temp_dir().join(format!("muster-{}", rustix::process::geteuid().as_raw()));
        Ok(Self { root: std::path::absolute(root.map_or_else(default, Path::to_owned))? })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn env_file(&self) -> PathBuf {
        self.root.join("env")
    }

    pub fn bin(&self) -> PathBuf {
        self.root.join("bin")
    }

    pub fn slurm_conf(&self) -> PathBuf {
        self.root.join("etc/slurm.conf")
    }

    pub fn pid_file(&self, daemon: &str) -> PathBuf {
        self.root.join("pid").join(daemon)
    }

    pub fn output(&self, daemon: &str) -> PathBuf {
        self.root.join(format!("output/{daemon}.log"))
    }

    pub fn data(&self, controller: &str) -> PathBuf {
        self.root.join(controller)
    }

    pub fn spool(&self, node: &str) -> PathBuf {
        self.root.join("spool").join(node)
    }

    pub fn socket(&self, agent: &str) -> PathBuf {
        self.root.join(format!("run/{agent}.sock"))
    }

    pub fn credentials(&self, host: &str) -> Folder {
        Folder::at(self.root.join("etc/hosts").join(host))
    }

    pub fn authority(&self) -> Folder {
        Folder::at(self.root.join("etc/ca"))
    }

    /// Written last when the cluster is founded.
    fn address_file(&self) -> PathBuf {
        self.root.join("etc/controllers")
    }

    pub fn exists(&self) -> bool {
        self.address_file().exists()
    }

    pub fn addresses(&self) -> Result<Vec<Address>> {
        let path = self.address_file();
        let text = fs::read_to_string(&path)
            .with_context(|| format!("no cluster in {}", self.root.display()))?;
        text.lines()
            .map(|line| {
                line.parse().map_err(|cause| anyhow!("{}: {line:?}: {cause}", path.display()))
            })
            .collect()
    }

    /// A client of the login agent that waits this long for an answer.
    pub fn client(&self, patience: Duration) -> Result<Client> {
        Ok(Client::at(self.socket(LOGIN))?.with_patience(patience))
    }

    /// Keeps two commands from starting or stopping the cluster at once.
    fn lock(&self) -> Result<File> {
        let folder = File::open(&self.root)
            .with_context(|| format!("no cluster in {}", self.root.display()))?;
        folder.lock()?;
        Ok(folder)
    }
}
