//! Requests an allocation for `srun` or `salloc`, waits for it, and releases it.

use std::env;
use std::time::Duration;

use bytes::Bytes;
use muster_client::console::Exit;
use muster_client::{ClusterConnection, JobWatch, KeepAliveProcess, console};
use muster_proto::v1::{
    ComponentOutline, JobSpec, JobState, JobView, Payload, Release, UnitId, command, reply,
};
use muster_slurm::outline::outline_job;
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::units::JobId;
use tokio::time::{Instant, timeout_at};
use tonic::{Response, Status};

use crate::host::signals::CaughtSignals;
use crate::job;
use crate::options::{Opt, put};
use crate::views::job::JobExitCode;

pub const UNABLE: &str = "Unable to allocate resources";

/// How a command waits for resources, and what it says meanwhile.
#[derive(Clone, Copy, Debug, Default)]
pub struct WaitOptions {
    /// The limit of `--immediate`. With `None`, the command waits for ever.
    pub immediate: Option<Duration>,
    pub quiet: bool,
    pub verbose: bool,
}

impl WaitOptions {
    pub fn options<S: AsMut<Self>>() -> [Opt<S>; 6] {
        [
            Opt::<S>::optional("immediate", "SECONDS").short('I').does(
                "Give up unless the resources are free at once, or within this time",
                |s, v| {
                    let wait = v.given.map_or(Ok(Duration::ZERO), |_| job::seconds(v));
                    put(&mut s.as_mut().immediate, wait.map(Some))
                },
            ),
            Opt::<S>::flag("quiet")
                .short('Q')
                .does("Print only errors", |s, _| put(&mut s.as_mut().quiet, Ok(true))),
            Opt::<S>::flag("verbose")
                .short('v')
                .does("Name the nodes", |s, _| put(&mut s.as_mut().verbose, Ok(true))),
            Opt::help().short('h'),
            Opt::usage(),
            Opt::version(),
        ]
    }

    pub fn say(&self, command: &str, message: impl std::fmt::Display) {
        if !self.quiet {
            console::notice(command, message);
        }
    }

    /// The deadline of a wait that begins now.
    pub fn deadline(&self) -> Option<Instant> {
        self.immediate.map(|wait| Instant::now() + wait)
    }
}

/// Runs `work`. Gives `None` if the deadline passes first.
pub async fn before<T>(deadline: Option<Instant>, work: impl Future<Output = T>) -> Option<T> {
    match deadline {
        Some(deadline) => timeout_at(deadline, work).await.ok(),
        None => Some(work.await),
    }
}

/// The error for an `--immediate` that ran out. `failure` begins the message.
pub fn busy(failure: impl std::fmt::Display) -> Exit {
    Exit::error(format_args!("{failure}: {}", refusal::message(Code::NodesBusy)))
        .with_status(job::status_from_variable("SLURM_EXIT_IMMEDIATE"))
}

fn aborted() -> Exit {
    Exit::silent(1).and_named("Job aborted due to signal")
}

/// Requests allocations in the name and wording of one command. Call [`Self::obtain`], then
/// [`Self::await_prologs`] if the allocation waits for Prologs, and at the end [`release`].
pub struct AllocationRequester {
    pub name: &'static str,
    /// The words before the reason for a refusal.
    pub failure: &'static str,
    /// Whether the command also prints `Pending job allocation`.
    pub says_pending: bool,
}

/// A running job, and the watch that keeps it alive.
pub struct HeldAllocation {
    pub job: JobView,
    pub watch: JobWatch,
}

impl HeldAllocation {
    /// Whether `PrologFlags` makes a new allocation wait for the Prolog of each of its nodes.
    pub fn waits_for_prologs(&self) -> bool {
        self.watch.step_defaults.waits_for_prologs
    }

    /// This allocation, and after it the other components of its job, if it has any.
    pub async fn with_components(self, connection: &ClusterConnection) -> Result<Vec<Self>, Exit> {
        let count = self.job.spec.as_ref().and_then(|spec| spec.component).map_or(1, |it| it.count);
        let first = self.job.id;
        let mut all = vec![self];
        for offset in 1..u64::from(count) {
            let mut watch = JobWatch::new(connection, JobId(first + offset), None);
            all.push(Self { job: watch.follow().await?, watch });
        }
        Ok(all)
    }
}

