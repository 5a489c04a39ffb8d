//! What every command does to send a job or a step, and to read the reply.

use std::env;
use std::ffi::OsString;
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bytes::Bytes;
use muster_core::limits::INVOCATION_BYTES;
use muster_core::refusal;
use muster_core::units::JobId;
use muster_proto::v1::{Invocation, Refusal, reply};

use crate::client;
use crate::console::Exit;

pub fn here() -> Result<PathBuf, Exit> {
    env::current_dir().map_err(|error| Exit::error(format_args!("getcwd failed: {error}")))
}

pub fn invocation(arguments: &[OsString], command_line: &[OsString]) -> Result<Invocation, Exit> {
    if arguments.iter().chain(command_line).map(|word| word.len()).sum::<usize>() > INVOCATION_BYTES
    {
        return Err(Exit::error(format_args!(
            "the arguments are larger than {} MiB",
            INVOCATION_BYTES >> 20
        )));
    }
    let copy = |words: &[OsString]| {
        words.iter().map(|word| Bytes::copy_from_slice(word.as_bytes())).collect()
    };
    Ok(Invocation { arguments: copy(arguments), command_line: copy(command_line) })
}

/// `failure` is the words before the reason, if there is no job.
pub fn submitted(
    reply: Result<reply::Result, client::Error>,
    failure: &str,
) -> Result<JobId, Exit> {
    match reply {
        Ok(reply::Result::Submitted(submitted)) => Ok(JobId(submitted.job)),
        Ok(reply::Result::Refused(refusal)) => Err(refused(failure, &refusal)),
        Ok(_) => Err(failed(failure, client::Error::UnexpectedReply)),
        Err(error) => Err(failed(failure, error)),
    }
}

pub fn refused(failure: &str, refusal: &Refusal) -> Exit {
    let exit = refusal.detail.lines().fold(Exit::silent(failure_status()), Exit::and_error);
    exit.and_error(format_args!("{failure}: {}", refusal::message(refusal.code())))
}

pub fn failed(failure: &str, cause: impl Display) -> Exit {
    Exit::error(format_args!("{failure}: {cause}")).with_status(failure_status())
}

pub fn failure_status() -> u8 {
    chosen_status("SLURM_EXIT_ERROR")
}

/// A variable that lets a script tell the command's own failure from that of what it ran.
pub fn chosen_status(variable: &str) -> u8 {
    let chosen = env::var(variable).ok().and_then(|text| text.parse().ok());
    chosen.filter(|&status| status != 0).unwrap_or(1)
}
