//! Slurm's commands: one module each, over one option engine and one table engine.

pub mod allocation;
pub mod attach;
pub mod job;
pub mod json;
pub mod options;
pub mod reconfigure;
pub mod refusals;
pub mod sacct;
pub mod sacctmgr;
pub mod salloc;
pub mod sattach;
pub mod sbatch;
pub mod scancel;
pub mod scontrol;
pub mod sdiag;
pub mod seff;
pub mod signals;
pub mod sinfo;
pub mod sprio;
pub mod squeue;
pub mod sreport;
pub mod srun;
pub mod sshare;
pub mod sstat;
pub mod table;
pub mod users;
pub mod views;
pub mod wait;

use std::ffi::OsString;
use std::process::ExitCode;

/// Takes the whole command line, the command's own name first.
pub type Main = fn(Vec<OsString>) -> ExitCode;

pub struct SlurmCommand {
    pub name: &'static str,
    pub main: Main,
    /// For its man page and its completions.
    pub interface: fn() -> clap::Command,
}

macro_rules! commands {
    ($($name:ident),+) => {
        &[$(SlurmCommand {
            name: stringify!($name),
            main: $name::main,
            interface: || $name::command().interface(),
        }),+]
    };
}

/// The Slurm commands that the binary answers to.
pub const COMMANDS: &[SlurmCommand] = commands!(
    sacct, sacctmgr, salloc, sattach, sbatch, scancel, scontrol, sdiag, seff, sinfo, sprio, squeue,
    sreport, srun, sshare, sstat
);

/// The names under which the binary is linked.
pub fn command_names() -> impl Iterator<Item = &'static str> {
    COMMANDS.iter().map(|command| command.name)
}
