//! A whole cluster on one machine, kept in one folder. `muster up` and `muster down` manage it, and the
//! tests and benchmarks use it too.
//!
//! Name the folder with [`LocalCluster::at`], call [`DaemonLauncher::prepare`] and then
//! [`DaemonLauncher::up`], and end the cluster with [`LocalCluster::down`].

mod args;
mod create;
mod pidfile;
mod settings;
mod start;
mod stop;
mod up;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
pub(crate) use args::LocalClusterArgs;
use muster_client::BlockingClient;
use muster_proto::Address;
use muster_proto::tls::TlsFolder;
pub use pidfile::DaemonProcess;
pub(crate) use pidfile::hold_pid_file;
pub use start::DaemonLauncher;
pub(crate) use up::UpArgs;

pub const CONTROLLERS: [&str; 3] = ["ctl1", "ctl2", "ctl3"];
/// The agent that commands talk to. It runs no jobs.
pub const LOGIN: &str = "login";

/// The folder of a local cluster, and the paths of the files in it.
#[derive(Clone, Debug)]
pub struct LocalCluster {
    root: PathBuf,
}

impl LocalCluster {
    /// The default folder is `muster-UID` among the temporary files.
    pub fn at(root: Option<&Path>) -> Result<Self> {
        let default =
            || std::env::temp_dir().join(format!("muster-{}", nix::unistd::geteuid().as_raw()));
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

    pub fn credentials(&self, host: &str) -> TlsFolder {
        TlsFolder::at(self.root.join("etc/hosts").join(host))
    }

    pub fn authority(&self) -> TlsFolder {
        TlsFolder::at(self.root.join("etc/ca"))
    }

    /// This file is written last when the cluster is founded, so its presence marks a complete cluster.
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

    /// Makes a client of the login agent that waits up to `patience` for an answer.
    pub fn client(&self, patience: Duration) -> Result<BlockingClient> {
        Ok(BlockingClient::at(self.socket(LOGIN))?.with_retry_timeout(patience))
    }

    /// Keeps two commands from starting or stopping the cluster at once.
    fn lock(&self) -> Result<File> {
        let folder = File::open(&self.root)
            .with_context(|| format!("no cluster in {}", self.root.display()))?;
        folder.lock()?;
        Ok(folder)
    }
}
