//! Where `--input`, `--output` and `--error` lead: to `srun` itself, or to files that the nodes open.

use std::ffi::OsStr;
use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytes::Bytes;
use muster_client::console::Exit;
use muster_proto::v1::{JobView, Route, TaskOptions, route};
use muster_slurm::syntax::filename::{Fields, Place};
use muster_slurm::syntax::{filename, number};
use muster_slurm::units::{JobId, StepId};

use crate::attach::{Lines, Sink, Streams};

/// As they were typed. Empty is the default.
#[derive(Debug, Default)]
pub struct Asked {
    pub stdin: Bytes,
    pub stdout: Bytes,
    pub stderr: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Way {
    /// `srun`'s own stream, for one rank or for all.
    Own(Option<u32>),
    /// One file for all tasks, which `srun` opens.
    Here(Bytes),
    OnNodes(Bytes),
}

impl Way {
    /// A number is a rank only if the step can have so many tasks.
    pub fn of(text: &Bytes, most_tasks: u32) -> Self {
        let rank = str::from_utf8(text).ok().and_then(number).filter(|&rank| rank < most_tasks);
        let at = |node, index| {
            sample(text, node, Place { step: StepId(0), node_index: index, rank: index })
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
            sample(pattern, "", Place { step: StepId(step), node_index: 0, rank: 0 })
        };
        matches!(self, Self::Here(pattern) if at(pattern, 0) != at(pattern, 1))
    }
}

/// What a pattern depends on is told by expanding it twice.
fn sample(pattern: &[u8], node: &str, place: Place) -> Vec<u8> {
    filename::expand_at(
        pattern,
        &Fields { job: JobId(0), task: None, name: "", user: "", node },
        Some(place),
    )
}

pub struct Routes {
    stdin: Way,
    stdout: Way,
    stderr: Way,
}

/// The input, if `srun` reads it, the output and the errors.
pub struct Files(Option<File>, File, File);

impl Routes {
    pub fn new(asked: &Asked, most_tasks: u32) -> Self {
        let stderr = if asked.stderr.is_empty() { &asked.stdout } else { &asked.stderr };
        let [stdin, stdout, stderr] =
            [&asked.stdin, &asked.stdout, stderr].map(|it| Way::of(it, most_tasks));
        Self { stdin, stdout, stderr }
    }

    pub fn describe(&self, tasks: &mut TaskOptions) {
        (tasks.stdin, tasks.stdout, tasks.stderr) =
            (self.stdin.route(), self.stdout.route(), self.stderr.route());
    }

    /// Whether the files can be opened only once the step has its id.
    pub fn name_step(&self) -> bool {
        [&self.stdin, &self.stdout, &self.stderr].into_iter().any(Way::names_step)
    }

    pub fn open(&self, job: &JobView, step: u32, append: bool) -> Result<Files, Exit> {
        let name = job.spec.as_ref().map_or("", |spec| &spec.name);
        let user = job.owner.as_ref().map_or("", |owner| &owner.name);
        let task =
            job.tasks.as_ref().and_then(|it| Some((JobId(it.array), it.ranges.first()?.first)));
        let fields = Fields { job: JobId(job.id), task, name, user, node: "" };
        let open = |stream: &str, pattern: &[u8], open: &dyn Fn(&OsStr) -> io::Result<File>| {
            let place = Place { step: StepId(step), node_index: 0, rank: 0 };
            let path = filename::expand_at(pattern, &fields, Some(place));
            let path = OsStr::from_bytes(&path);
            open(path).map_err(|error| {
                Exit::error(format_args!(
                    "Could not open {stream} file {}: {error}",
                    path.display()
                ))
            })
        };
        // Always appending, so that a script which writes to the same file is not overwritten.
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
            Way::Own(_) => Some(Sink::own(io::stdin())?),
            Way::Here(pattern) => Some(open("stdin", pattern, &|path| File::open(path))?),
            Way::OnNodes(_) => None,
        };
        let output = |stream, way: &Way, own: Result<File, Exit>| match way {
            Way::Here(pattern) => open(stream, pattern, &create),
            _ => own,
        };
        let stdout = output("stdout", &self.stdout, Sink::own(io::stdout()))?;
        Ok(Files(input, stdout, output("stderr", &self.stderr, Sink::own(io::stderr()))?))
    }

    pub fn streams(
        &self,
        Files(input, stdout, stderr): Files,
        options: &TaskOptions,
        tasks: u32,
    ) -> Streams {
        let TaskOptions { terminal, label, unbuffered, .. } = *options;
        let sink = |file| Sink::new(file, Lines::new(tasks, label, unbuffered || terminal));
        let input_rank = match self.stdin {
            _ if terminal => Some(0),
            Way::Own(rank) => rank,
            _ => None,
        };
        Streams { input, input_rank, stdout: sink(stdout), stderr: sink(stderr), terminal }
    }
}
