//! The supervisor's low-level system calls. They rely on the supervisor having only one thread.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::sync::OnceLock;
use std::time::Instant;

use muster_os::Pidfd;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::time::TimeSpec;
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout};

const LAST_SIGNAL: i32 = 64;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// The node's root folder, once the process has entered a job's mount namespace. Children keep it
/// until they execute a program.
pub static NODE_ROOT: OnceLock<File> = OnceLock::new();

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

pub struct ChildProcess {
    pub pid: Pid,
    pub pidfd: Pidfd,
}

impl ChildProcess {
    pub fn signal(&self, signal: c_int) {
        // This fails only if the child has ended, or now belongs to another user through sudo.
        let _ = self.pidfd.signal_number(signal);
    }
}

/// Runs `body` in a new process, and tells it whether it was cloned into the v2 `cgroup`. Cloning
/// is far quicker than moving there afterwards, but needs Linux 5.7, and containers often forbid `clone3`.
pub fn fork(cgroup: Option<File>, body: impl FnOnce(bool)) -> io::Result<ChildProcess> {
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
    if pid == 0 {
        let _ = catch_unwind(AssertUnwindSafe(|| body(born_inside.is_some())));
        exit(1)
    }
    let pid = Pid::from_raw(pid);
    // The pid cannot be reused until the child is reaped.
    Ok(ChildProcess { pid, pidfd: Pidfd::open(pid)? })
}

/// Returns a child that has ended, without reaping it. Fails if there is no child at all.
pub fn next_ended() -> nix::Result<Option<Pid>> {
    // SAFETY: all zeros is a valid `siginfo_t`, and `waitid` leaves its pid 0 if no child has ended.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
        Errno::result(libc::waitid(libc::P_ALL, 0, &mut info, flags))?;
        Ok((info.si_pid() != 0).then(|| Pid::from_raw(info.si_pid())))
    }
}

/// Reaps a child, once it has ended. Also returns the peak resident bytes of that child or of any child
/// that it reaped.
pub fn reap(pid: Pid) -> nix::Result<(ExitStatus, u64)> {
    // SAFETY: all zeros is a valid `rusage`, and both pointers outlive the call.
    unsafe {
        let mut status = 0;
        let mut usage: libc::rusage = std::mem::zeroed();
        Errno::result(libc::wait4(pid.as_raw(), &mut status, 0, &mut usage))?;
        Ok((ExitStatus::from_raw(status), usage.ru_maxrss as u64 * 1024))
    }
}

/// Ends a process that `fork` made.
pub fn exit(code: i32) -> ! {
    // SAFETY: it ends the process, and runs none of the parent's destructors.
    unsafe { libc::_exit(code) }
}

/// Gives every signal its default action. libc's `sigaction` would skip the two signals that libc
/// reserves, which `posix_spawn` leaves ignored.
pub fn reset_signal_actions() {
    let default_action = [0_u64; 4];
    for signal in 1..=LAST_SIGNAL {
        // SAFETY: the kernel's `sigaction` is at most 32 bytes, and all zeros is SIG_DFL.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default_action, 0_usize, 8_usize) };
    }
}

/// The memory of the process's last argument, which `ps` shows.
pub struct LastArgument {
    start: *mut u8,
    length: usize,
}

impl LastArgument {
    /// Call this only once, since [`set`](Self::set) changes the arguments.
    pub fn find() -> Self {
        unsafe extern "C" {
            static program_invocation_name: *mut u8;
        }
        let mut lengths = Vec::from_iter(std::env::args_os().map(|word| word.len()));
        let length = lengths.pop().unwrap_or(0);
        let offset = lengths.iter().map(|length| length + 1).sum();
        // SAFETY: the pointer is `argv[0]`, and the kernel lays the arguments out end to end.
        Self { start: unsafe { program_invocation_name.add(offset) }, length }
    }

    /// Replaces the argument with as much of `text` as fits.
    pub fn set(&self, text: &[u8]) {
        // SAFETY: the memory is writable, and no other thread reads it.
        let room = unsafe { std::slice::from_raw_parts_mut(self.start, self.length) };
        room.fill(0);
        room.iter_mut().zip(text).for_each(|(place, byte)| *place = *byte);
    }
}

/// Returns `None` if no signal has this number. Real-time signals are valid too.
pub fn signal_numbered(number: u32) -> Option<c_int> {
    c_int::try_from(number).ok().filter(|number| (1..=LAST_SIGNAL).contains(number))
}

/// Reads once, into the spare capacity of `buffer`. The spare pages are not zeroed first, so those
/// that the read does not reach take no memory.
pub fn read_appending(fd: &impl AsRawFd, buffer: &mut Vec<u8>) -> nix::Result<usize> {
    let spare = buffer.spare_capacity_mut();
    // SAFETY: the kernel writes at most `spare.len()` bytes, all within `spare`.
    let read = unsafe { libc::read(fd.as_raw_fd(), spare.as_mut_ptr().cast(), spare.len()) };
    let length = Errno::result(read)? as usize;
    // SAFETY: the kernel has initialised the first `length` spare bytes.
    unsafe { buffer.set_len(buffer.len() + length) };
    Ok(length)
}

