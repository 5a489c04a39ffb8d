//! Sets up and executes one task of a step, in the task's own process.

use std::convert::Infallible;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::io::{PipeReader, PipeWriter, Read};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use muster_proto::v1::{Outcome, Payload, outcome};
use muster_slurm::syntax::multi_prog::MultiProgFile;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::unistd::{AccessFlags, access, dup2_stderr, dup2_stdin, dup2_stdout};

use super::local_step::LocalStep;
use super::pmix::PmixHandover;
use super::{binding, labeller, variables};
use crate::spool::CommandSymlinks;
use crate::supervisor::container::ContainerEntry;
use crate::supervisor::environment::Variables;
use crate::supervisor::fault::{OrFault, StartFault};
use crate::supervisor::process::start::{
    TaskSetup, bad_interpreter, open_input, open_output, redirected, umask_of,
};
use crate::supervisor::{hooks, sys};

/// A task's ends of its streams. A standard stream that is `None` here goes to a file or to
/// `/dev/null`.
#[derive(Default)]
pub struct TaskDescriptors {
    pub stdin: Option<OwnedFd>,
    pub stdout: Option<OwnedFd>,
    pub stderr: Option<OwnedFd>,
    pub pmi: Option<OwnedFd>,
}

impl TaskDescriptors {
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
pub struct SharedTaskState<'a> {
    local_step: &'a LocalStep<'a>,
    payload: &'a Payload,
    programs: Option<MultiProgFile>,
    /// Each task closes this pipe after opening its files, and waits for the others to do so. Tasks
    /// may share a file, so none may write earlier.
    barrier: Option<(PipeReader, PipeWriter)>,
    labellers: Option<UnixStream>,
    pub pmix: Option<PmixHandover>,
    pub container: Option<ContainerEntry>,
}

impl<'a> SharedTaskState<'a> {
    pub fn new(
        local_step: &'a LocalStep,
        payload: &'a Payload,
        labellers: Option<UnixStream>,
    ) -> Result<Self, StartFault> {
        let options = &local_step.options;
        let programs =
            options.multi_prog.then(|| MultiProgFile::parse(&payload.script)).transpose();
        let has_files =
            [&options.stdout, &options.stderr].iter().any(|it| local_step.file(it, 0).is_some());
        let barrier =
            has_files.then(io::pipe).transpose().or_fault(StartFault::job, "cannot make a pipe")?;
        Ok(Self {
            local_step,
            payload,
            programs: programs.map_err(StartFault::job)?,
            barrier,
            labellers,
            pmix: None,
            container: None,
        })
    }

    pub fn descriptors(&self) -> Vec<RawFd> {
        let barrier = self.barrier.iter().flat_map(|it| [it.0.as_raw_fd(), it.1.as_raw_fd()]);
        let pmix = self.pmix.iter().flat_map(PmixHandover::descriptors);
        let container = self.container.iter().flat_map(ContainerEntry::descriptors);
        let labellers = self.labellers.iter().map(AsRawFd::as_raw_fd);
        barrier.chain(labellers).chain(pmix).chain(container).collect()
    }

    fn command(&self, rank: u32) -> Option<Vec<Vec<u8>>> {
        let given = self
            .payload
            .invocation
            .iter()
            .flat_map(|invocation| &invocation.arguments)
            .map(|word| word.to_vec());
        let words: Vec<_> = match &self.programs {
            Some(programs) => programs.command(rank)?.into_iter().chain(given.skip(1)).collect(),
            None => given.collect(),
        };
        (!words.is_empty()).then_some(words)
    }

