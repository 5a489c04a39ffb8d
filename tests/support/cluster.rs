//! A cluster of real processes, driven through a shell as its users would drive it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use muster::local::{DaemonProcess, LocalCluster};
use nix::sys::signal::Signal;
use tempfile::TempDir;

use super::wait_for;

pub const MUSTER: &str = env!("CARGO_BIN_EXE_muster");

/// Two nodes that are larger than the machine, and open to every user.
const SMALL: &str = "ClusterName=test\nKillWait=1\nDefMemPerCPU=100\nSlurmdParameters=config_overrides\n\
                     NodeName=n[1-2] CPUs=1024 RealMemory=200000\nPartitionName=main Nodes=ALL Default=YES\n";

pub struct Cluster {
    pub local: LocalCluster,
    folder: TempDir,
}

#[derive(Debug, PartialEq)]
pub struct CommandOutput {
    pub code: i32,
    pub out: String,
    pub err: String,
}

impl Cluster {
    pub fn start() -> Self {
        Self::with_settings("")
    }

    /// The small cluster, with more lines of `slurm.conf`.
    pub fn with_settings(lines: &str) -> Self {
        Self::with_conf(&format!("{SMALL}{lines}\n"))
    }

    pub fn with_conf(text: &str) -> Self {
        Self::unstarted().started_with(text)
    }

    /// The small cluster with more lines, whose `key` names a program that runs `script` in its folder.
    pub fn with_program(key: &str, script: &str, lines: &str) -> Self {
        let cluster = Self::unstarted();
        let program = cluster.path("program");
        fs::write(&program, format!("#!/bin/sh\ncd {:?}\n{script}\n", cluster.path(""))).unwrap();
        fs::set_permissions(&program, Permissions::from_mode(0o755)).unwrap();
        cluster.started_with(&format!("{SMALL}{key}={program:?}\n{lines}\n"))
    }

    fn started_with(self, text: &str) -> Self {
        fs::write(self.path("slurm.conf"), text).unwrap();
        self.sh(&format!("'{MUSTER}' up --conf slurm.conf"));
        self
    }

    pub fn unstarted() -> Self {
        let folder = tempfile::Builder::new()
            .prefix("muster-test-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir()
            .unwrap();
        let cluster =
            Self { local: LocalCluster::at(Some(&folder.path().join("site"))).unwrap(), folder };
        fs::create_dir(cluster.path("")).unwrap();
        fs::set_permissions(cluster.path(""), Permissions::from_mode(0o1777)).unwrap();
        cluster
    }

    /// A file in the folder where scripts run, which any user may write to.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join("work").join(name)
    }

    /// Empty if the file is missing.
    pub fn read(&self, name: impl AsRef<Path>) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default().trim_end().to_owned()
    }

    /// Bash, pointed at this cluster and at nothing that the caller's shell had set.
    pub fn shell(&self, script: &str) -> Command {
        let path = std::env::var_os("PATH").unwrap();
        let path = std::env::join_paths(
            [self.local.bin()].into_iter().chain(std::env::split_paths(&path)),
        )
        .unwrap();
        let mut command = Command::new("bash");
        command.args(["-c", script]).current_dir(self.path("")).stdin(Stdio::null());
        command.env_clear().env("PATH", path).env("LC_ALL", "C").env("HOME", self.path(""));
        command.env("SLURM_CONF", self.local.slurm_conf()).env("MUSTER_DIR", self.local.root());
        command
    }

    pub fn run(&self, script: &str) -> CommandOutput {
        CommandOutput::of(&mut self.shell(script))
    }

    /// Runs as `uid`, with the same number for its group.
    pub fn run_as(&self, uid: u32, script: &str) -> CommandOutput {
        CommandOutput::of(self.shell(script).uid(uid).gid(uid))
    }

    /// The output of a script that must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.run(&format!("set -eo pipefail\n{script}")).of_success(script)
    }

    /// Returns the job's id.
    #[track_caller]
    pub fn submit(&self, arguments: &str) -> String {
        self.sh(&format!("sbatch --parsable {arguments}"))
    }

    /// Starts a job that runs until the file `go` exists, and then does `rest`.
    #[track_caller]
    pub fn started(&self, options: &str, rest: &str) -> String {
        let job = self.submit(&format!(
            "{options} --wrap 'echo >>started-$SLURM_JOB_ID; until [ -e go ]; do sleep 0.05; done; {rest}'"
        ));
        wait_for(true, || self.path(format!("started-{job}")).exists());
        job
    }

    /// Fields of the job's row in `sacct`, joined by `|`.
    pub fn account(&self, job: &str, fields: &str) -> String {
        self.run(&format!("sacct -XnP -j {job} -o {fields}")).out
    }

    #[track_caller]
    pub fn wait_state(&self, job: &str, state: &str) {
        wait_for(state, || self.account(job, "State"));
    }

    pub fn leader(&self) -> String {
        self.sh("muster leader")
    }

    /// Restarts whatever is dead.
    #[track_caller]
    pub fn up(&self) {
        self.sh("muster up");
    }

    #[track_caller]
    pub fn signal(&self, daemon: &str, signal: Signal) {
        self.process(daemon).signal(signal).unwrap();
    }

    /// As `kill -9`, and waits until the daemon is gone.
    #[track_caller]
    pub fn kill(&self, daemon: &str) {
        let process = self.process(daemon);
        process.signal(Signal::SIGKILL).unwrap();
        assert!(process.wait(Duration::from_secs(60)));
    }

    pub fn await_exit(&self, daemon: &str) {
        wait_for(true, || DaemonProcess::find(&self.local.pid_file(daemon)).unwrap().is_none());
    }

    #[track_caller]
    fn process(&self, daemon: &str) -> DaemonProcess {
        DaemonProcess::find(&self.local.pid_file(daemon))
            .unwrap()
            .unwrap_or_else(|| panic!("{daemon} is not running"))
    }

    /// All that a daemon has written.
    pub fn output(&self, daemon: &str) -> String {
        self.read(self.local.output(daemon))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.run("tail -n 15 \"$MUSTER_DIR\"/output/*").out);
        }
        if self.local.exists() {
            let down = self.run("muster down");
            assert!(down.code == 0 || std::thread::panicking(), "{}", down.err);
        }
    }
}

impl CommandOutput {
    /// The output of a script that must have succeeded.
    #[track_caller]
    pub fn of_success(self, script: &str) -> String {
        assert_eq!(self.code, 0, "{script}\n{}\n{}", self.out, self.err);
        self.out
    }

    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
        Self {
            code: output.status.code().unwrap_or(-1),
            out: text(&output.stdout),
            err: text(&output.stderr),
        }
    }
}
