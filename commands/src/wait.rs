//! Waits on the stream of events until jobs have ended, through any outage.

use std::collections::BTreeSet;
use std::time::Duration;

use muster_client::console::Exit;
use muster_client::{Connection, EventStream, console};
use muster_proto::v1::event::Kind;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, EventsQuery, JobState, JobView, QueueQuery};
use muster_slurm::refusal;
use muster_slurm::refusal::Code;

use crate::refusals::{granted, refused};
use crate::views::states;
use crate::views::target::{self, Target};
const PAUSE: Duration = Duration::from_millis(200);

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
            Err(muster_client::Error::Unavailable { .. })
                if std::mem::replace(&mut has_spoken, true) => {}
            Err(muster_client::Error::Unavailable { .. }) => {
                console::notice(speaker, muster_client::STILL_WAITING)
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
