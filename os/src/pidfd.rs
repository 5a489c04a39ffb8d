//! A handle on one process. Unlike a pid, it can never refer to another process.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;

use nix::errno::Errno;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

/// The descriptor becomes readable when the process exits, and is closed on `exec`.
#[derive(Debug)]
pub struct Pidfd(OwnedFd);

impl Pidfd {
    /// Fails with `ESRCH` if there is no such process.
    pub fn open(pid: Pid) -> nix::Result<Self> {
        // SAFETY: the call takes two integers.
        let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0) })?;
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as RawFd) }))
    }

    /// Fails with `ESRCH` once the process has been reaped.
    pub fn signal(&self, signal: Signal) -> nix::Result<()> {
        self.signal_number(signal as i32)
    }

    /// As [`signal`](Self::signal), for any signal. [`Signal`] lacks the real-time ones.
    pub fn signal_number(&self, signal: i32) -> nix::Result<()> {
        let no_info = ptr::null::<libc::siginfo_t>();
        // SAFETY: the descriptor is open, and the kernel takes a null `siginfo`.
        let sent = unsafe {
            libc::syscall(libc::SYS_pidfd_send_signal, self.as_raw_fd(), signal, no_info, 0)
        };
        Errno::result(sent).map(drop)
    }
}

impl AsFd for Pidfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Pidfd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn it_signals_its_process_until_that_is_reaped() {
        let mut child = Command::new("sleep").arg("600").spawn().unwrap();
        let pidfd = Pidfd::open(Pid::from_raw(child.id() as i32)).unwrap();
        pidfd.signal(Signal::SIGKILL).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
        assert_eq!(pidfd.signal(Signal::SIGKILL), Err(Errno::ESRCH));
    }
}
