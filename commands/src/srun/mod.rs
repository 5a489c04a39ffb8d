//! `srun`: runs tasks as a step of a job, which it makes if it is not in one.

mod cancel;
mod components;
mod launch;
mod pmi;
mod program;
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
use std::path::PathBuf;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{ClusterConnection, console};
use muster_proto::v1::{Share, StepResources, TaskOptions};
use muster_slurm::units::JobId;
use tokio::task::spawn_local;

use self::cancel::{CancelMode, cancel};
use self::launch::StepLauncher;
use self::pmi::MpiType;
use self::request::{JobChoice, SrunRequest, StepComponent};
use self::routes::StdioRoutes;
use self::running_step::{StepEnding, StepMonitor, StepPolicy};
pub(crate) use self::table::command;
use crate::allocation::{AllocationRequester, HeldAllocation, WaitOptions};
use crate::host::signals::{CaughtSignals, Signal};
use crate::job::JobRequest;
use crate::job::inherit::{self, ExportOptions};
use crate::options::parts;
use crate::step_io::StepConnection;
use crate::views::job::JobExitCode;
use crate::x11::{X11Forwarding, X11Nodes};
use crate::{allocation, job};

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
    is_interactive: bool,
    /// `--bcast`, with an empty path if it named none.
    broadcast: Option<PathBuf>,
    /// The options of the step that a job does not have.
    step: StepResources,
    tasks: TaskOptions,
    routes: routes::StdioOptions,
    policy: StepPolicy,
    x11: Option<X11Nodes>,
}

parts!(SrunSettings { job: JobRequest, inheritance: ExportOptions, waiting: WaitOptions });
parts!(SrunSettings { x11: Option<X11Nodes> });

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, muster_client::block_on(run(&args)))
}

async fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut plan = SrunRequest::new(args, &Vec::from_iter(env::vars_os()), &job::current_dir()?)?;
    let mut x11 = X11Forwarding::prepare(plan.x11).await?;
    let mut connection = ClusterConnection::find()?;
    job::chosen_cluster(&mut connection, &plan.clusters).await?;
    let mut signals = CaughtSignals::catch(&CAUGHT)?;
    let (mut jobs, own_job) = match &plan.job_choice {
        JobChoice::Join(id) => {
            let groups = Vec::from_iter(plan.components.iter().map(|component| component.group));
            let joined = signals.unless_terminated(launch::join(&connection, *id, &groups)).await;
            (joined.ok_or_else(cancelled_by_signal)??, None)
        }
        JobChoice::Try(specs) => {
            let trial = job::test_only(&mut connection, NAME, specs.clone());
            let forecasts =
                signals.unless_terminated(trial).await.ok_or_else(cancelled_by_signal)??;
            return if plan.waiting.quiet { Ok(()) } else { Err(forecasts) };
        }
        JobChoice::Allocate(specs) => {
            let payload = plan.components[0].request.payload.iter();
            let program = payload.flat_map(|it| &it.invocation).flat_map(|it| it.arguments.clone());
            let first = REQUESTER
                .obtain(
                    &mut connection,
                    &mut signals,
                    plan.waiting,
                    specs.clone(),
                    program.collect(),
                )
                .await?;
            let id = JobId(first.job.id);
            let mut jobs = first.with_components(&connection).await?;
            for job in jobs.iter_mut().filter(|job| job.waits_for_prologs()) {
                REQUESTER.await_prologs(&mut connection, &mut signals, job).await?;
            }
            (jobs, Some(id))
        }
    };
    if let Some(x11) = &mut x11 {
        x11.start(&REQUESTER, &mut connection, &mut signals, &mut jobs, own_job.is_some()).await?;
        for StepComponent { request, .. } in
            plan.components.iter_mut().filter(|_| own_job.is_none())
        {
            request.spec.get_or_insert_default().tasks.get_or_insert_default().x11_forwarder =
                x11.id;
        }
    }
    let for_release = connection.clone();
    let release = |result| {
        let (job, mut connection) = (own_job?, for_release.clone());
        Some(spawn_local(
            async move { allocation::release(NAME, &mut connection, job, result).await },
        ))
    };
    // The log cannot change a success, so the release is committed beside the step's end.
    let mut releasing = None;
    let on_success = || releasing = release(JobExitCode::default());
    let (result, exit) = match run_step(plan, jobs, &mut connection, &mut signals, on_success).await
    {
        Ok(StepEnding::Over(result)) => (result, Exit::silent(result.for_shell())),
        Ok(StepEnding::Detached) => return Err(Exit::silent(128 + Signal::SIGHUP as u8)),
        Err(exit) => (JobExitCode::FAILURE, exit),
    };
    if let Some(releasing) = releasing.or_else(|| release(result)) {
        signals.unless_terminated(releasing).await;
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

/// Completes each component's request with what only its job can tell. `jobs` has each one's job.
async fn prepare(
    plan: &mut SrunRequest,
    jobs: &[HeldAllocation],
    connection: &mut ClusterConnection,
) -> Result<StdioRoutes, Exit> {
    let shares = |index: usize| jobs[index].job.allocation.iter().flat_map(|it| &it.shares);
    let address = own_address(connection, shares(0).map(|share| &share.node)).await;
    // With `--cpus-per-task` and no count of tasks, a step has as many tasks as fit.
    let tasks = plan.components.iter().enumerate().map(|(index, component)| {
        let cpus_per_task = component.candidates.first().and_then(|it| it.cpus_per_task);
        let fitting = |share: &Share| {
            cpus_per_task.map_or(share.tasks, |cpus| share.cpus.len() as u32 / cpus)
        };
        component.tasks.unwrap_or_else(|| shares(index).map(fitting).sum())
    });
    let tasks = tasks.fold(0, u32::saturating_add);
    let routes = StdioRoutes::new(&plan.routes, tasks);
    let is_declined = plan.policy.mpi == Some(MpiType::None);
    plan.policy = plan.policy.or(&jobs[0].watch.step_defaults);
    let mpi = plan.policy.mpi.unwrap_or_default();
    let is_own = matches!(plan.job_choice, JobChoice::Allocate(_));
    let of_components = if is_own { allocation::component_variables(jobs) } else { Vec::new() };
    let requests = plan.components.iter().map(|component| &component.request);
    let mut warnings = requests
        .filter(|_| tasks > 1 && !is_declined)
        .filter_map(|it| program::mpi_warning(it, mpi));
    warnings.next().into_iter().for_each(|warning| plan.waiting.say(NAME, warning));
    for (StepComponent { request, broadcast, .. }, held) in plan.components.iter_mut().zip(jobs) {
        request.job = held.job.id;
        let environment =
            request.payload.get_or_insert_default().environment.get_or_insert_default();
        if is_own && held.watch.step_defaults.skips_hydra {
            variables::withdraw_hydra(environment);
        }
        inherit::set_variables(environment, variables::of_launch(&address, mpi));
        environment
            .variables
            .extend(of_components.iter().map(|(name, it)| format!("{name}={it}").into()));
        let options = request.spec.get_or_insert_default().tasks.get_or_insert_default();
        options.pmi = mpi == MpiType::Pmi2;
        options.pmix = mpi == MpiType::Pmix;
        routes.describe(options);
        if let Some(path) = broadcast {
            program::copy_to_nodes(connection, &held.job, request, path).await?;
        }
    }
    Ok(routes)
}

async fn run_step(
    mut plan: SrunRequest,
    mut jobs: Vec<HeldAllocation>,
    connection: &mut ClusterConnection,
    signals: &mut CaughtSignals,
    on_success: impl FnOnce(),
) -> Result<StepEnding, Exit> {
    let prepared = signals.unless_terminated(prepare(&mut plan, &jobs, connection)).await;
    let routes = prepared.ok_or_else(cancelled_by_signal)??;
    let SrunRequest { components, policy, waiting, .. } = plan;
    let options_of = |component: &StepComponent| component.request.spec.as_ref()?.tasks.clone();
    let mut options = options_of(&components[0]).unwrap_or_default();
    options.label = components.iter().filter_map(options_of).any(|options| options.label);
    let first = jobs[0].job.clone();
    // Files are opened before the step starts unless their names need its id, so that a bad path
    // starts nothing.
    let files =
        (!routes.name_step()).then(|| routes.open(&first, 0, options.append)).transpose()?;
    let units = StepLauncher { components, waiting }.start(connection, &mut jobs, signals).await?;

    let attached = async {
        let files =
            files.map_or_else(|| routes.open(&first, units[0].step(), options.append), Ok)?;
        let mut steps = Vec::new();
        for (HeldAllocation { watch, .. }, unit) in jobs.into_iter().zip(&units) {
            let step = signals.unless_terminated(launch::watch_step(watch, *unit, waiting)).await;
            steps.push(step.ok_or_else(cancelled_by_signal)??);
        }
        let tasks = steps.iter().map(|step| step.layout.tasks()).sum();
        StepConnection::open(NAME, connection, steps, routes.streams(files, &options, tasks), true)
    };
    match attached.await {
        Ok(step_io) => {
            let monitor = StepMonitor::new(step_io, connection, policy, waiting.quiet);
            Ok(monitor.run(signals, on_success).await)
        }
        Err(exit) => {
            cancel(connection.clone(), units, CancelMode::Stop).await;
            Err(exit)
        }
    }
}
