//! The supervisor's unsafe system calls. They rely on it having one thread.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Instant;

use nix::errno::Errno;
use nix::sys::signal::SigSet;
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::environment::Variables;

const LAST_SIGNAL: i32 = 64;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// The kernel's `clone_args`.
#[repr(C)]
#[derive(Default)]
struct CloneArgs {
    flags: u64,
    pidfd: u64,
    child_tid: u64,
    parent_tid: u64,
    exit_signal: u64,
    stack: u64,
    stack_size: u64,
    tls: u64,
    set_tid: u64,
    set_tid_size: u64,
    cgroup: u64,
}

pub struct Child {
    pub pid: Pid,
    pub pidfd: OwnedFd,
}

impl Child {
    pub fn signal(&self, signal: Signal) {
        // It fails only if the child has ended, or has become another user's through sudo.
        let _ = pidfd_send_signal(&self.pidfd, signal);
    }
}

/// Runs `body` in a new process, and tells it whether it was born in the v2 `cgroup`. That is far
/// quicker than moving there, but containers often forbid the call that does it.
pub fn fork(cgroup: Option<File>, body: impl FnOnce(bool)) -> io::Result<Child> {
    let born_inside = cgroup.and_then(|cgroup| {
        let arguments = CloneArgs {
            flags: CLONE_INTO_CGROUP,
            exit_signal: libc::SIGCHLD as u64,
            cgroup: cgroup.as_raw_fd() as u64,
            ..CloneArgs::default()
        };
        // SAFETY: with no stack and nothing shared this is `fork`, and no other thread holds a lock.
        let pid = unsafe { libc::syscall(libc::SYS_clone3, &arguments, size_of::<CloneArgs>()) };
        (pid >= 0).then_some(pid as i32)
    });
    // SAFETY: no other thread holds a lock, so the child may do whatever its parent could.
    let pid = Errno::result(born_inside.unwrap_or_else(|| unsafe { libc::fork() }))?;
    let Some(pid) = Pid::from_raw(pid) else {
        let _ = catch_unwind(AssertUnwindSafe(|| body(born_inside.is_some())));
        exit(1)
    };
    // The pid cannot change hands until the child is reaped.
    Ok(Child { pid, pidfd: pidfd_open(pid, PidfdFlags::empty())? })
}

/// A child that has ended and is not yet reaped. It is an error to have no child.
pub fn next_ended() -> nix::Result<Option<Pid>> {
    // SAFETY: all zeros is a valid `siginfo_t`, and `waitid` leaves its pid 0 if no child has ended.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        Errno::result(libc::waitid(libc::P_ALL, 0, &mut info, flags))?;
        Ok(Pid::from_raw(info.si_pid()))
    }
}

/// Reaps a child that has ended. Also gives the most resident bytes of it or of any child that it reaped.
pub fn reap(pid: Pid) -> nix::Result<(ExitStatus, u64)> {
    // SAFETY: all zeros is a valid `rusage`, and both pointers outlive the call.
    unsafe {
        let mut status = 0;
        let mut usage: libc::rusage = std::mem::zeroed();
        Errno::result(libc::wait4(pid.as_raw_pid(), &mut status, 0, &mut usage))?;
        Ok((ExitStatus::from_raw(status), usage.ru_maxrss as u64 * 1024))
    }
}

/// Ends a process that `fork` made.
pub fn exit(code: i32) -> ! {
    // SAFETY: it ends the process, and runs none of the parent's destructors.
    unsafe { libc::_exit(code) }
}

/// A program that is to have these variables alone, no input, and no signal held back.
pub fn command(program: &Path, variables: &Variables) -> Command {
    let mut command = Command::new(program);
    let entries =
        variables.iter().map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value)));
    command.env_clear().envs(entries).stdin(Stdio::null());
    // SAFETY: setting the signal mask is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
    command
}

/// Gives every signal its default action. libc would skip the two that it keeps for itself, which
/// `posix_spawn` leaves ignored.
pub fn reset_signal_actions() {
    let default_action = [0_u64; 4];
    for signal in 1..=LAST_SIGNAL {
        // SAFETY: the kernel's `sigaction` is at most 32 bytes, and all zeros is SIG_DFL.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default_action, 0_usize, 8_usize) };
    }
}

pub fn signal_numbered(number: u32) -> Option<Signal> {
    let number = i32::try_from(number).ok().filter(|it| (1..=LAST_SIGNAL).contains(it))?;
    // SAFETY: it is a signal, and is only ever sent to other programs.
    Some(unsafe { Signal::from_raw_unchecked(number) })
}

/// Closes every descriptor above 2, except those in `keep`, which are above 2 as well.
///
/// # Safety
/// Whatever owns those descriptors must never use or drop them again.
pub unsafe fn close_others(keep: &[RawFd]) -> io::Result<()> {
    let kept = BTreeSet::from_iter(keep.iter().map(|&fd| fd as u32));
    let firsts = [3].into_iter().chain(kept.iter().map(|fd| fd + 1));
    let lasts = kept.iter().map(|fd| fd - 1).chain([u32::MAX]);
    for (first, last) in firsts.zip(lasts).filter(|(first, last)| first <= last) {
        // SAFETY: the caller vouches for the descriptors.
        Errno::result(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0_u32) })?;
    }
    Ok(())
}

/// Points standard input and output at `/dev/null`, and standard error too if `all`.
pub fn silence(all: bool) -> io::Result<()> {
    dup2_stdin(File::open("/dev/null")?)?;
    let null = File::options().write(true).open("/dev/null")?;
    dup2_stdout(&null)?;
    if all {
        dup2_stderr(&null)?;
    }
    Ok(())
}

/// Waits until one of `fds` can be read, or `deadline`. Returns whether one can.
pub fn wait_for(fds: &[&dyn AsFd], deadline: Option<Instant>) -> bool {
    let fds = fds.iter().map(|fd| PollFd::from_borrowed_fd(fd.as_fd(), PollFlags::IN)).collect();
    !Wait { fds, deadline }.finish().0.is_empty()
}

/// All that one turn of a loop waits for.
#[derive(Default)]
pub struct Wait<'a> {
    fds: Vec<PollFd<'a>>,
    deadline: Option<Instant>,
}

impl<'a> Wait<'a> {
    pub fn readable(&mut self, fd: &'a impl AsFd) {
        self.fds.push(PollFd::new(fd, PollFlags::IN));
    }

    pub fn writable(&mut self, fd: &'a impl AsFd) {
        self.fds.push(PollFd::new(fd, PollFlags::OUT));
    }

    pub fn until(&mut self, deadline: Option<Instant>) {
        self.deadline = self.deadline.into_iter().chain(deadline).min();
    }

    pub fn finish(mut self) -> Ready {
        let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        // An interruption leaves nothing ready, and the caller comes again.
        let _ = poll(&mut self.fds, left.as_ref());
        let ready = self.fds.iter().filter(|fd| !fd.revents().is_empty());
        Ready(ready.map(|fd| fd.as_fd().as_raw_fd()).collect())
    }
}

pub struct Ready(BTreeSet<RawFd>);

impl Ready {
    pub fn has(&self, fd: &impl AsRawFd) -> bool {
        self.0.contains(&fd.as_raw_fd())
    }
}
