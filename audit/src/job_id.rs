//! Job ids as `muster wait`, `muster why`, `muster log show` and the dashboard take them.

use muster_client::console::Exit;
use muster_commands::views::target::{self, JobSelector};
use muster_proto::v1::{EventsQuery, Tasks};
use muster_slurm::syntax::array;
use muster_slurm::tasks::TaskSet;

/// A longer list of indexes is cut.
const LIST_BYTES: usize = 200;

/// Parses the id of a job, an array or some of an array's tasks.
pub fn parse_job_id(id: &str) -> Result<JobSelector, Exit> {
    let target = JobSelector::parse(id).filter(|it| it.step.is_none());
    target.ok_or_else(|| Exit::error(format_args!("{id} is not a job's id")))
}

/// The query for the events of a list of ids, such as `12,13_[1,4]`. An empty list stands for every
/// event.
pub fn events_of_jobs(list: &str) -> Result<EventsQuery, Exit> {
    let mut query = EventsQuery::default();
    for id in target::split(list).filter(|id| !id.is_empty()) {
        let target = parse_job_id(id)?;
        match &target.tasks {
            Some(tasks) => query.tasks.push(Tasks { array: target.job, ranges: tasks.ranges() }),
            None => query.jobs.push(target.id()),
        }
    }
    Ok(query)
}

/// The id for a message, with a long list of tasks cut.
pub(crate) fn short_id(id: &JobSelector) -> String {
    match id.tasks.as_ref().filter(|tasks| tasks.len() > 1) {
        Some(tasks) => format!("{}_[{}]", id.job, short_indexes(tasks)),
        None => id.to_string(),
    }
}

pub(crate) fn short_indexes(tasks: &TaskSet) -> String {
    let list = array::format(tasks);
    match list.get(..LIST_BYTES).and_then(|start| start.rsplit_once(',')) {
        Some((start, _)) => format!("{start},..."),
        None => list,
    }
}
