//! `srun`: runs tasks as a step of a job, which it makes if it is not in one.

mod cancel;
mod cpu_bind;
mod launch;
mod plan;
pub mod pmi;
mod routes;
mod session;
mod shape;
mod table;
#[cfg(test)]
mod tests;
mod variables;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{Connection, console};
use muster_proto::v1::{StepResources, TaskOptions, UnitId};
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::units::JobId;

use self::cancel::{Force, cancel};
use self::plan::{Home, Plan};
use self::routes::Routes;
use self::session::{Ending, Policy, Session};
pub(crate) use self::table::command;
use crate::allocation::{self, Allocation, Applicant, Manner};
use crate::attach::{Attachment, Layout};
use crate::job::inherit::{self, Inheritance};
use crate::job::{self, Job};
use crate::options::parts;
use crate::signals::{Signal, Signals};
use crate::views;

const NAME: &str = "srun";
const APPLICANT: Applicant =
    Applicant { name: NAME, failure: allocation::UNABLE, says_pending: false };
const CAUGHT: [Signal; 9] = {
    use Signal::*;
    [SIGALRM, SIGCONT, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH]
};

#[derive(Debug, Default)]
pub(crate) struct Settings {
    job: Job,
    inheritance: Inheritance,
    manner: Manner,
    job_id: Option<u64>,
    test_only: bool,
    /// Only what a job's options do not say.
    step: StepResources,
    tasks: TaskOptions,
    routes: routes::Asked,
    policy: Policy,
}

parts!(Settings { job: Job, inheritance: Inheritance, manner: Manner });

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, muster_client::block_on(run(&args)))
}

async fn run(args: &[OsString]) -> Result<(), Exit> {
    let plan = Plan::new(args, &Vec::from_iter(env::vars_os()), &job::here()?)?;
    let mut connection = Connection::find()?;
    job::chosen_cluster(&mut connection, &plan.clusters).await?;
    let mut signals = Signals::catch(&CAUGHT)?;
    let allocation = match &plan.home {
        Home::Join(id) => {
            signals.unless_ended(launch::join(&connection, *id)).await.ok_or_else(left)??
        }
        Home::Try(spec) => {
            let trial = job::trial(&mut connection, NAME, (**spec).clone());
            plan.launch.manner.say(NAME, signals.unless_ended(trial).await.ok_or_else(left)??);
            return Ok(());
        }
        Home::Allocate(spec) => {
            let mut allocation = APPLICANT
                .obtain(&mut connection, &mut signals, plan.launch.manner, (**spec).clone())
                .await?;
            if allocation.waits_for_prologs() {
                APPLICANT.await_prologs(&mut connection, &mut signals, &mut allocation).await?;
            }
            allocation
        }
    };
    let own_job = matches!(plan.home, Home::Allocate(_)).then_some(JobId(allocation.job.id));
    let (result, exit) = match run_step(plan, allocation, &mut connection, &mut signals).await {
        Ok(Ending::Over(result)) => (result, Exit::silent(result.for_shell())),
        Ok(Ending::Detached) => return Err(Exit::silent(128 + Signal::SIGHUP as u8)),
        Err(exit) => (views::job::ExitCode::FAILURE, exit),
    };
    if let Some(job) = own_job {
        signals.unless_ended(allocation::release(NAME, &mut connection, job, result)).await;
    }
    Err(exit)
}

fn left() -> Exit {
    Exit::silent(1).and_named("Cancelled pending job step with signal")
}

/// This host's address, as these nodes reach it. If the agent cannot tell, the host's name stands in.
async fn own_address(connection: &mut Connection, nodes: impl Iterator<Item = &String>) -> String {
    // Of two nodes, at least one is another host.
    match connection.own_address(nodes.take(2).cloned().collect()).await {
        Ok(address) => address,
        Err(_) => nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into(),
    }
}

async fn run_step(
    plan: Plan,
    Allocation { job, mut watch }: Allocation,
    connection: &mut Connection,
    signals: &mut Signals,
) -> Result<Ending, Exit> {
    let Plan { mut launch, routes, policy, tasks, .. } = plan;
    let shares = job.allocation.iter().flat_map(|allocation| &allocation.shares);
    let policy = policy.or(&watch.step_defaults);
    let pmi = policy.pmi == Some(true);
    let address = own_address(connection, shares.clone().map(|share| &share.node));
    let address = signals.unless_ended(address).await.ok_or_else(left)?;
    let environment =
        launch.request.payload.get_or_insert_default().environment.get_or_insert_default();
    inherit::amend(environment, variables::of_launch(&address, pmi));
    // With `--cpus-per-task` and no count of tasks, a step has as many as fit.
    let cpus_per_task = launch.wishes.first().and_then(|wish| wish.cpus_per_task);
    let planned = shares.map(|share| match cpus_per_task {
        Some(cpus) => share.cpus.len() as u32 / cpus,
        None => share.tasks,
    });
    let routes = Routes::new(&routes, tasks.unwrap_or(planned.sum()));
    launch.request.job = job.id;
    let options = launch.request.spec.get_or_insert_default().tasks.get_or_insert_default();
    options.pmi = pmi;
    routes.describe(options);
    let (options, manner) = (options.clone(), launch.manner);
    // Where it can be known beforehand, a file that cannot be opened starts nothing.
    let files = (!routes.name_step()).then(|| routes.open(&job, 0, options.append)).transpose()?;
    let id = launch.start(connection, &mut watch, signals).await?;

    watch.focus(id);
    let attached = async {
        let files = files.map_or_else(|| routes.open(&job, id, options.append), Ok)?;
        let mut now = signals.unless_ended(watch.follow()).await.ok_or_else(left)??;
        let gone = || {
            Exit::error(format_args!(
                "StepId={}.{id}: {}",
                job.id,
                refusal::message(Code::AlreadyEnded)
            ))
        };
        let step = now.steps.pop().ok_or_else(gone)?;
        let layout = Layout::of(&now, &step);
        if manner.verbose {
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
        Attachment::open(NAME, connection, (watch, layout, step), streams, true)
    };
    match attached.await {
        Ok(attachment) => {
            Ok(Session::new(attachment, connection, policy, manner.quiet).run(signals).await)
        }
        Err(exit) => {
            let unit = UnitId { job: job.id, attempt: job.attempt, step: Some(id) };
            cancel(connection.clone(), unit, Force::Stop).await;
            Err(exit)
        }
    }
}
