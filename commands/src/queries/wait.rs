//! Waits on the stream of events until jobs have ended, through any outage.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use muster_client::console::Exit;
use muster_client::{ClusterConnection, EventStream, console};
use muster_proto::v1::event::Kind;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, EventsQuery, JobState, JobView, QueueQuery};
use muster_slurm::refusal;
use muster_slurm::refusal::Code;

use crate::queries::refusals::{granted, refused};
use crate::views::target::JobSelector;
use crate::views::{states, target};
const PAUSE: Duration = Duration::from_millis(200);

/// Gives the jobs once all have ended. Meanwhile, array tasks may split from them, and any job may
/// be requeued.
pub async fn until_ended(
    connection: &ClusterConnection,
    targets: &[JobSelector],
    command_name: &'static str,
) -> Result<Vec<JobView>, Exit> {
    loop {
        let Answer { jobs, index, .. } = load_jobs(connection, targets, command_name).await?;
        let unfinished = jobs.iter().filter(|job| exit_status(job).is_none());
        let mut live = BTreeSet::from_iter(unfinished.map(|job| job.id));
        match live.first() {
            None => return Ok(jobs),
            Some(id) if connection.historical_source().is_some() => {
                return Err(Exit::error(format_args!("the log ends before job {id} does")));
            }
            Some(_) => {}
        }
        let names_tasks = targets.iter().any(|target| target.tasks.is_some());
        let is_component =
            |job: &&JobView| job.spec.as_ref().is_some_and(|it| it.component.is_some());
        let components = jobs.iter().filter(is_component).map(|job| job.id);
        let query = EventsQuery {
            from_index: index + 1,
            jobs: targets.iter().map(|target| target.job).chain(components).collect(),
            kinds: ["job_ended"]
                .into_iter()
                .chain(names_tasks.then_some("tasks_split"))
                .map(String::from)
                .collect(),
            follow: true,
            ..EventsQuery::default()
        };
        let mut stream = EventStream::new(connection, query, command_name).already_answered();
        while !live.is_empty() {
            let page = stream.next().await?;
            page.refused.map_or(Ok(()), |refusal| Err(refused(refusal)))?;
            for event in page.events.into_iter().filter_map(|logged| logged.event?.kind) {
                match event {
                    Kind::JobEnded(ended) if !ended.requeue => {
                        _ = live.remove(&ended.attempt.unwrap_or_default().job)
                    }
                    // The awaited tasks may now belong to another job, so the jobs are loaded
                    // again.
                    Kind::TasksSplit(_) => live.clear(),
                    // The query asks for no other kind of event.
                    _ => {}
                }
            }
        }
    }
}

/// Reads the jobs, live or ended, and fails if a target names none.
pub async fn load_jobs(
    connection: &ClusterConnection,
    targets: &[JobSelector],
    command_name: &str,
) -> Result<Answer, Exit> {
    let query = QueueQuery {
        filter: Some(target::filter(targets)),
        recently_ended: true,
        never_starts: true,
        ..<_>::default()
    };
    let answer = read_patiently(connection, Subject::Queue(query), command_name).await?;
    let mut by_id = BTreeMap::<_, Vec<_>>::new();
    for job in &answer.jobs {
        for id in BTreeSet::from([job.id, JobSelector::of(job).job]) {
            by_id.entry(id).or_default().push(job);
        }
    }
    let is_found = |target: &JobSelector| {
        by_id.get(&target.job).is_some_and(|jobs| jobs.iter().any(|job| target.names(job)))
    };
    match targets.iter().find(|target| !is_found(target)) {
        Some(target) => {
            Err(Exit::error(format_args!("job {target}: {}", refusal::message(Code::InvalidJobId))))
        }
        None => Ok(answer),
    }
}

/// Sends a query until it is answered, through any outage.
pub async fn read_patiently(
    connection: &ClusterConnection,
    query: Subject,
    command_name: &str,
) -> Result<Answer, Exit> {
    let mut connection = connection.clone();
    let mut has_warned = false;
    loop {
        match connection.read(query.clone()).await {
            Ok(answer) if answer.refused.as_ref().is_some_and(|it| it.code() == Code::Busy) => {}
            Err(muster_client::Error::Unavailable { .. })
                if std::mem::replace(&mut has_warned, true) => {}
            Err(muster_client::Error::Unavailable { .. }) => {
                console::notice(command_name, muster_client::STILL_WAITING)
            }
            answer => return granted(answer?),
        }
        tokio::time::sleep(PAUSE).await;
    }
}

/// The highest exit status among the ended jobs, or 1 if there are none.
pub fn highest_exit_status(jobs: &[JobView]) -> u8 {
    jobs.iter().filter_map(exit_status).max().unwrap_or(1)
}

/// Gives `None` while the job may still run. A job that did not complete never gives 0.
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
