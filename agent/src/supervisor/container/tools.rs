//! Runs a runtime's programs, from a task's process.
//!
//! That process keeps its signals blocked. So when the job is cancelled, the program gets SIGTERM and
//! can remove its temporary files before the task ends.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;

use crate::machine::process::DEFAULT_PATH;
use crate::supervisor::environment::{Variables, matches};
use crate::supervisor::job::LaunchedJob;
use crate::supervisor::{hooks, sys};

/// The job's variables that a runtime does not get: those of one task, those that would change its
/// programs, and those of enroot that only the site may set. Given any of PMIx's, enroot's hook
/// `50-slurm-pmi.sh` would fail for want of slurmd's folders.
const WITHHELD: &str = "SLURM_PROCID SLURM_LOCALID SLURM_TASK_PID PMIX_* PMI_FD PMI_RANK \
    LD_LIBRARY_PATH LD_PRELOAD BASH_ENV ENROOT_LIBRARY_PATH ENROOT_SYSCONF_PATH ENROOT_RUNTIME_PATH \
    ENROOT_CACHE_PATH ENROOT_DATA_PATH ENROOT_TEMP_PATH ENROOT_ZSTD_OPTIONS ENROOT_TRANSFER_RETRIES \
    ENROOT_CONNECT_TIMEOUT ENROOT_MAX_CONNECTIONS ENROOT_ALLOW_HTTP";
/// How much of a failed program's output is shown.
const TAIL_LINES: usize = 20;
const LINE_BYTES: u64 = 4096;
/// The most that is read of a program's result, such as a manifest, or of an entrypoint's output.
const OUTPUT_BYTES: u64 = 8 << 20;
/// After this long a silence, a user who waits is told that the work goes on.
const SILENCE: Duration = Duration::from_secs(30);

pub struct Tools {
    /// The job's, with the agent's `PATH`.
    pub variables: Variables,
    /// Only a step's first node shows progress.
    shows_progress: bool,
}

impl Tools {
    pub fn new(job: &LaunchedJob, mut variables: Variables, shows_progress: bool) -> Self {
        variables.retain(|name, _| !WITHHELD.split(' ').any(|pattern| matches(pattern, name)));
        let path = std::env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into());
        let path = [path.as_bytes(), b":/usr/sbin:/sbin"].concat();
        variables.insert("PATH".into(), job.commands.before(Some(&path)));
        Self { variables, shows_progress }
    }

    pub fn variable(&self, name: &str) -> Option<&Path> {
        let value = self.variables.get(name.as_bytes()).filter(|value| !value.is_empty())?;
        Some(Path::new(OsStr::from_bytes(value)))
    }

    pub fn set(&mut self, name: &str, value: impl AsRef<OsStr>) {
        self.variables.insert(name.into(), value.as_ref().as_bytes().into());
    }

    pub fn find(&self, program: &str) -> Option<PathBuf> {
        let folders = std::env::split_paths(self.variable("PATH")?);
        folders.map(|folder| folder.join(program)).find(|path| path.is_absolute() && path.is_file())
    }

    pub fn command(&self, program: &str) -> Result<Command, String> {
        let path = self.find(program).ok_or_else(|| format!("{program} is not installed"))?;
        let mut command = hooks::command(&path, &self.variables);
        // The task may be bound to one CPU. The step's cpuset narrows this set to the step's own.
        let mut all = CpuSet::new();
        (0..CpuSet::count()).try_for_each(|cpu| all.set(cpu)).map_err(|it| it.to_string())?;
        // SAFETY: this is one system call.
        unsafe { command.pre_exec(move || Ok(sched_setaffinity(Pid::from_raw(0), &all)?)) };
        Ok(command)
    }

    pub fn progress(&self, text: &str) {
        if self.shows_progress {
            say(text);
        }
    }

    /// Runs a program. Its output is shown only if it fails.
    pub fn run(&self, command: Command) -> Result<(), String> {
        self.watch(command, None, |_| false)
    }

    /// As `run`, but the lines that `is_progress` picks are shown as they come.
    pub fn run_aloud(&self, command: Command, is_progress: fn(&str) -> bool) -> Result<(), String> {
        self.watch(command, None, is_progress)
    }

    /// As `run`, and returns the standard output.
    pub fn output(&self, command: Command) -> Result<Vec<u8>, String> {
        let file = memory_file()?;
        self.watch(command, Some(&file), |_| false)?;
        Ok(contents(&file))
    }

    /// The error never repeats the program's output, because errors go to the cluster's log and a
    /// registry's addresses can hold tokens.
    fn watch(
        &self,
        mut command: Command,
        stdout: Option<&File>,
        is_progress: fn(&str) -> bool,
    ) -> Result<(), String> {
        check_interrupted()?;
        let program = Path::new(command.get_program()).file_name().unwrap_or_default();
        let program = program.to_string_lossy().into_owned();
        let mut tail = VecDeque::new();
        let run = || {
            let (reader, writer) = io::pipe()?;
            match stdout {
                Some(file) => command.stdout(file.try_clone()?),
                None => command.stdout(writer.try_clone()?),
            };
            let mut child = command.stderr(writer).spawn()?;
            drop(command);
            let began = Instant::now();
            let mut reader = BufReader::new(reader);
            loop {
                while reader.buffer().is_empty()
                    && !sys::wait_for(&[reader.get_ref()], Some(Instant::now() + SILENCE))
                {
                    self.progress(&format!(
                        "{program} has run for {} s",
                        began.elapsed().as_secs()
                    ));
                }
                let mut line = Vec::new();
                if reader.by_ref().take(LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
                    return child.wait();
                }
                let line = String::from_utf8_lossy(line.trim_ascii()).into_owned();
                if is_progress(&line) {
                    self.progress(&line);
                } else if !line.is_empty() {
                    tail.drain(..tail.len().saturating_sub(TAIL_LINES - 1));
                    tail.push_back(line);
                }
            }
        };
        let status = run().map_err(|error: io::Error| format!("cannot run {program}: {error}"))?;
        if status.success() {
            return Ok(());
        }
        check_interrupted()?;
        tail.iter().for_each(|line| say(line));
        Err(format!("{program} failed with {status}"))
    }
}

/// Writes a line to the task's standard error, without the control characters that an image or a
/// registry may have put in it.
pub fn say(text: &str) {
    let line = format!("container: {}\n", text.replace(char::is_control, " "));
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Fails if a signal waits that will end the task.
pub fn check_interrupted() -> Result<(), String> {
    // SAFETY: all zeros is a valid set, which the calls only fill and read.
    let is_pending = |&signal: &i32| unsafe {
        let mut pending = std::mem::zeroed();
        libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, signal) == 1
    };
    let ending = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM];
    if ending.iter().any(is_pending) { Err("it was interrupted".into()) } else { Ok(()) }
}

pub fn memory_file() -> Result<File, String> {
    let file = memfd_create("container", MFdFlags::MFD_CLOEXEC);
    file.map(File::from).map_err(|error| format!("cannot make a file in memory: {error}"))
}

pub fn contents(mut file: &File) -> Vec<u8> {
    let mut bytes = Vec::new();
    let _ = file.rewind().and_then(|()| file.take(OUTPUT_BYTES).read_to_end(&mut bytes));
    bytes
}
