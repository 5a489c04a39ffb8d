//! Slurm's commands: one module each, over one option engine and one table engine.
//!
//! A command takes its command line and environment, and gives text and an exit status. The binary
//! finds the command by name in [`COMMANDS`] and calls its `main`, which does these things in
//! order:
//!
//! 1. It parses its options (`options`), and with them the description of a job if it submits one
//!    (`job`).
//! 2. It calls the cluster through `muster_client` ([`queries`], `allocation`, `step_io`).
//! 3. It wraps the answer in the types of [`views`], and prints them ([`table`], [`accounting`],
//!    `json`, `output`).
//!
//! No command imports another command, but for `scrontab`, whose jobs take `sbatch`'s options.
//! [`rest`] serves the REST API with the commands' own
//! parsers. A command's module is public only if the dashboard or the fuzzer calls it.

// The commands.
mod sacct;
pub mod sacctmgr;
mod salloc;
mod sattach;
pub mod sbatch;
mod sbcast;
mod scancel;
mod scontrol;
mod scrontab;
mod sdiag;
pub mod seff;
mod sinfo;
mod sprio;
mod squeue;
pub mod sreport;
mod srun;
pub mod sshare;
mod sstat;

// What the commands share.
pub mod accounting;
mod allocation;
mod broadcast;
pub mod host;
mod job;
mod json;
#[cfg(test)]
mod manual;
mod options;
mod output;
pub mod queries;
pub mod reconfigure;
mod rehearsal;
pub mod rest;
mod step_io;
pub mod table;
pub mod views;
mod x11;

use std::ffi::OsString;
use std::process::ExitCode;

/// A command's entry point. It takes the whole command line, starting with the command's name.
pub type CommandMain = fn(Vec<OsString>) -> ExitCode;

pub struct SlurmCommand {
    pub name: &'static str,
    pub main: CommandMain,
    /// Describes the command's options, for its man page and its shell completions.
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
    sacct, sacctmgr, salloc, sattach, sbatch, sbcast, scancel, scontrol, scrontab, sdiag, seff,
    sinfo, sprio, squeue, sreport, srun, sshare, sstat
);

/// The names under which the binary is linked.
pub fn command_names() -> impl Iterator<Item = &'static str> {
    COMMANDS.iter().map(|command| command.name)
}
