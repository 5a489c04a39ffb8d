//! Starts a step in a job, waiting for other steps to make room if it must.

use std::time::Duration;

use muster_client::console::Exit;
use muster_client::{ClusterConnection, JobWatch, JobWatchError, console};
use muster_proto::v1::{JobState, Refusal, StartStep, StepShare, UnitId, command, reply};
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::syntax::{array, hostlist};
use muster_slurm::units::JobId;
use tokio::time::{Instant, sleep_until};

use super::request::StepComponent;
use super::{NAME, cancelled_by_signal};
use crate::allocation::{HeldAllocation, WaitOptions, before, busy};
use crate::host::signals::CaughtSignals;
use crate::job;
use crate::step_io::{TaskLayout, WatchedStep};

/// A wait for resources is reported only after this time, since the step that holds them may be
/// just ending.
const QUIET_WAIT: Duration = Duration::from_millis(500);

/// Finds the components of an existing job that are at these offsets. A plain job has only offset 0.
pub async fn join(
    connection: &ClusterConnection,
    id: JobId,
    offsets: &[u32],
) -> Result<Vec<HeldAllocation>, Exit> {
    let named = join_one(connection, id).await?;
    let component = named.job.spec.as_ref().and_then(|spec| spec.component);
    let highest = component.filter(|it| it.offset == 0).map_or(0, |it| it.count - 1);
    let mut named = Some(named);
    let mut jobs = Vec::new();
    for &offset in offsets {
        if offset > highest {
            return Err(Exit::error(format_args!(
                "Requested het-group offset exceeds highest hetjob index ({offset} > {highest})"
            )));
        }
        jobs.push(match named.take_if(|_| offset == 0) {
            Some(named) => named,
            None => join_one(connection, JobId(id.0 + u64::from(offset))).await?,
        });
    }
    Ok(jobs)
}

/// The job must be running. Inside a job's script, this call waits out an outage.
async fn join_one(connection: &ClusterConnection, id: JobId) -> Result<HeldAllocation, Exit> {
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

/// Fetches a step that has just started.
pub async fn watch_step(
    mut watch: JobWatch,
    unit: UnitId,
    waiting: WaitOptions,
) -> Result<WatchedStep, Exit> {
    watch.focus_on_step(unit.step());
    let mut job = watch.follow().await?;
    let step = job.steps.pop().ok_or_else(|| {
        let cause = refusal::message(Code::AlreadyEnded);
        Exit::error(format_args!("StepId={}.{}: {cause}", unit.job, unit.step()))
    })?;
    let layout = TaskLayout::of(&job, &step);
    if waiting.verbose {
        let shares = job.allocation.iter().flat_map(|allocation| &allocation.shares);
        let nodes = hostlist::fold(shares.clone().map(|share| &share.node));
        let cpus = shares.map(|share| share.cpus.len()).collect::<Vec<_>>();
        let runs = cpus.chunk_by(usize::eq).map(|run| format!("{}(x{})", run[0], run.len()));
        let (count, runs) = (cpus.len(), Vec::from_iter(runs).join(","));
        console::notice(
            NAME,
            format_args!("jobid {}: nodes({count}):`{nodes}', cpu counts: {runs}", job.id),
        );
        for StepShare { share, ranks, .. } in &step.shares {
            let (id, node) = (layout.id(), share.as_ref().map_or("", |it| &it.node));
            let list = array::format(&ranks.iter().copied().collect());
            let list = if ranks.len() > 1 { format!("[{list}]") } else { list };
            console::notice(
                NAME,
                format_args!("launching StepId={id} on host {node}, {} tasks: {list}", ranks.len()),
            );
        }
    }
    Ok(WatchedStep { watch, layout, step })
}

pub struct StepLauncher {
    pub components: Vec<StepComponent>,
    pub waiting: WaitOptions,
}

impl StepLauncher {
    /// Starts the step in `jobs`, which has each component's job, and gives the components' ids. A
    /// signal ends the wait for resources, but never interrupts a request before its reply.
    pub async fn start(
        mut self,
        connection: &mut ClusterConnection,
        jobs: &mut [HeldAllocation],
        signals: &mut CaughtSignals,
    ) -> Result<Vec<UnitId>, Exit> {
        let job = jobs[0].job.id;
        let waiting = self.waiting;
        let failure = format!("Unable to create step for job {job}");
        let deadline = waiting.deadline();
        let mut tell_at = Some(Instant::now() + QUIET_WAIT);
        loop {
            let refusal =
                match self.ask(connection).await.map_err(|error| job::failed(&failure, error))? {
                    Ok(step) if tell_at.is_some() => return Ok(units(jobs, step)),
                    Ok(step) => {
                        waiting.say(NAME, format_args!("Step created for job {job}"));
                        return Ok(units(jobs, step));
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
                room = before(deadline, self.await_room(jobs)) => room.ok_or_else(|| busy(&failure))??,
                () = sleep_until(tell_at.unwrap_or_else(Instant::now)), if tell_at.is_some() => {
                    tell_at = None;
                    let cause = refusal::message(Code::NodesBusy);
                    waiting.say(NAME, format_args!("Job {job} step creation temporarily disabled, retrying ({cause})"));
                }
                () = signals.termination() => return Err(cancelled_by_signal()),
            }
        }
    }

    async fn await_room(&self, jobs: &mut [HeldAllocation]) -> Result<(), Exit> {
        for (component, HeldAllocation { watch, .. }) in self.components.iter().zip(&mut *jobs) {
            watch.await_room(component.candidates.first()).await?;
        }
        if jobs.len() > 1 {
            // Components that each have room may still want the same nodes.
            tokio::time::sleep(QUIET_WAIT).await;
        }
        Ok(())
    }

    async fn ask(
        &mut self,
        connection: &mut ClusterConnection,
    ) -> Result<Result<u32, Refusal>, muster_client::Error> {
        use Code::{InvalidGres, InvalidMemory, InvalidNodeCount, NoSuchNodes, TooManyCpus};
        loop {
            let mut requests = self.components.iter().map(|component| {
                let mut request = component.request.clone();
                request.spec.get_or_insert_default().resources =
                    component.candidates.first().cloned();
                request
            });
            let first = requests.next().unwrap_or_default();
            let request = StartStep { components: requests.collect(), ..first };
            let refusal = match connection.execute(command::Action::StartStep(request)).await? {
                reply::Result::Step(step) => return Ok(Ok(step)),
                reply::Result::Refused(refusal) => refusal,
                _ => return Err(muster_client::Error::UnexpectedReply),
            };
            let never_fits =
                [InvalidGres, InvalidMemory, InvalidNodeCount, NoSuchNodes, TooManyCpus];
            let has_another = |component: &StepComponent| component.candidates.len() > 1;
            if !self.components.iter().any(has_another) || !never_fits.contains(&refusal.code()) {
                return Ok(Err(refusal));
            }
            for component in self.components.iter_mut().filter(|it| has_another(it)) {
                component.candidates.remove(0);
            }
        }
    }
}

/// A job's first component of the step has the id `first`, and its others the ids after that.
fn units(jobs: &[HeldAllocation], first: u32) -> Vec<UnitId> {
    let units = jobs.iter().enumerate().map(|(index, HeldAllocation { job, .. })| {
        let earlier = jobs[..index].iter().filter(|other| other.job.id == job.id).count();
        UnitId { job: job.id, attempt: job.attempt, step: Some(first + earlier as u32) }
    });
    units.collect()
}
