//! From the fork to the first instruction of a script or a task.
//!
//! All of this happens in the job's own process, with signals held back. So a hung directory service
//! or file system holds up nothing but the job, and the supervisor can still kill it.

use std::convert::Infallible;
use std::ffi::{CString, OsStr};
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use muster_proto::v1::{Outcome, Payload, ResourceLimit, outcome};
use nix::errno::Errno;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, AccessFlags, access};
use prost::Message;

use super::environment::{self, Variables};
use super::job::{Blame, Fault, Job, describe};
use super::notice::complain;
use super::{account, sys};
use crate::cgroup::Cgroup;

const LIMITS: [(&str, Resource); 10] = [
    ("AS", Resource::RLIMIT_AS),
    ("CORE", Resource::RLIMIT_CORE),
    ("CPU", Resource::RLIMIT_CPU),
    ("DATA", Resource::RLIMIT_DATA),
    ("FSIZE", Resource::RLIMIT_FSIZE),
    ("MEMLOCK", Resource::RLIMIT_MEMLOCK),
    ("NOFILE", Resource::RLIMIT_NOFILE),
    ("NPROC", Resource::RLIMIT_NPROC),
    ("RSS", Resource::RLIMIT_RSS),
    ("STACK", Resource::RLIMIT_STACK),
];
/// The longest message on the progress socket.
const PROGRESS_BYTES: usize = 8192;
const DEFAULT_UMASK: u32 = 0o022;

/// The process of a script or of a task.
pub struct Leader {
    pub process: sys::Child,
    /// How it ended, once it is reaped.
    pub status: Option<ExitStatus>,
    /// Whether it had a handler for SIGTERM when it ended.
    pub caught_sigterm: bool,
    progress: UnixDatagram,
    latest: Option<Outcome>,
}

impl Leader {
    /// `body` runs as the supervisor's user, in the cgroup, with no descriptor but those in `keep`.
    pub fn start(
        job: &Job,
        cgroup: Option<&Cgroup>,
        keep: &[RawFd],
        body: impl FnOnce(&Start) -> Result<Infallible, Fault>,
    ) -> io::Result<Self> {
        let (progress, theirs) = UnixDatagram::pair()?;
        progress.set_nonblocking(true)?;
        let supervisor = unistd::getpid();
        let process = sys::fork(cgroup.and_then(Cgroup::birthplace), |is_inside| {
            let start = Start { job, progress: &theirs, supervisor };
            let Err(Fault(mut fault)) =
                start.enter(cgroup.filter(|_| !is_inside), keep).and_then(|()| body(&start));
            fault.detail.truncate(fault.detail.floor_char_boundary(PROGRESS_BYTES - 64));
            let _ = theirs.send(&fault.encode_to_vec());
            complain(&fault.detail);
        })?;
        Ok(Self { process, status: None, caught_sigterm: false, progress, latest: None })
    }

    /// Its exit code and signal. One that could not be reaped counts as killed.
    pub fn exit(&self) -> (u32, u32) {
        let exit_code = self.status.and_then(|status| status.code());
        let signal = self.status.map_or(Some(libc::SIGKILL), |status| status.signal());
        (exit_code.unwrap_or(0) as u32, signal.unwrap_or(0) as u32)
    }

    /// `None` while the process prepares. Then `Kind::Ran`, or a fault.
    pub fn progress(&mut self) -> Option<&Outcome> {
        let mut message = [0; PROGRESS_BYTES];
        while let Ok(length @ 1..) = self.progress.recv(&mut message) {
            self.latest = Outcome::decode(&message[..length]).ok();
        }
        self.latest.as_ref()
    }
}

/// The stages that scripts and tasks share, in their order.
pub struct Start<'a> {
    pub job: &'a Job,
    progress: &'a UnixDatagram,
    supervisor: unistd::Pid,
}

