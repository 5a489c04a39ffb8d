//! Pid files that cannot go stale. A daemon holds a record lock on its file, and the kernel reports the
//! holder's pid. The number in the file is only for people to read.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use muster_os::Pidfd;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::Signal;
use nix::unistd::Pid;

/// A write lock on a whole file.
const WRITE_LOCK: libc::flock = libc::flock {
    l_type: libc::F_WRLCK as _,
    l_whence: libc::SEEK_SET as _,
    l_start: 0,
    l_len: 0,
    l_pid: 0,
};

/// Locks the pid file and writes this process's id to it. The lock lasts while the returned file is
/// open.
pub fn hold_pid_file(path: &Path) -> Result<File> {
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .open(path)
        .with_context(|| path.display().to_string())?;
    fcntl(&file, FcntlArg::F_SETLK(&WRITE_LOCK))
        .map_err(io::Error::from)
        .with_context(|| format!("another process holds {}", path.display()))?;
    file.set_len(0)?;
    writeln!(file, "{}", std::process::id())?;
    Ok(file)
}

/// A running daemon. It is held by a pidfd, so no other process can be mistaken for it.
pub struct DaemonProcess(Pidfd);

impl DaemonProcess {
    /// Finds the process that holds the lock on a pid file, if any does.
    pub fn find(path: &Path) -> Result<Option<Self>> {
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.with_context(|| path.display().to_string())?,
        };
        let holder = || -> Result<Option<Pid>> {
            let mut lock = WRITE_LOCK;
            fcntl(&file, FcntlArg::F_GETLK(&mut lock)).map_err(io::Error::from)?;
            if i32::from(lock.l_type) == libc::F_UNLCK {
                return Ok(None);
            }
            ensure!(
                lock.l_pid > 0,
                "{} is held by a process in another pid namespace",
                path.display()
            );
            Ok(Some(Pid::from_raw(lock.l_pid)))
        };
        let Some(pid) = holder()? else { return Ok(None) };
        match Pidfd::open(pid) {
            Err(Errno::ESRCH) => Ok(None),
            // The pid may have been reused since the lock was read. Then that pid no longer holds the
            // lock.
            opened => {
                Ok((holder()? == Some(pid)).then_some(Self(opened.map_err(io::Error::from)?)))
            }
        }
    }

    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        match self.0.signal(signal) {
            Ok(()) | Err(Errno::ESRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Waits up to `limit` for the daemon to exit, and returns whether it has.
    pub fn wait(&self, limit: Duration) -> bool {
        self.0.wait(limit)
    }
}
