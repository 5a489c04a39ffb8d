//! Starts the daemons of a local cluster that are not running, and waits until all are ready.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use muster_client::BlockingClient;
use muster_proto::Address;
use muster_proto::v1::command::Action;
use muster_proto::v1::controller_status::Role;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, ClusterQuery, Config};
use nix::sys::stat::{Mode, umask};

use super::create::free_loopback_addresses;
use super::settings::built_in_config;
use super::{CONTROLLERS, DaemonProcess, LOGIN, LocalCluster};
use crate::request::execute;

/// Long enough to replay or copy a long log.
const START_LIMIT: Duration = Duration::from_mins(2);
const POLL: Duration = Duration::from_millis(10);

/// Starts a local cluster's daemons. Call `prepare` first, and then `up`, `up_with` or `bring_back`.
pub struct DaemonLauncher<'a> {
    cluster: &'a LocalCluster,
    /// Called with each daemon's name and command just before the daemon is started.
    adjust: &'a dyn Fn(&str, &mut Command),
    /// A site's own power programs would act on its real machines, so they run only on request.
    pub runs_power_programs: bool,
    /// The daemons that this launcher has started, each with the length of its output file before the
    /// start.
    started: BTreeMap<String, (Child, usize)>,
    /// The error message of each daemon that was started and has exited.
    failed: BTreeMap<String, String>,
}

impl<'a> DaemonLauncher<'a> {
    pub fn new(cluster: &'a LocalCluster) -> Self {
        let (started, failed) = Default::default();
        Self { cluster, adjust: &|_, _| {}, runs_power_programs: false, started, failed }
    }

    pub fn adjusting(self, adjust: &'a dyn Fn(&str, &mut Command)) -> Self {
        Self { adjust, ..self }
    }

    /// Founds the cluster if there is none, on `addresses` or else on loopback, and installs `program`.
    pub fn prepare(&self, program: &Path, addresses: Option<Vec<Address>>) -> Result<()> {
        with_usual_umask(|| {
            self.cluster.claim()?;
            let _lock = self.cluster.lock()?;
            match addresses {
                Some(addresses) if self.cluster.exists() => {
                    ensure!(
                        addresses == self.cluster.addresses()?,
                        "this cluster was founded on other addresses"
                    );
                }
                Some(addresses) => {
                    let named = addresses.iter().map(|address| &*address.name);
                    ensure!(
                        named.eq(CONTROLLERS),
                        "name the controllers {}, in that order",
                        CONTROLLERS.join(", ")
                    );
                    self.cluster.found(&addresses)?;
                }
                None if self.cluster.exists() => {}
                None => self.cluster.found(&free_loopback_addresses()?)?,
            }
            self.cluster.install(program)
        })
    }

    /// Starts every daemon. Without `config`, an existing cluster keeps its configuration and a new
    /// cluster gets the built-in one.
    pub fn up(self, config: Option<Config>) -> Result<Config> {
        self.up_with(|client, current| {
            let config = match config {
                None if current.cluster_name.is_empty() => built_in_config()?,
                given => given.unwrap_or_else(|| current.clone()),
            };
            if config != *current {
                execute(client, Action::Configure(config.clone()))?;
            }
            Ok(config)
        })
    }

    /// As [`up`](Self::up). `configure` is given the committed configuration, and returns the
    /// configuration that is then in force. If `configure` fails, the cluster is started with the
    /// committed configuration before the error is returned.
    pub fn up_with(
        mut self,
        configure: impl FnOnce(&mut BlockingClient, &Config) -> Result<Config>,
    ) -> Result<Config> {
        let _lock = self.cluster.lock()?;
        let mut daemons: Vec<_> =
            CONTROLLERS.into_iter().chain([LOGIN]).map(str::to_owned).collect();
        let current = self.until(&daemons, "a leader", |_, client| read_cluster(client)?.config)?;
        let configured = configure(&mut self.cluster.client(START_LIMIT)?, &current);
        let config = configured.as_ref().unwrap_or(&current);
        daemons.extend(config.nodes.iter().map(|node| node.name.clone()));
        self.until(&daemons, "every controller and node", |launcher, client| {
            launcher.all_ready(client)
        })?;
        self.report_failures()?;
        configured
    }

    /// Starts one controller, and waits until it has a vote.
    pub fn bring_back(mut self, controller: &str) -> Result<()> {
        let _lock = self.cluster.lock()?;
        self.until(&[controller.to_owned()], controller, |launcher, client| {
            launcher.controller_ready(client, controller)
        })?;
        self.report_failures()
    }

