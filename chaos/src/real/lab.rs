//! A cluster of real processes, each in a network namespace of its own, with methods to stop and start
//! them.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use muster::local::{CONTROLLERS, DaemonLauncher, DaemonProcess, LOGIN, LocalCluster};
use muster_proto::Address;
use muster_proto::v1::ControllerStatus;
use muster_proto::v1::controller_status::Role;
use muster_slurm::config;
use nix::sys::signal::Signal;

use super::disk::FillableDisk;
use super::network::{BridgeNetwork, PORT};
use super::{Sandbox, tool, until};

pub const NODES: [&str; 4] = ["n1", "n2", "n3", "n4"];
pub const NODE_TIMEOUT: Duration = Duration::from_secs(6);
/// How long anything that must happen may take, on a machine that is busy with other work.
pub const PATIENCE: Duration = Duration::from_mins(2);

/// Where the controllers keep their files.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ControllerStorage {
    /// The machine's disk, whose syncs take real time.
    Shared,
    /// A tmpfs for each controller, which can be filled.
    Separate,
}

/// Three controllers, a login host and four nodes. `up` starts them, and dropping the value ends them.
pub struct LabCluster {
    pub local: LocalCluster,
    pub network: BridgeNetwork,
    pub disks: BTreeMap<&'static str, FillableDisk>,
}

impl LabCluster {
    pub fn up(
        sandbox: &Sandbox,
        name: &str,
        muster: &Path,
        storage: ControllerStorage,
    ) -> Result<Self> {
        let local = LocalCluster::at(Some(&sandbox.folder(name)))?;
        let network = BridgeNetwork::new(Self::daemons())?;
        let address = |name: &str| Address {
            name: name.to_owned(),
            host: network.address(name).to_string(),
            port: PORT,
        };
        DaemonLauncher::new(&local)
            .prepare(muster, Some(CONTROLLERS.map(address).into()))
            .with_context(|| format!("cannot found a cluster with {}", muster.display()))?;
        let separate = CONTROLLERS.into_iter().filter(|_| storage == ControllerStorage::Separate);
        let disks = separate.map(|name| Ok((name, FillableDisk::under(local.data(name))?)));
        let lab = Self { disks: disks.collect::<Result<_>>()?, local, network };
        fs::create_dir(lab.work())?;
        fs::set_permissions(lab.work(), Permissions::from_mode(0o777))?;

        let text = format!(
            "ClusterName=chaos\nSlurmdTimeout={}\nKillWait=1\nMaxBatchRequeue=100\n\
             DefMemPerCPU=200\nSlurmdParameters=config_overrides\n\
             NodeName={} CPUs=16 RealMemory=6400\nPartitionName=main Nodes=ALL Default=YES\n",
            NODE_TIMEOUT.as_secs(),
            NODES.join(","),
        );
        let parsed = config::parse_alone("slurm.conf", &text)?;
        lab.launch(|launcher| launcher.up(Some(parsed.config)))?;
        Ok(lab)
    }

