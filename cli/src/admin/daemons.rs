//! `muster controller` and `muster agent`. They run in the foreground and write to standard error.

use std::fs::File;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use muster_controller::Address;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::client::DEFAULT_SOCKET;

#[derive(Args)]
struct Host {
    /// The folder with this host's key and certificate, which gives its name
    #[arg(long, value_name = "FOLDER")]
    credentials: PathBuf,
    /// Each controller, in the same order everywhere. It listens on PORT and the one after
    #[arg(long = "controller", value_name = "NAME=HOST:PORT", required = true)]
    controllers: Vec<Address>,
    /// A file to lock and write this process's id to
    #[arg(long, value_name = "FILE")]
    pid_file: Option<PathBuf>,
    /// What to log: a level, or a list such as `muster=debug,openraft=info`
    #[arg(long, value_name = "FILTER", env = "MUSTER_LOG")]
    log: Option<Targets>,
}

impl Host {
    fn begin(&self) -> Result<Option<File>> {
        let filter =
            self.log.clone().unwrap_or_else(|| Targets::new().with_target("muster", Level::INFO));
        // A full disk must not make a daemon panic over its own output.
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_target(false)
            .log_internal_errors(false);
        tracing_subscriber::registry().with(lines).with(filter).init();
        self.pid_file.as_deref().map(crate::local::hold).transpose()
    }
}

#[derive(Args)]
pub struct Controller {
    /// The folder with the log
    #[arg(long, value_name = "FOLDER")]
    data: PathBuf,
    /// Send mail only through a configured MailProg, and never through this host's /bin/mail
    #[arg(long)]
    no_system_mail: bool,
    #[command(flatten)]
    host: Host,
}

impl Controller {
    pub fn run(self) -> Result<()> {
        let _pid_file = self.host.begin()?;
        let Host { credentials, controllers, .. } = self.host;
        let options = muster_controller::Options { data: self.data, credentials, controllers };
        muster_controller::run(&options, !self.no_system_mail)
    }
}

#[derive(Args)]
pub struct Agent {
    /// Where commands on this host reach the agent
    #[arg(long, value_name = "FILE", default_value = DEFAULT_SOCKET)]
    socket: PathBuf,
    /// The folder for running jobs. Without it, this is a login host and runs none
    #[arg(long, value_name = "FOLDER")]
    spool: Option<PathBuf>,
    /// Where other agents reach this node's steps. They are given the node's name for 0.0.0.0 or [::].
    /// Port 0 is a free one, which is kept across restarts
    #[arg(
        long,
        value_name = "HOST:PORT",
        default_value = "0.0.0.0:6818",
        overrides_with = "listen"
    )]
    listen: String,
    /// What jobs get as SLURM_CONF
    #[arg(long, value_name = "FILE")]
    slurm_conf: Option<PathBuf>,
    #[command(flatten)]
    host: Host,
}

impl Agent {
    pub fn run(self) -> Result<()> {
        let _pid_file = self.host.begin()?;
        muster_agent::run(muster_agent::Options {
            controllers: self
                .host
                .controllers
                .iter()
                .map(|address| (address.name.clone(), address.for_agents()))
                .collect(),
            credentials: self.host.credentials,
            socket: self.socket,
            spool: self.spool,
            listen: self.listen,
            slurm_conf: self.slurm_conf,
        })
    }
}
