//! `seff`: how much of what a job held it used, and what it cost.

mod peak;
#[cfg(test)]
mod tests;
mod usage;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{BlockingClient, console};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{HistoryQuery, JobState};
use muster_slurm::syntax::duration::padded;
use muster_slurm::tres::decimal_of_millionths as decimal;

use self::usage::JobEfficiency;
pub use self::usage::size;
use crate::accounting::row::state_of;
use crate::options::{CommandSyntax, OperandOrder, Opt};
use crate::table::MemoryUnits;
use crate::views::job::DisplayedJob;
use crate::views::target;
use crate::views::target::JobSelector;
use crate::{output, queries};

const NAME: &str = "seff";

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

pub(crate) fn command() -> CommandSyntax<()> {
    CommandSyntax {
        name: NAME,
        operands: "JOB[_TASK]",
        summary: "Show how well a job used its CPUs, memory and GPUs, and what it cost. \
                  The id of an array gives a summary of its tasks.",
        order: OperandOrder::Permute,
        misuse_status: 1,
        options: vec![Opt::help().short('h'), Opt::usage(), Opt::version()],
    }
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let [id] = &command().parse(&mut (), args)?[..] else {
        return Err(Exit::error("name one job, as in `seff 12` or `seff 12_3`"));
    };
    let target = id.to_str().and_then(JobSelector::parse).filter(|target| target.step.is_none());
    let target = target.ok_or_else(|| Exit::error(format!("Invalid job id: {}", id.display())))?;
    let filter = Some(target::filter([&target]));
    let query = HistoryQuery { filter, every_attempt: true, steps: true, ..Default::default() };
    let answer = queries::load(&mut BlockingClient::connect()?, "seff:", Subject::History(query))?;
    let attempts = Vec::from_iter(
        DisplayedJob::all(&answer, MemoryUnits::default()).map(DisplayedJob::with_task_listed),
    );
    let lines = report(&attempts).ok_or_else(|| Exit::silent(2).and_bare("Job not found."))?;
    output::print(&output::style(NAME), answer.now_ms, |page| {
        lines.into_iter().try_for_each(|line| page.line(line))
    })
}

/// The lines of the report. The efficiency is that of each job's last attempt, and the cost covers
/// all attempts.
pub fn report(attempts: &[DisplayedJob]) -> Option<Vec<String>> {
    let attempts = &of_latest_jobs(attempts);
    let lasts: BTreeMap<_, _> = attempts.iter().map(|job| (job.view.id, *job)).collect();
    let mut lines = match &Vec::from_iter(lasts.into_values())[..] {
        [] => return None,
        [job] if job.index().is_some() || job.array().is_none() => one(job),
        tasks => summary(tasks),
    };
    let is_imported = attempts.iter().any(|job| job.view.imported);
    lines.extend(is_imported.then(|| "Imported: from another scheduler's records".into()));
    lines.extend(cost(attempts));
    Some(lines)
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

fn one(job: &DisplayedJob) -> Vec<String> {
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
        lines.push(format!("Efficiency not available for jobs {why}."));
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
    lines
}

fn summary(tasks: &[DisplayedJob]) -> Vec<String> {
    let mut states = BTreeMap::<_, usize>::new();
    for job in tasks {
        *states.entry(state_of(job).long).or_default() += job.unfolded().count();
    }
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
        |job: &&DisplayedJob| i128::from(job.billing_millionths()) * i128::from(job.elapsed_s());
    let total = decimal((ran.iter().map(of).sum::<i128>() + 1800) / 3600);
    let so_far = if attempts.iter().all(DisplayedJob::has_ended) { "" } else { " so far" };
    let repeats = match ran.iter().filter(|job| job.restarts() > 0).count() {
        0 => String::new(),
        _ => format!(", over {} attempts", ran.len()),
    };
    let is_uniform = ran.iter().all(|job| job.billing_millionths() == last.billing_millionths());
    let rate =
        is_uniform.then(|| format!("Billing: {}", decimal(last.billing_millionths().into())));
    rate.into_iter().chain([format!("Cost: {total} billing-hours{so_far}{repeats}")]).collect()
}
