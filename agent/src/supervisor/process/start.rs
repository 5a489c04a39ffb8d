//! Takes a script's or a task's process from the fork to `execve`.
//!
//! The setup runs in the child, with signals blocked. So a hung directory service or file system
//! delays only the job, and the supervisor can still kill the job.

use std::cell::Cell;
use std::convert::Infallible;
use std::ffi::{CString, OsStr};
use std::fs::{File, OpenOptions};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::{fs, io};

use muster_proto::v1::{Outcome, Payload, ResourceLimit, outcome};
use nix::errno::Errno;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd;
use nix::unistd::{AccessFlags, access};
use prost::Message;

use super::account;
use crate::cgroup::Cgroup;
use crate::supervisor::environment::Variables;
use crate::supervisor::error_line::print_error;
use crate::supervisor::fault::{OrFault, StartFault, describe};
use crate::supervisor::job::LaunchedJob;
use crate::supervisor::namespace::on_node;
use crate::supervisor::{environment, sys};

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
pub struct TaskProcess {
    pub process: sys::ChildProcess,
    /// The exit status, once the process is reaped.
    pub status: Option<ExitStatus>,
    /// Whether the process had a handler for SIGTERM when it ended.
    pub caught_sigterm: bool,
    /// One bit for each signal that the supervisor sent before the process was reaped.
    sent_signals: Cell<u128>,
    progress: UnixDatagram,
    latest: Option<Outcome>,
}

impl TaskProcess {
    /// Forks and runs `body`, as the supervisor's user and inside the cgroup. Of the supervisor's
    /// descriptors, only those in `keep` stay open.
    pub fn start(
        job: &LaunchedJob,
        cgroup: Option<&Cgroup>,
        keep: &[RawFd],
        body: impl FnOnce(&TaskSetup) -> Result<Infallible, StartFault>,
    ) -> io::Result<Self> {
        let (progress, theirs) = UnixDatagram::pair()?;
        progress.set_nonblocking(true)?;
        let supervisor = unistd::getpid();
        let process = sys::fork(cgroup.and_then(Cgroup::clone_target), |is_inside| {
            let setup = TaskSetup { job, progress: &theirs, supervisor };
            let Err(StartFault(mut fault)) =
                setup.enter(cgroup.filter(|_| !is_inside), keep).and_then(|()| body(&setup));
            fault.detail.truncate(fault.detail.floor_char_boundary(PROGRESS_BYTES - 64));
            let _ = theirs.send(&fault.encode_to_vec());
            print_error(&fault.detail);
        })?;
        let sent_signals = Cell::default();
        Ok(Self {
            process,
            status: None,
            caught_sigterm: false,
            sent_signals,
            progress,
            latest: None,
        })
    }

    pub fn signal(&self, signal: libc::c_int) {
        if self.status.is_none() {
            self.sent_signals.set(self.sent_signals.get() | 1 << signal);
        }
        self.process.signal(signal);
    }

    pub fn was_sent(&self, signal: libc::c_int) -> bool {
        self.sent_signals.get() >> signal & 1 == 1
    }

    /// Returns the exit code and signal. A process that could not be reaped counts as killed.
    pub fn exit(&self) -> (u32, u32) {
        let exit_code = self.status.and_then(|status| status.code());
        let signal = self.status.map_or(Some(libc::SIGKILL), |status| status.signal());
        (exit_code.unwrap_or(0) as u32, signal.unwrap_or(0) as u32)
    }

    /// Returns `None` while the process is being set up, and then `Kind::Ran` or a fault.
    pub fn progress(&mut self) -> Option<&Outcome> {
        let mut message = [0; PROGRESS_BYTES];
        while let Ok(length @ 1..) = self.progress.recv(&mut message) {
            self.latest = Outcome::decode(&message[..length]).ok();
        }
        self.latest.as_ref()
    }
}

/// The stages of setup that scripts and tasks share. The child calls `become_owner`, `inherit`,
/// `enter_work_dir` and `execute`, in that order.
pub struct TaskSetup<'a> {
    pub job: &'a LaunchedJob,
    progress: &'a UnixDatagram,
    supervisor: unistd::Pid,
}

