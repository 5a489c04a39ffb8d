//! Starts a step in a job, waiting for other steps to make room if it must.

use std::time::Duration;

use muster_client::console::Exit;
use muster_client::{ClusterConnection, JobWatch, JobWatchError};
use muster_proto::v1::{JobState, Refusal, StartStep, StepResources, command, reply};
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::units::JobId;
use tokio::time::{Instant, sleep_until};

use super::{NAME, cancelled_by_signal};
use crate::allocation::{HeldAllocation, WaitOptions, before, busy};
use crate::host::signals::CaughtSignals;
use crate::job;

/// A wait for resources is reported only after this time, since the step that holds them may be
/// just ending.
const QUIET_WAIT: Duration = Duration::from_millis(500);

/// Finds an existing job, which must be running. Inside a job's script, this call waits out an
/// outage.
pub async fn join(connection: &ClusterConnection, id: JobId) -> Result<HeldAllocation, Exit> {
    let failure = format!("Unable to confirm allocation for job {id}");
    let check = |exit: Exit| {
        exit.and_named(format_args!(
            "Check SLURM_JOB_ID environment variable. Expired or invalid job {id}"
        ))
    };
    let mut watch = JobWatch::new(connection, id, Some(NAME));
    let job = watch.next().await.map_err(|lost| match lost {
        JobWatchError::Refused(_) => check(job::failed(&failure, lost)),
        JobWatchError::Client(_) => job::failed(&failure, lost),
    })?;
    match job.state() {
        JobState::Running | JobState::Suspended => Ok(HeldAllocation { job, watch }),
        JobState::Pending | JobState::SpecialExit => {
            Err(check(job::failed(&failure, refusal::message(Code::NotRunning))))
        }
        _ => Err(check(
            Exit::error(format_args!("Slurm job {id} has expired"))
                .with_status(job::failure_status()),
        )),
    }
}

/// The request for a step, and the sizes to try it with.
pub struct StepLauncher {
    /// The request without its resources, which come from `candidates`.
    pub request: StartStep,
    /// The resources to ask for. Each is tried only if those before it could never fit the job.
    pub candidates: Vec<StepResources>,
    pub waiting: WaitOptions,
}

impl StepLauncher {
    /// Starts the step and gives its id. A signal ends the wait for resources, but never interrupts
    /// a request before its reply.
    pub async fn start(
        mut self,
        connection: &mut ClusterConnection,
        watch: &mut JobWatch,
        signals: &mut CaughtSignals,
    ) -> Result<u32, Exit> {
        let job = self.request.job;
        let waiting = self.waiting;
        let failure = format!("Unable to create step for job {job}");
        let deadline = waiting.deadline();
        let mut tell_at = Some(Instant::now() + QUIET_WAIT);
        loop {
            let refusal =
                match self.ask(connection).await.map_err(|error| job::failed(&failure, error))? {
                    Ok(step) if tell_at.is_some() => return Ok(step),
                    Ok(step) => {
                        waiting.say(NAME, format_args!("Step created for job {job}"));
                        return Ok(step);
                    }
                    Err(refusal) => refusal,
                };
            match refusal.code() {
                Code::NodesBusy => {}
                Code::InvalidNodeCount if !refusal.detail.is_empty() => {
                    return Err(Exit::error(refusal.detail).with_status(job::failure_status()));
                }
                _ => return Err(job::refused(&failure, &refusal)),
            }
            tokio::select! {
                room = before(deadline, watch.await_room(self.candidates.first())) => room.ok_or_else(|| busy(&failure))??,
                () = sleep_until(tell_at.unwrap_or_else(Instant::now)), if tell_at.is_some() => {
                    tell_at = None;
                    let cause = refusal::message(Code::NodesBusy);
                    waiting.say(NAME, format_args!("Job {job} step creation temporarily disabled, retrying ({cause})"));
                }
                () = signals.termination() => return Err(cancelled_by_signal()),
            }
        }
    }

    async fn ask(
        &mut self,
        connection: &mut ClusterConnection,
    ) -> Result<Result<u32, Refusal>, muster_client::Error> {
        use Code::{InvalidGres, InvalidMemory, InvalidNodeCount, NoSuchNodes, TooManyCpus};
        loop {
            self.request.spec.get_or_insert_default().resources = self.candidates.first().cloned();
            let refusal =
                match connection.execute(command::Action::StartStep(self.request.clone())).await? {
                    reply::Result::Step(step) => return Ok(Ok(step)),
                    reply::Result::Refused(refusal) => refusal,
                    _ => return Err(muster_client::Error::UnexpectedReply),
                };
            let never_fits =
                [InvalidGres, InvalidMemory, InvalidNodeCount, NoSuchNodes, TooManyCpus];
            if self.candidates.len() < 2 || !never_fits.contains(&refusal.code()) {
                return Ok(Err(refusal));
            }
            self.candidates.remove(0);
        }
    }
}
