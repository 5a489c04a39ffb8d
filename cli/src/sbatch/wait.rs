//! `--wait`: follows a job to its end.

use muster_core::units::JobId;
use muster_proto::v1::{JobState, JobView};

use super::NAME;
use crate::client::{Connection, Watch};
use crate::console::Exit;

/// Outlasts any outage, as the job does.
pub async fn until_ended(connection: &Connection, job: JobId) -> Result<(), Exit> {
    let mut watch = Watch::new(connection, job, Some(NAME));
    loop {
        if let Some(status) = exit_status(&watch.follow().await?) {
            return Err(Exit::silent(status));
        }
    }
}

/// `None` while the job may yet run. A job that did not complete never gives 0.
pub fn exit_status(job: &JobView) -> Option<u8> {
    let code = job.outcome.as_ref().and_then(|outcome| u8::try_from(outcome.exit_code).ok());
    match job.state() {
        JobState::Pending | JobState::Running | JobState::Completing => None,
        _ if job.requeued => None,
        JobState::Completed => Some(0),
        _ => Some(code.unwrap_or(1).max(1)),
    }
}
