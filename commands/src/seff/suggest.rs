//! Suggests the CPUs, memory and time to ask for, from the owner's runs of the same job.
//!
//! Every run shows the least that the job needs, however it ended. Only one that finished its work
//! shows that this is also enough.

use std::collections::BTreeSet;
use std::time::Duration;

use muster_client::ClusterConnection;
use muster_client::console::Exit;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, Excerpt, HistoryQuery, JobFilter, JobState};
use muster_slurm::curves::Curve;
use muster_slurm::syntax::{counted, duration};
use muster_slurm::units::Time;

use super::peak::peak_bytes_with_script;
use crate::accounting::row::AccountingRow;
use crate::host::users::current_uid;
use crate::queries;
use crate::views::job::DisplayedJob;

/// A search reads all the cluster's jobs of its period. So on a busy cluster the long one is given up
/// after `LONG_SEARCH_LIMIT`, and the short one stands.
const SHORT_SEARCH: Duration = Duration::from_hours(24);
const LONG_SEARCH: Duration = Duration::from_hours(14 * 24);
const LONG_SEARCH_LIMIT: Duration = Duration::from_secs(2);
const MOST_RUNS: u32 = 100;
const FEWEST_RUNS: usize = 2;
/// The names that `sbatch` gives a job from `--wrap` and from standard input.
const DEFAULT_NAMES: [&str; 2] = ["wrap", "sbatch"];
const ENDS_OF_RUNS: [JobState; 8] = [
    JobState::Completed,
    JobState::Failed,
    JobState::Cancelled,
    JobState::Timeout,
    JobState::OutOfMemory,
    JobState::NodeFail,
    JobState::Preempted,
    JobState::Requeued,
];

/// Reads the owner's last runs under this job's name, up to `until`.
pub async fn earlier_runs(
    connection: &mut ClusterConnection,
    job: &DisplayedJob<'_>,
    until: Time,
) -> Result<Answer, Exit> {
    let query = |period: Duration| {
        Subject::History(HistoryQuery {
            filter: Some(JobFilter {
                uids: vec![job.owner.uid],
                names: vec![job.spec.name.clone()],
                states: ENDS_OF_RUNS.map(i32::from).into(),
                ..JobFilter::default()
            }),
            since_ms: Some((until - period).0),
            until_ms: Some(until.0),
            every_attempt: true,
            steps: true,
            excerpt: Some(Excerpt { count: MOST_RUNS, ..Excerpt::default() }),
            ..HistoryQuery::default()
        })
    };
    let recent = queries::loaded("seff:", connection.read(query(SHORT_SEARCH)).await)?;
    if recent.jobs.len() >= MOST_RUNS as usize {
        return Ok(recent);
    }
    match tokio::time::timeout(LONG_SEARCH_LIMIT, connection.read(query(LONG_SEARCH))).await {
        Ok(answer) => queries::loaded("seff:", answer),
        Err(_) => Ok(recent),
    }
}

/// A default name says nothing of what a job runs, so such runs count only if their script is the job's.
pub async fn drop_other_scripts(
    connection: &mut ClusterConnection,
    job: &DisplayedJob<'_>,
    runs: &mut Answer,
) {
    if !DEFAULT_NAMES.contains(&job.spec.name.as_str()) {
        return;
    }
    let mut same = BTreeSet::new();
    // Each script that an administrator reads would be an entry in the audit trail.
    let may_read = job.owner.uid == current_uid();
    if may_read && let Some(own) = script(connection, job.view.id).await {
        for id in BTreeSet::from_iter(runs.jobs.iter().map(|run| run.id)) {
            if script(connection, id).await.as_ref() == Some(&own) {
                same.insert(id);
            }
        }
    }
    runs.jobs.retain(|run| same.contains(&run.id));
}

/// `None` if the script is gone.
async fn script(connection: &mut ClusterConnection, job: u64) -> Option<Vec<u8>> {
    let payload = connection.read(Subject::Payload(job)).await.ok()?.payload?;
    Some(payload.script.to_vec()).filter(|text| !text.is_empty())
}

/// Gives `None` unless enough of `attempts` are runs of the same job as `job`.
pub fn line(job: &DisplayedJob, attempts: &[DisplayedJob]) -> Option<String> {
    let same = attempts.iter().filter(|run| run.view.start_ms.is_some() && is_same_job(job, run));
    let runs = Vec::from_iter(same.map(RunUse::of));
    (runs.len() >= FEWEST_RUNS).then_some(())?;
    let cpus = runs.iter().map(|run| run.busiest_cpus).max().filter(|cpus| {
        *cpus < u64::from(job.cpus_per_task())
            && runs.iter().any(|run| run.has_finished && run.cpu_ms > 0)
    });
    let options = [
        cpus.map(|cpus| format!("--cpus-per-task={cpus}")),
        needed(&runs, |run| run.memory_bytes).map(|bytes| match bytes.div_ceil(1 << 20) {
            mib @ ..=4000 => format!("--mem={}M", mib.next_multiple_of(100)),
            mib => format!("--mem={}G", mib.div_ceil(1024)),
        }),
        needed(&runs, |run| run.time_s_with(cpus))
            .map(|seconds| format!("--time={}", duration::padded(seconds.div_ceil(300) * 300))),
    ];
    let options = Vec::from_iter(options.into_iter().flatten()).join(" ");
    let runs = counted(runs.len() as u64, "run");
    (!options.is_empty()).then(|| format!("Suggested: {options} (from {runs} of this job)"))
}

