//! A local cluster of the `muster` that is beside this program, in a temporary folder.

use std::fs;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use muster::local::{DaemonLauncher, LocalCluster};
use tempfile::TempDir;

pub struct BenchCluster {
    pub local: LocalCluster,
    folder: TempDir,
}

pub fn binary() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("muster"))
}

impl BenchCluster {
    /// Founds the cluster, and starts no daemon.
    pub fn new() -> Result<Self> {
        let folder =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o755)).tempdir()?;
        let local = LocalCluster::at(Some(&folder.path().join("site")))?;
        DaemonLauncher::new(&local).prepare(&binary()?, None)?;
        Ok(Self { local, folder })
    }

    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        Ok(fs::write(self.folder.path().join(name), text)?)
    }

    /// Makes a `muster` command with these arguments.
    pub fn command(&self, line: &str) -> Result<Command> {
        let mut command = Command::new(binary()?);
        command.args(line.split(' ')).current_dir(self.folder.path());
        command.env("SLURM_CONF", self.local.slurm_conf()).env("MUSTER_DIR", self.local.root());
        command.env("TZ", "UTC");
        Ok(command)
    }

    /// Bash, with the cluster's commands, in a folder that anyone may write to.
    pub fn shell(&self, script: &str) -> Result<Command> {
        fs::set_permissions(self.folder.path(), Permissions::from_mode(0o1777))?;
        let path = format!("{}:{}", self.local.bin().display(), std::env::var("PATH")?);
        let mut command = Command::new("bash");
        command.args(["-c", script]).current_dir(self.folder.path()).env_clear().env("PATH", path);
        command.env("SLURM_CONF", self.local.slurm_conf()).env("MUSTER_DIR", self.local.root());
        command.env("MUSTER_TIMEOUT", "240");
        Ok(command)
    }

    /// Runs a `muster` command that must succeed, and returns its output.
    pub fn muster(&self, line: &str) -> Result<String> {
        let ran = self.command(line)?.output()?;
        ensure!(ran.status.success(), "{line}: {}", String::from_utf8_lossy(&ran.stderr));
        Ok(String::from_utf8(ran.stdout)?.trim_end().into())
    }

    pub fn pid(&self, daemon: &str) -> Result<String> {
        Ok(fs::read_to_string(self.local.pid_file(daemon))?.trim_end().into())
    }
}

impl Drop for BenchCluster {
    fn drop(&mut self) {
        if let Err(error) = self.muster("down") {
            eprintln!("cannot stop the cluster: {error:#}");
        }
    }
}
