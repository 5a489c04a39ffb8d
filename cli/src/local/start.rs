//! Starts whatever of a local cluster is not running, and waits until it is all ready.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use muster_client::Client;
use muster_proto::Address;
use muster_proto::v1::command::Action;
use muster_proto::v1::controller_status::Role;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, ClusterQuery, Config};
use rustix::fs::Mode;

use super::found::free_loopback_addresses;
use super::{CONTROLLERS, LOGIN, Process, Site, built_in_config};
use crate::admin::execute;

/// Long enough to replay or copy a long log.
const START_LIMIT: Duration = Duration::from_mins(2);
const POLL: Duration = Duration::from_millis(10);

/// Starts a local cluster's daemons.
pub struct Launcher<'a> {
    site: &'a Site,
    /// Has the last word on each daemon's command, given the daemon's name.
    adjust: &'a dyn Fn(&str, &mut Command),
    /// The daemons started here, each with how much output it had before.
    started: BTreeMap<String, (Child, usize)>,
    /// Why each daemon that would not start did not.
    failed: BTreeMap<String, String>,
}

impl<'a> Launcher<'a> {
    pub fn new(site: &'a Site) -> Self {
        Self { site, adjust: &|_, _| {}, started: BTreeMap::new(), failed: BTreeMap::new() }
    }

    pub fn adjusting(self, adjust: &'a dyn Fn(&str, &mut Command)) -> Self {
        Self { adjust, ..self }
    }

    /// Founds the cluster if there is none, on `addresses` or else on loopback, and installs `program`.
    pub fn prepare(&self, program: &Path, addresses: Option<Vec<Address>>) -> Result<()> {
        with_usual_umask(|| {
            self.site.claim()?;
            let _lock = self.site.lock()?;
            match addresses {
                Some(addresses) if self.site.exists() => {
                    ensure!(
                        addresses == self.site.addresses()?,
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
                    self.site.found(&addresses)?;
                }
                None if self.site.exists() => {}
                None => self.site.found(&free_loopback_addresses()?)?,
            }
            self.site.install(program)
        })
    }

    /// Brings everything up. Without `config` the cluster keeps its own, or a new one gets the built-in one.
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

    /// `configure` is given the committed configuration, and returns the one that is then in force. If it
    /// fails, the cluster is brought up with the committed one before the error is returned.
    pub fn up_with(
        mut self,
        configure: impl FnOnce(&mut Client, &Config) -> Result<Config>,
    ) -> Result<Config> {
        let _lock = self.site.lock()?;
        let mut daemons: Vec<_> =
            CONTROLLERS.into_iter().chain([LOGIN]).map(str::to_owned).collect();
        let current = self.until(&daemons, "a leader", |_, client| describe(client)?.config)?;
        let configured = configure(&mut self.site.client(START_LIMIT)?, &current);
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
        let _lock = self.site.lock()?;
        self.until(&[controller.to_owned()], controller, |launcher, client| {
            launcher.controller_ready(client, controller)
        })?;
        self.report_failures()
    }

    /// Keeps the daemons started until `ready` is some. One that is dying still holds its pid file, so a
    /// single look is not enough.
    fn until<T>(
        &mut self,
        daemons: &[String],
        what: &str,
        ready: impl Fn(&Self, &mut Client) -> Option<T>,
    ) -> Result<T> {
        let (deadline, mut client) =
            (Instant::now() + START_LIMIT, self.site.client(Duration::ZERO)?);
        loop {
            daemons.iter().try_for_each(|name| self.tend(name))?;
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
                bail!("gave up waiting for {what}; see {}", self.site.output("*").display());
            }
            std::thread::sleep(POLL);
        }
    }

    fn tend(&mut self, name: &str) -> Result<()> {
        if let Some((child, before)) = self.started.get_mut(name) {
            if let Some(status) = child.try_wait()? {
                let output = fs::read(self.site.output(name))?;
                let said = String::from_utf8_lossy(output.get(*before..).unwrap_or_default());
                self.failed.insert(
                    name.to_owned(),
                    format!("{name} stopped ({status}):\n{}", said.trim_end()),
                );
            }
        } else if Process::find(&self.site.pid_file(name))?.is_none() {
            let before = self.site.output(name).metadata().map_or(0, |file| file.len() as usize);
            self.started.insert(name.to_owned(), (self.spawn(name)?, before));
        }
        Ok(())
    }

    /// Starts a daemon in a session of its own, whether or not one of that name is running.
    pub fn spawn(&self, name: &str) -> Result<Child> {
        let site = self.site;
        site.certify(name)?;
        let mut command = Command::new(site.bin().join("muster"));
        if CONTROLLERS.contains(&name) {
            command.args(["controller", "--no-system-mail", "--data"]).arg(site.data(name));
            command.env("MUSTER_HIDE", site.root());
        } else {
            command.arg("agent").arg("--socket").arg(site.socket(name));
            if name == LOGIN {
                command.arg("--no-jobs");
            } else {
                command
                    .arg("--listen=127.0.0.1:0")
                    .arg("--spool")
                    .arg(site.spool(name))
                    .arg("--slurm-conf")
                    .arg(site.slurm_conf());
            }
        }
        command
            .arg("--credentials")
            .arg(site.credentials(name).path())
            .arg("--pid-file")
            .arg(site.pid_file(name));
        let output = File::options().append(true).create(true).open(site.output(name))?;
        command.current_dir("/").stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        let detach = || {
            rustix::process::umask(USUAL_UMASK);
            Ok(rustix::process::setsid().map(drop)?)
        };
        // SAFETY: `detach` makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(detach) };
        (self.adjust)(name, &mut command);
        Ok(command.spawn()?)
    }

    fn all_ready(&self, client: &mut Client) -> Option<()> {
        CONTROLLERS.iter().try_for_each(|name| self.controller_ready(client, name))?;
        // A session can outlast its agent by a moment, so the agent itself is asked too.
        let answers = |name: &str| {
            Client::at(self.site.socket(name))
                .is_ok_and(|agent| agent.with_patience(Duration::ZERO).controllers().is_ok())
        };
        let nodes = describe(client)?.nodes;
        nodes
            .iter()
            .all(|node| {
                self.failed.contains_key(&node.name) || node.attending && answers(&node.name)
            })
            .then_some(())
    }

    fn controller_ready(&self, client: &mut Client, name: &str) -> Option<()> {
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

fn describe(client: &mut Client) -> Option<Answer> {
    client.read(Subject::Cluster(ClusterQuery::default())).ok()
}

/// What other users must reach is readable, whatever the caller's umask.
const USUAL_UMASK: Mode = Mode::WGRP.union(Mode::WOTH);

fn with_usual_umask<T>(work: impl FnOnce() -> T) -> T {
    let callers = rustix::process::umask(USUAL_UMASK);
    let result = work();
    rustix::process::umask(callers);
    result
}
