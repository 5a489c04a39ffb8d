//! `--wait`: follows a job to its end.

use std::thread::sleep;
use std::time::{Duration, Instant};

use muster_core::refusal::{self, Code};
use muster_core::units::JobId;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, JobFilter, JobState, JobView, QueueQuery};

use super::NAME;
use crate::client::{Client, Error};
use crate::console::{self, Exit};

const SHORTEST_PAUSE: Duration = Duration::from_millis(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Outlasts any outage, as the job does. Each pause is a tenth of the wait so far.
pub fn until_ended(client: &mut Client, job: JobId) -> Result<(), Exit> {
    let filter = Some(JobFilter { ids: vec![job.0], ..JobFilter::default() });
    let query = Subject::Queue(QueueQuery { filter, recently_ended: true, skip_hidden: false });
    let (began, mut in_outage) = (Instant::now(), false);
    loop {
        sleep((began.elapsed() / 10).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        match client.read(query.clone()) {
            Ok(answer) => {
                match exit_status(answer).map_err(|code| lost(job, refusal::message(code)))? {
                    Some(0) => return Ok(()),
                    Some(status) => return Err(Exit::silent(status)),
                    None => in_outage = false,
                }
            }
            Err(Error::Unavailable { .. }) => {
                if !std::mem::replace(&mut in_outage, true) {
                    console::notice(
                        NAME,
                        format_args!("the cluster does not answer; still waiting for job {job}"),
                    );
                }
            }
            Err(error) => return Err(lost(job, error)),
        }
    }
}

fn lost(job: JobId, cause: impl std::fmt::Display) -> Exit {
    Exit::error(format_args!("cannot follow job {job}: {cause}"))
}

/// `None` while the job may yet run. A job that did not complete never gives 0.
pub fn exit_status(answer: Answer) -> Result<Option<u8>, Code> {
    match answer.refused.map(|refused| refused.code()) {
        Some(Code::Busy) => return Ok(None),
        Some(code) => return Err(code),
        None => {}
    }
    let job: &JobView = answer.jobs.last().ok_or(Code::InvalidJobId)?;
    let code = job.outcome.as_ref().and_then(|outcome| u8::try_from(outcome.exit_code).ok());
    Ok(match job.state() {
        JobState::Pending | JobState::Running | JobState::Completing => None,
        _ if job.requeued => None,
        JobState::Completed => Some(0),
        _ => Some(code.unwrap_or(1).max(1)),
    })
}
