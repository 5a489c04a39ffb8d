//! `muster logs`: prints the output of a job, an array or a step, and follows it until that ends.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::pin::pin;
use std::time::{Duration, Instant};

use clap::Args;
use muster_client::console::{self, Exit};
use muster_client::{ClusterConnection, EventStream};
use muster_commands::queries::refusals::{granted, refused};
use muster_commands::queries::wait::read_patiently;
use muster_commands::views::states;
use muster_commands::views::step::SlurmStepId;
use muster_commands::views::target::JobSelector;
use muster_proto::v1::{Answer, EventsQuery, JobState, JobView, StepView, job_spec};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::syntax::counted;

use super::file::{OutputFile, modified_ms};
use super::paths::{Stream, name_at_launch, script_file, step_files};
use super::printer::FilePrinter;
use crate::PROGRAM_NAME;
use crate::attempts::{attempts_query, tasks_of};

const FILE_POLL: Duration = Duration::from_millis(200);
/// A reading of the jobs is followed by a pause of this many times its length.
const REST_FACTOR: u32 = 10;
/// For so long after a start, a file that is older than the start is one that the node has yet to
/// truncate. The file's time may lag by `CLOCK_SLACK_MS`.
const LAUNCH_SPAN_MS: i64 = 10_000;
const CLOCK_SLACK_MS: i64 = 20;
const UNREADABLE_NAMED: usize = 10;

#[derive(Args)]
pub struct LogsArgs {
    /// Wait for the job to start, and go on printing until it ends
    #[arg(short, long)]
    follow: bool,
    /// Print only the file of --output
    #[arg(long, conflicts_with = "stderr")]
    stdout: bool,
    /// Print only the file of --error, which is that of --output unless the job named another
    #[arg(long)]
    stderr: bool,
    /// A job, an array, tasks or a step, such as 12, 13_4, 13_[1-3] or 12.0
    #[arg(value_name = "JOB")]
    job: String,
}

/// The files of the named jobs, as of one answer of the cluster.
#[derive(Default)]
struct Listing {
    files: Vec<ListedFile>,
    /// Whether more may be written.
    is_live: bool,
    /// Whether any of the named jobs or steps has started.
    has_started: bool,
    /// Whether several tasks of an array are named, whose files may be still to come.
    has_more_tasks: bool,
    /// The ids whose events may change the listing, and the last entry that it reflects.
    ids: BTreeSet<u64>,
    index: u64,
}

struct ListedFile {
    file: OutputFile,
    /// Set while the file's writer runs.
    running_since_ms: Option<i64>,
}

impl LogsArgs {
    pub async fn run(self) -> Result<(), Exit> {
        let target = JobSelector::parse(&self.job).filter(|it| it.step != Some(SlurmStepId::Other));
        let target = target.ok_or_else(|| {
            Exit::error(format_args!("{} is not the id of a job or a step", self.job))
        })?;
        let mut connection = ClusterConnection::find()?;
        // Fail now if the cluster cannot be reached. Later outages are waited out.
        granted(connection.read(muster_commands::queries::name_query()).await?)?;
        let mut printer = FilePrinter::default();
        let mut finished = BTreeSet::<PathBuf>::new();
        let mut is_first = true;
        let mut has_warned = false;
        let listing = loop {
            let began = Instant::now();
            let listing = self.list(&mut connection, &target).await?;
            let rest = began.elapsed() * REST_FACTOR;
            printer.names_files |= listing.files.len() > 1 || self.follow && listing.has_more_tasks;
            if !(self.follow && listing.is_live) {
                break listing;
            }
            if std::mem::take(&mut is_first) && !listing.has_started {
                console::advise(PROGRAM_NAME, format_args!("waiting for {target} to start"));
            }
            let mut changed = pin!(async {
                tokio::time::sleep(rest).await;
                next_change(&connection, &listing).await
            });
            let mut unfinished = Vec::from_iter(&listing.files);
            unfinished
                .retain(|it| it.running_since_ms.is_some() || !finished.contains(&it.file.path));
            loop {
                for listed in unfinished.iter().filter(|listed| !listed.awaits_truncation()) {
                    // The last pass reports every file that is still unreadable.
                    if let Err(error) = printer.print(&listed.file)?
                        && !listed.is_launching()
                        && !std::mem::replace(&mut has_warned, true)
                    {
                        let cause = listed.file.explain(&error);
                        console::notice(PROGRAM_NAME, format_args!("warning: cannot read {cause}"));
                    }
                }
                let ended = unfinished.extract_if(.., |listed| listed.running_since_ms.is_none());
                finished.extend(ended.map(|listed| listed.file.path.clone()));
                if let Ok(result) = tokio::time::timeout(FILE_POLL, &mut changed).await {
                    break result?;
                }
            }
        };
        if !listing.has_started {
            let how = match listing.is_live {
                true => "has not started yet; `muster logs -f` waits for it",
                false => "never started, so it has no output",
            };
            return Err(Exit::error(format_args!("{} {how}", subject(&target))));
        }
        print_rest(&mut printer, &listing)
    }

