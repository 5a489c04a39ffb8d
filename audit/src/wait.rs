//! `muster wait`: blocks until the named jobs have ended or can never start, and fails if any failed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use clap::Args;
use jiff::SignedDuration;
use muster_client::ClusterConnection;
use muster_client::console::Exit;
use muster_commands::host::users::current_uid;
use muster_commands::queries::refusals::granted;
use muster_commands::queries::wait::{highest_exit_status, load_jobs, read_patiently, until_ended};
use muster_commands::views::target::JobSelector;
use muster_commands::views::{states, target};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{JobFilter, JobState, JobView, QueueQuery};
use muster_slurm::syntax::{counted, duration, number};
use tokio::time::timeout;

use super::job_id::{parse_job_id, short_id};
use super::source::LogSource;
use super::{PROGRAM_NAME, describe};

/// The status of `timeout(1)`.
const TIMED_OUT: u8 = 124;
const NEVER_STARTS: u8 = 125;
const JOBS_NAMED: usize = 20;
/// How long past `--timeout` the cluster has to say how the jobs stand.
const LAST_LOOK: Duration = Duration::from_secs(2);
/// The pause between two looks for jobs that can never start grows from the first to the second. It
/// is also at least `REST_FACTOR` times as long as a look takes.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(10)];
const REST_FACTOR: u32 = 20;

#[derive(Args)]
#[command(
    after_help = "The exit status is 0 if every job completed, 124 after --timeout, 125 if a \
                        job can never start, and otherwise the jobs' highest exit code, at least 1."
)]
pub struct WaitArgs {
    #[command(flatten)]
    source: LogSource,
    /// Give up after this long: seconds, or such as 90s, 10m, 2h or 1:30:00
    #[arg(long, value_name = "TIME", value_parser = parse_timeout)]
    timeout: Option<Duration>,
    /// Wait for all of your jobs that are in the queue now
    #[arg(long)]
    me: bool,
    /// Jobs, arrays or tasks, such as 12, 13_4 or 13_[1-3]
    #[arg(required_unless_present = "me", value_name = "JOB")]
    jobs: Vec<String>,
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let seconds = number(text).or_else(|| duration::parse_seconds(text).ok());
    let with_units = || text.parse::<SignedDuration>().ok()?.try_into().ok();
    let parsed = seconds.map(Duration::from_secs).or_else(with_units);
    parsed.ok_or("expected seconds, or such as 90s, 10m, 2h or 1:30:00")
}

impl WaitArgs {
    pub async fn run(self) -> Result<(), Exit> {
        let began = Instant::now();
        let limit = self.timeout.unwrap_or(Duration::MAX);
        let unanswered =
            |_| Exit::silent(TIMED_OUT).and_named("timed out, and the cluster does not answer");
        let found = timeout(limit.saturating_add(LAST_LOOK), self.find_targets()).await;
        let (connection, targets) = found.map_err(unanswered)??;
        if targets.is_empty() {
            return Ok(());
        }
        let left = limit.saturating_sub(began.elapsed());
        let jobs = match timeout(left, until_settled(&connection, &targets)).await {
            Ok(jobs) => jobs?,
            Err(_) => {
                let look = load_jobs(&connection, &targets, PROGRAM_NAME);
                timeout(LAST_LOOK, look).await.map_err(unanswered)??.jobs
            }
        };
        Err(verdict(&jobs))
    }

    async fn find_targets(&self) -> Result<(ClusterConnection, Vec<JobSelector>), Exit> {
        let ids = self.jobs.iter().flat_map(|list| target::split(list)).filter(|id| !id.is_empty());
        let mut targets = ids.map(parse_job_id).collect::<Result<Vec<_>, _>>()?;
        if targets.is_empty() && !self.me {
            return Err(Exit::error("no job is named"));
        }
        let mut connection = self.source.connect().await?;
        // Fail now if the cluster cannot be reached. Later outages are waited out.
        granted(connection.read(muster_commands::queries::name_query()).await?)?;
        if self.me {
            targets.extend(own_jobs(&connection).await?.into_iter().map(JobSelector::whole));
        }
        Ok((connection, targets))
    }
}

