//! Runs this program again in pid, mount and network namespaces of its own, so that nothing it starts
//! outlives it or reaches another machine.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use anyhow::{Context, Result, bail};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{SigSet, Signal};

use super::tool;

/// Names the scratch folder to the program inside.
const SCRATCH: &str = "MUSTER_CHAOS_SCRATCH";
const NAMESPACES: [&str; 5] = ["--pid", "--fork", "--kill-child", "--mount-proc", "--net"];

/// Only the program inside the namespaces can get a value of this type.
#[derive(Clone, Debug)]
pub struct Sandbox {
    scratch: PathBuf,
}

impl Sandbox {
    /// Why this machine cannot hold a sandbox with a network in it, if it cannot.
    pub fn obstacle() -> Option<String> {
        if !nix::unistd::geteuid().is_root() {
            return Some("namespaces and other users need root".to_owned());
        }
        let trial = "ip link add type bridge && ip link add type veth && nft add table inet trial";
        let tried = tool(Command::new("unshare").args(NAMESPACES).args(["sh", "-c", trial]));
        tried.err().map(|error| format!("{error:#}"))
    }

    /// Calls `work` in a second run of this program with the same arguments, and returns that run's
    /// status.
    pub fn enter(work: impl FnOnce(Self) -> Result<ExitCode>) -> Result<ExitCode> {
        match std::env::var_os(SCRATCH) {
            Some(scratch) if nix::unistd::getppid().as_raw() == 1 => {
                tool(Command::new("ip").args(["link", "set", "lo", "up"]))?;
                work(Self { scratch: scratch.into() })
            }
            _ => supervise(),
        }
    }

    /// As [`enter`](Self::enter), for work that returns no exit code.
    pub fn hold(work: impl FnOnce(&Self) -> Result<()>) -> Result<ExitCode> {
        Self::enter(|sandbox| work(&sandbox).map(|()| ExitCode::SUCCESS))
    }

    /// Returns the folder for one cluster. It is kept if the program fails.
    pub fn folder(&self, name: &str) -> PathBuf {
        self.scratch.join(name)
    }
}

fn supervise() -> Result<ExitCode> {
    if let Some(obstacle) = Sandbox::obstacle() {
        bail!("cannot make a sandbox: {obstacle}");
    }
    let scratch = tempfile::Builder::new().prefix("muster-chaos-").tempdir()?;
    fs::set_permissions(&scratch, Permissions::from_mode(0o755))?;
    let signals =
        SigSet::from_iter([Signal::SIGCHLD, Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;

    let mut command = Command::new("unshare");
    // The shell is process 1, and reaps the orphans of killed daemons.
    command.args(NAMESPACES).args(["sh", "-c", r#""$@"; exit"#, "sh"]);
    command.arg(std::env::current_exe()?).args(std::env::args_os().skip(1));
    command.env(SCRATCH, scratch.path()).env("TMPDIR", scratch.path()).stdin(Stdio::null());
    let tie = move || {
        signals.thread_unblock()?;
        Ok(set_pdeathsig(Signal::SIGKILL)?)
    };
    // SAFETY: `tie` makes two system calls, and neither allocates nor locks.
    let mut inside = unsafe { command.pre_exec(tie) }.spawn().context("cannot run unshare")?;
    let status = loop {
        if signals.wait()? != Signal::SIGCHLD {
            inside.kill()?;
        }
        if let Some(status) = inside.try_wait()? {
            break status;
        }
    };
    remove_cgroups(scratch.path())?;
    if status.code().is_some_and(|code| code != 0) && fs::read_dir(&scratch)?.next().is_some() {
        eprintln!("the clusters' files are in {}", scratch.keep().display());
    }
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Only cgroups outlast the namespaces. Each node's spool lists its cgroups.
fn remove_cgroups(folder: &Path) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            match folder.ends_with("spool") {
                true => muster_agent::end_all(&entry.path())?,
                false => remove_cgroups(&entry.path())?,
            }
        }
    }
    Ok(())
}
