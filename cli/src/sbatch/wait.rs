//! `--wait`: follows a job, or every task of an array, to its end. Both outlast any outage.

use muster_core::units::JobId;
use muster_proto::v1::{JobState, JobView};

use super::NAME;
use crate::client::{self, Connection, Watch};
use crate::console::Exit;
use crate::views::target::Target;
use crate::views::{self, states};

/// Gives its exit status.
pub async fn for_job(connection: &Connection, job: JobId) -> Result<u8, Exit> {
    let mut watch = Watch::new(connection, job, Some(NAME));
    loop {
        if let Some(status) = exit_status(&watch.follow().await?) {
            return Ok(status);
        }
    }
}

/// Gives the highest exit status. A task that is waited for may split into more, or be requeued later.
pub async fn for_array(connection: &mut Connection, array: JobId) -> Result<u8, Exit> {
    let mut unfinished = vec![array];
    loop {
        for &job in &unfinished {
            for_job(connection, job).await?;
        }
        let parts = match connection.read(Target::whole(array.0).query()).await {
            Err(client::Error::Unavailable { .. }) => continue,
            answer => views::loaded("slurm_load_job", answer)?.jobs,
        };
        let live = parts.iter().filter(|part| exit_status(part).is_none());
        unfinished = live.map(|part| JobId(part.id)).collect();
        if unfinished.is_empty() {
            return Ok(parts.iter().filter_map(exit_status).max().unwrap_or(1));
        }
    }
}

/// `None` while the job may yet run. A job that did not complete never gives 0.
pub fn exit_status(job: &JobView) -> Option<u8> {
    let code = job.outcome.as_ref().and_then(|outcome| u8::try_from(outcome.exit_code).ok());
    match job.state() {
        state if states::LIVE.contains(&state) || job.requeued => None,
        JobState::Completed => Some(0),
        _ => Some(code.unwrap_or(1).max(1)),
    }
}
