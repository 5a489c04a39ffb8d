//! `seff`: how much of what a job held it used, and what it cost.

mod live;
mod peak;
mod suggest;
#[cfg(test)]
mod tests;
mod usage;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{ClusterConnection, console};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{HistoryQuery, JobState, JobView};
use muster_slurm::syntax::duration::padded;
use muster_slurm::tres::decimal_of_millionths as decimal;
use muster_slurm::units::Time;

use self::usage::JobEfficiency;
pub use self::usage::size;
use crate::accounting::row::{count_by_state, state_of};
use crate::options::{CommandSyntax, OperandOrder, Opt};
use crate::table::MemoryUnits;
use crate::views::job::DisplayedJob;
use crate::views::target;
use crate::views::target::JobSelector;
use crate::{output, queries};

const NAME: &str = "seff";

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, muster_client::block_on(run(&args)))
}

pub(crate) fn command() -> CommandSyntax<()> {
    CommandSyntax {
        name: NAME,
        operands: "JOB[_TASK]",
        summary: "Show how well a job used its CPUs, memory and GPUs, what it cost, and what to \
                  ask for next time. The id of an array gives a summary of its tasks.",
        order: OperandOrder::Permute,
        misuse_status: 1,
        options: vec![Opt::help().short('h'), Opt::usage(), Opt::version()],
    }
}

async fn run(args: &[OsString]) -> Result<(), Exit> {
    let [id] = &command().parse(&mut (), args)?[..] else {
        return Err(Exit::error("name one job, as in `seff 12` or `seff 12_3`"));
    };
    let target = id.to_str().and_then(JobSelector::parse).filter(|target| target.step.is_none());
    let target = target.ok_or_else(|| Exit::error(format!("Invalid job id: {}", id.display())))?;
    let filter = Some(target::filter([&target]));
    let query = HistoryQuery { filter, every_attempt: true, steps: true, ..Default::default() };
    let mut connection = ClusterConnection::find()?;
    let answer = queries::loaded("seff:", connection.read(Subject::History(query)).await)?;
    let attempts = Vec::from_iter(
        DisplayedJob::all(&answer, MemoryUnits::default()).map(DisplayedJob::with_task_listed),
    );
    let report = EfficiencyReport::new(&attempts);
    let mut report = report.ok_or_else(|| Exit::silent(2).and_bare("Job not found."))?;
    report.measure(&connection, usize::MAX).await;
    report.suggest(&mut connection).await;
    output::print(&output::style(NAME), answer.now_ms, |page| {
        report.lines().into_iter().try_for_each(|line| page.line(line))
    })
}

/// The report on a job or an array. The efficiency is that of each job's last attempt, and the cost
/// covers all attempts.
pub struct EfficiencyReport<'a> {
    attempts: Vec<DisplayedJob<'a>>,
    /// The last attempt of each job. There is at least one.
    lasts: Vec<DisplayedJob<'a>>,
    /// For a running job that was measured: its record as if it ended now, or why that is not known.
    so_far: Option<Result<JobView, String>>,
    suggestion: Option<String>,
}

impl<'a> EfficiencyReport<'a> {
    pub fn new(attempts: &[DisplayedJob<'a>]) -> Option<Self> {
        let attempts = of_latest_jobs(attempts);
        let lasts: BTreeMap<_, _> = attempts.iter().map(|job| (job.view.id, *job)).collect();
        let lasts = Vec::from_iter(lasts.into_values());
        (!lasts.is_empty()).then_some(Self { attempts, lasts, so_far: None, suggestion: None })
    }

    /// `None` for a whole array.
    fn sole_job(&self) -> Option<DisplayedJob<'a>> {
        match self.lasts[..] {
            [job] if job.index().is_some() || job.array().is_none() => Some(job),
            _ => None,
        }
    }

    /// Asks the nodes of a running job, unless the job and its steps have over `most_parts` parts on
    /// them. Nodes know nothing of a past moment.
    pub async fn measure(&mut self, connection: &ClusterConnection, most_parts: usize) {
        let Some(job) = self.sole_job() else { return };
        let is_on_nodes = [JobState::Running, JobState::Suspended].contains(&job.state());
        if is_on_nodes && connection.historical_source().is_none() {
            self.so_far = Some(live::so_far(connection, job, most_parts).await);
        }
    }

