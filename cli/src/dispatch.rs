//! The command line of `muster` itself: lists its subcommands, and calls the one that is named.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::config::ConfigCommand;
use crate::daemon::adopt::AdoptArgs;
use crate::daemon::confine::ConfineArgs;
use crate::daemon::run::{AgentArgs, ControllerArgs};
use crate::health::{doctor, status};
use crate::import::ImportArgs;
use crate::local::{LocalClusterArgs, UpArgs};
use crate::log::AuditCommand;
use crate::manuals::ManualsArgs;
use crate::membership::init::InitArgs;
use crate::membership::join::JoinArgs;
use crate::membership::listing::HostsArgs;
use crate::membership::token::{RevokeArgs, TokenArgs};
use crate::recovery::backup::BackupArgs;
use crate::recovery::repair::RepairArgs;
use crate::recovery::restore::{RebuildArgs, RestoreArgs};
use crate::shadow::ShadowArgs;
use crate::upgrade;

#[derive(Parser)]
#[command(name = "muster", version, about, after_help = slurm_commands())]
enum MusterCommand {
    /// Start a cluster on this machine, or restart the parts of it that have died
    Up(UpArgs),
    /// End a local cluster and its running jobs, and keep its data
    Down(LocalClusterArgs),
    /// Found a cluster, with this host as its first controller
    Init(InitArgs),
    /// Print a token with which hosts can join
    Token(TokenArgs),
    /// Make this host a part of a cluster
    Join(JoinArgs),
    /// List the hosts, with each one's role, release and certificate
    Hosts(HostsArgs),
    /// Remove hosts from the cluster, controllers too, and refuse their certificates
    #[command(visible_alias = "remove")]
    Revoke(RevokeArgs),
    /// Check, apply or export a slurm.conf
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Add Slurm's past jobs to the history
    Import(ImportArgs),
    /// Follow a live Slurm with read-only commands, and keep a log of it to try Muster on
    Shadow(ShadowArgs),
    /// Look the cluster over, and say what to do about each fault
    Doctor(LocalClusterArgs),
    /// Show each controller's role, term and lag
    Status(LocalClusterArgs),
    /// Print the name of the controller that leads
    Leader(LocalClusterArgs),
    #[command(flatten)]
    Audit(AuditCommand),
    /// Have a controller with a damaged or lost log rejoin and copy its peers'
    Repair(RepairArgs),
    /// For a controller: run a site's program without the controller's rights
    #[command(hide = true)]
    Confine(ConfineArgs),
    /// For a controller: run job_submit.lua for each request on standard input
    #[command(hide = true)]
    LuaFilter,
    /// Copy this controller's log to a folder while it runs, and verify the copy
    Backup(BackupArgs),
    /// Make this host the only controller of the cluster that a backup holds
    Restore(RestoreArgs),
    /// After the loss of most controllers, make this stopped one the only controller
    Rebuild(RebuildArgs),
    /// Finish an upgrade: let the log use the newest format, once every controller knows it
    Upgrade,
    /// Write the man pages and shell completions
    Manuals(ManualsArgs),
    /// For the PAM module: admit a login only where its user has a job, and move it into that job
    Adopt(AdoptArgs),
    /// Run a controller
    Controller(ControllerArgs),
    /// Run the agent of a compute or login host
    Agent(AgentArgs),
    /// For muster-jobs.service: do nothing until terminated, so that the jobs' cgroup is never empty
    KeepCgroup,
}

fn slurm_commands() -> String {
    format!(
        "Slurm's commands, also as `muster NAME`: {}",
        muster_commands::command_names().collect::<Vec<_>>().join(", ")
    )
}

/// Runs `muster` with these arguments, of which the first is the program's name.
pub fn main(args: Vec<OsString>) -> ExitCode {
    // Every supervisor is forked from `muster supervise`, so that is dispatched before anything that
    // takes memory.
    if let [_, verb, folder] = &args[..]
        && verb == "supervise"
    {
        return muster_agent::supervise(folder.as_ref());
    }
    if let [_, verb, job] = &args[..]
        && verb == muster_client::keep_alive::VERB
        && let Ok(job) = job.to_string_lossy().parse()
    {
        return muster_client::keep_alive::main(muster_slurm::units::JobId(job));
    }
    let result = match MusterCommand::parse_from(args) {
        MusterCommand::Up(up) => up.run(),
        MusterCommand::Down(folder) => folder.cluster().and_then(|cluster| cluster.down()),
        MusterCommand::Init(init) => init.run(),
        MusterCommand::Token(token) => token.run(),
        MusterCommand::Join(join) => join.run(),
        MusterCommand::Hosts(hosts) => hosts.run(),
        MusterCommand::Revoke(revoke) => revoke.run(),
        MusterCommand::Config(config) => config.run(),
        MusterCommand::Import(import) => import.run(),
        MusterCommand::Shadow(shadow) => shadow.run(),
        MusterCommand::Doctor(folder) => doctor::run(&folder),
        MusterCommand::Status(folder) => status::status(&folder),
        MusterCommand::Leader(folder) => status::leader(&folder),
        MusterCommand::Audit(command) => return command.run(main),
        MusterCommand::Confine(confine) => return confine.run(),
        MusterCommand::LuaFilter => muster_lua::serve().map_err(Into::into),
        MusterCommand::Repair(repair) => repair.run(),
        MusterCommand::Backup(backup) => backup.run(),
        MusterCommand::Restore(restore) => restore.run(),
        MusterCommand::Rebuild(rebuild) => rebuild.run(),
        MusterCommand::Upgrade => upgrade::run(),
        MusterCommand::Manuals(manuals) => manuals.run(MusterCommand::command()),
        MusterCommand::Adopt(adopt) => adopt.run(),
        MusterCommand::Controller(controller) => controller.run(),
        MusterCommand::Agent(agent) => agent.run(),
        MusterCommand::KeepCgroup => {
            let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Ready]);
            loop {
                std::thread::park();
            }
        }
    };
    if let Err(error) = &result {
        eprintln!("muster: error: {error:#}");
    }
    ExitCode::from(u8::from(result.is_err()))
}
