//! The agent's handle on its fork server, which is started for the first unit and again if it dies.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};

use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socketpair};

use crate::supervisor::SUPERVISOR_NAME;
use crate::supervisor::protocol::fork_request::{ForkRequest, NAME_BYTES, await_answer};

#[derive(Default)]
pub struct ForkServer(Mutex<Option<(Child, OwnedFd)>>);

impl ForkServer {
    /// Has a supervisor started. This blocks.
    pub fn fork(&self, request: &ForkRequest) -> io::Result<()> {
        let mut running = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((process, socket)) = &mut *running {
            match request.send(socket.as_fd()).and_then(|()| await_answer(socket.as_fd())) {
                Err(Errno::EPIPE | Errno::ECONNRESET) => drop(process.wait()),
                forked => return Ok(forked?),
            }
        }
        let (_, socket) = running.insert(start(request.folder.spool())?);
        request.send(socket.as_fd())?;
        Ok(await_answer(socket.as_fd())?)
    }
}

fn start(spool: &Path) -> io::Result<(Child, OwnedFd)> {
    let (ours, theirs) =
        socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
    // The slashes leave room for each supervisor to show its own folder in its command line.
    let mut padded = spool.as_os_str().to_owned();
    padded.push("/".repeat(NAME_BYTES));
    let process =
        supervisor_command(padded.as_ref()).stdin(theirs).stdout(Stdio::null()).spawn()?;
    Ok((process, ours))
}

pub fn supervisor_command(path: &Path) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(OsStr::from_bytes(SUPERVISOR_NAME.to_bytes())).arg("supervise").arg(path);
    command
}