    /// Call this after `measure`. A query that fails costs only this line of the report.
    async fn suggest(&mut self, connection: &mut ClusterConnection) {
        let job = self.lasts.iter().find(|job| job.view.start_ms.is_some());
        let job = job.unwrap_or(&self.lasts[0]);
        let ends = self.lasts.iter().map(|job| job.view.end_ms.unwrap_or(job.now_ms));
        let until = Time(ends.max().unwrap_or(job.now_ms));
        let Ok(mut found) = suggest::earlier_runs(connection, job, until).await else {
            self.suggestion =
                Some("Suggested: not known, since earlier runs could not be read".into());
            return;
        };
        suggest::drop_other_scripts(connection, job, &mut found).await;
        let is_own = |id: u64| self.lasts.binary_search_by_key(&id, |own| own.view.id).is_ok();
        let others = DisplayedJob::all(&found, job.units).filter(|run| !is_own(run.view.id));
        let so_far = self.so_far.iter().flatten().next();
        let own = self.attempts.iter().map(|run| DisplayedJob {
            view: so_far.filter(|_| !run.has_ended()).unwrap_or(run.view),
            ..*run
        });
        self.suggestion = suggest::line(job, &Vec::from_iter(own.chain(others)));
    }

    /// The record that the efficiency is taken from, or `None` for a whole array.
    pub fn rated(&self) -> Option<&JobView> {
        let job = self.sole_job()?;
        Some(self.so_far.iter().flatten().next().unwrap_or(job.view))
    }

    pub fn lines(&self) -> Vec<String> {
        let mut lines = match self.sole_job().zip(self.rated()) {
            Some((job, view)) => {
                let failure = self.so_far.as_ref().and_then(|so_far| so_far.as_ref().err());
                one(&DisplayedJob { view, ..job }, failure)
            }
            None => summary(&self.lasts),
        };
        lines.extend(self.suggestion.clone());
        let is_imported = self.attempts.iter().any(|job| job.view.imported);
        lines.extend(is_imported.then(|| "Imported: from another scheduler's records".into()));
        lines.extend(cost(&self.attempts));
        lines
    }
}

/// An imported history may have one id for several jobs. This keeps the attempts of the last job
/// with each id, in order.
fn of_latest_jobs<'a>(attempts: &[DisplayedJob<'a>]) -> Vec<DisplayedJob<'a>> {
    let mut attempts = attempts.to_vec();
    attempts.sort_by_key(|job| (job.view.id, job.view.end_ms.filter(|_| job.view.imported)));
    let of_one_id = attempts.chunk_by(|a, b| a.view.id == b.view.id);
    let is_same_job = |earlier: &DisplayedJob, later: &DisplayedJob| {
        let is_cut_short = matches!(
            earlier.state(),
            JobState::Requeued | JobState::NodeFail | JobState::Preempted
        );
        !earlier.view.imported || is_cut_short && earlier.owner.uid == later.owner.uid
    };
    of_one_id.flat_map(|all| all.chunk_by(is_same_job).next_back()).flatten().copied().collect()
}

fn one(job: &DisplayedJob, failure: Option<&String>) -> Vec<String> {
    let mut lines = vec![format!("Job ID: {}", job.view.id)];
    lines.extend(job.array().map(|_| format!("Array Job ID: {}", job.name())));
    lines.extend(ownership(job));
    let state = state_of(job).long;
    lines.push(match job.has_ended() {
        true => {
            format!("State: {state} (exit code {})", job.exit_code().unwrap_or_default().status)
        }
        false => format!("State: {state}"),
    });
    let tres = job.tres();
    match tres.nodes {
        0 | 1 => lines.push(format!("Cores: {}", tres.cpus)),
        nodes => lines
            .extend([format!("Nodes: {nodes}"), format!("Cores per node: {}", tres.cpus / nodes)]),
    }
    let Some(used) = JobEfficiency::of(job) else {
        let why =
            if job.has_ended() { "that never ran".into() } else { format!("in the {state} state") };
        lines.push(match failure {
            Some(failure) => format!("Efficiency not available: {failure}"),
            None => format!("Efficiency not available for jobs {why}."),
        });
        return lines;
    };
    lines.extend(used.of_cpus());
    let held = match (size(used.memory_held), tres.nodes) {
        (each, 2..) => format!("{each} per node"),
        (all, _) => all,
    };
    lines.extend([
        format!("Job Wall-clock time: {}", padded(job.elapsed_s())),
        format!("Memory Utilized: {}", size(used.memory)),
        format!("Memory Efficiency: {:.2}% of {held}", used.memory_percent()),
    ]);
    lines.extend((tres.gpus > 0).then(|| format!("GPUs: {}", tres.gpus)));
    lines.extend(used.of_gpus());
    lines.extend((!job.has_ended()).then(|| "Note: these figures are for the run so far".into()));
    lines
}

