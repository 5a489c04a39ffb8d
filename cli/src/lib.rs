//! A batch scheduler that answers to Slurm's commands and survives the loss of a controller.

pub mod admin;
mod allocation;
mod attach;
mod audit;
pub mod client;
pub mod console;
pub mod job;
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

use std::ffi::OsString;
use std::process::ExitCode;

/// Takes the whole command line, the command's own name first.
pub type Main = fn(Vec<OsString>) -> ExitCode;

/// The Slurm commands that the binary answers to.
pub const COMMANDS: &[(&str, Main)] = &[
    ("sacct", sacct::main),
    ("sacctmgr", sacctmgr::main),
    ("salloc", salloc::main),
    ("sattach", sattach::main),
    ("sbatch", sbatch::main),
    ("scancel", scancel::main),
    ("scontrol", scontrol::main),
    ("sdiag", sdiag::main),
    ("seff", seff::main),
    ("sinfo", sinfo::main),
    ("sprio", sprio::main),
    ("squeue", squeue::main),
    ("sreport", sreport::main),
    ("srun", srun::main),
    ("sshare", sshare::main),
    ("sstat", sstat::main),
];

/// The names under which the binary is linked.
pub fn command_names() -> impl Iterator<Item = &'static str> {
    COMMANDS.iter().map(|&(name, _)| name)
}
