//! `srun`: runs tasks as a step of a job, which it makes if it is not in one.

mod cancel;
mod cpu_bind;
mod launch;
pub mod pmi;
mod request;
mod routes;
mod running_step;
mod step_size;
mod table;
#[cfg(test)]
mod tests;
mod variables;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{ClusterConnection, console};
use muster_proto::v1::{StepResources, TaskOptions, UnitId};
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::units::JobId;

use self::cancel::{CancelMode, cancel};
use self::request::{JobChoice, SrunRequest};
use self::routes::StdioRoutes;
use self::running_step::{StepEnding, StepMonitor, StepPolicy};
pub(crate) use self::table::command;
use crate::allocation::{AllocationRequester, HeldAllocation, WaitOptions};
use crate::host::signals::{CaughtSignals, Signal};
use crate::job::JobRequest;
use crate::job::inherit::{self, ExportOptions};
use crate::options::parts;
use crate::step_io::{StepConnection, TaskLayout};
use crate::{allocation, job, views};

const NAME: &str = "srun";
const REQUESTER: AllocationRequester =
    AllocationRequester { name: NAME, failure: allocation::UNABLE, says_pending: false };
const CAUGHT: [Signal; 9] = {
    use Signal::*;
    [SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH]
};

#[derive(Debug, Default)]
pub(crate) struct SrunSettings {
    job: JobRequest,
    inheritance: ExportOptions,
    waiting: WaitOptions,
    job_id: Option<u64>,
    test_only: bool,
    /// The options of the step that a job does not have.
    step: StepResources,
    tasks: TaskOptions,
    routes: routes::StdioOptions,
    policy: StepPolicy,
}

parts!(SrunSettings { job: JobRequest, inheritance: ExportOptions, waiting: WaitOptions });

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, muster_client::block_on(run(&args)))
}

async fn run(args: &[OsString]) -> Result<(), Exit> {
    let plan = SrunRequest::new(args, &Vec::from_iter(env::vars_os()), &job::current_dir()?)?;
    let mut connection = ClusterConnection::find()?;
    job::chosen_cluster(&mut connection, &plan.clusters).await?;
    let mut signals = CaughtSignals::catch(&CAUGHT)?;
    let allocation = match &plan.job_choice {
        JobChoice::Join(id) => signals
            .unless_terminated(launch::join(&connection, *id))
            .await
            .ok_or_else(cancelled_by_signal)??,
        JobChoice::Try(spec) => {
            let trial = job::test_only(&mut connection, NAME, (**spec).clone());
            plan.launch.waiting.say(
                NAME,
                signals.unless_terminated(trial).await.ok_or_else(cancelled_by_signal)??,
            );
            return Ok(());
        }
        JobChoice::Allocate(spec) => {
            let mut allocation = REQUESTER
                .obtain(&mut connection, &mut signals, plan.launch.waiting, (**spec).clone())
                .await?;
            if allocation.waits_for_prologs() {
                REQUESTER.await_prologs(&mut connection, &mut signals, &mut allocation).await?;
            }
            allocation
        }
    };
    let own_job =
        matches!(plan.job_choice, JobChoice::Allocate(_)).then_some(JobId(allocation.job.id));
    let (result, exit) = match run_step(plan, allocation, &mut connection, &mut signals).await {
        Ok(StepEnding::Over(result)) => (result, Exit::silent(result.for_shell())),
        Ok(StepEnding::Detached) => return Err(Exit::silent(128 + Signal::SIGHUP as u8)),
        Err(exit) => (views::job::JobExitCode::FAILURE, exit),
    };
    if let Some(job) = own_job {
        signals.unless_terminated(allocation::release(NAME, &mut connection, job, result)).await;
    }
    Err(exit)
}

fn cancelled_by_signal() -> Exit {
    Exit::silent(1).and_named("Cancelled pending job step with signal")
}

/// This host's address, as these nodes reach it. If the agent cannot tell, the host's name is used.
async fn own_address(
    connection: &mut ClusterConnection,
    nodes: impl Iterator<Item = &String>,
) -> String {
    // Two nodes are enough, since at least one of them is another host.
    match connection.own_address(nodes.take(2).cloned().collect()).await {
        Ok(address) => address,
        Err(_) => nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into(),
    }
}

async fn run_step(
    plan: SrunRequest,
    HeldAllocation { job, mut watch }: HeldAllocation,
    connection: &mut ClusterConnection,
    signals: &mut CaughtSignals,
) -> Result<StepEnding, Exit> {
    let SrunRequest { mut launch, routes, policy, tasks, .. } = plan;
    let shares = job.allocation.iter().flat_map(|allocation| &allocation.shares);
    let policy = policy.or(&watch.step_defaults);
    let pmi = policy.pmi == Some(true);
    let address = own_address(connection, shares.clone().map(|share| &share.node));
    let address = signals.unless_terminated(address).await.ok_or_else(cancelled_by_signal)?;
    let environment =
        launch.request.payload.get_or_insert_default().environment.get_or_insert_default();
    inherit::set_variables(environment, variables::of_launch(&address, pmi));
    // With `--cpus-per-task` and no count of tasks, a step has as many tasks as fit.
    let cpus_per_task = launch.candidates.first().and_then(|candidate| candidate.cpus_per_task);
    let planned = shares.map(|share| match cpus_per_task {
        Some(cpus) => share.cpus.len() as u32 / cpus,
        None => share.tasks,
    });
    let routes = StdioRoutes::new(&routes, tasks.unwrap_or(planned.sum()));
    launch.request.job = job.id;
    let options = launch.request.spec.get_or_insert_default().tasks.get_or_insert_default();
    options.pmi = pmi;
    routes.describe(options);
    let options = options.clone();
    let waiting = launch.waiting;
    // Files are opened before the step starts unless their names need its id, so that a bad path
    // starts nothing.
    let files = (!routes.name_step()).then(|| routes.open(&job, 0, options.append)).transpose()?;
    let id = launch.start(connection, &mut watch, signals).await?;

    watch.focus_on_step(id);
    let attached = async {
        let files = files.map_or_else(|| routes.open(&job, id, options.append), Ok)?;
        let mut now =
            signals.unless_terminated(watch.follow()).await.ok_or_else(cancelled_by_signal)??;
        let gone = || {
            Exit::error(format_args!(
                "StepId={}.{id}: {}",
                job.id,
                refusal::message(Code::AlreadyEnded)
            ))
        };
        let step = now.steps.pop().ok_or_else(gone)?;
        let layout = TaskLayout::of(&now, &step);
        if waiting.verbose {
            console::notice(
                NAME,
                format_args!(
                    "launching StepId={} on {}, {} tasks",
                    layout.id(),
                    step.nodes,
                    layout.tasks()
                ),
            );
        }
        let streams = routes.streams(files, &options, layout.tasks());
        StepConnection::open(NAME, connection, (watch, layout, step), streams, true)
    };
    match attached.await {
        Ok(step_io) => {
            Ok(StepMonitor::new(step_io, connection, policy, waiting.quiet).run(signals).await)
        }
        Err(exit) => {
            let unit = UnitId { job: job.id, attempt: job.attempt, step: Some(id) };
            cancel(connection.clone(), unit, CancelMode::Stop).await;
            Err(exit)
        }
    }
}