/// The variables that describe each of a job's components.
pub fn component_variables(components: &[HeldAllocation]) -> Vec<(String, String)> {
    let outlines =
        components.iter().filter(|_| components.len() > 1).map(|HeldAllocation { job, .. }| {
            let both = job.spec.as_ref().zip(job.allocation.as_ref());
            ComponentOutline {
                job: job.id,
                spec: job.spec.clone(),
                partition: both
                    .map(|(_, allocation)| allocation.partition.clone())
                    .unwrap_or_default(),
                outline: both.map(|(spec, allocation)| outline_job(spec, &allocation.shares)),
            }
        });
    muster_slurm::variables::of_components(&Vec::from_iter(outlines))
}

impl AllocationRequester {
    /// Returns once each node has run its Prolog. On any failure, the job is released.
    pub async fn await_prologs(
        &self,
        connection: &mut ClusterConnection,
        signals: &mut CaughtSignals,
        held: &mut HeldAllocation,
    ) -> Result<(), Exit> {
        let job = &held.job;
        let unit = UnitId { job: job.id, attempt: job.attempt, step: None };
        let shares = job.allocation.iter().flat_map(|allocation| &allocation.shares);
        let nodes = shares.map(|share| share.node.clone()).collect();
        let stub = connection.reconnecting_stub();
        let measure = |target| {
            let mut stub = stub.clone();
            async move { stub.measure(target).await.map(Response::into_inner) }
        };
        let complain = |status: &Status| {
            console::notice(self.name, format!("still waiting for a Prolog: {}", status.message()));
        };
        let prologs = async {
            muster_client::await_prologs(unit.into(), nodes, measure, complain).await;
            Ok(())
        };
        self.await_or_release(connection, signals, held, prologs).await
    }

    /// As [`Self::await_in_job`]. On any failure, the job is released.
    pub async fn await_or_release(
        &self,
        connection: &mut ClusterConnection,
        signals: &mut CaughtSignals,
        held: &mut HeldAllocation,
        work: impl Future<Output = Result<(), Exit>>,
    ) -> Result<(), Exit> {
        let result = self.await_in_job(signals, held, work).await;
        if result.is_err() {
            let job = &held.job;
            let component = job.spec.as_ref().and_then(|spec| spec.component);
            let id = JobId(component.map_or(job.id, |it| it.first));
            signals
                .unless_terminated(release(self.name, connection, id, JobExitCode::FAILURE))
                .await;
        }
        result
    }

    /// Waits for `work`, and keeps the job alive meanwhile. Fails if the job ends or a signal comes.
    pub async fn await_in_job(
        &self,
        signals: &mut CaughtSignals,
        HeldAllocation { watch, .. }: &mut HeldAllocation,
        work: impl Future<Output = Result<(), Exit>>,
    ) -> Result<(), Exit> {
        let end = async {
            loop {
                match watch.follow().await {
                    Ok(job) if matches!(job.state(), JobState::Running | JobState::Suspended) => {}
                    Ok(job) => break self.ended_unused(&job),
                    Err(exit) => break exit,
                }
            }
        };
        let wait = async {
            tokio::select! {
                result = work => result,
                exit = end => Err(exit),
            }
        };
        signals.unless_terminated(wait).await.unwrap_or_else(|| Err(aborted()))
    }