pub fn set_nonblocking(fd: &impl AsRawFd) -> nix::Result<()> {
    let enable: c_int = 1;
    // SAFETY: this request only reads the integer that it is given.
    Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), libc::FIONBIO, &enable) }).map(drop)
}

/// Returns how many bytes can be read from a pipe without blocking.
pub fn unread_bytes(fd: &impl AsRawFd) -> nix::Result<usize> {
    let mut count: c_int = 0;
    // SAFETY: this request only writes the integer that it is given.
    Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), libc::FIONREAD, &mut count) })?;
    Ok(count as usize)
}

/// Makes standard input the controlling terminal of the caller, which must be a session leader.
pub fn take_controlling_terminal() -> nix::Result<()> {
    // SAFETY: this request takes an integer, and touches no memory.
    Errno::result(unsafe { libc::ioctl(libc::STDIN_FILENO, libc::TIOCSCTTY, 0_usize) }).map(drop)
}

/// Closes every descriptor above 2, except `NODE_ROOT` and those in `keep`, which are above 2 as well.
///
/// # Safety
/// Whatever owns those descriptors must never use or drop them again.
pub unsafe fn close_others(keep: &[RawFd]) -> io::Result<()> {
    let root = NODE_ROOT.get().map(AsRawFd::as_raw_fd);
    let kept = BTreeSet::from_iter(keep.iter().chain(&root).map(|&fd| fd as u32));
    let firsts = [3].into_iter().chain(kept.iter().map(|fd| fd + 1));
    let lasts = kept.iter().map(|fd| fd - 1).chain([u32::MAX]);
    for (first, last) in firsts.zip(lasts).filter(|(first, last)| first <= last) {
        // SAFETY: the caller vouches for the descriptors.
        if unsafe { libc::syscall(libc::SYS_close_range, first, last, 0_u32) } < 0 {
            // SAFETY: as above.
            return unsafe { close_listed(&kept) };
        }
    }
    Ok(())
}

/// Does the work of `close_others` before Linux 5.9, and where a container forbids `close_range`.
///
/// # Safety
/// As for `close_others`.
unsafe fn close_listed(kept: &BTreeSet<u32>) -> io::Result<()> {
    let names = fs::read_dir("/proc/self/fd")?.map(|entry| Ok(entry?.file_name()));
    let names = names.collect::<io::Result<Vec<_>>>()?;
    let open = names.iter().filter_map(|name| name.to_str()?.parse().ok());
    for fd in open.filter(|fd| *fd > 2 && !kept.contains(fd)) {
        // SAFETY: the caller vouches for the descriptors. That of the listing is closed already.
        unsafe { libc::close(fd as RawFd) };
    }
    Ok(())
}

/// Points standard input and output at `/dev/null`, and standard error too if `all`.
pub fn redirect_to_null(all: bool) -> io::Result<()> {
    dup2_stdin(File::open("/dev/null")?)?;
    let null = File::options().write(true).open("/dev/null")?;
    dup2_stdout(&null)?;
    if all {
        dup2_stderr(&null)?;
    }
    Ok(())
}

/// Waits until one of `fds` is readable or `deadline` passes. Returns whether one is readable.
pub fn wait_for(fds: &[&dyn AsFd], deadline: Option<Instant>) -> bool {
    let fds = fds.iter().map(|fd| PollFd::new(fd.as_fd(), PollFlags::POLLIN)).collect();
    !PollSet { fds, deadline }.finish().0.is_empty()
}

/// The descriptors and the earliest deadline that one iteration of an event loop waits for.
#[derive(Default)]
pub struct PollSet<'a> {
    fds: Vec<PollFd<'a>>,
    deadline: Option<Instant>,
}

impl<'a> PollSet<'a> {
    pub fn readable(&mut self, fd: &'a impl AsFd) {
        self.fds.push(PollFd::new(fd.as_fd(), PollFlags::POLLIN));
    }

    pub fn writable(&mut self, fd: &'a impl AsFd) {
        self.fds.push(PollFd::new(fd.as_fd(), PollFlags::POLLOUT));
    }

    pub fn until(&mut self, deadline: Option<Instant>) {
        self.deadline = self.deadline.into_iter().chain(deadline).min();
    }

    pub fn finish(mut self) -> ReadyFds {
        let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        // After an interruption nothing is ready, and the caller's loop polls again.
        let _ = ppoll(&mut self.fds, left.map(TimeSpec::from_duration), None);
        let ready = self.fds.iter().filter(|fd| fd.any().unwrap_or(true));
        ReadyFds(ready.map(|fd| fd.as_fd().as_raw_fd()).collect())
    }
}

pub struct ReadyFds(BTreeSet<RawFd>);

impl ReadyFds {
    pub fn has(&self, fd: &impl AsRawFd) -> bool {
        self.0.contains(&fd.as_raw_fd())
    }
}