impl TaskSetup<'_> {
    fn enter(&self, cgroup: Option<&Cgroup>, keep: &[RawFd]) -> Result<(), StartFault> {
        // The cgroup is entered first. Until `detach` closes the FIFO, no agent takes the
        // supervisor for dead and clears the cgroup.
        cgroup
            .map_or(Ok(()), Cgroup::enter)
            .or_fault(StartFault::job, "cannot enter the cgroup")?;
        self.detach(keep).or_fault(StartFault::job, "cannot set up a process")
    }

    /// Drops what the process inherited from the supervisor: descriptors, the Unix session and OOM
    /// protection.
    fn detach(&self, keep: &[RawFd]) -> io::Result<()> {
        // SAFETY: this process ends in `execve` or `_exit`, and touches no other descriptor again.
        unsafe { sys::close_others(&[keep, &[self.progress.as_raw_fd()]].concat()) }?;
        sys::redirect_to_null(true)?;
        unistd::setsid()?;
        // A service manager may shield the agent from the OOM killer, and that is inherited.
        let adjustment = "/proc/self/oom_score_adj";
        if fs::read(adjustment)?.starts_with(b"-") {
            fs::write(adjustment, "0")?;
        }
        Ok(())
    }

    /// `check_node` is the last step whose failure may be the node's fault, because the owner can
    /// cause any later failure.
    pub fn become_owner(
        &self,
        payload: &Payload,
        check_node: impl FnOnce() -> Result<(), StartFault>,
    ) -> Result<Option<unistd::User>, StartFault> {
        let account = account::assume_for(self.job)?;
        check_node()?;
        self.die_with_supervisor().or_fault(StartFault::job, "cannot follow the supervisor")?;
        umask(Mode::from_bits_truncate(umask_of(payload)));
        Ok(account)
    }

    /// Call this after the change of user, which would clear the parent-death signal.
    fn die_with_supervisor(&self) -> nix::Result<()> {
        set_pdeathsig(Signal::SIGKILL)?;
        if unistd::getppid() == self.supervisor { Ok(()) } else { Err(Errno::ESRCH) }
    }

    pub fn inherit(
        &self,
        payload: &Payload,
        account: Option<unistd::User>,
    ) -> Result<Variables, StartFault> {
        let Some(inherited) = &payload.environment else { return Ok(Variables::new()) };
        let mut variables = match inherited.login {
            true => account::login_environment(&self.job.owner, account)?,
            false => Variables::new(),
        };
        if inherited.login {
            environment::find_commands_first(self.job, &mut variables);
        }
        variables.extend(environment::parse(inherited.variables.iter().map(|it| &it[..])));
        Ok(variables)
    }

    pub fn enter_work_dir(
        &self,
        work_dir: &Path,
        variables: &mut Variables,
    ) -> Result<(), StartFault> {
        enter_directory(work_dir)?;
        provide_tmpdir(variables);
        Ok(())
    }

    /// Makes `TaskProcess::progress` say `Kind::Ran`.
    pub fn report_ready(&self) -> io::Result<()> {
        let ready = Outcome { kind: outcome::Kind::Ran.into(), ..Outcome::default() };
        self.progress.send(&ready.encode_to_vec()).map(drop)
    }

    /// Executes the program. It returns only on failure: the errno if `execve` failed, or a fault
    /// if an earlier step did.
    pub fn execute(
        &self,
        payload: &Payload,
        program: &Path,
        arguments: Vec<Vec<u8>>,
        variables: &Variables,
    ) -> Result<Errno, StartFault> {
        let doing = format!("cannot execute {}", program.display());
        let words =
            c_strings([program.as_os_str().as_bytes().into()].into_iter().chain(arguments))?;
        let entry = |(name, value): (&Vec<u8>, &Vec<u8>)| [name, &b"="[..], value].concat();
        let entries = c_strings(variables.iter().map(entry))?;
        let argv = pointers(&words[1..]);
        let envp = pointers(&entries);
        self.report_ready().or_fault(StartFault::job, &doing)?;

        // The limits are set last, and nothing is allocated afterwards, because they may be very
        // tight.
        let mut limits = payload.environment.iter().flat_map(|it| &it.limits);
        limits.try_for_each(impose).or_fault(StartFault::job, "cannot set a resource limit")?;
        SigSet::empty().thread_set_mask().or_fault(StartFault::job, &doing)?;
        // SAFETY: both lists end in a null pointer, and their strings outlive the call.
        unsafe { libc::execve(words[0].as_ptr(), argv.as_ptr(), envp.as_ptr()) };
        Ok(Errno::last())
    }
}

