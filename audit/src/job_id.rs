//! Job ids as `muster wait`, `muster why` and the dashboard take them.

use muster_client::console::Exit;
use muster_commands::views::target::JobSelector;

/// Parses the id of a job, an array or some of an array's tasks.
pub fn parse_job_id(id: &str) -> Result<JobSelector, Exit> {
    let target = JobSelector::parse(id).filter(|it| it.step.is_none());
    target.ok_or_else(|| Exit::error(format_args!("{id} is not a job's id")))
}
