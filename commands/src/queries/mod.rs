//! Sends a command's queries, and words their failures as Slurm does.

pub mod refusals;
pub mod wait;

use std::time::Duration;

use muster_client::console::Exit;
use muster_client::{AgentStub, BlockingClient, EventStream};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Answer, EventsQuery, LiveUsage, LoggedEvent, QueueQuery, Refusal, Target, UnitId,
};
use muster_slurm::refusal;

use crate::views::no_job;
use crate::views::step::DisplayedStep;

const MEASURE_TIMEOUT: Duration = Duration::from_secs(5);

/// Sends a query. Scripts tell an outage from a missing job by the start of the error message, so
/// the message names `call`, the function that fails in Slurm.
pub fn load(client: &mut BlockingClient, call: &str, subject: Subject) -> Result<Answer, Exit> {
    loaded(call, client.read(subject))
}

pub(crate) fn loaded(
    call: &str,
    answer: Result<Answer, muster_client::Error>,
) -> Result<Answer, Exit> {
    match answer {
        Ok(Answer { refused: Some(refused), .. }) => Err(refused_by(call, &refused)),
        Ok(answer) => Ok(answer),
        Err(error @ muster_client::Error::Unavailable { .. }) => {
            Err(failed(call, &error.to_string()))
        }
        Err(error) => Err(error.into()),
    }
}

pub(crate) fn refused_by(call: &str, refused: &Refusal) -> Exit {
    let message = refusal::message(refused.code());
    match refused.detail.as_str() {
        "" => failed(call, message),
        detail => failed(call, &format!("{message} ({detail})")),
    }
}

pub fn failed(call: &str, message: &str) -> Exit {
    Exit::silent(1).and_bare(format_args!("{call} error: {message}"))
}

/// Asks a node about its part of a step. Gives `None` if the step has ended there.
pub(crate) async fn measure(
    mut stub: AgentStub,
    node: &str,
    step: DisplayedStep<'_>,
) -> Result<Option<LiveUsage>, String> {
    let job = step.job.view;
    let unit = UnitId { job: job.id, attempt: job.attempt, step: step.view.map(|view| view.id) };
    let answer = stub.measure(Target { node: node.into(), unit: Some(unit), uid: 0 });
    match tokio::time::timeout(MEASURE_TIMEOUT, answer).await.map_err(|_| "it does not answer")? {
        Ok(usage) => Ok(Some(usage.into_inner())),
        Err(status) if status.code() == tonic::Code::FailedPrecondition => Ok(None),
        Err(status) => Err(status.message().into()),
    }
}

/// Passes each of the log's events that `query` picks to `take`.
pub(crate) fn read_events(
    client: &BlockingClient,
    command: &'static str,
    query: EventsQuery,
    mut take: impl FnMut(LoggedEvent),
) -> Result<(), Exit> {
    client.run(async |connection| {
        let mut stream = EventStream::new(connection, query, command);
        loop {
            let page = stream.next().await?;
            if let Some(refused) = &page.refused {
                return Err(refused_by(&format!("{command}:"), refused));
            }
            page.events.into_iter().for_each(&mut take);
            if page.is_last {
                return Ok(());
            }
        }
    })
}

/// Whether hidden partitions are shown without `--all`, as they are to root.
pub fn sees_hidden() -> bool {
    crate::host::users::current_uid() == 0
}

/// A cheap query, whose answer gives the cluster's name and the log's index.
pub fn name_query() -> Subject {
    Subject::Queue(QueueQuery { filter: Some(no_job()), ..QueueQuery::default() })
}

/// Checks that each name in `--clusters` is this cluster's or `all`.
pub(crate) fn check_clusters(asked: &[String], cluster: &str) -> Result<(), Exit> {
    match asked.iter().find(|name| !names_cluster(name, cluster)) {
        Some(name) => Err(Exit::error(format_args!("No cluster '{name}' known by database."))),
        None => Ok(()),
    }
}

pub(crate) fn names_cluster(name: &str, cluster: &str) -> bool {
    name.eq_ignore_ascii_case("all") || name.eq_ignore_ascii_case(cluster)
}
