//! Sends a command's queries, and words their failures as Slurm does.

pub mod refusals;
pub mod wait;

use muster_client::BlockingClient;
use muster_client::console::Exit;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, QueueQuery, Refusal};
use muster_slurm::refusal;

use crate::views::no_job;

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