impl Start<'_> {
    fn enter(&self, cgroup: Option<&Cgroup>, keep: &[RawFd]) -> Result<(), Fault> {
        // Until `detach` lets go of the FIFO, no agent takes the supervisor for dead and sweeps the
        // cgroup. So this comes first.
        cgroup.map_or(Ok(()), Cgroup::enter).blame(Fault::job, "cannot enter the cgroup")?;
        self.detach(keep).blame(Fault::job, "cannot set up a process")
    }

    /// Leaves the job nothing of the supervisor's.
    fn detach(&self, keep: &[RawFd]) -> io::Result<()> {
        // SAFETY: this process ends in `execve` or `_exit`, and touches no other descriptor again.
        unsafe { sys::close_others(&[keep, &[self.progress.as_raw_fd()]].concat()) }?;
        sys::silence(true)?;
        unistd::setsid()?;
        // A service manager may shield the agent from the OOM killer, and that is inherited.
        let adjustment = "/proc/self/oom_score_adj";
        if fs::read(adjustment)?.starts_with(b"-") {
            fs::write(adjustment, "0")?;
        }
        Ok(())
    }

    /// `check_node` is the last thing whose failure may count against the node: after it, the owner
    /// can cause any failure.
    pub fn become_owner(
        &self,
        payload: &Payload,
        check_node: impl FnOnce() -> Result<(), Fault>,
    ) -> Result<Option<unistd::User>, Fault> {
        let account = account::assume_for(self.job)?;
        check_node()?;
        self.die_with_supervisor().blame(Fault::job, "cannot follow the supervisor")?;
        umask(Mode::from_bits_truncate(umask_of(payload)));
        Ok(account)
    }

    /// A change of user would undo this.
    fn die_with_supervisor(&self) -> nix::Result<()> {
        set_pdeathsig(Signal::SIGKILL)?;
        if unistd::getppid() == self.supervisor { Ok(()) } else { Err(Errno::ESRCH) }
    }

    pub fn inherit(
        &self,
        payload: &Payload,
        account: Option<unistd::User>,
    ) -> Result<Variables, Fault> {
        let Some(inherited) = &payload.environment else { return Ok(Variables::new()) };
        let mut variables = match inherited.login {
            true => account::login_environment(&self.job.owner, account)?,
            false => Variables::new(),
        };
        if inherited.login {
            self.job.find_commands_first(&mut variables);
        }
        variables.extend(environment::parse(inherited.variables.iter().map(|it| &it[..])));
        Ok(variables)
    }

    pub fn settle(&self, work_dir: &Path, variables: &mut Variables) -> Result<(), Fault> {
        enter_directory(work_dir)?;
        provide_tmpdir(variables);
        Ok(())
    }

    /// Makes `Leader::progress` say `Kind::Ran`.
    pub fn report_ready(&self) -> io::Result<()> {
        let ready = Outcome { kind: outcome::Kind::Ran.into(), ..Outcome::default() };
        self.progress.send(&ready.encode_to_vec()).map(drop)
    }

    /// Returns only if the program does not begin, and then with the error of `execve` if it got there.
    pub fn execute(
        &self,
        payload: &Payload,
        program: &Path,
        arguments: Vec<Vec<u8>>,
        variables: &Variables,
    ) -> Result<Errno, Fault> {
        let doing = format!("cannot execute {}", program.display());
        let words =
            c_strings([program.as_os_str().as_bytes().into()].into_iter().chain(arguments))?;
        let entry = |(name, value): (&Vec<u8>, &Vec<u8>)| [name, &b"="[..], value].concat();
        let entries = c_strings(variables.iter().map(entry))?;
        let (argv, envp) = (pointers(&words[1..]), pointers(&entries));
        self.report_ready().blame(Fault::job, &doing)?;

        // These come last, and nothing is allocated after them, because they may be very tight.
        let mut limits = payload.environment.iter().flat_map(|it| &it.limits);
        limits.try_for_each(impose).blame(Fault::job, "cannot set a resource limit")?;
        SigSet::empty().thread_set_mask().blame(Fault::job, &doing)?;
        // SAFETY: both lists end in a null pointer, and their strings outlive the call.
        unsafe { libc::execve(words[0].as_ptr(), argv.as_ptr(), envp.as_ptr()) };
        Ok(Errno::last())
    }
}