    fn streams(&self) -> impl Iterator<Item = Stream> + use<> {
        let wanted = [(Stream::Output, !self.stderr), (Stream::Errors, !self.stdout)];
        wanted.into_iter().filter_map(|(stream, is_wanted)| is_wanted.then_some(stream))
    }

    async fn list(
        &self,
        connection: &mut ClusterConnection,
        target: &JobSelector,
    ) -> Result<Listing, Exit> {
        let step = match target.step {
            Some(SlurmStepId::Numbered(id)) => Some(id),
            _ => None,
        };
        let Answer { mut jobs, index, .. } = load(connection, target, step.is_some()).await?;
        if let [only] = &mut jobs[..]
            && script_file(only, Stream::Output).is_some_and(|file| !file.path.exists())
        {
            name_at_launch(connection, only).await;
        }
        let mut listing = Listing { index, ..Listing::default() };
        let tasks = jobs.iter().filter(|job| !job.requeued).map(|job| tasks_of(job).len());
        listing.has_more_tasks = tasks.sum::<u32>() > 1;
        for job in &jobs {
            listing.ids.insert(job.tasks.as_ref().map_or(job.id, |tasks| tasks.array));
            let is_live = !job.requeued && states::LIVE.contains(&job.state());
            match step.map(|id| job.steps.iter().find(|step| step.id == id)) {
                None => listing.add_script(self, job, is_live),
                Some(Some(step)) => listing.add_step(self, job, step),
                // The components of a job number their steps together, so only one may have the step.
                Some(None) => listing.is_live |= is_live && !is_in_sibling(&jobs, job, step),
            }
        }
        listing.settle(target, &jobs)?;
        Ok(listing)
    }
}

/// Reads the attempts, sorted by task. For any component of a heterogeneous job it reads all, since
/// the first has the script.
async fn load(
    connection: &ClusterConnection,
    target: &JobSelector,
    steps: bool,
) -> Result<Answer, Exit> {
    let read = |target: JobSelector| {
        read_patiently(connection, attempts_query(&target, steps), PROGRAM_NAME)
    };
    let mut answer = read(target.clone()).await?;
    let first = answer.jobs.first().ok_or_else(|| refused(refuse(Code::InvalidJobId)))?;
    let later = first.spec.as_ref().and_then(|spec| spec.component).filter(|it| it.offset > 0);
    if let Some(component) = later
        && answer.jobs.iter().all(|job| job.steps.is_empty())
    {
        answer = read(JobSelector::whole(component.first)).await?;
    }
    let task = |job: &JobView| Some(job.tasks.as_ref()?.ranges.first()?.first);
    answer.jobs.sort_by_key(|job| (task(job), job.id, job.attempt));
    Ok(answer)
}

fn is_in_sibling(jobs: &[JobView], job: &JobView, step: Option<u32>) -> bool {
    let has_step = |other: &JobView| other.steps.iter().any(|it| Some(it.id) == step);
    job.tasks.is_none() && jobs.iter().any(|other| !other.requeued && has_step(other))
}

fn subject(target: &JobSelector) -> String {
    format!("{} {target}", if target.step.is_some() { "step" } else { "job" })
}

impl Listing {
    fn add_script(&mut self, args: &LogsArgs, job: &JobView, is_live: bool) {
        self.is_live |= is_live;
        self.has_started |= job.start_ms.is_some();
        let running_since_ms = job.start_ms.filter(|_| is_live);
        let files = args.streams().filter_map(|stream| script_file(job, stream));
        self.files.extend(files.map(|file| ListedFile { file, running_since_ms }));
    }