/// The caller's live jobs and arrays. Those of a crontab never end, and neither would the one in which
/// the command runs.
async fn own_jobs(connection: &ClusterConnection) -> Result<BTreeSet<u64>, Exit> {
    let filter = Some(JobFilter { uids: vec![current_uid()], ..JobFilter::default() });
    let query = Subject::Queue(QueueQuery { filter, ..QueueQuery::default() });
    let jobs = read_patiently(connection, query, PROGRAM_NAME).await?.jobs;
    let enclosing = std::env::var("SLURM_JOB_ID").ok().and_then(|id| number::<u64>(&id));
    let whole = |job: &JobView| JobSelector::of(job).job;
    let enclosing = jobs.iter().find(|job| Some(job.id) == enclosing).map(whole);
    let ending = jobs.iter().filter(|job| job.cron_schedule.is_empty());
    Ok(ending.map(whole).filter(|id| Some(*id) != enclosing).collect())
}

fn is_live(job: &JobView) -> bool {
    job.requeued || states::LIVE.contains(&job.state())
}

fn may_still_end(job: &JobView) -> bool {
    is_live(job) && job.never_starts.is_empty()
}

/// Gives the jobs once each has ended or can never start.
async fn until_settled(
    connection: &ClusterConnection,
    targets: &[JobSelector],
) -> Result<Vec<JobView>, Exit> {
    if connection.historical_source().is_some() {
        return until_ended(connection, targets, PROGRAM_NAME).await;
    }
    tokio::select! {
        jobs = until_ended(connection, targets, PROGRAM_NAME) => jobs,
        jobs = until_stuck(connection, targets) => jobs,
    }
}

/// No event says that a job can never start, since that follows from other jobs, limits and
/// partitions. So this polls.
async fn until_stuck(
    connection: &ClusterConnection,
    targets: &[JobSelector],
) -> Result<Vec<JobView>, Exit> {
    let filter = Some(target::filter(targets));
    let live = QueueQuery { filter, brief: true, never_starts: true, ..QueueQuery::default() };
    let mut pause = PAUSES[0];
    let mut rest = Duration::ZERO;
    loop {
        tokio::time::sleep(pause.max(rest)).await;
        pause = pause.mul_f32(1.1).min(PAUSES[1]);
        let began = Instant::now();
        // `until_ended` reports outages and refusals.
        let answer = connection.clone().read(Subject::Queue(live.clone())).await;
        let Ok(jobs) = answer.map(|answer| answer.jobs) else { continue };
        rest = (began.elapsed() * REST_FACTOR).min(PAUSES[1] * REST_FACTOR);
        if !jobs.is_empty() && !jobs.iter().any(may_still_end) {
            let jobs = load_jobs(connection, targets, PROGRAM_NAME).await?.jobs;
            if !jobs.iter().any(may_still_end) {
                return Ok(jobs);
            }
        }
    }
}

/// Names the jobs that did not complete.
fn verdict(jobs: &[JobView]) -> Exit {
    let exit = if jobs.iter().any(may_still_end) {
        Exit::silent(TIMED_OUT).and_named("timed out")
    } else if jobs.iter().any(is_live) {
        Exit::silent(NEVER_STARTS)
    } else {
        Exit::silent(highest_exit_status(jobs))
    };
    let mut others = jobs.iter().filter(|job| job.state() != JobState::Completed);
    let exit = others.by_ref().take(JOBS_NAMED).fold(exit, |exit, job| {
        let id = short_id(&JobSelector::of(job));
        exit.and_named(match &*job.never_starts {
            "" => format!("job {id} is {}", describe::state(job.state())),
            reason => format!("job {id} can never start as it stands ({reason})"),
        })
    });
    match others.count() as u64 {
        0 => exit,
        more => exit.and_named(format_args!("and {} did not complete", counted(more, "other job"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_timeout_is_in_seconds() {
        let seconds = |text| parse_timeout(text).ok().map(|it| it.as_secs());
        let texts = ["0", "90", "90s", "10m", "1h30m", "1:30", "1:30:00", "1-0"];
        assert_eq!(texts.map(seconds), [0, 90, 90, 600, 5400, 90, 5400, 86400].map(Some));
        assert_eq!(["", "-5", "-5s", "soon"].map(seconds), [None; 4]);
    }
}
