//! Writes error lines: for a job in slurmstepd's format, and for the supervisor itself to the
//! agent's standard error.

use std::io;
use std::io::Write;

use crate::spool::UnitFolder;

const PREFIX: &str = "slurmstepd: error: ";

pub fn line(text: &str) -> String {
    format!("{PREFIX}{text}\n")
}

/// Writes a line to standard error. Call it in the job's own process.
pub fn print_error(text: &str) {
    let _ = io::stderr().write_all(line(text).as_bytes());
}

pub fn log(folder: &UnitFolder, error: &io::Error) {
    let _ = writeln!(io::stderr(), "muster supervise: {}: {error}", folder.0.display());
}