    fn add_step(&mut self, args: &LogsArgs, job: &JobView, step: &StepView) {
        let running_since_ms = Some(step.start_ms).filter(|_| step.state() == JobState::Running);
        self.is_live |= running_since_ms.is_some();
        self.has_started = true;
        let files = args.streams().flat_map(|stream| step_files(job, step, stream));
        self.files.extend(files.map(|file| ListedFile { file, running_since_ms }));
    }

    /// Leaves each regular file listed once, and fails if the jobs write to none.
    fn settle(&mut self, target: &JobSelector, jobs: &[JobView]) -> Result<(), Exit> {
        let device =
            self.files.iter().find(|it| it.file.is_device()).map(|it| it.file.path.clone());
        // Attempts and tasks may share a file, which is followed if any of them runs.
        let running = self.files.iter().filter(|it| it.running_since_ms.is_some());
        let running = BTreeSet::from_iter(running.map(|it| it.file.path.clone()));
        let mut seen = BTreeSet::new();
        self.files.retain(|ListedFile { file, running_since_ms }| {
            let is_superseded = running_since_ms.is_none() && running.contains(&file.path);
            !file.is_device() && !is_superseded && seen.insert(file.path.clone())
        });
        let is_batch = |job: &JobView| {
            job.spec.as_ref().is_some_and(|spec| spec.kind() == job_spec::Kind::Batch)
        };
        let is_step = matches!(target.step, Some(SlurmStepId::Numbered(_)));
        let job = JobSelector { step: None, ..target.clone() };
        let cause = match device {
            _ if jobs.iter().all(|job| job.imported) => {
                "was imported from another scheduler, without its paths".to_owned()
            }
            _ if !self.files.is_empty() => return Ok(()),
            Some(device) => format!("has no output file: it writes to {}", device.display()),
            None if !is_step && !jobs.iter().any(is_batch) => format!(
                "has no output file: it writes to its srun or salloc. \
                 `muster logs {job}.0` shows a step that had --output"
            ),
            None if !is_step || !self.has_started => return Ok(()),
            None if jobs.iter().any(is_batch) => format!(
                "has no file of its own: it writes to its srun. `muster logs {job}` shows the script's"
            ),
            None => "has no output file: it writes to its srun".into(),
        };
        Err(Exit::error(format_args!("{} {cause}", subject(target))))
    }
}

impl ListedFile {
    fn is_launching(&self) -> bool {
        let now_ms = jiff::Timestamp::now().as_millisecond();
        self.running_since_ms.is_some_and(|start| now_ms - start < LAUNCH_SPAN_MS)
    }

    /// Whether the file still has what an earlier job or attempt left in it.
    fn awaits_truncation(&self) -> bool {
        let start = self.running_since_ms.unwrap_or_default() - CLOCK_SLACK_MS;
        self.is_launching() && self.file.path.metadata().is_ok_and(|it| modified_ms(&it) < start)
    }
}

/// Returns once one of the jobs or steps has started or ended.
async fn next_change(connection: &ClusterConnection, listing: &Listing) -> Result<(), Exit> {
    let kinds = ["job_started", "job_ended", "step_started", "step_ended", "tasks_split"];
    let query = EventsQuery {
        from_index: listing.index + 1,
        jobs: listing.ids.iter().copied().collect(),
        kinds: kinds.map(String::from).into(),
        follow: true,
        ..EventsQuery::default()
    };
    let mut stream = EventStream::new(connection, query, PROGRAM_NAME).already_answered();
    loop {
        let page = stream.next().await?;
        page.refused.map_or(Ok(()), |refusal| Err(refused(refusal)))?;
        if !page.events.is_empty() {
            return Ok(());
        }
    }
}

/// Prints what is left of every file, and names those that cannot be read.
fn print_rest(printer: &mut FilePrinter, listing: &Listing) -> Result<(), Exit> {
    let mut unreadable = Vec::new();
    for ListedFile { file, .. } in &listing.files {
        unreadable.extend(printer.print(file)?.err().map(|error| file.explain(&error)));
    }
    let more = unreadable.len().saturating_sub(UNREADABLE_NAMED) as u64;
    unreadable.truncate(UNREADABLE_NAMED);
    unreadable.extend((more > 0).then(|| counted(more, "other file")));
    let exit = Exit::silent(u8::from(!unreadable.is_empty()));
    Err(unreadable
        .iter()
        .fold(exit, |exit, it| exit.and_error(format!("this host cannot read {it}"))))
}