    fn open_files(&mut self, index: usize) -> Result<(), StartFault> {
        let local_step = self.local_step;
        let options = &local_step.options;
        let [stdout, stderr] =
            [&options.stdout, &options.stderr].map(|it| local_step.file(it, index));
        let is_one_file = stdout.is_some() && stdout == stderr;
        let open = |path: Option<PathBuf>| {
            path.map(|path| open_output(&path, local_step.work_dir(), options.append)).transpose()
        };
        let mut files = [open(stdout)?, open(stderr.filter(|_| !is_one_file))?];
        if let Some((mut reader, writer)) = self.barrier.take() {
            drop(writer);
            reader.read(&mut [0]).or_fault(StartFault::job, "cannot wait for the other tasks")?;
        }
        if let Some(labellers) = &self.labellers {
            let width = (local_step.tasks() - 1).to_string().len();
            let label = format!("{:width$}: ", local_step.ranks[index]);
            labeller::interpose(&mut files, &label, labellers)
                .or_fault(StartFault::job, "cannot label the output")?;
        }
        let [stdout, stderr] = &files;
        redirected(stdout.iter().try_for_each(dup2_stdout))?;
        redirected((if is_one_file { stdout } else { stderr }).iter().try_for_each(dup2_stderr))?;
        let stdin = local_step.file(&options.stdin, index);
        stdin.map_or(Ok(()), |path| redirected(dup2_stdin(open_input(&path)?)))
    }
}

pub fn run(
    setup: &TaskSetup,
    shared: &mut SharedTaskState,
    index: usize,
    ends: &TaskDescriptors,
) -> Result<Infallible, StartFault> {
    let SharedTaskState { local_step, payload, .. } = *shared;
    redirected(ends.install())?;
    if local_step.has_terminal(index) {
        sys::take_controlling_terminal().or_fault(StartFault::job, "cannot take the terminal")?;
    }
    let account = setup.become_owner(payload, || Ok(()))?;
    shared.open_files(index)?;
    binding::apply(local_step, index)?;
    let inherited = setup.inherit(payload, account)?;
    let pmi = ends.pmi.as_ref().map(AsRawFd::as_raw_fd);
    let pid = std::process::id();
    let umask = umask_of(payload);
    let mut variables = variables::compose(local_step, index, pid, inherited, umask, pmi);
    setup.enter_work_dir(local_step.work_dir(), &mut variables)?;
    shared.pmix.iter().try_for_each(|pmix| pmix.apply(index, &mut variables))?;
    hooks::task::prolog(local_step.job, &local_step.options.task_prolog, &mut variables)?;
    if let Some(container) = &mut shared.container {
        container.enter(setup, index, local_step.work_dir(), &mut variables)?;
    }
    shared.pmix.iter().try_for_each(PmixHandover::await_admission)?;

    let rank = local_step.ranks[index];
    let words = shared
        .command(rank)
        .ok_or_else(|| StartFault::job(format!("task {rank} has no command")))?;
    let program = find(&words[0], &variables, &local_step.job.commands);
    let inherit = |pmi| fcntl(pmi, FcntlArg::F_SETFD(FdFlag::empty())).map(drop);
    ends.pmi.iter().try_for_each(inherit).or_fault(StartFault::job, "cannot pass on PMI_FD")?;
    Err(explain(&program, setup.execute(payload, &program, words, &variables)?))
}

/// As Slurm does, this looks in the working directory after `PATH`.
fn find(name: &[u8], variables: &Variables, commands: &CommandSymlinks) -> PathBuf {
    let path = |bytes| Path::new(OsStr::from_bytes(bytes));
    if name.contains(&b'/') {
        return std::env::current_dir().unwrap_or_default().join(path(name));
    }
    let fallback = commands.before(Some(b"/usr/bin:/bin"));
    let folders = variables.get(b"PATH".as_slice()).unwrap_or(&fallback);
    let mut candidates =
        folders.split(|&byte| byte == b':').map(|folder| path(folder).join(path(name)));
    let is_program = |path: &PathBuf| path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    candidates.find(is_program).unwrap_or_else(|| path(name).into())
}

/// A program that does not start is one task's failure, with the error's number as its exit code.
fn explain(program: &Path, errno: Errno) -> StartFault {
    let mut head = Vec::new();
    if errno == Errno::ENOENT {
        let _ = File::open(program).and_then(|file| file.take(256).read_to_end(&mut head));
    }
    let detail = match head.starts_with(b"#!") {
        true => bad_interpreter(&head, errno),
        false => format!("execve(): {}: {}", program.display(), errno.desc()),
    };
    let kind = outcome::Kind::Ran.into();
    let exit_code = errno as u32;
    StartFault(Box::new(Outcome { kind, exit_code, detail, ..Outcome::default() }))
}
