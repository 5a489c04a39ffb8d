//! `muster` itself: the daemons, and the commands that run a cluster.

mod adopt;
mod daemons;
mod repair;
mod status;
mod up;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser};

use crate::audit;
use crate::local::Site;

#[derive(Parser)]
#[command(name = "muster", version, about, after_help = slurm_commands())]
enum Command {
    /// Start a cluster on this machine, or restart the parts of it that have died
    Up(up::Up),
    /// End a local cluster and its running jobs, and keep its data
    Down(Folder),
    /// Show each controller's role, term and lag
    Status(Folder),
    /// Print the name of the controller that leads
    Leader(Folder),
    #[command(flatten)]
    Audit(audit::Command),
    /// Have a controller with a damaged or lost log rejoin and copy its peers'
    Repair(repair::Repair),
    /// For pam_exec: admit a login only where its user has a job, and move it into that job
    Adopt(adopt::Adopt),
    /// Run a controller
    Controller(daemons::Controller),
    /// Run the agent of a compute or login host
    Agent(daemons::Agent),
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
        crate::command_names().collect::<Vec<_>>().join(", ")
    )
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    // Every job starts this way, so it comes before anything that takes time.
    if let [_, verb, folder] = &args[..]
        && verb == "supervise"
    {
        return muster_agent::supervise(folder.as_ref());
    }
    let result = match Command::parse_from(args) {
        Command::Up(up) => up.run(),
        Command::Down(folder) => folder.site().and_then(|site| site.down()),
        Command::Status(folder) => status::status(&folder),
        Command::Leader(folder) => status::leader(&folder),
        Command::Audit(command) => return command.run(),
        Command::Repair(repair) => repair.run(),
        Command::Adopt(adopt) => adopt.run(),
        Command::Controller(controller) => controller.run(),
        Command::Agent(agent) => agent.run(),
    };
    if let Err(error) = &result {
        eprintln!("muster: error: {error:#}");
    }
    ExitCode::from(u8::from(result.is_err()))
}
