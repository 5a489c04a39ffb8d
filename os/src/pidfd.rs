//! A handle on one process. Unlike a pid, it can never refer to another process.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, FcntlArg, OFlag, fcntl, open, openat};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use nix::unistd::{AccessFlags, Pid, faccessat, pipe2, write};

/// `libc` lacks this command of `fcntl`.
const F_SETSIG: i32 = 10;
/// Without a pidfd, the pauses between two looks at a process grow from the first to the second.
const PAUSES: [Duration; 2] = [Duration::from_micros(200), Duration::from_millis(20)];

/// It holds one descriptor, which is closed on `exec`.
#[derive(Debug)]
pub struct Pidfd(Handle);

#[derive(Debug)]
enum Handle {
    Pidfd(OwnedFd),
    Folder(ProcFolder),
}

impl Pidfd {
    /// Fails with `ESRCH` if there is no such process.
    pub fn open(pid: Pid) -> nix::Result<Self> {
        // SAFETY: the call takes two integers.
        match Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0) }) {
            // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
            Ok(fd) => Ok(Self(Handle::Pidfd(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }))),
            // The call came with Linux 5.3, and a container's filter may forbid it.
            Err(Errno::ENOSYS | Errno::EPERM) => Ok(Self(Handle::Folder(ProcFolder::open(pid)?))),
            Err(error) => Err(error),
        }
    }

    /// Fails with `ESRCH` once the process has been reaped.
    pub fn signal(&self, signal: Signal) -> nix::Result<()> {
        self.signal_number(signal as i32)
    }

    /// As [`signal`](Self::signal), for any signal. [`Signal`] lacks the real-time ones.
    pub fn signal_number(&self, signal: i32) -> nix::Result<()> {
        let pidfd = match &self.0 {
            Handle::Pidfd(pidfd) => pidfd.as_raw_fd(),
            Handle::Folder(folder) => return folder.signal(signal),
        };
        let no_info = ptr::null::<libc::siginfo_t>();
        // SAFETY: the descriptor is open, and the kernel takes a null `siginfo`.
        let sent = unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd, signal, no_info, 0) };
        Errno::result(sent).map(drop)
    }

    /// Waits up to `limit` for the process to exit, and returns whether it has. It reaps nothing.
    pub fn wait(&self, limit: Duration) -> bool {
        let start = Instant::now();
        let mut pause = PAUSES[0];
        loop {
            let left = limit.saturating_sub(start.elapsed());
            match &self.0 {
                Handle::Pidfd(pidfd) => {
                    let exit = PollFd::new(pidfd.as_fd(), PollFlags::POLLIN);
                    if ppoll(&mut [exit], Some(left.into()), None) == Ok(1) {
                        return true;
                    }
                }
                Handle::Folder(folder) if folder.has_exited() => return true,
                Handle::Folder(_) => thread::sleep(pause.min(left)),
            }
            if left.is_zero() {
                return false;
            }
            pause = (pause * 2).min(PAUSES[1]);
        }
    }
}

/// A process's open folder in `/proc`, for a kernel without pidfds. The folder stays that process's,
/// and is empty once the process has been reaped.
#[derive(Debug)]
struct ProcFolder {
    pid: Pid,
    folder: OwnedFd,
}

impl ProcFolder {
    fn open(pid: Pid) -> nix::Result<Self> {
        let flags = OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
        let folder = open(format!("/proc/{pid}").as_str(), flags, Mode::empty());
        Ok(Self { pid, folder: folder.map_err(gone_if_missing)? })
    }

    /// `kill` would look the pid up again, when it may be another's. But a file's owner is a process
    /// and not a number, and is sent a chosen signal when the file becomes readable. So the process
    /// is made the owner of a pipe. If it is still there after that, the owner is the right one.
    ///
    /// A signal that the caller may not send is dropped without an error.
    fn signal(&self, signal: i32) -> nix::Result<()> {
        let (reader, writer) = pipe2(OFlag::O_CLOEXEC)?;
        for (command, value) in [(libc::F_SETOWN, self.pid.as_raw()), (F_SETSIG, signal)] {
            // SAFETY: both commands take an integer.
            Errno::result(unsafe { libc::fcntl(reader.as_raw_fd(), command, value) })?;
        }
        faccessat(&self.folder, "stat", AccessFlags::F_OK, AtFlags::empty())
            .map_err(gone_if_missing)?;
        // To `F_SETSIG`, 0 means SIGIO.
        if signal == 0 {
            return Ok(());
        }
        fcntl(&reader, FcntlArg::F_SETFL(OFlag::O_ASYNC))?;
        let written = write(&writer, &[0]);
        // Closing the writer would send the signal again.
        fcntl(&reader, FcntlArg::F_SETFL(OFlag::empty()))?;
        written.map(drop)
    }

    /// As with a pidfd, a process has exited only once all its threads have.
    fn has_exited(&self) -> bool {
        let mut status = Vec::new();
        let file = openat(&self.folder, "status", OFlag::O_CLOEXEC, Mode::empty());
        let read =
            file.map_err(io::Error::from).and_then(|fd| File::from(fd).read_to_end(&mut status));
        let status = String::from_utf8_lossy(&status);
        match read {
            Ok(_) => status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n"),
            Err(error) => matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)),
        }
    }
}

fn gone_if_missing(error: Errno) -> Errno {
    if error == Errno::ENOENT { Errno::ESRCH } else { error }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Child, Command};

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn pid_of(child: &Child) -> Pid {
        Pid::from_raw(child.id() as i32)
    }

    fn by_folder(pid: Pid) -> nix::Result<Pidfd> {
        ProcFolder::open(pid).map(Handle::Folder).map(Pidfd)
    }

    fn sleeper() -> Child {
        Command::new("sleep").arg("600").spawn().unwrap()
    }

    #[test]
    fn it_signals_its_process_until_that_is_reaped() {
        for open in [Pidfd::open, by_folder] {
            for signal in [libc::SIGKILL, libc::SIGTERM, libc::SIGRTMIN() + 1] {
                let mut child = sleeper();
                let pidfd = open(pid_of(&child)).unwrap();
                pidfd.signal_number(0).unwrap();
                assert!(!pidfd.wait(Duration::from_millis(2)));
                pidfd.signal_number(signal).unwrap();
                assert!(pidfd.wait(PATIENCE));
                assert_eq!(child.wait().unwrap().signal(), Some(signal));
                assert_eq!(pidfd.signal(Signal::SIGKILL), Err(Errno::ESRCH));
                assert!(pidfd.wait(Duration::ZERO));
            }
            assert_eq!(open(Pid::from_raw(i32::MAX)).err(), Some(Errno::ESRCH));
        }
    }

    #[test]
    fn a_folder_never_signals_the_next_process_with_its_pid() {
        let (mut first, mut next) = (sleeper(), sleeper());
        let folder = ProcFolder::open(pid_of(&first)).unwrap();
        first.kill().unwrap();
        first.wait().unwrap();
        let reused = ProcFolder { pid: pid_of(&next), ..folder };
        assert_eq!(reused.signal(libc::SIGKILL), Err(Errno::ESRCH));
        by_folder(pid_of(&next)).unwrap().signal(Signal::SIGTERM).unwrap();
        assert_eq!(next.wait().unwrap().signal(), Some(libc::SIGTERM));
    }
}