    /// Starts any of `daemons` that is not running, until `ready` returns a value. A dying daemon still
    /// holds its pid file, so the pid files are checked on every poll.
    fn until<T>(
        &mut self,
        daemons: &[String],
        what: &str,
        ready: impl Fn(&Self, &mut BlockingClient) -> Option<T>,
    ) -> Result<T> {
        let deadline = Instant::now() + START_LIMIT;
        let mut client = self.cluster.client(Duration::ZERO)?;
        loop {
            daemons.iter().try_for_each(|name| self.ensure_started(name))?;
            if self.failed.contains_key(LOGIN)
                || CONTROLLERS.iter().filter(|name| self.failed.contains_key(**name)).count() > 1
            {
                self.report_failures()?;
            }
            if let Some(result) = ready(self, &mut client) {
                return Ok(result);
            }
            if Instant::now() > deadline {
                self.report_failures()?;
                bail!("gave up waiting for {what}; see {}", self.cluster.output("*").display());
            }
            std::thread::sleep(POLL);
        }
    }

    fn ensure_started(&mut self, name: &str) -> Result<()> {
        if let Some((child, before)) = self.started.get_mut(name) {
            if let Some(status) = child.try_wait()? {
                let output = fs::read(self.cluster.output(name))?;
                let said = String::from_utf8_lossy(output.get(*before..).unwrap_or_default());
                self.failed.insert(
                    name.to_owned(),
                    format!("{name} stopped ({status}):\n{}", said.trim_end()),
                );
            }
        } else if DaemonProcess::find(&self.cluster.pid_file(name))?.is_none() {
            let before = self.cluster.output(name).metadata().map_or(0, |file| file.len() as usize);
            self.started.insert(name.to_owned(), (self.spawn(name)?, before));
        }
        Ok(())
    }

    /// Starts a daemon in a session of its own, whether or not one of that name is running.
    pub fn spawn(&self, name: &str) -> Result<Child> {
        let cluster = self.cluster;
        cluster.certify(name)?;
        let mut command = Command::new(cluster.bin().join("muster"));
        if CONTROLLERS.contains(&name) {
            command.args(["controller", "--no-system-mail", "--data"]).arg(cluster.data(name));
            command.args((!self.runs_power_programs).then_some("--no-power-programs"));
            command.env("MUSTER_HIDE", cluster.root());
        } else {
            command.arg("agent").arg("--socket").arg(cluster.socket(name));
            if name == LOGIN {
                command.arg("--no-jobs");
            } else {
                command
                    .arg("--listen=127.0.0.1:0")
                    .arg("--spool")
                    .arg(cluster.spool(name))
                    .arg("--slurm-conf")
                    .arg(cluster.slurm_conf());
            }
        }
        command
            .arg("--credentials")
            .arg(cluster.credentials(name).path())
            .arg("--pid-file")
            .arg(cluster.pid_file(name));
        let output = File::options().append(true).create(true).open(cluster.output(name))?;
        command.current_dir("/").stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        let detach = || {
            umask(USUAL_UMASK);
            Ok(nix::unistd::setsid().map(drop)?)
        };
        // SAFETY: `detach` makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(detach) };
        (self.adjust)(name, &mut command);
        Ok(command.spawn()?)
    }

    fn all_ready(&self, client: &mut BlockingClient) -> Option<()> {
        CONTROLLERS.iter().try_for_each(|name| self.controller_ready(client, name))?;
        // The leader's session with a node can outlast the agent by a moment, so the agent is asked too.
        let answers = |name: &str| {
            BlockingClient::at(self.cluster.socket(name))
                .is_ok_and(|agent| agent.with_retry_timeout(Duration::ZERO).controllers().is_ok())
        };
        let nodes = read_cluster(client)?.nodes;
        nodes
            .iter()
            .all(|node| {
                self.failed.contains_key(&node.name) || node.attending && answers(&node.name)
            })
            .then_some(())
    }

    fn controller_ready(&self, client: &mut BlockingClient, name: &str) -> Option<()> {
        let statuses = client.controllers().ok()?;
        let votes = statuses.iter().any(|status| {
            status.name == name && matches!(status.role(), Role::Leader | Role::Follower)
        });
        (votes || self.failed.contains_key(name)).then_some(())
    }

    fn report_failures(&self) -> Result<()> {
        let failures: Vec<_> = self.failed.values().map(String::as_str).collect();
        if failures.is_empty() { Ok(()) } else { bail!("{}", failures.join("\n")) }
    }
}

fn read_cluster(client: &mut BlockingClient) -> Option<Answer> {
    client.read(Subject::Cluster(ClusterQuery::default())).ok()
}

/// With this umask, other users can read the files that they need, whatever the caller's umask is.
const USUAL_UMASK: Mode = Mode::S_IWGRP.union(Mode::S_IWOTH);

fn with_usual_umask<T>(work: impl FnOnce() -> T) -> T {
    let callers = umask(USUAL_UMASK);
    let result = work();
    umask(callers);
    result
}
