//! The site's programs that run before and after a job or a task.

pub mod node;
pub mod task;

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};

use nix::sys::signal::SigSet;

use super::environment::Variables;
use super::fault::describe;

/// Prepares a program to run with only these variables, no input, and no signal blocked.
pub fn command(program: &Path, variables: &Variables) -> Command {
    let mut command = Command::new(program);
    let entries =
        variables.iter().map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value)));
    command.env_clear().envs(entries).stdin(Stdio::null());
    // SAFETY: setting the signal mask is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
    command
}

pub fn check(name: &str, program: &Path, status: io::Result<ExitStatus>) -> Result<(), String> {
    let program = program.display();
    match status {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("{name} {program} failed with {status}")),
        Err(error) => Err(format!("{name} {program} cannot be run: {}", describe(&error))),
    }
}
