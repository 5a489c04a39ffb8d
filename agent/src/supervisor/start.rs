//! From the fork to the script's first instruction.
//!
//! All of this happens in the job's own process, with signals held back. So a hung directory service
//! or file system holds up nothing but the job, and the supervisor can still kill it.

use std::convert::Infallible;
use std::ffi::{CString, OsStr};
use std::fs::{self, File, OpenOptions};
use std::io::{self};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::Path;

use muster_proto::v1::{Environment, Outcome, Payload, ResourceLimit, outcome};
use nix::errno::Errno;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{self, AccessFlags, access, dup2_stderr, dup2_stdin, dup2_stdout};
use prost::Message;

use super::environment::{self, Variables};
use super::job::{Blame, Fault, Job, describe};
use super::notice::complain;
use super::{account, sys};
use crate::cgroup::JobCgroup;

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

/// The script's process.
pub struct Script {
    pub process: sys::Child,
    progress: UnixDatagram,
    latest: Option<Outcome>,
}

impl Script {
    pub fn start(
        job: &Job,
        payload: &Payload,
        path: &Path,
        cgroup: Option<&JobCgroup>,
    ) -> io::Result<Self> {
        let (progress, theirs) = UnixDatagram::pair()?;
        progress.set_nonblocking(true)?;
        let supervisor = unistd::getpid();
        let process = sys::fork(cgroup.and_then(JobCgroup::birthplace), |is_inside| {
            let start = Start { job, payload, path, progress: &theirs, supervisor };
            let Err(Fault(mut fault)) = start.run(cgroup.filter(|_| !is_inside));
            fault.detail.truncate(fault.detail.floor_char_boundary(PROGRESS_BYTES - 64));
            let _ = theirs.send(&fault.encode_to_vec());
            complain(&fault.detail);
        })?;
        Ok(Self { process, progress, latest: None })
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

struct Start<'a> {
    job: &'a Job,
    payload: &'a Payload,
    path: &'a Path,
    progress: &'a UnixDatagram,
    supervisor: unistd::Pid,
}

impl Start<'_> {
    fn run(&self, cgroup: Option<&JobCgroup>) -> Result<Infallible, Fault> {
        // Until `detach` lets go of the FIFO, no agent takes the supervisor for dead and sweeps the
        // cgroup. So this comes first.
        cgroup.map_or(Ok(()), JobCgroup::enter).blame(Fault::node, "cannot enter the cgroup")?;
        self.detach().blame(Fault::node, "cannot set up a process")?;
        let account = account::assume(&self.job.owner)?;
        self.check_spool().blame(Fault::node, format!("cannot execute {}", self.path.display()))?;
        // From here on the owner can cause any failure, so none may count against the node.
        self.die_with_supervisor().blame(Fault::job, "cannot follow the supervisor")?;
        let fallback = Environment { umask: 0o022, ..Environment::default() };
        let inherited = self.payload.environment.as_ref().unwrap_or(&fallback);
        umask(Mode::from_bits_truncate(inherited.umask & 0o777));
        self.open_files()?;

        let mut variables = match inherited.login {
            true => account::login_environment(&self.job.owner, account)?,
            false => Variables::new(),
        };
        variables.extend(environment::parse(inherited.variables.iter().map(|it| &it[..])));
        let mut variables = environment::compose(self.job, variables, std::process::id());
        enter_directory(self.job.work_dir())?;
        provide_tmpdir(&mut variables);
        self.execute(&variables, &inherited.limits)
    }

    /// Leaves the job nothing of the supervisor's.
    fn detach(&self) -> io::Result<()> {
        // SAFETY: this process ends in `execve` or `_exit`, and touches no other descriptor again.
        unsafe { sys::close_others(Some(self.progress.as_raw_fd())) }?;
        sys::silence(true)?;
        unistd::setsid()?;
        // A service manager may shield the agent from the OOM killer, and that is inherited.
        let adjustment = "/proc/self/oom_score_adj";
        if fs::read(adjustment)?.starts_with(b"-") {
            fs::write(adjustment, "0")?;
        }
        Ok(())
    }