pub fn umask_of(payload: &Payload) -> u32 {
    payload.environment.as_ref().map_or(DEFAULT_UMASK, |it| it.umask & 0o777)
}

/// Makes the folders that are missing, but never the working directory: a node without that more likely
/// lacks a mount, under which the output would be lost.
pub fn open_output(path: &Path, work_dir: &Path, append: bool) -> Result<File, Fault> {
    let flags = libc::O_APPEND | libc::O_NOCTTY | if append { 0 } else { libc::O_TRUNC };
    let open = || OpenOptions::new().write(true).create(true).custom_flags(flags).open(path);
    let mut file = open();
    if file.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        && (!path.starts_with(work_dir) || work_dir.is_dir())
        && let Some(folder) = path.parent()
    {
        let doing = format!("cannot make the folder for {}", path.display());
        fs::create_dir_all(folder).blame(Fault::job, doing)?;
        file = open();
    }
    file.blame(Fault::job, format!("cannot open {} for output", path.display()))
}

pub fn open_input(path: &Path) -> Result<File, Fault> {
    let file = File::options().read(true).custom_flags(libc::O_NOCTTY).open(path);
    file.blame(Fault::job, format!("cannot open {} for input", path.display()))
}

pub fn redirected(result: nix::Result<()>) -> Result<(), Fault> {
    result.blame(Fault::job, "cannot redirect")
}

/// Blames the interpreter that `script` names.
pub fn bad_interpreter(script: &[u8], errno: Errno) -> String {
    let first_line = script.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let named = first_line.strip_prefix(b"#!").unwrap_or_default().trim_ascii_start();
    let interpreter = named.split(|byte| b" \t".contains(byte)).next().unwrap_or_default();
    format!("execve(): bad interpreter({}): {}", interpreter.escape_ascii(), errno.desc())
}

fn enter_directory(path: &Path) -> Result<(), Fault> {
    let Err(error) = std::env::set_current_dir(path) else { return Ok(()) };
    let (path, error) = (path.display(), describe(&error));
    complain(&format!("couldn't chdir to `{path}': {error}: going to /tmp instead"));
    std::env::set_current_dir("/tmp").blame(Fault::job, "cannot enter /tmp")
}

/// The submitter's `TMPDIR` may not exist on this node.
fn provide_tmpdir(variables: &mut Variables) {
    let tmpdir = variables.entry("TMPDIR".into()).or_insert_with(|| "/tmp".into());
    let path = Path::new(OsStr::from_bytes(tmpdir));
    let made = if path.is_dir() { Ok(()) } else { fs::DirBuilder::new().mode(0o700).create(path) };
    let usable = made.and_then(|()| Ok(access(path, AccessFlags::W_OK | AccessFlags::X_OK)?));
    if let Err(error) = usable {
        complain(&format!("Unable to create TMPDIR [{}]: {}", path.display(), describe(&error)));
        complain("Setting TMPDIR to /tmp");
        *tmpdir = "/tmp".into();
    }
}

/// A soft limit goes no higher than the node's hard one.
fn impose(limit: &ResourceLimit) -> nix::Result<()> {
    let &(_, resource) =
        LIMITS.iter().find(|(name, _)| *name == limit.name).ok_or(Errno::EINVAL)?;
    let (_, hard) = getrlimit(resource)?;
    setrlimit(resource, limit.soft.unwrap_or(RLIM_INFINITY).min(hard), hard)
}

fn c_strings(words: impl Iterator<Item = Vec<u8>>) -> Result<Vec<CString>, Fault> {
    let strings = words.map(CString::new).collect::<Result<_, _>>();
    strings.map_err(|_| Fault::job("an argument or a variable holds a NUL byte"))
}

fn pointers(strings: &[CString]) -> Vec<*const libc::c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_limit_that_can_be_propagated_can_be_imposed() {
        assert_eq!(super::LIMITS.map(|(name, _)| name), muster_slurm::syntax::rlimit::NAMES);
    }
}
