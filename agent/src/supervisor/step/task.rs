//! What only a task's process does before it begins.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use muster_proto::v1::{Outcome, Payload, outcome};
use muster_slurm::syntax::multi_prog::Programs;
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access, dup2_stderr, dup2_stdin, dup2_stdout};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::ioctl_tiocsctty;

use super::plan::Plan;
use super::{binding, scribe, variables};
use crate::spool::Commands;
use crate::supervisor::environment::Variables;
use crate::supervisor::job::{Blame, Fault};
use crate::supervisor::start::{
    Start, bad_interpreter, open_input, open_output, redirected, umask_of,
};
use crate::supervisor::task_hook;

/// A task's ends of its streams. A standard one that has none is a file, or `/dev/null`.
#[derive(Default)]
pub struct Ends {
    pub stdin: Option<OwnedFd>,
    pub stdout: Option<OwnedFd>,
    pub stderr: Option<OwnedFd>,
    pub pmi: Option<OwnedFd>,
}

impl Ends {
    pub fn descriptors(&self) -> Vec<RawFd> {
        let ends = [&self.stdin, &self.stdout, &self.stderr, &self.pmi];
        ends.into_iter().flatten().map(AsRawFd::as_raw_fd).collect()
    }

    fn install(&self) -> nix::Result<()> {
        self.stdin.iter().try_for_each(dup2_stdin)?;
        self.stdout.iter().try_for_each(dup2_stdout)?;
        self.stderr.iter().try_for_each(dup2_stderr)
    }
}

/// What all the node's tasks are given. The supervisor drops its own copy once they are forked.
pub struct Shared<'a> {
    plan: &'a Plan<'a>,
    payload: &'a Payload,
    programs: Option<Programs>,
    /// Tasks may share a file, so none writes before all have opened theirs, and closed this pipe.
    barrier: Option<(PipeReader, PipeWriter)>,
    scribes: Option<UnixStream>,
}

impl<'a> Shared<'a> {
    pub fn new(
        plan: &'a Plan,
        payload: &'a Payload,
        scribes: Option<UnixStream>,
    ) -> Result<Self, Fault> {
        let options = &plan.options;
        let programs = options.multi_prog.then(|| Programs::parse(&payload.script)).transpose();
        let has_files =
            [&options.stdout, &options.stderr].iter().any(|it| plan.file(it, 0).is_some());
        let barrier =
            has_files.then(io::pipe).transpose().blame(Fault::job, "cannot make a pipe")?;
        Ok(Self { plan, payload, programs: programs.map_err(Fault::job)?, barrier, scribes })
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        let barrier = self.barrier.iter().flat_map(|it| [it.0.as_raw_fd(), it.1.as_raw_fd()]);
        barrier.chain(self.scribes.iter().map(AsRawFd::as_raw_fd)).collect()
    }

    fn command(&self, rank: u32) -> Option<Vec<Vec<u8>>> {
        let given =
            self.payload.invocation.iter().flat_map(|it| &it.arguments).map(|it| it.to_vec());
        let words: Vec<_> = match &self.programs {
            Some(programs) => programs.command(rank)?.into_iter().chain(given.skip(1)).collect(),
            None => given.collect(),
        };
        (!words.is_empty()).then_some(words)
    }

    fn open_files(&mut self, index: usize) -> Result<(), Fault> {
        let (plan, options) = (self.plan, &self.plan.options);
        let [stdout, stderr] = [&options.stdout, &options.stderr].map(|it| plan.file(it, index));
        let is_one_file = stdout.is_some() && stdout == stderr;
        let open = |path: Option<PathBuf>| {
            path.map(|it| open_output(&it, plan.work_dir(), options.append)).transpose()
        };
        let mut files = [open(stdout)?, open(stderr.filter(|_| !is_one_file))?];
        if let Some((mut reader, writer)) = self.barrier.take() {
            drop(writer);
            reader.read(&mut [0]).blame(Fault::job, "cannot wait for the other tasks")?;
        }
        if let Some(scribes) = &self.scribes {
            let width = (plan.tasks() - 1).to_string().len();
            let label = format!("{:width$}: ", plan.ranks[index]);
            scribe::interpose(&mut files, &label, scribes)
                .blame(Fault::job, "cannot label the output")?;
        }
        let [stdout, stderr] = &files;
        redirected(stdout.iter().try_for_each(dup2_stdout))?;
        redirected((if is_one_file { stdout } else { stderr }).iter().try_for_each(dup2_stderr))?;
        let stdin = plan.file(&options.stdin, index);
        stdin.map_or(Ok(()), |path| redirected(dup2_stdin(open_input(&path)?)))
    }
}

pub fn run(
    start: &Start,
    shared: &mut Shared,
    index: usize,
    ends: &Ends,
) -> Result<Infallible, Fault> {
    let Shared { plan, payload, .. } = *shared;
    redirected(ends.install())?;
    if plan.has_terminal(index) {
        ioctl_tiocsctty(io::stdin()).blame(Fault::job, "cannot take the terminal")?;
    }
    let account = start.become_owner(payload, || Ok(()))?;
    shared.open_files(index)?;
    binding::apply(plan, index)?;
    let inherited = start.inherit(payload, account)?;
    let pmi = ends.pmi.as_ref().map(AsRawFd::as_raw_fd);
    let (pid, umask) = (std::process::id(), umask_of(payload));
    let mut variables = variables::compose(plan, index, pid, inherited, umask, pmi);
    start.settle(plan.work_dir(), &mut variables)?;
    task_hook::prolog(plan.job, &mut variables)?;

    let rank = plan.ranks[index];
    let words =
        shared.command(rank).ok_or_else(|| Fault::job(format!("task {rank} has no command")))?;
    let program = find(&words[0], &variables, &plan.job.commands);
    let inherit = |pmi| fcntl_setfd(pmi, FdFlags::empty());
    ends.pmi.iter().try_for_each(inherit).blame(Fault::job, "cannot pass on PMI_FD")?;
    Err(explain(&program, start.execute(payload, &program, words, &variables)?))
}

/// As Slurm does, this looks in the working directory after `PATH`.
fn find(name: &[u8], variables: &Variables, commands: &Commands) -> PathBuf {
    let path = |bytes| Path::new(OsStr::from_bytes(bytes));
    if name.contains(&b'/') {
        return std::env::current_dir().unwrap_or_default().join(path(name));
    }
    let fallback = commands.before(Some(b"/usr/bin:/bin"));
    let folders = variables.get(b"PATH".as_slice()).unwrap_or(&fallback);
    let mut candidates = folders.split(|&byte| byte == b':').map(|it| path(it).join(path(name)));
    let is_program = |path: &PathBuf| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    candidates.find(is_program).unwrap_or_else(|| path(name).into())
}

/// A program that does not start is one task's failure, with the error's number as its exit code.
fn explain(program: &Path, errno: Errno) -> Fault {
    let mut head = Vec::new();
    if errno == Errno::ENOENT {
        let _ = File::open(program).and_then(|file| file.take(256).read_to_end(&mut head));
    }
    let detail = match head.starts_with(b"#!") {
        true => bad_interpreter(&head, errno),
        false => format!("execve(): {}: {}", program.display(), errno.desc()),
    };
    let (kind, exit_code) = (outcome::Kind::Ran.into(), errno as u32);
    Fault(Box::new(Outcome { kind, exit_code, detail, ..Outcome::default() }))
}
