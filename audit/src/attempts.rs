//! Reads the attempts of a job, an array or a heterogeneous job.

use muster_client::ClusterConnection;
use muster_client::console::Exit;
use muster_commands::queries::refusals::{granted, refused};
use muster_commands::views::target::{self, JobSelector};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, HistoryQuery, JobView};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::tasks::TaskSet;

/// Makes the history query for every attempt of a job or an array.
pub fn attempts_query(target: &JobSelector, steps: bool) -> Subject {
    let filter = Some(target::filter([target]));
    Subject::History(HistoryQuery { filter, every_attempt: true, steps, ..<_>::default() })
}

/// Passes each row of the answer to `add`, in no fixed order, without holding them all.
pub async fn fold_attempts<T: Default>(
    connection: &mut ClusterConnection,
    query: Subject,
    add: impl Fn(&mut T, &JobView),
) -> Result<T, Exit> {
    // A row stays in its page if more of its steps may follow, so that they are merged into it.
    let take = |folded: &mut T, page: &mut Answer| {
        let mut rows = std::mem::take(&mut page.jobs).into_iter().peekable();
        while let Some(row) = rows.next() {
            if row.is_continuation || rows.peek().is_none_or(|next| next.is_continuation) {
                page.jobs.push(row);
            } else {
                add(folded, &row);
            }
        }
    };
    let (answer, mut folded) = connection.read_jobs(query, take).await?;
    granted(answer)?.jobs.iter().for_each(|row| add(&mut folded, row));
    Ok(folded)
}

/// The last attempt of one job, task or component, with its whole specification.
pub async fn last_attempt(connection: &mut ClusterConnection, id: u64) -> Result<JobView, Exit> {
    let mut answer = granted(connection.read(Subject::Why(id)).await?)?;
    answer.jobs.pop().ok_or_else(|| refused(refuse(Code::InvalidJobId)))
}

/// Empty for a job that is no part of an array.
pub fn tasks_of(job: &JobView) -> TaskSet {
    job.tasks.as_ref().and_then(|tasks| TaskSet::from_ranges(&tasks.ranges)).unwrap_or_default()
}
