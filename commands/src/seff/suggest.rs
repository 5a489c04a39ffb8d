//! Suggests the CPUs, memory and time to ask for, from the owner's runs of the same job.

use std::time::Duration;

use muster_proto::v1::query::Subject;
use muster_proto::v1::{Excerpt, HistoryQuery, JobFilter, JobState};
use muster_slurm::curves::Curve;
use muster_slurm::syntax::{counted, duration};
use muster_slurm::units::Time;

use super::usage::JobEfficiency;
use crate::views::job::DisplayedJob;

const LOOK_BACK: Duration = Duration::from_hours(14 * 24);
const MOST_RUNS: u32 = 20;
const FEWEST_RUNS: usize = 2;
/// A cancelled or failed run may have stopped before its peak, so it says nothing.
const TELLING: [JobState; 3] = [JobState::Completed, JobState::OutOfMemory, JobState::Timeout];

/// Asks for the owner's last runs under this job's name, up to `until`.
pub fn query(job: &DisplayedJob, until: Time) -> Subject {
    Subject::History(HistoryQuery {
        filter: Some(JobFilter {
            uids: vec![job.owner.uid],
            names: vec![job.spec.name.clone()],
            states: TELLING.map(i32::from).into(),
            ..JobFilter::default()
        }),
        since_ms: Some((until - LOOK_BACK).0),
        until_ms: Some(until.0),
        steps: true,
        excerpt: Some(Excerpt { count: MOST_RUNS, ..Excerpt::default() }),
        ..HistoryQuery::default()
    })
}

/// `found` answers [`query`]. Gives `None` unless it has enough runs of the same job.
pub fn line(job: &DisplayedJob, found: &[DisplayedJob]) -> Option<String> {
    let same = found.iter().filter(|run| is_same_job(job, run));
    let runs = Vec::from_iter(same.filter_map(|run| Some((run, JobEfficiency::of(run)?))));
    (runs.len() >= FEWEST_RUNS).then_some(())?;
    let need = |too_small: JobState, figures: fn(&DisplayedJob, &JobEfficiency) -> (u64, u64)| {
        let of_state = |state: JobState| {
            let runs = runs.iter().filter(move |(run, _)| run.state() == state);
            runs.map(move |(run, used)| figures(run, used))
        };
        needed(of_state(JobState::Completed), of_state(too_small).map(|(_, held)| held))
    };
    let memory = need(JobState::OutOfMemory, |_, used| (used.memory, used.memory_held));
    let time = need(JobState::Timeout, |run, used| {
        (used.wall_s.max(1), run.limit_s().unwrap_or(u64::MAX))
    });
    let completed = runs.iter().filter(|(run, _)| run.state() == JobState::Completed);
    let cpus = completed.map(|(run, used)| cpus_per_task(run, used)).max();
    let options = [
        cpus.filter(|cpus| *cpus < u64::from(job.cpus_per_task()))
            .map(|cpus| format!("--cpus-per-task={cpus}")),
        memory.map(|bytes| match bytes.div_ceil(1 << 20) {
            mib @ ..=4000 => format!("--mem={}M", mib.next_multiple_of(100)),
            mib => format!("--mem={}G", mib.div_ceil(1024)),
        }),
        time.map(|seconds| format!("--time={}", duration::padded(seconds.div_ceil(300) * 300))),
    ];
    let options = Vec::from_iter(options.into_iter().flatten()).join(" ");
    let runs = counted(runs.len() as u64, "run");
    (!options.is_empty()).then(|| format!("Suggested: {options} (from {runs} of this job)"))
}

/// Jobs without a script often share a name, such as `wrap`, so those must share a folder too.
fn is_same_job(job: &DisplayedJob, run: &DisplayedJob) -> bool {
    let shape = |it: &DisplayedJob| (it.tres().nodes, it.tasks(), it.tres().gpus);
    job.spec.command == run.spec.command
        && (!job.spec.command.is_empty() || job.spec.work_dir == run.spec.work_dir)
        && shape(job) == shape(run)
}

/// A quarter more than any run is known to have needed. `completed` gives what each such run used
/// and held, and `ran_out` what each run held that had too little. If no run has completed with more
/// than that, the need is unknown, and the answer is twice as much.
fn needed(
    mut completed: impl Iterator<Item = (u64, u64)> + Clone,
    ran_out: impl Iterator<Item = u64>,
) -> Option<u64> {
    let too_little = ran_out.filter(|held| *held < u64::MAX).max().unwrap_or(0);
    let used = completed.clone().map(|(used, _)| used).fold(too_little, u64::max);
    let is_known = too_little == 0 || completed.any(|(_, held)| held > too_little);
    let margin = if is_known { used.div_ceil(4) } else { used };
    (used > 0).then(|| used.saturating_add(margin))
}

/// The CPUs that a task kept busy in the run's busiest period. A tenth of a CPU is disregarded.
fn cpus_per_task(run: &DisplayedJob, used: &JobEfficiency) -> u64 {
    let mean = (used.cpus.percent() * 10.0) as u64 * run.allocated().cpus;
    let curves = run.view.outcome.iter().flat_map(|outcome| &outcome.curves);
    let thousandths = curves.flat_map(|it| Curve::Cpu.means(it)).fold(mean, |a, (_, b)| a.max(b));
    (thousandths / run.tasks().max(1)).saturating_sub(100).div_ceil(1000).max(1)
}
