//! Works out the paths to which a script and the tasks of a step write, as the nodes and `srun` do.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use muster_client::ClusterConnection;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{JobView, Moment, StepView, route};
use muster_slurm::shape::has_script;
use muster_slurm::syntax::filename::{self, PatternValues, TaskPosition};
use muster_slurm::syntax::hostlist;
use muster_slurm::units::{JobId, StepId};

use super::file::OutputFile;

/// The most paths that are tried for a step whose pattern has both the rank and the node.
const MOST_GUESSES: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Output,
    Errors,
}

/// `None` if the attempt has no script, or has not started.
pub fn script_file(job: &JobView, stream: Stream) -> Option<OutputFile> {
    let spec = job.spec.as_ref().filter(|spec| has_script(spec))?;
    let node = &job.allocation.as_ref()?.shares.first()?.node;
    let pattern = match stream {
        Stream::Errors if !spec.stderr.is_empty() => &spec.stderr[..],
        _ if !spec.stdout.is_empty() => &spec.stdout[..],
        _ => values(job, node).default_output(),
    };
    Some(expand(job, &spec.work_dir, pattern, node, None))
}

/// The file of one task. `None` if the stream went to `srun`'s own.
pub fn task_file(
    job: &JobView,
    step: &StepView,
    stream: Stream,
    rank: u32,
    node: &str,
) -> Option<OutputFile> {
    let index = hostlist::expand(&step.nodes).ok()?.iter().position(|name| name == node);
    file_at(job, step, stream, rank, (index.unwrap_or(0), node))
}

/// The files of all of a step's tasks, some of them repeated.
pub fn step_files(job: &JobView, step: &StepView, stream: Stream) -> Vec<OutputFile> {
    let path = |rank, node| file_at(job, step, stream, rank, node).map(|file| file.path);
    let by_rank = path(0, (0, "")) != path(1, (0, ""));
    let by_node = path(0, (0, "a")) != path(0, (1, "b"));
    let world = step.spec.as_ref().and_then(|spec| spec.world.as_ref());
    let tasks = world.map_or(step.allocated.unwrap_or_default().tasks, |world| world.tasks);
    let mut nodes = hostlist::expand(&step.nodes).unwrap_or_default();
    if !by_node {
        nodes = vec![step.nodes.clone()];
    }
    let ranks = 0..if by_rank { tasks } else { 1 };
    let places = ranks.flat_map(|rank| nodes.iter().enumerate().map(move |node| (rank, node)));
    let files = places.take(MOST_GUESSES).map_while(|(rank, (index, node))| {
        file_at(job, step, stream, rank, (index, node.as_str()))
    });
    // The log does not keep which node had which rank.
    let is_guess = by_rank && (nodes.len() > 1 || world.is_some());
    files.filter(|file| !is_guess || file.path.exists()).collect()
}

fn file_at(
    job: &JobView,
    step: &StepView,
    stream: Stream,
    rank: u32,
    (index, node): (usize, &str),
) -> Option<OutputFile> {
    let spec = step.spec.as_ref()?;
    let options = spec.tasks.as_ref().filter(|options| !options.terminal)?;
    let node_index = spec.world.as_ref().map_or(0, |world| world.first_node) + index as u32;
    let place = Some(TaskPosition { step: StepId(step.id), node_index, rank });
    let route = if stream == Stream::Output { &options.stdout } else { &options.stderr };
    if let Some(route::Kind::File(pattern)) = route.as_ref().and_then(|it| it.kind.as_ref()) {
        return Some(expand(job, &options.work_dir, pattern, node, place));
    }
    let files = options.srun_files.as_ref()?;
    let pattern = if stream == Stream::Output { &files.stdout } else { &files.stderr };
    (!pattern.is_empty()).then(|| expand(job, &files.folder, pattern, "", place))
}

fn values<'a>(job: &'a JobView, node: &'a str) -> PatternValues<'a> {
    let tasks = job.tasks.as_ref();
    PatternValues {
        job: JobId(job.id),
        task: tasks.and_then(|tasks| Some((JobId(tasks.array), tasks.ranges.first()?.first))),
        name: job.spec.as_ref().map_or("", |spec| spec.owners_name.as_ref().unwrap_or(&spec.name)),
        user: job.owner.as_ref().map_or("", |owner| &owner.name),
        node,
    }
}

fn expand(
    job: &JobView,
    folder: &[u8],
    pattern: &[u8],
    node: &str,
    place: Option<TaskPosition>,
) -> OutputFile {
    let name = filename::expand_at(pattern, &values(job, node), place);
    OutputFile {
        path: Path::new(OsStr::from_bytes(folder)).join(OsStr::from_bytes(&name)),
        node: node.into(),
        owner: job.owner.as_ref().map_or(0, |owner| owner.uid),
    }
}

/// A job that is renamed while it runs keeps the files that `%x` named at its launch. This gives
/// `job` that name, if its files depend on it and the cluster can tell.
pub async fn name_at_launch(connection: &mut ClusterConnection, job: &mut JobView) -> Option<()> {
    let spec = job.spec.as_mut()?;
    [&spec.stdout, &spec.stderr].iter().any(|it| filename::uses_name(it)).then_some(())?;
    let at = Moment { index: None, time_ms: Some(job.start_ms?) };
    let then = connection.read_at(Some(at), Subject::Why(job.id)).await.ok()?.jobs.pop()?.spec?;
    spec.owners_name = then.owners_name.or(Some(then.name));
    Some(())
}
