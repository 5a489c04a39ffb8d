//! Starts a step in a job, waiting for other steps to make room if it must.

use std::time::Duration;

use muster_client::console::Exit;
use muster_client::{Connection, Lost, Watch};
use muster_proto::v1::{JobState, Refusal, StartStep, StepResources, command, reply};
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::units::JobId;
use tokio::time::{Instant, sleep_until};

use super::{NAME, left};
use crate::allocation::{Allocation, Manner, before, busy};
use crate::job;
use crate::signals::Signals;

/// A shorter wait for another step, which is only ending, is not spoken of.
const BRIEF_WAIT: Duration = Duration::from_millis(500);

/// Finds a job that is running. Within a job's script, this is what waits out an outage.
pub async fn join(connection: &Connection, id: JobId) -> Result<Allocation, Exit> {
    let failure = format!("Unable to confirm allocation for job {id}");
    let check = |exit: Exit| {
        exit.and_named(format_args!(
            "Check SLURM_JOB_ID environment variable. Expired or invalid job {id}"
        ))
    };
    let mut watch = Watch::new(connection, id, Some(NAME));
    let job = watch.next().await.map_err(|lost| match lost {
        Lost::Refused(_) => check(job::failed(&failure, lost)),
        Lost::Client(_) => job::failed(&failure, lost),
    })?;
    match job.state() {
        JobState::Running | JobState::Suspended => Ok(Allocation { job, watch }),
        JobState::Pending | JobState::SpecialExit => {
            Err(check(job::failed(&failure, refusal::message(Code::NotRunning))))
        }
        _ => Err(check(
            Exit::error(format_args!("Slurm job {id} has expired"))
                .with_status(job::failure_status()),
        )),
    }
}

pub struct Launch {
    /// Without resources.
    pub request: StartStep,
    /// Each is tried if those before it could never fit.
    pub wishes: Vec<StepResources>,
    pub manner: Manner,
}

impl Launch {
    /// Gives the step's id. A signal ends the wait for room, and never comes between a request and its reply.
    pub async fn start(
        mut self,
        connection: &mut Connection,
        watch: &mut Watch,
        signals: &mut Signals,
    ) -> Result<u32, Exit> {
        let (job, manner) = (self.request.job, self.manner);
        let failure = format!("Unable to create step for job {job}");
        let deadline = manner.deadline();
        let mut tell_at = Some(Instant::now() + BRIEF_WAIT);
        loop {
            let refusal =
                match self.ask(connection).await.map_err(|error| job::failed(&failure, error))? {
                    Ok(step) if tell_at.is_some() => return Ok(step),
                    Ok(step) => {
                        manner.say(NAME, format_args!("Step created for job {job}"));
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
                room = before(deadline, watch.await_room(self.wishes.first())) => room.ok_or_else(|| busy(&failure))??,
                () = sleep_until(tell_at.unwrap_or_else(Instant::now)), if tell_at.is_some() => {
                    tell_at = None;
                    let cause = refusal::message(Code::NodesBusy);
                    manner.say(NAME, format_args!("Job {job} step creation temporarily disabled, retrying ({cause})"));
                }
                () = signals.ended() => return Err(left()),
            }
        }
    }

    async fn ask(
        &mut self,
        connection: &mut Connection,
    ) -> Result<Result<u32, Refusal>, muster_client::Error> {
        use Code::{InvalidGres, InvalidMemory, InvalidNodeCount, NoSuchNodes, TooManyCpus};
        loop {
            self.request.spec.get_or_insert_default().resources = self.wishes.first().cloned();
            let refusal =
                match connection.execute(command::Action::StartStep(self.request.clone())).await? {
                    reply::Result::Step(step) => return Ok(Ok(step)),
                    reply::Result::Refused(refusal) => refusal,
                    _ => return Err(muster_client::Error::UnexpectedReply),
                };
            let never_fits =
                [InvalidGres, InvalidMemory, InvalidNodeCount, NoSuchNodes, TooManyCpus];
            if self.wishes.len() < 2 || !never_fits.contains(&refusal.code()) {
                return Ok(Err(refusal));
            }
            self.wishes.remove(0);
        }
    }
}