    pub fn daemons() -> impl Iterator<Item = &'static str> {
        CONTROLLERS.into_iter().chain([LOGIN]).chain(NODES)
    }

    /// A folder that every user may write to.
    pub fn work(&self) -> PathBuf {
        self.local.root().join("work")
    }

    /// One of Muster's commands, as this user types it on the login host.
    pub fn command(&self, uid: u32, line: &str) -> Command {
        let mut words = line.split(' ');
        let mut command = Command::new(self.local.bin().join(words.next().unwrap_or_default()));
        command.args(words).uid(uid).gid(uid).current_dir(self.work()).stdin(Stdio::null());
        command.env_clear().env("PATH", "/usr/bin:/bin").env("SLURM_CONF", self.local.slurm_conf());
        command
    }

    fn launch<T>(&self, work: impl FnOnce(DaemonLauncher) -> T) -> T {
        let place = |daemon: &str, command: &mut Command| {
            if NODES.contains(&daemon) {
                command.arg(format!("--listen={}:0", self.network.address(daemon)));
            }
            self.network.place(daemon, command);
        };
        work(DaemonLauncher::new(&self.local).adjusting(&place))
    }

    fn spawn(&self, daemon: &str) -> Result<Child> {
        self.launch(|launcher| launcher.spawn(daemon))
    }

    pub fn start(&self, daemon: &str) -> Result<()> {
        let mut child = self.spawn(daemon)?;
        until(&format!("{daemon} to start"), || {
            ensure!(child.try_wait()?.is_none(), self.last_output(daemon));
            DaemonProcess::find(&self.local.pid_file(daemon))
        })?;
        std::thread::spawn(move || child.wait());
        Ok(())
    }

    /// Starts a daemon that must refuse to run, and returns its error output.
    pub fn start_expecting_refusal(&self, daemon: &str) -> Result<String> {
        let before = self.said(daemon).len();
        let mut child = self.spawn(daemon)?;
        let status = until(&format!("{daemon} to refuse to run"), || Ok(child.try_wait()?))?;
        ensure!(status.code() == Some(1), "{status}: {}", self.last_output(daemon));
        Ok(self.said(daemon).split_off(before))
    }

    /// Fails if the daemon has stopped by itself.
    pub fn process(&self, daemon: &str) -> Result<DaemonProcess> {
        DaemonProcess::find(&self.local.pid_file(daemon))?.with_context(|| self.last_output(daemon))
    }

    pub fn signal(&self, daemon: &str, signal: Signal) -> Result<()> {
        Ok(self.process(daemon)?.signal(signal)?)
    }

    pub fn kill(&self, daemon: &str) -> Result<()> {
        self.end(daemon, Signal::SIGKILL)
    }

    pub fn end(&self, daemon: &str, signal: Signal) -> Result<()> {
        let process = self.process(daemon)?;
        process.signal(signal)?;
        ensure!(process.wait(PATIENCE), "{daemon} does not end");
        Ok(())
    }

    /// Runs `muster repair` as an operator would on the controller's host, and starts the controller.
    pub fn repair(&self, controller: &str) -> Result<()> {
        let data = self.local.data(controller);
        let credentials = self.local.credentials(controller);
        tool(
            self.command(0, "muster repair")
                .arg(&data)
                .arg("--credentials")
                .arg(credentials.path()),
        )?;
        for entry in fs::read_dir(data)? {
            let entry = entry?;
            if entry.file_name().as_encoded_bytes().starts_with(b"replaced-") {
                fs::remove_dir_all(entry.path())?;
            }
        }
        self.start(controller)
    }

    /// All that the daemon has written to its standard error.
    pub fn said(&self, daemon: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.local.output(daemon)).unwrap_or_default()).into()
    }

    fn last_output(&self, daemon: &str) -> String {
        let said = self.said(daemon);
        let lines: Vec<_> = said.lines().collect();
        format!("{daemon} has stopped:\n{}", lines[lines.len().saturating_sub(6)..].join("\n"))
    }

    /// In the order of `CONTROLLERS`.
    pub fn statuses(&self) -> Result<Vec<ControllerStatus>> {
        Ok(self.local.client(PATIENCE)?.controllers()?)
    }

    /// Waits until one controller leads and the others follow it, have room on their disks, and have
    /// applied what the leader had when it was first seen. Returns the leader and its term.
    pub fn whole(&self) -> Result<(&'static str, u64)> {
        let mut goal = None;
        let mut last = Vec::new();
        let waited = until("three sound controllers", || {
            CONTROLLERS.iter().try_for_each(|name| self.process(name).map(drop))?;
            last = self.statuses()?;
            let mut named = CONTROLLERS.into_iter().zip(&last);
            let Some((name, leader)) = named.find(|(_, it)| it.role() == Role::Leader) else {
                return Ok(None);
            };
            let goal = *goal.get_or_insert(leader.applied);
            let is_sound = |status: &ControllerStatus| {
                matches!(status.role(), Role::Leader | Role::Follower)
                    && (&*status.leader, status.term) == (name, leader.term)
                    && status.applied >= goal
                    && !status.disk_full
            };
            Ok(last.iter().all(is_sound).then_some((name, leader.term)))
        });
        waited.with_context(|| {
            let show = |it: &ControllerStatus| (it.role(), it.term, it.applied, it.disk_full);
            format!("role, term, index, full: {:?}", Vec::from_iter(last.iter().map(show)))
        })
    }

    /// Makes each controller the leader in turn, and calls `ask` under each.
    pub fn ask_each<T>(&self, ask: impl Fn() -> Result<T>) -> Result<BTreeMap<&'static str, T>> {
        let mut answers = BTreeMap::new();
        until("each controller to lead", || {
            let before @ (leader, _) = self.whole()?;
            let answer = ask()?;
            if self.whole()? == before {
                answers.insert(leader, answer);
            }
            if answers.len() == CONTROLLERS.len() {
                return Ok(Some(()));
            }
            // A leader that is killed always has the same successor, and one that falls silent has any.
            self.signal(leader, Signal::SIGSTOP)?;
            let has_successor =
                |all: Vec<ControllerStatus>| all.iter().any(|it| it.role() == Role::Leader);
            until("a new leader", || Ok(has_successor(self.statuses()?).then_some(())))?;
            self.kill(leader)?;
            self.start(leader).map(|()| None)
        })?;
        Ok(answers)
    }
}

impl Drop for LabCluster {
    /// The end of the sandbox would stop the daemons too, but other clusters may still be using the
    /// sandbox.
    fn drop(&mut self) {
        Self::daemons().for_each(|daemon| drop(self.kill(daemon)));
        NODES.iter().for_each(|node| drop(muster_agent::end_all(&self.local.spool(node))));
    }
}
