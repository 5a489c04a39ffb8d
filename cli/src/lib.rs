//! A batch scheduler that answers to Slurm's commands and survives the loss of a controller.

pub mod admin;
mod allocation;
mod attach;
mod audit;
pub mod client;
pub mod console;
pub mod import;
pub mod job;
mod json;
mod keeper;
pub mod local;
pub mod options;
pub mod sacct;
pub mod sacctmgr;
pub mod salloc;
pub mod sattach;
pub mod sbatch;
pub mod scancel;
pub mod scontrol;
pub mod sdiag;
pub mod seff;
mod signals;
pub mod sinfo;
pub mod sprio;
pub mod squeue;
pub mod sreport;
pub mod srun;
pub mod sshare;
pub mod sstat;
mod table;
pub mod users;
mod views;
mod web;

use std::ffi::OsString;
use std::process::ExitCode;

/// Takes the whole command line, the command's own name first.
pub type Main = fn(Vec<OsString>) -> ExitCode;

pub struct SlurmCommand {
    pub name: &'static str,
    pub main: Main,
    /// For its man page and its completions.
    interface: fn() -> clap::Command,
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
