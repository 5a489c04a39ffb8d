//! `muster wait` and `sbatch --wait`: block on the stream of events until jobs have ended. Both outlast
//! any outage.

use std::collections::BTreeSet;
use std::time::Duration;

use clap::Args;
use muster_core::refusal::{self, Code};
use muster_proto::v1::event::Kind;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, EventsQuery, JobState, JobView, QueueQuery};

use super::source::Source;
use super::{NAME, describe, granted, refused};
use crate::client::{self, Connection, EventStream};
use crate::console::{self, Exit};
use crate::views::states;
use crate::views::target::{self, Target};

const PAUSE: Duration = Duration::from_millis(200);
const FAILURES_NAMED: usize = 20;

#[derive(Args)]
pub struct Wait {
    #[command(flatten)]
    source: Source,
    /// Jobs, arrays or tasks, such as 12, 13_4 or 13_[1-3]
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

impl Wait {
    pub async fn run(self) -> Result<(), Exit> {
        let ids = self.jobs.iter().flat_map(|list| target::split(list)).filter(|id| !id.is_empty());
        let targets = ids.map(parse).collect::<Result<Vec<_>, _>>()?;
        if targets.is_empty() {
            return Err(Exit::error("no job is named"));
        }
        let mut connection = self.source.connect().await?;
        // Only a cluster that has answered once is waited for.
        granted(connection.read(crate::views::name_query()).await?)?;
        let jobs = until_ended(&connection, &targets, NAME).await?;
        let failed =
            jobs.iter().filter(|job| job.state() != JobState::Completed).take(FAILURES_NAMED);
        Err(failed.fold(Exit::silent(worst(&jobs)), |exit, job| {
            exit.and_named(format_args!(
                "job {} is {}",
                Target::of(job),
                describe::state(job.state())
            ))
        }))
    }
}

/// The id of a job, an array or some of its tasks.
pub fn parse(id: &str) -> Result<Target, Exit> {
    let target = Target::parse(id).filter(|it| it.step.is_none() && !it.is_component());
    target.ok_or_else(|| Exit::error(format_args!("{id} is not a job's id")))
}

/// The jobs, once all have ended. Meanwhile tasks may split from them, and any may be requeued.
pub async fn until_ended(
    connection: &Connection,
    targets: &[Target],
    speaker: &'static str,
) -> Result<Vec<JobView>, Exit> {
    loop {
        let Answer { jobs, index, .. } = look(connection, targets, speaker).await?;
        let unfinished = jobs.iter().filter(|job| exit_status(job).is_none());
        let mut live = BTreeSet::from_iter(unfinished.map(|job| job.id));
        match live.first() {
            None => return Ok(jobs),
            Some(id) if connection.vantage().is_some() => {
                return Err(Exit::error(format_args!("the log ends before job {id} does")));
            }
            Some(_) => {}
        }
        let names_tasks = targets.iter().any(|target| target.tasks.is_some());
        let query = EventsQuery {
            from_index: index + 1,
            jobs: targets.iter().map(|target| target.job).collect(),
            kinds: ["job_ended"]
                .into_iter()
                .chain(names_tasks.then_some("tasks_split"))
                .map(String::from)
                .collect(),
            follow: true,
            ..EventsQuery::default()
        };
        let mut stream = EventStream::new(connection, query, speaker).outlasting();
        while !live.is_empty() {
            let page = stream.next().await?;
            page.refused.map_or(Ok(()), |refusal| Err(refused(refusal)))?;
            for event in page.events.into_iter().filter_map(|logged| logged.event?.kind) {
                match event {
                    Kind::JobEnded(it) if !it.requeue => {
                        _ = live.remove(&it.attempt.unwrap_or_default().job)
                    }
                    // What is waited for may have left the job that held it.
                    Kind::TasksSplit(_) => live.clear(),
                    _ => {}
                }
            }
        }
    }
}

async fn look(connection: &Connection, targets: &[Target], speaker: &str) -> Result<Answer, Exit> {
    let query = QueueQuery {
        filter: Some(target::filter(targets)),
        recently_ended: true,
        ..<_>::default()
    };
    let (mut connection, mut has_spoken) = (connection.clone(), false);
    let answer = loop {
        match connection.read(Subject::Queue(query.clone())).await {
            Ok(answer) if answer.refused.as_ref().is_some_and(|it| it.code() == Code::Busy) => {}
            Err(client::Error::Unavailable { .. }) if std::mem::replace(&mut has_spoken, true) => {}
            Err(client::Error::Unavailable { .. }) => {
                console::notice(speaker, client::STILL_WAITING)
            }
            answer => break granted(answer?)?,
        }
        tokio::time::sleep(PAUSE).await;
    };
    match targets.iter().find(|target| !answer.jobs.iter().any(|job| target.names(job))) {
        Some(target) => {
            Err(Exit::error(format_args!("job {target}: {}", refusal::message(Code::InvalidJobId))))
        }
        None => Ok(answer),
    }
}

/// The highest exit status.
pub fn worst(jobs: &[JobView]) -> u8 {
    jobs.iter().filter_map(exit_status).max().unwrap_or(1)
}

/// `None` while the job may yet run. A job that did not complete never gives 0.
fn exit_status(job: &JobView) -> Option<u8> {
    let code = job.outcome.as_ref().and_then(|outcome| u8::try_from(outcome.exit_code).ok());
    match job.state() {
        state if states::LIVE.contains(&state) || job.requeued => None,
        JobState::Completed => Some(0),
        _ => Some(code.unwrap_or(1).max(1)),
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::Outcome;

    use super::*;

    #[test]
    fn waiting_ends_with_the_jobs_status() {
        let status = |state: JobState, exit_code, requeued| {
            let outcome = Some(Outcome { exit_code, ..Outcome::default() });
            exit_status(&JobView { state: state.into(), outcome, requeued, ..JobView::default() })
        };
        assert_eq!(status(JobState::Completing, 0, false), None);
        assert_eq!(status(JobState::NodeFail, 0, true), None);
        assert_eq!(status(JobState::Completed, 0, false), Some(0));
        assert_eq!(status(JobState::Failed, 42, false), Some(42));
        assert_eq!(status(JobState::Cancelled, 0, false), Some(1));
    }
}
