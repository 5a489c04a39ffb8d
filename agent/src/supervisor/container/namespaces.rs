//! Handles on a container's namespaces, which keep them alive and let a task enter them.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{getegid, geteuid};

/// In the order in which they are entered.
const KINDS: [&str; 6] = ["cgroup", "ipc", "net", "uts", "mnt", "user"];
/// One for each kind, and before those the user namespace that owns the mounts.
pub const COUNT: usize = KINDS.len() + 1;

pub struct Namespaces(pub Vec<File>);

fn identity(namespace: &File) -> io::Result<(u64, u64)> {
    namespace.metadata().map(|found| (found.dev(), found.ino()))
}

fn open(process: impl std::fmt::Display, kind: &str) -> io::Result<File> {
    File::open(format!("/proc/{process}/ns/{kind}"))
}

impl Namespaces {
    pub fn of(pid: i32) -> io::Result<Self> {
        let mounts = open(pid, "mnt")?;
        // SAFETY: this request takes no argument, and returns a new descriptor.
        let owner = Errno::result(unsafe { libc::ioctl(mounts.as_raw_fd(), libc::NS_GET_USERNS) })?;
        // SAFETY: nothing else owns that descriptor.
        let owner = unsafe { File::from_raw_fd(owner) };
        let others = KINDS.into_iter().map(|kind| open(pid, kind));
        [Ok(owner)].into_iter().chain(others).collect::<io::Result<_>>().map(Self)
    }

    /// Whether the container's namespace of this kind is another than the caller's.
    pub fn has_own(&self, kind: &str) -> io::Result<bool> {
        let own = identity(&open("self", kind)?)?;
        Ok(!self.0.iter().any(|namespace| identity(namespace).is_ok_and(|it| it == own)))
    }

    /// Adds a user namespace in which the caller has its own ids again, inside one that maps it to
    /// root. `cat` is the program that holds the new namespace meanwhile.
    ///
    /// A process that has been root cannot write its own maps, so the caller enters the outer
    /// namespace and writes those of a child.
    pub fn unmap_root(&mut self, mut cat: Command) -> io::Result<()> {
        let (uid, gid) = (geteuid(), getegid());
        setns(&self.0[0], CloneFlags::CLONE_NEWUSER)?;
        // SAFETY: this is one system call.
        unsafe { cat.pre_exec(|| Ok(unshare(CloneFlags::CLONE_NEWUSER)?)) };
        let mut child = cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        // Its files in `/proc` are the user's only once it runs.
        child.stdin.iter_mut().try_for_each(|stdin| stdin.write_all(&[0]))?;
        child.stdout.iter_mut().try_for_each(|stdout| stdout.read_exact(&mut [0]))?;
        fs::write(format!("/proc/{}/uid_map", child.id()), format!("{uid} 0 1"))?;
        fs::write(format!("/proc/{}/gid_map", child.id()), format!("{gid} 0 1"))?;
        self.0[COUNT - 1] = open(child.id(), "user")?;
        child.wait().map(drop)
    }

    /// The caller must have only one thread.
    pub fn enter(self) -> io::Result<()> {
        let own = KINDS.into_iter().map(|kind| identity(&open("self", kind)?));
        let mut entered = own.collect::<io::Result<Vec<_>>>()?;
        for namespace in self.0 {
            let next = identity(&namespace)?;
            if !entered.contains(&next) {
                setns(namespace, CloneFlags::empty())?;
                entered.push(next);
            }
        }
        Ok(())
    }
}
