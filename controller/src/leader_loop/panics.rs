//! What the leader's loop does when a piece of its work panics.

use muster_slurm::cost::Cost;
use tracing::error;

use crate::controller::Controller;
use crate::error::{ControllerError, Unavailable};
use crate::lock::lock;
use crate::platform::{LeaderWork, Platform};

/// How many commands that caused a panic are remembered.
const FAILED_REQUESTS: usize = 256;

/// Runs one piece of the loop's work. A panic may have left the leader's state half changed, so it
/// ends the loop, and its cause is kept out of the next loop. If no command or job can be blamed,
/// the controller stops.
pub fn run_guarded<P: Platform, T>(
    controller: &Controller<P>,
    task: LeaderWork,
    work: impl FnOnce() -> T,
) -> Result<(T, Cost), Unavailable> {
    let job = match controller.activity.run(&task, work) {
        Ok((result, cost)) => {
            controller.platform.note_task(&task, cost);
            return Ok((result, cost));
        }
        Err(job) => job
            .filter(|job| !controller.replica.state().jobs_set_aside().any(|aside| aside == *job)),
    };
    match (&task, job) {
        (LeaderWork::Command { user, id, .. }, _) => {
            error!("{task} met a bug, and is refused");
            let mut failed = lock(&controller.failed_requests);
            failed.push_front((*user, id.to_vec().into()));
            failed.truncate(FAILED_REQUESTS);
        }
        (_, Some(job)) => {
            error!("{task} met a bug with job {job}, which is set aside; cancel it");
            controller.replica.set_aside(job);
        }
        (_, None) => _ = controller.failure.set(ControllerError::Panicked(task.to_string())),
    }
    Err(Unavailable)
}
