//! `sbcast`: copies a file to each node of a running job.

use std::collections::BTreeSet;
use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{ClusterConnection, JobWatch, console};
use muster_proto::v1::{JobState, Target};
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::syntax::hostlist;
use muster_slurm::units::JobId;

use crate::broadcast::Broadcast;
use crate::options::{CommandSyntax, OperandOrder, Opt, put};
use crate::views::step::SlurmStepId;
use crate::views::target::JobSelector;
use crate::{broadcast, job};

const NAME: &str = "sbcast";

#[derive(Default)]
pub(crate) struct SbcastSettings {
    job: Option<JobSelector>,
    force: bool,
    preserve: bool,
}

pub(crate) fn command() -> CommandSyntax<SbcastSettings> {
    type O = Opt<SbcastSettings>;
    let mut options = vec![
        O::value("jobid", "JOB[.STEP]").short('j').does(
            "Copy to the nodes of this job or step",
            |s, v| {
                let job = JobSelector::parse(&v.text())
                    .ok_or_else(|| job::invalid(v, "expected a job's id"));
                put(&mut s.job, job.map(Some))
            },
        ),
        O::flag("force")
            .short('f')
            .does("Replace a file that exists", |s, _| put(&mut s.force, Ok(true))),
        O::flag("preserve")
            .short('p')
            .does("Keep the file's times, as well as its mode", |s, _| {
                put(&mut s.preserve, Ok(true))
            }),
        O::optional("compress", "TYPE").short('C').ignored(),
        O::value("size", "BYTES").short('s').ignored(),
        O::value("timeout", "SECONDS").short('t').ignored(),
        O::value("treewidth", "N").short('F').ignored(),
        O::value("fanout", "N").ignored(),
        O::flag("verbose").short('v').ignored(),
        O::value("exclude", "PATHS"),
        O::flag("no-allocation").short('Z'),
        O::value("nodelist", "HOSTS").short('w'),
        O::optional("send-libs", "yes|no"),
        O::help(),
        O::usage(),
        O::version(),
    ];
    options[1].variables = &["SBCAST_FORCE"];
    options[2].variables = &["SBCAST_PRESERVE"];
    CommandSyntax {
        name: NAME,
        operands: "SOURCE DESTINATION",
        summary: "Copy a file to each node of a running job.",
        order: OperandOrder::Permute,
        misuse_status: 1,
        options,
    }
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, muster_client::block_on(run(&args)))
}

async fn run(args: &[OsString]) -> Result<(), Exit> {
    let command = command();
    let mut settings = SbcastSettings::default();
    command.apply_variables(&mut settings, |name| env::var_os(name))?;
    let operands = command.parse(&mut settings, args)?;
    let [source, destination] = &Vec::from_iter(operands.iter().map(Path::new))[..] else {
        return Err(Exit::error(format_args!(
            "Need two file names, have {} names",
            operands.len()
        )));
    };
    let enclosing = || JobSelector::parse(&env::var("SLURM_JOB_ID").ok()?);
    let job = settings.job.or_else(enclosing).ok_or_else(|| {
        Exit::error("Need a job id to run this command.")
            .and_advice("run it within a job, or give --jobid")
    })?;
    let mut connection = ClusterConnection::find()?;
    let targets = targets(&mut connection, &job).await?;
    let destination = &broadcast::destination(destination, source, &job::current_dir()?);
    let SbcastSettings { force: replaces, preserve: keeps_times, .. } = settings;
    Broadcast { source, destination, replaces, keeps_times }.send(&connection, &targets).await
}

/// Each node once, though several components of a job may be on it.
async fn targets(
    connection: &mut ClusterConnection,
    named: &JobSelector,
) -> Result<Vec<Target>, Exit> {
    let mut jobs = connection.read(named.query()).await?.jobs;
    let code = if jobs.is_empty() { Code::InvalidJobId } else { Code::NotRunning };
    jobs.retain(|job| job.state() == JobState::Running);
    let mut targets = Vec::new();
    for job in &jobs {
        let mut nodes = None;
        if let Some(SlurmStepId::Numbered(step)) = named.step {
            let seen =
                JobWatch::new(connection, JobId(job.id), None).with_step(step).follow().await?;
            let lists = seen.steps.iter().flat_map(|step| hostlist::expand(&step.nodes));
            nodes = Some(BTreeSet::from_iter(lists.flatten()));
        }
        let is_named = |target: &Target| nodes.as_ref().is_none_or(|it| it.contains(&target.node));
        targets.extend(broadcast::targets(job).filter(is_named));
    }
    targets.sort_by(|a, b| a.node.cmp(&b.node));
    targets.dedup_by(|a, b| a.node == b.node);
    if targets.is_empty() {
        let cause = refusal::message(code);
        return Err(Exit::error(format_args!("Slurm JobId={named} lookup error: {cause}")));
    }
    Ok(targets)
}
