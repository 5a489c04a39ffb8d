//! `muster` itself: the daemons, and the commands that run a cluster.

mod adopt;
mod at;
mod backup;
pub(crate) mod config;
mod confine;
mod daemons;
mod doctor;
mod home;
mod init;
mod join;
mod manuals;
mod readers;
mod repair;
mod restore;
mod status;
mod token;
mod up;
mod upgrade;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::{Args, Parser};
use muster_client::Client;
use muster_proto::v1::command::Action;
use muster_proto::v1::reply;

use crate::local::Site;

#[derive(Parser)]
#[command(name = "muster", version, about, after_help = slurm_commands())]
enum Command {
    /// Start a cluster on this machine, or restart the parts of it that have died
    Up(up::Up),
    /// End a local cluster and its running jobs, and keep its data
    Down(Folder),
    /// Found a cluster, with this host as its first controller
    Init(init::Init),
    /// Print a token with which hosts can join
    Token(token::Token),
    /// Make this host a part of a cluster
    Join(join::Join),
    /// Remove hosts from the cluster, controllers too, and refuse their certificates
    #[command(visible_alias = "remove")]
    Revoke(token::Revoke),
    /// Check or apply a slurm.conf
    #[command(subcommand)]
    Config(config::Config),
    /// Add Slurm's past jobs to the history
    Import(crate::import::Import),
    /// Look the cluster over, and say what to do about each fault
    Doctor(Folder),
    /// Show each controller's role, term and lag
    Status(Folder),
    /// Print the name of the controller that leads
    Leader(Folder),
    #[command(flatten)]
    Audit(readers::Command),
    /// Have a controller with a damaged or lost log rejoin and copy its peers'
    Repair(repair::Repair),
    /// For a controller: run a site's program without the controller's rights
    #[command(hide = true)]
    Confine(confine::Confine),
    /// Copy this controller's log to a folder while it runs, and verify the copy
    Backup(backup::Backup),
    /// Make this host the only controller of the cluster that a backup holds
    Restore(restore::Restore),
    /// After the loss of most controllers, make this stopped one the only controller
    Rebuild(restore::Rebuild),
    /// Finish an upgrade: let the log use the newest format, once every controller knows it
    Upgrade,
    /// Write the man pages and shell completions
    Manuals(manuals::Manuals),
    /// For the PAM module: admit a login only where its user has a job, and move it into that job
    Adopt(adopt::Adopt),
    /// Run a controller
    Controller(daemons::Controller),
    /// Run the agent of a compute or login host
    Agent(daemons::Agent),
    /// For muster-jobs.service: do nothing until terminated, so that the jobs' cgroup is never empty
    KeepCgroup,
}

#[derive(Args)]
struct Folder {
    /// The local cluster's folder [default: muster-UID among the temporary files]
    #[arg(long, value_name = "FOLDER", env = "MUSTER_DIR")]
    dir: Option<PathBuf>,
}

impl Folder {
    fn site(&self) -> Result<Site> {
        Site::at(self.dir.as_deref())
    }
}

fn slurm_commands() -> String {
    format!(
        "Slurm's commands, also as `muster NAME`: {}",
        muster_commands::command_names().collect::<Vec<_>>().join(", ")
    )
}

/// A refusal is an error.
pub(crate) fn execute(client: &mut Client, action: Action) -> Result<reply::Result> {
    match client.execute(action)? {
        reply::Result::Refused(refusal) => bail!(muster_commands::refusals::words(&refusal)),
        result => Ok(result),
    }
}

pub(crate) fn print(text: impl AsRef<str>) -> Result<()> {
    Ok(std::io::stdout().write_all(text.as_ref().as_bytes())?)
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    // Every job starts this way, so it comes before anything that takes time.
    if let [_, verb, folder] = &args[..]
        && verb == "supervise"
    {
        return muster_agent::supervise(folder.as_ref());
    }
    if let [_, verb, job] = &args[..]
        && verb == muster_client::keeper::VERB
        && let Ok(job) = job.to_string_lossy().parse()
    {
        return muster_client::keeper::main(muster_slurm::units::JobId(job));
    }
    let result = match Command::parse_from(args) {
        Command::Up(up) => up.run(),
        Command::Down(folder) => folder.site().and_then(|site| site.down()),
        Command::Init(init) => init.run(),
        Command::Token(token) => token.run(),
        Command::Join(join) => join.run(),
        Command::Revoke(revoke) => revoke.run(),
        Command::Config(config) => config.run(),
        Command::Import(import) => import.run(),
        Command::Doctor(folder) => doctor::run(&folder),
        Command::Status(folder) => status::status(&folder),
        Command::Leader(folder) => status::leader(&folder),
        Command::Audit(command) => return command.run(),
        Command::Confine(confine) => return confine.run(),
        Command::Repair(repair) => repair.run(),
        Command::Backup(backup) => backup.run(),
        Command::Restore(restore) => restore.run(),
        Command::Rebuild(rebuild) => rebuild.run(),
        Command::Upgrade => upgrade::run(),
        Command::Manuals(manuals) => manuals.run(),
        Command::Adopt(adopt) => adopt.run(),
        Command::Controller(controller) => controller.run(),
        Command::Agent(agent) => agent.run(),
        Command::KeepCgroup => loop {
            std::thread::park();
        },
    };
    if let Err(error) = &result {
        eprintln!("muster: error: {error:#}");
    }
    ExitCode::from(u8::from(result.is_err()))
}
