//! Pid files that cannot go stale. A daemon holds a record lock on its file, and the kernel says who
//! holds it; the number in the file is for people.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{
    FlockType, Pid, PidfdFlags, Signal, fcntl_getlk, pidfd_open, pidfd_send_signal,
};

/// Makes this process the one that `path` names, for as long as the file stays open.
pub fn hold(path: &Path) -> Result<File> {
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
        .with_context(|| path.display().to_string())?;
    fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive)
        .with_context(|| format!("another process holds {}", path.display()))?;
    file.set_len(0)?;
    writeln!(file, "{}", std::process::id())?;
    Ok(file)
}

/// A daemon, held by a pidfd so that no other process can be mistaken for it.
pub struct Process(OwnedFd);

impl Process {
    /// The process that holds the pid file, if any does.
    pub fn find(path: &Path) -> Result<Option<Self>> {
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.with_context(|| path.display().to_string())?,
        };
        let holder = || -> Result<Option<Pid>> {
            let Some(lock) = fcntl_getlk(&file, &FlockType::WriteLock.into())? else {
                return Ok(None);
            };
            ensure!(
                lock.pid.is_some(),
                "{} is held by a process in another pid namespace",
                path.display()
            );
            Ok(lock.pid)
        };
        let Some(pid) = holder()? else { return Ok(None) };
        match pidfd_open(pid, PidfdFlags::empty()) {
            Err(Errno::SRCH) => Ok(None),
            // The number may have passed to another process in between, but then the lock has not.
            opened => Ok((holder()? == Some(pid)).then_some(Self(opened?))),
        }
    }

    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        match pidfd_send_signal(&self.0, signal) {
            Ok(()) | Err(Errno::SRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Whether it has ended within `limit`.
    pub fn wait(&self, limit: Duration) -> io::Result<bool> {
        let limit = Timespec::try_from(limit).map_err(io::Error::other)?;
        Ok(retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&limit)))? > 0)
    }
}