    /// Submits the job, and returns once it runs. On any failure after the submission, the job is
    /// released.
    pub async fn obtain(
        &self,
        connection: &mut ClusterConnection,
        signals: &mut CaughtSignals,
        waiting: WaitOptions,
        specs: Vec<JobSpec>,
        program: Vec<Bytes>,
    ) -> Result<HeldAllocation, Exit> {
        let id = signals
            .unless_terminated(self.submit(connection, specs, program, waiting.quiet))
            .await
            .ok_or_else(aborted)??;
        // If the process cannot be started, the job ends when this command stays stopped for
        // `InactiveLimit`.
        let keep_alive = KeepAliveProcess::spawn(id).ok();
        let mut watch = JobWatch::new(connection, id, Some(self.name))
            .holding_job()
            .with_keep_alive(keep_alive);
        let failure = match signals.unless_terminated(self.wait(&mut watch, waiting)).await {
            Some(Ok(job)) => return Ok(HeldAllocation { job, watch }),
            Some(Err(exit)) => exit,
            None => {
                waiting.say(self.name, format_args!("Job allocation {id} has been revoked."));
                aborted()
            }
        };
        signals.unless_terminated(release(self.name, connection, id, JobExitCode::FAILURE)).await;
        Err(failure)
    }

    async fn submit(
        &self,
        connection: &mut ClusterConnection,
        specs: Vec<JobSpec>,
        program: Vec<Bytes>,
        is_quiet: bool,
    ) -> Result<JobId, Exit> {
        let invocation = Some(job::invocation(&[], &Vec::from_iter(env::args_os()))?);
        let request = job::submission(specs, Payload { invocation, ..Payload::default() }, false);
        let request = muster_proto::v1::Submit { program, ..request };
        let reply = connection.execute(command::Action::Submit(request)).await;
        job::relay_filter_message(self.name, &reply, is_quiet);
        job::warn_if_blocked(self.name, &reply, true);
        job::submitted(reply, self.failure)
    }

    async fn wait(&self, watch: &mut JobWatch, waiting: WaitOptions) -> Result<JobView, Exit> {
        let deadline = waiting.deadline();
        let mut queued = false;
        let mut has_nodes = false;
        loop {
            let next = before(deadline.filter(|_| queued && !has_nodes), watch.follow());
            let job = next.await.ok_or_else(|| busy(UNABLE))??;
            let id = job.id;
            let announces = waiting.immediate != Some(Duration::ZERO);
            match job.state() {
                // A pending job without a reason is about to start.
                JobState::Pending if queued || job.reason.is_empty() => {}
                JobState::Pending => {
                    queued = true;
                    if announces && job.reason == "PartitionDown" {
                        waiting.say(self.name, "Partition in DOWN state");
                    }
                    if announces && self.says_pending {
                        waiting.say(self.name, format_args!("Pending job allocation {id}"));
                    }
                    if announces {
                        waiting.say(
                            self.name,
                            format_args!("job {id} queued and waiting for resources"),
                        );
                    }
                }
                JobState::Configuring => has_nodes = true,
                JobState::Running | JobState::Suspended => {
                    if queued && announces {
                        waiting
                            .say(self.name, format_args!("job {id} has been allocated resources"));
                    }
                    return Ok(job);
                }
                _ => return Err(self.ended_unused(&job)),
            }
        }
    }

    fn ended_unused(&self, job: &JobView) -> Exit {
        let detail = job.outcome.iter().flat_map(|outcome| outcome.detail.lines());
        let exit = match job.stop.as_ref().and_then(|stop| stop.by_uid) {
            Some(_) => Exit::silent(1).and_named("Job has been cancelled"),
            None => detail.fold(Exit::silent(1), Exit::and_error),
        };
        exit.and_error(format_args!("{}: {}", self.failure, refusal::message(Code::AlreadyEnded)))
    }
}

/// Releases the allocation. A failure is only reported, since the cluster ends an allocation that
/// no command keeps alive.
pub async fn release(
    command: &str,
    connection: &mut ClusterConnection,
    job: JobId,
    result: JobExitCode,
) {
    let request = Release { job: job.0, exit_code: result.status, signal: result.signal };
    let cause = match connection.execute(command::Action::Release(request)).await {
        Ok(reply::Result::Refused(refused)) if refused.code() != Code::AlreadyEnded => {
            refusal::message(refused.code()).into()
        }
        Ok(_) => return,
        Err(error) => error.to_string(),
    };
    console::notice(command, format!("error: Unable to clean up job allocation {job}: {cause}"));
}