    /// A change of user would undo this.
    fn die_with_supervisor(&self) -> nix::Result<()> {
        set_pdeathsig(Signal::SIGKILL)?;
        if unistd::getppid() == self.supervisor { Ok(()) } else { Err(Errno::ESRCH) }
    }

    /// Whether the owner can reach the spool, and programs may run from it.
    fn check_spool(&self) -> nix::Result<()> {
        let is_noexec = statvfs(self.path)?.flags().contains(FsFlags::ST_NOEXEC);
        if is_noexec { Err(Errno::EACCES) } else { Ok(()) }
    }

    /// Standard error comes before standard input, so that it can say what is wrong with that.
    fn open_files(&self) -> Result<(), Fault> {
        let append = self.job.spec.append.unwrap_or(self.job.attempt.number > 0);
        let flags = libc::O_APPEND | libc::O_NOCTTY | if append { 0 } else { libc::O_TRUNC };
        let create = |path: &Path| {
            let file = OpenOptions::new().write(true).create(true).custom_flags(flags).open(path);
            file.blame(Fault::job, format!("cannot open {} for output", path.display()))
        };
        let redirected = |result: nix::Result<()>| result.blame(Fault::job, "cannot redirect");
        let (stdout, stderr) = (self.job.stdout(), self.job.stderr());
        let output = create(&stdout)?;
        redirected(dup2_stdout(&output).and_then(|()| dup2_stderr(&output)))?;
        if stderr != stdout {
            redirected(dup2_stderr(create(&stderr)?))?;
        }
        if let Some(path) = self.job.stdin() {
            let input = File::options().read(true).custom_flags(libc::O_NOCTTY).open(&path);
            let doing = format!("cannot open {} for input", path.display());
            redirected(dup2_stdin(input.blame(Fault::job, doing)?))?;
        }
        Ok(())
    }

    fn execute(
        &self,
        variables: &Variables,
        limits: &[ResourceLimit],
    ) -> Result<Infallible, Fault> {
        let doing = format!("cannot execute {}", self.path.display());
        access(self.path, AccessFlags::X_OK).blame(Fault::job, &doing)?;
        let given =
            self.payload.invocation.iter().flat_map(|it| &it.arguments).map(|it| it.to_vec());
        let arguments =
            c_strings([self.path.as_os_str().as_bytes().into()].into_iter().chain(given))?;
        let entry = |(name, value): (&Vec<u8>, &Vec<u8>)| [name, &b"="[..], value].concat();
        let entries = c_strings(variables.iter().map(entry))?;
        let (argv, envp) = (pointers(&arguments), pointers(&entries));
        let ready = Outcome { kind: outcome::Kind::Ran.into(), ..Outcome::default() };
        self.progress.send(&ready.encode_to_vec()).blame(Fault::job, &doing)?;

        // These come last, and nothing is allocated after them, because they may be very tight.
        limits.iter().try_for_each(impose).blame(Fault::job, "cannot set a resource limit")?;
        SigSet::empty().thread_set_mask().blame(Fault::job, &doing)?;
        // SAFETY: both lists end in a null pointer, and their strings outlive the call.
        unsafe { libc::execve(argv[0], argv.as_ptr(), envp.as_ptr()) };
        Err(self.explain(Errno::last()))
    }

    /// The script is known to be executable, so most errors are about its interpreter.
    fn explain(&self, errno: Errno) -> Fault {
        let first_line =
            self.payload.script.split(|&byte| byte == b'\n').next().unwrap_or_default();
        let named = first_line.strip_prefix(b"#!").unwrap_or_default().trim_ascii_start();
        let interpreter = named.split(|byte| b" \t".contains(byte)).next().unwrap_or_default();
        let Fault(outcome) = Fault::job(match errno {
            Errno::E2BIG | Errno::ENOMEM | Errno::EAGAIN => format!("execve(): {}", errno.desc()),
            _ => format!(
                "execve(): bad interpreter({}): {}",
                interpreter.escape_ascii(),
                errno.desc()
            ),
        });
        Fault(Outcome { exit_code: errno as u32, ..outcome })
    }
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
        assert_eq!(super::LIMITS.map(|(name, _)| name), muster_core::syntax::rlimit::NAMES);
    }
}
