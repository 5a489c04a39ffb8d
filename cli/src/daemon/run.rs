//! `muster controller` and `muster agent`. They run in the foreground and write to standard error.

use std::fs::File;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use muster_client::DEFAULT_SOCKET;
use muster_proto::tls::TlsFolder;
use sd_notify::NotifyState;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::host::{ControllerFolders, StateFolder};

#[derive(Clone, Copy, ValueEnum)]
enum DaemonLogFormat {
    Text,
    /// An object on each line
    Json,
}

#[derive(Args)]
struct DaemonArgs {
    /// A file to lock and write this process's id to
    #[arg(long, value_name = "FILE")]
    pid_file: Option<PathBuf>,
    /// What to log: a level, or a list such as `muster=debug,openraft=info`
    #[arg(long, value_name = "FILTER", env = "MUSTER_LOG")]
    log: Option<Targets>,
    /// How to write the log
    #[arg(long, value_name = "FORMAT", env = "MUSTER_LOG_FORMAT", default_value = "text")]
    log_format: DaemonLogFormat,
}

impl DaemonArgs {
    /// Sets up logging and locks the pid file. The caller must keep the returned file open.
    fn set_up(&self, credentials: &TlsFolder) -> Result<Option<File>> {
        ensure!(
            credentials.has_certificate(),
            "{} has no certificate; run `muster init` or `muster join` first",
            credentials.path().display()
        );
        let filter =
            self.log.clone().unwrap_or_else(|| Targets::new().with_target("muster", Level::INFO));
        // A full disk must not make a daemon panic over its own output.
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_target(false)
            .log_internal_errors(false);
        let lines = match self.log_format {
            DaemonLogFormat::Text => lines.boxed(),
            DaemonLogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        tracing_subscriber::registry().with(lines).with(filter).init();
        self.pid_file.as_deref().map(crate::local::hold_pid_file).transpose()
    }
}

/// If systemd started this process, tells systemd that it is ready and then feeds the watchdog.
async fn notify_systemd() {
    let _ = sd_notify::notify(false, &[NotifyState::Ready]);
    let mut limit_us = 0;
    while sd_notify::watchdog_enabled(false, &mut limit_us) {
        tokio::time::sleep(Duration::from_micros(limit_us / 4)).await;
        let _ = sd_notify::notify(false, &[NotifyState::Watchdog]);
    }
}

#[derive(Args)]
pub struct ControllerArgs {
    #[command(flatten)]
    folders: ControllerFolders,
    /// Where /metrics and /health are served [default: loopback, two ports above the controller's own]
    #[arg(long, value_name = "IP:PORT", env = "MUSTER_METRICS")]
    metrics: Option<SocketAddr>,
    /// Send mail only through a configured MailProg, and never through this host's /bin/mail
    #[arg(long)]
    no_system_mail: bool,
    /// Never power a node down or up, or reboot one, whatever the configuration says
    #[arg(long)]
    no_power_programs: bool,
    /// Another folder to hide from MailProg, SubmitFilter and HeadProgram if the controller is not root,
    /// such as that of an agent's --socket
    #[arg(long, value_name = "FOLDER", env = "MUSTER_HIDE")]
    hide: Vec<PathBuf>,
    /// Keep jobs that no leader can get past from the scheduler, so that they can be cancelled
    #[arg(long, value_name = "JOBS", env = "MUSTER_SET_ASIDE", value_delimiter = ',')]
    set_aside: Vec<u64>,
    #[command(flatten)]
    process: DaemonArgs,
}

impl ControllerArgs {
    pub fn run(self) -> Result<()> {
        let mut hidden = self.hide;
        hidden.push(self.folders.home.state.clone());
        hidden.extend(std::path::Path::new(DEFAULT_SOCKET).parent().map(PathBuf::from));
        let options = muster_controller::ControllerOptions {
            data: self.folders.data(),
            credentials: self.folders.credentials(),
            metrics: self.metrics,
            system_mail: !self.no_system_mail,
            switches_power: !self.no_power_programs,
            hidden,
            look_up: muster_os::nss::look_up_user,
            set_aside: self.set_aside.into_iter().map(muster_slurm::units::JobId).collect(),
        };
        let _pid_file = self.process.set_up(&options.credentials)?;
        muster_controller::run(&options, notify_systemd())
    }
}

#[derive(Args)]
pub struct AgentArgs {
    #[command(flatten)]
    home: StateFolder,
    /// The folder with the certificate [default: credentials/agent, under --state]
    #[arg(long, value_name = "FOLDER")]
    credentials: Option<PathBuf>,
    /// Where commands on this host reach the agent
    #[arg(long, value_name = "FILE", default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
    /// The folder for running jobs [default: spool, under --state]
    #[arg(long, value_name = "FOLDER")]
    spool: Option<PathBuf>,
    /// Only pass commands on: open no port, and run no job even if this host is made a node
    #[arg(long, env = "MUSTER_NO_JOBS")]
    no_jobs: bool,
    /// Where other agents reach this node's steps. They are given the node's name for 0.0.0.0 or [::].
    /// Port 0 is a free one, which is kept across restarts
    #[arg(
        long,
        value_name = "HOST:PORT",
        env = "MUSTER_LISTEN",
        default_value = "0.0.0.0:6830",
        overrides_with = "listen"
    )]
    listen: String,
    /// The cgroup that jobs go under on cgroup v2, in place of the agent's own
    #[arg(long, value_name = "PATH")]
    cgroup: Option<String>,
    /// For a machine that is going down: take no job, end those that run so that they are requeued, and exit
    #[arg(long)]
    stop_jobs: bool,
    /// What jobs get as SLURM_CONF
    #[arg(long, value_name = "FILE")]
    slurm_conf: Option<PathBuf>,
    #[command(flatten)]
    process: DaemonArgs,
}

impl AgentArgs {
    pub fn run(self) -> Result<()> {
        let options = muster_agent::AgentOptions {
            credentials: self.credentials.map_or_else(|| self.home.of_agent(), TlsFolder::at),
            socket: self.socket,
            spool: (!self.no_jobs).then(|| self.spool.unwrap_or_else(|| self.home.spool())),
            listen: self.listen,
            slurm_conf: self.slurm_conf,
            cgroup: self.cgroup,
            stops_jobs: self.stop_jobs,
            commands: muster_commands::command_names().chain(["muster"]).collect(),
        };
        let _pid_file = self.process.set_up(&options.credentials)?;
        muster_agent::run(options, notify_systemd())
    }
}