fn summary(tasks: &[DisplayedJob]) -> Vec<String> {
    let states = count_by_state(tasks);
    let counts = Vec::from_iter(states.iter().map(|(state, count)| format!("{count} {state}")));
    let mut lines = vec![format!("Array Job ID: {}", tasks[0].rank().0)];
    lines.extend(ownership(&tasks[0]));
    lines.push(format!("Tasks: {} ({})", states.values().sum::<usize>(), counts.join(", ")));
    let uses = Vec::from_iter(tasks.iter().filter_map(JobEfficiency::of));
    let Some(all) = uses.iter().copied().reduce(JobEfficiency::and) else {
        lines.push("Efficiency not available until a task has run to its end.".into());
        return lines;
    };
    let spread = |name: &str, figure: fn(&JobEfficiency) -> f64, show: fn(f64) -> String| {
        let figures = || uses.iter().map(figure);
        let least = figures().fold(f64::MAX, f64::min);
        let most = figures().fold(0.0, f64::max);
        let mean = figures().sum::<f64>() / uses.len() as f64;
        format!("{name} per task: min {}, mean {}, max {}", show(least), show(mean), show(most))
    };
    let percent = |figure| format!("{figure:.2}%");
    lines.extend(all.of_cpus());
    lines.extend([
        spread("CPU Efficiency", |it| it.cpus.percent(), percent),
        spread("Wall-clock time", |it| it.wall_s as f64, |seconds| padded(seconds as u64)),
        spread("Memory Utilized", |it| it.memory as f64, |bytes| size(bytes as u64)),
        spread("Memory Efficiency", JobEfficiency::memory_percent, percent),
    ]);
    lines.extend(all.of_gpus());
    lines
}

fn ownership(job: &DisplayedJob) -> [String; 2] {
    [
        format!("Cluster: {}", job.cluster),
        format!("User/Group: {}/{}", job.owner.name, job.owner.group),
    ]
}

/// The lines on cost. They use the same elapsed seconds as `sacct`, so that the cost agrees with
/// `sreport`.
fn cost(attempts: &[DisplayedJob]) -> Vec<String> {
    let ran = Vec::from_iter(attempts.iter().filter(|job| job.view.start_ms.is_some()));
    let Some(last) = ran.last() else { return Vec::new() };
    let of =
        |size: &DisplayedJob| i128::from(size.billing_millionths()) * i128::from(size.elapsed_s());
    let hours = |is_credited: bool| {
        let attempts = ran.iter().filter(|job| job.view.credited == is_credited);
        decimal((attempts.map(|job| job.over_sizes(of)).sum::<i128>() + 1800) / 3600)
    };
    let total = hours(false);
    let has_credit = ran.iter().any(|job| job.view.credited);
    let credit = has_credit.then(|| format!("Credited: {} billing-hours", hours(true)));
    let so_far = if attempts.iter().all(DisplayedJob::has_ended) { "" } else { " so far" };
    let repeats = match ran.iter().filter(|job| job.restarts() > 0).count() {
        0 => String::new(),
        _ => format!(", over {} attempts", ran.len()),
    };
    let is_uniform = ran.iter().all(|job| {
        job.view.losses.is_empty() && job.billing_millionths() == last.billing_millionths()
    });
    let rate =
        is_uniform.then(|| format!("Billing: {}", decimal(last.billing_millionths().into())));
    rate.into_iter()
        .chain([format!("Cost: {total} billing-hours{so_far}{repeats}")])
        .chain(credit)
        .collect()
}
