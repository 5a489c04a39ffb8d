//! The process that forks an agent's supervisors, and ends with that agent.
//!
//! A fork of this small process with one thread costs a fraction of an `exec` of the binary.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{ForkResult, fork};

use super::protocol::fork_request::{ForkRequest, answer};
use super::sys;

/// Serves the requests on standard input. It returns a request in each child, and `None` in the
/// server once the agent has gone.
pub fn serve(spool: &Path) -> io::Result<Option<ForkRequest>> {
    // The kernel then reaps the supervisors.
    // SAFETY: no handler is installed.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigIgn) }?;
    let argument = sys::LastArgument::find();
    let spool = spool.components().as_path();
    argument.set(spool.as_os_str().as_bytes());
    let socket = io::stdin();
    while let Ok(request) = ForkRequest::receive(socket.as_fd(), spool) {
        // SAFETY: the process has one thread.
        match unsafe { fork() } {
            Ok(ForkResult::Child) => {
                // SAFETY: no handler is installed.
                unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
                argument.set(request.folder.0.as_os_str().as_bytes());
                return Ok(Some(request));
            }
            forked => {
                drop(request);
                answer(socket.as_fd(), forked.map(drop));
            }
        }
    }
    Ok(None)
}
