//! Where `--input`, `--output` and `--error` lead: to `srun` itself, or to files that the nodes
//! open.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytes::Bytes;
use muster_client::console::Exit;
use muster_proto::v1::{JobView, Route, TaskOptions, route};
use muster_slurm::syntax::filename::{PatternValues, TaskPosition};
use muster_slurm::syntax::{filename, number};
use muster_slurm::units::{JobId, StepId};

use crate::step_io::{LineMerger, LocalStreams, OutputSink};

/// The three options as they were typed. An empty value means the default.
#[derive(Clone, Debug, Default)]
pub struct StdioOptions {
    pub stdin: Bytes,
    pub stdout: Bytes,
    pub stderr: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StdioDestination {
    /// `srun`'s own stream, for one rank or for all.
    Own(Option<u32>),
    /// One file for all tasks, which `srun` opens.
    Here(Bytes),
    OnNodes(Bytes),
}

impl StdioDestination {
    /// Interprets an option's value. A number means a rank only if it is below `most_tasks`, and
    /// otherwise a file.
    pub fn of(text: &Bytes, most_tasks: u32) -> Self {
        let rank = str::from_utf8(text).ok().and_then(number).filter(|&rank| rank < most_tasks);
        let at = |node, index| {
            sample(text, node, TaskPosition { step: StepId(0), node_index: index, rank: index })
        };
        match &text[..] {
            _ if rank.is_some() => Self::Own(rank),
            _ if [&b""[..], b"-", b"all"].iter().any(|word| text.eq_ignore_ascii_case(word)) => {
                Self::Own(None)
            }
            _ if text.eq_ignore_ascii_case(b"none") || text == "/dev/null" => {
                Self::OnNodes("/dev/null".into())
            }
            _ if at("a", 0) != at("b", 1) => Self::OnNodes(text.clone()),
            _ => Self::Here(text.clone()),
        }
    }

    fn route(&self) -> Option<Route> {
        let kind = match self {
            Self::Own(rank) => rank.map(route::Kind::Rank),
            Self::Here(_) => None,
            Self::OnNodes(pattern) => Some(route::Kind::File(pattern.clone())),
        };
        kind.map(|kind| Route { kind: Some(kind) })
    }

    fn names_step(&self) -> bool {
        let at = |pattern, step| {
            sample(pattern, "", TaskPosition { step: StepId(step), node_index: 0, rank: 0 })
        };
        matches!(self, Self::Here(pattern) if at(pattern, 0) != at(pattern, 1))
    }
}

/// Expands a pattern with sample values. Comparing two expansions shows which values the pattern
/// depends on.
fn sample(pattern: &[u8], node: &str, place: TaskPosition) -> Vec<u8> {
    filename::expand_at(
        pattern,
        &PatternValues { job: JobId(0), task: None, name: "", user: "", node },
        Some(place),
    )
}

pub struct StdioRoutes {
    stdin: StdioDestination,
    stdout: StdioDestination,
    stderr: StdioDestination,
}

/// The open files for the input (if `srun` reads it), the output and the errors.
pub struct StdioFiles(Option<File>, File, File);

impl StdioRoutes {
    pub fn new(asked: &StdioOptions, most_tasks: u32) -> Self {
        let stderr = if asked.stderr.is_empty() { &asked.stdout } else { &asked.stderr };
        let [stdin, stdout, stderr] = [&asked.stdin, &asked.stdout, stderr]
            .map(|text| StdioDestination::of(text, most_tasks));
        Self { stdin, stdout, stderr }
    }

    pub fn describe(&self, tasks: &mut TaskOptions) {
        tasks.stdin = self.stdin.route();
        tasks.stdout = self.stdout.route();
        tasks.stderr = self.stderr.route();
        let [stdout, stderr] = [&self.stdout, &self.stderr].map(|destination| match destination {
            StdioDestination::Here(pattern) => pattern.clone(),
            _ => Bytes::new(),
        });
        let folder = std::env::current_dir().ok().filter(|_| stdout.len() + stderr.len() > 0);
        tasks.srun_files = folder.map(|folder| {
            let folder = Bytes::copy_from_slice(folder.as_os_str().as_bytes());
            Box::new(muster_proto::v1::SrunFiles { folder, stdout, stderr })
        });
    }

    /// Whether the files can be opened only once the step has its id.
    pub fn name_step(&self) -> bool {
        [&self.stdin, &self.stdout, &self.stderr].into_iter().any(StdioDestination::names_step)
    }

    pub fn open(&self, job: &JobView, step: u32, append: bool) -> Result<StdioFiles, Exit> {
        let name = job.spec.as_ref().map_or("", |spec| &spec.name);
        let user = job.owner.as_ref().map_or("", |owner| &owner.name);
        let task = job
            .tasks
            .as_ref()
            .and_then(|tasks| Some((JobId(tasks.array), tasks.ranges.first()?.first)));
        let fields = PatternValues { job: JobId(job.id), task, name, user, node: "" };
        let open = |stream: &str, pattern: &[u8], open: &dyn Fn(&OsStr) -> io::Result<File>| {
            let place = TaskPosition { step: StepId(step), node_index: 0, rank: 0 };
            let path = filename::expand_at(pattern, &fields, Some(place));
            let path = OsStr::from_bytes(&path);
            open(path).map_err(|error| {
                Exit::error(format_args!(
                    "Could not open {stream} file {}: {error}",
                    path.display()
                ))
            })
        };
        // The file is always opened for appending, so that the output of a script that writes to
        // the same file is not overwritten.
        let create = |path: &OsStr| {
            let folder = Path::new(path).parent().filter(|folder| !folder.exists());
            folder.map_or(Ok(()), fs::create_dir_all)?;
            let file = OpenOptions::new().create(true).append(true).open(path)?;
            if !append && file.metadata()?.is_file() {
                file.set_len(0)?;
            }
            Ok(file)
        };
        let input = match &self.stdin {
            StdioDestination::Own(_) => Some(OutputSink::own(io::stdin())?),
            StdioDestination::Here(pattern) => {
                Some(open("stdin", pattern, &|path| File::open(path))?)
            }
            StdioDestination::OnNodes(_) => None,
        };
        let output =
            |stream, destination: &StdioDestination, own: Result<File, Exit>| match destination {
                StdioDestination::Here(pattern) => open(stream, pattern, &create),
                _ => own,
            };
        let stdout = output("stdout", &self.stdout, OutputSink::own(io::stdout()))?;
        Ok(StdioFiles(
            input,
            stdout,
            output("stderr", &self.stderr, OutputSink::own(io::stderr()))?,
        ))
    }

    pub fn streams(
        &self,
        StdioFiles(input, stdout, stderr): StdioFiles,
        options: &TaskOptions,
        tasks: u32,
    ) -> LocalStreams {
        let TaskOptions { terminal, label, unbuffered, .. } = *options;
        let sink =
            |file| OutputSink::new(file, LineMerger::new(tasks, label, unbuffered || terminal));
        let input_rank = match self.stdin {
            _ if terminal => Some(0),
            StdioDestination::Own(rank) => rank,
            _ => None,
        };
        LocalStreams { input, input_rank, stdout: sink(stdout), stderr: sink(stderr), terminal }
    }
}