pub fn umask_of(payload: &Payload) -> u32 {
    payload.environment.as_ref().map_or(DEFAULT_UMASK, |it| it.umask & 0o777)
}

/// Creates missing parent folders, but never the working directory. A node without the working
/// directory probably lacks a mount, and output written under the mount point would be lost.
pub fn open_output(path: &Path, work_dir: &Path, append: bool) -> Result<File, StartFault> {
    let flags = libc::O_APPEND | libc::O_NOCTTY | if append { 0 } else { libc::O_TRUNC };
    let open =
        || OpenOptions::new().write(true).create(true).custom_flags(flags).open(on_node(path));
    let mut file = open();
    if file.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        && (!path.starts_with(work_dir) || on_node(work_dir).is_dir())
        && let Some(folder) = path.parent()
    {
        let doing = format!("cannot make the folder for {}", path.display());
        fs::create_dir_all(on_node(folder)).or_fault(StartFault::job, doing)?;
        file = open();
    }
    file.or_fault(StartFault::job, format!("cannot open {} for output", path.display()))
}

pub fn open_input(path: &Path) -> Result<File, StartFault> {
    let file = File::options().read(true).custom_flags(libc::O_NOCTTY).open(on_node(path));
    file.or_fault(StartFault::job, format!("cannot open {} for input", path.display()))
}

pub fn redirected(result: nix::Result<()>) -> Result<(), StartFault> {
    result.or_fault(StartFault::job, "cannot redirect")
}

/// Returns the error message for a script whose interpreter cannot be executed.
pub fn bad_interpreter(script: &[u8], errno: Errno) -> String {
    let first_line = script.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let named = first_line.strip_prefix(b"#!").unwrap_or_default().trim_ascii_start();
    let interpreter = named.split(|byte| b" \t".contains(byte)).next().unwrap_or_default();
    format!("execve(): bad interpreter({}): {}", interpreter.escape_ascii(), errno.desc())
}

fn enter_directory(path: &Path) -> Result<(), StartFault> {
    let Err(error) = std::env::set_current_dir(path) else { return Ok(()) };
    let path = path.display();
    let error = describe(&error);
    print_error(&format!("couldn't chdir to `{path}': {error}: going to /tmp instead"));
    std::env::set_current_dir("/tmp").or_fault(StartFault::job, "cannot enter /tmp")
}

/// Creates `TMPDIR` or falls back to `/tmp`, because the submitter's `TMPDIR` may not exist on this
/// node.
fn provide_tmpdir(variables: &mut Variables) {
    let tmpdir = variables.entry("TMPDIR".into()).or_insert_with(|| "/tmp".into());
    let path = Path::new(OsStr::from_bytes(tmpdir));
    let made = if path.is_dir() { Ok(()) } else { fs::DirBuilder::new().mode(0o700).create(path) };
    let usable = made.and_then(|()| Ok(access(path, AccessFlags::W_OK | AccessFlags::X_OK)?));
    if let Err(error) = usable {
        print_error(&format!("Unable to create TMPDIR [{}]: {}", path.display(), describe(&error)));
        print_error("Setting TMPDIR to /tmp");
        *tmpdir = "/tmp".into();
    }
}

/// Sets a soft limit, capped at the node's hard limit.
fn impose(limit: &ResourceLimit) -> nix::Result<()> {
    let &(_, resource) =
        LIMITS.iter().find(|(name, _)| *name == limit.name).ok_or(Errno::EINVAL)?;
    let (_, hard) = getrlimit(resource)?;
    setrlimit(resource, limit.soft.unwrap_or(RLIM_INFINITY).min(hard), hard)
}

fn c_strings(words: impl Iterator<Item = Vec<u8>>) -> Result<Vec<CString>, StartFault> {
    let strings = words.map(CString::new).collect::<Result<_, _>>();
    strings.map_err(|_| StartFault::job("an argument or a variable holds a NUL byte"))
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
