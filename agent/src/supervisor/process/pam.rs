//! The PAM session of a script or of a node's part of a step, under `UsePAM`.
//!
//! Modules may hang, start threads and lower the limits of their process, none of which a supervisor
//! can afford. So a *holder* process opens the session and reports what that did to it, and each task
//! does the same to itself. The holder closes the session when the supervisor is done or dead.

use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::ptr;
use std::time::{Duration, Instant};

use nix::cmsg_space;
use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::sys::prctl::{set_child_subreaper, set_name};
use nix::sys::signal::SigSet;
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};
use nix::unistd::{alarm, gethostname};
use prost::Message;

use super::libpam::OpenSession;
use crate::supervisor::fault::{OrFault, StartFault};
use crate::supervisor::job::LaunchedJob;
use crate::supervisor::sys;

/// How long the modules have to open the session, and to close it. This is under a minute, which is
/// the shortest time limit of a job.
const MODULES_LIMIT_S: u32 = 50;
/// How long the closing may hold up the end of a unit.
const CLOSE_WAIT: Duration = Duration::from_secs(10);
const REPORT_BYTES: usize = 2048;
/// Linux has this many kinds of resource limit.
const RESOURCES: u32 = 16;
const MOUNT_NAMESPACE: &str = "/proc/self/ns/mnt";

/// The holder's one message. If a module made a mount namespace, its descriptor comes with it.
#[derive(Message)]
struct SessionReport {
    /// Empty if the session is open.
    #[prost(string, tag = "1")]
    refusal: String,
    /// The soft and the hard limit of each resource in turn.
    #[prost(uint64, repeated, tag = "2")]
    limits: Vec<u64>,
    #[prost(sint32, required, tag = "3")]
    nice: i32,
}

/// The supervisor's end of a socket to the holder. Dropping it closes the session.
pub struct PamSession(UnixStream);

impl PamSession {
    /// Returns at once. It is the tasks that wait for the session.
    pub fn open(job: &LaunchedJob) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        // The holder is orphaned, because the supervisor counts all its descendants as the job's.
        set_child_subreaper(false)?;
        let parent = sys::fork(None, |_| {
            let _ = sys::fork(None, |_| drop(hold(&job.owner.name, &theirs)));
        });
        let reaped = parent.and_then(|parent| Ok(sys::reap(parent.pid)?));
        set_child_subreaper(true)?;
        reaped.map(|_| Self(ours))
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Runs in a task's process, before it gives up root. As in Slurm, a script without a session
    /// drains its node.
    pub fn join(&self, job: &LaunchedJob) -> Result<(), StartFault> {
        let fault = if job.step.is_some() { StartFault::job } else { StartFault::node };
        let doing = format!("no PAM session for {}", job.owner.name);
        let (report, namespace) = self.peek().or_fault(fault, &doing)?;
        if !report.refusal.is_empty() {
            return Err(fault(format!("{doing}: {}", report.refusal)));
        }
        let entered = namespace.map_or(Ok(()), |it| setns(it, CloneFlags::CLONE_NEWNS));
        entered.and_then(|()| report.apply()).or_fault(fault, "cannot join the PAM session")
    }

    /// Leaves the report in the socket, for the other tasks.
    fn peek(&self) -> io::Result<(SessionReport, Option<OwnedFd>)> {
        while !sys::wait_for(&[&self.0], None) {}
        let mut space = cmsg_space!(RawFd);
        let mut bytes = [0; REPORT_BYTES];
        let mut data = [IoSliceMut::new(&mut bytes)];
        let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_CMSG_CLOEXEC;
        let received = recvmsg::<()>(self.descriptor(), &mut data, Some(&mut space), flags)?;
        let namespace = received.cmsgs()?.find_map(|message| match message {
            ControlMessageOwned::ScmRights(fds) => fds.first().copied(),
            _ => None,
        });
        // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
        let namespace = namespace.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) });
        match received.bytes {
            0 => Err(io::Error::other(format!("a module crashed or took {MODULES_LIMIT_S} s"))),
            length => Ok((SessionReport::decode(&bytes[..length])?, namespace)),
        }
    }
}

impl Drop for PamSession {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Write);
        // A module that still hangs in the opening is not waited for.
        let has_reported = sys::wait_for(&[&self.0], Some(Instant::now()));
        let deadline = Instant::now() + if has_reported { CLOSE_WAIT } else { Duration::ZERO };
        while sys::wait_for(&[&self.0], Some(deadline))
            && self.0.read(&mut [0; REPORT_BYTES]).is_ok_and(|length| length > 0)
        {}
    }
}

impl SessionReport {
    fn of_this_process() -> Self {
        let limits = (0..RESOURCES).flat_map(|resource| {
            let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            // SAFETY: the call only writes `limit`.
            unsafe { libc::prlimit(0, resource as _, ptr::null(), &mut limit) };
            [limit.rlim_cur, limit.rlim_max]
        });
        // SAFETY: the call takes no pointer. It cannot fail for the calling process.
        let nice = unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) };
        Self { refusal: String::new(), limits: limits.collect(), nice }
    }

    fn apply(&self) -> nix::Result<()> {
        // SAFETY: the call takes no pointer.
        Errno::result(unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, self.nice) })?;
        for (resource, &[rlim_cur, rlim_max]) in (0..).zip(self.limits.as_chunks().0) {
            let limit = libc::rlimit { rlim_cur, rlim_max };
            // SAFETY: the call only reads `limit`.
            Errno::result(unsafe { libc::prlimit(0, resource, &limit, ptr::null_mut()) })?;
        }
        Ok(())
    }
}

/// The holder's whole life.
fn hold(user: &str, mut socket: &UnixStream) -> io::Result<()> {
    // SAFETY: this process ends in `_exit`, and touches none of its parent's descriptors.
    unsafe { sys::close_others(&[socket.as_raw_fd()]) }?;
    sys::redirect_to_null(true)?;
    set_name(c"muster-pam")?;
    let host = gethostname()?;
    let outer = fs::read_link(MOUNT_NAMESPACE)?;

    let session = bounded(|| OpenSession::open(user, &host.to_string_lossy()));
    let refusal = session.as_ref().err().cloned().unwrap_or_default();
    let report = SessionReport { refusal, ..SessionReport::of_this_process() }.encode_to_vec();
    let send = || {
        let is_own = fs::read_link(MOUNT_NAMESPACE)? != outer;
        let namespace = is_own.then(|| File::open(MOUNT_NAMESPACE)).transpose()?;
        let fds = Vec::from_iter(namespace.iter().map(AsRawFd::as_raw_fd));
        let rights = is_own.then_some(ControlMessage::ScmRights(&fds));
        let data = [IoSlice::new(&report)];
        sendmsg::<()>(socket.as_raw_fd(), &data, rights.as_slice(), MsgFlags::MSG_NOSIGNAL, None)?;
        io::Result::Ok(())
    };
    let sent = send();
    if let Ok(session) = session {
        let _ = sent.and_then(|()| socket.read(&mut [0]));
        bounded(|| session.close());
    }
    Ok(())
}

/// Runs modules with no signal blocked, as they expect. If they hang, SIGALRM ends the process.
fn bounded<T>(modules: impl FnOnce() -> T) -> T {
    let _ = SigSet::empty().thread_set_mask();
    alarm::set(MODULES_LIMIT_S);
    let result = modules();
    alarm::cancel();
    let _ = SigSet::all().thread_set_mask();
    result
}