/// Jobs without a script's file must share a folder too.
fn is_same_job(job: &DisplayedJob, run: &DisplayedJob) -> bool {
    let shape = |it: &DisplayedJob| (it.tres().nodes, it.tasks(), it.tres().gpus);
    job.spec.command == run.spec.command
        && (!job.spec.command.is_empty() || job.spec.work_dir == run.spec.work_dir)
        && shape(job) == shape(run)
}

/// One run's use of memory or time.
#[derive(Clone, Copy)]
struct LimitedUse {
    used: u64,
    limit: u64,
    /// What proved too little, if the run ran out.
    too_little: Option<u64>,
}

struct RunUse {
    /// Whether the run completed, with no step out of memory.
    has_finished: bool,
    /// On one node.
    memory_bytes: LimitedUse,
    time_s: LimitedUse,
    /// For each task: its CPUs, their time, and how many were busy in the run's busiest period.
    cpus: u64,
    cpu_ms: u64,
    busiest_cpus: u64,
}

impl RunUse {
    fn of(run: &DisplayedJob) -> Self {
        let states = run.view.steps.iter().map(|step| step.state());
        let is_out_of_memory = states.chain([run.state()]).any(|it| it == JobState::OutOfMemory);
        let largest_share = run.shares().iter().map(|share| share.memory_mib).max();
        let held = largest_share.unwrap_or(0).saturating_mul(1 << 20);
        let elapsed_s = run.elapsed_s().max(1);
        let limit_s = run.limit_s().unwrap_or(u64::MAX);
        let usage = AccountingRow::of_job(*run).usage.unwrap_or_default();
        let cpu_ms = usage.user_us.saturating_add(usage.system_us) / 1000;
        let curves = run.view.outcome.iter().flat_map(|outcome| &outcome.curves);
        let means = curves.flat_map(|curves| Curve::Cpu.means(curves)).map(|(_, mean)| mean);
        let thousandths = means.fold(cpu_ms / elapsed_s, u64::max);
        let tasks = run.tasks().max(1);
        Self {
            has_finished: run.state() == JobState::Completed && !is_out_of_memory,
            memory_bytes: LimitedUse {
                used: peak_bytes_with_script(run),
                limit: held,
                too_little: is_out_of_memory.then_some(held),
            },
            time_s: LimitedUse {
                used: elapsed_s,
                limit: limit_s,
                // The end of a reservation or of a budget is a time-out too, before the limit.
                too_little: (run.state() == JobState::Timeout).then_some(limit_s.min(elapsed_s)),
            },
            cpus: run.cpus_per_task().into(),
            cpu_ms: cpu_ms / tasks,
            // A tenth of a CPU is disregarded.
            busiest_cpus: (thousandths / tasks).saturating_sub(100).div_ceil(1000).max(1),
        }
    }

    /// The longest that the run could have taken with only `cpus` for each task. A period's mean hides
    /// bursts, so all the run's CPU time is taken to have come in bursts on all its CPUs.
    fn time_s_with(&self, cpus: Option<u64>) -> LimitedUse {
        let fewer = cpus.filter(|cpus| *cpus < self.cpus);
        let delay_ms = fewer.map_or(0, |cpus| self.cpu_ms / cpus - self.cpu_ms / self.cpus);
        LimitedUse { used: self.time_s.used.saturating_add(delay_ms / 1000), ..self.time_s }
    }
}

/// A quarter more than any run is known to have needed. If a run ran out, and none has finished with
/// more than it had, the need is unknown, and the answer is twice as much.
fn needed(runs: &[RunUse], of: impl Fn(&RunUse) -> LimitedUse) -> Option<u64> {
    let too_little = runs.iter().filter_map(|run| of(run).too_little).max();
    let used = runs.iter().map(|run| of(run).used).chain(too_little).max().filter(|it| *it > 0)?;
    let was_enough =
        |run: &RunUse| run.has_finished && too_little.is_none_or(|amount| of(run).limit > amount);
    match runs.iter().any(was_enough) {
        true => Some(used.saturating_add(used.div_ceil(4))),
        false => too_little.map(|_| used.saturating_mul(2)),
    }
}
