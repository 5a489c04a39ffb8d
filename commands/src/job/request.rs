//! Helpers for submitting a job or a step, and for turning the reply into messages and a status.

use std::env;
use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bytes::Bytes;
use muster_client::console::Exit;
use muster_client::{ClusterConnection, console};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Forecast, Invocation, JobSpec, Payload, Refusal, Submit, Submitted, reply};
use muster_slurm::limits::INVOCATION_BYTES;
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::units::JobId;

use crate::{output, queries};

pub fn current_dir() -> Result<PathBuf, Exit> {
    env::current_dir().map_err(|error| Exit::error(format_args!("getcwd failed: {error}")))
}

pub fn invocation(arguments: &[OsString], command_line: &[OsString]) -> Result<Invocation, Exit> {
    if arguments.iter().chain(command_line).map(|word| word.len()).sum::<usize>() > INVOCATION_BYTES
    {
        return Err(Exit::error(format_args!(
            "the arguments are larger than {} MiB",
            INVOCATION_BYTES >> 20
        )));
    }
    let copy = |words: &[OsString]| {
        words.iter().map(|word| Bytes::copy_from_slice(word.as_bytes())).collect()
    };
    Ok(Invocation { arguments: copy(arguments), command_line: copy(command_line) })
}

/// Warns if the job that `reply` names can never start. If a script parses the command's output
/// (`is_parsed`), the script may read standard error with it, so the warning goes only to a terminal.
pub fn warn_if_blocked(
    command: &str,
    reply: &Result<reply::Result, muster_client::Error>,
    is_parsed: bool,
) {
    let Ok(reply::Result::Submitted(Submitted { job, blocked_by, ignored_core_spec, .. })) = reply
    else {
        return;
    };
    if *ignored_core_spec {
        let cause = "it's not allowed by configuration (AllowSpecResourcesUsage = No)";
        console::notice(command, format_args!("error: Ignoring -S since {cause}"));
    }
    if !blocked_by.is_empty() && (!is_parsed || io::stderr().is_terminal()) {
        let warning = format!("warning: the job can never start as it stands ({blocked_by})");
        console::notice(command, warning);
        console::advise(command, format_args!("`muster why {job}` says what holds it"));
    }
}

/// Prints what the site's submit filter said about a job that it admitted.
pub fn relay_filter_message(
    command: &str,
    reply: &Result<reply::Result, muster_client::Error>,
    is_quiet: bool,
) {
    if let (Ok(reply::Result::Submitted(submitted)), false) = (reply, is_quiet) {
        submitted.filter_message.lines().for_each(|line| console::notice(command, line));
    }
}

/// Returns the new job's id. If there is no job, the error begins with the words of `failure`.
pub fn submitted(
    reply: Result<reply::Result, muster_client::Error>,
    failure: &str,
) -> Result<JobId, Exit> {
    match reply {
        Ok(reply::Result::Submitted(submitted)) => Ok(JobId(submitted.job)),
        // Slurm's commands detect this before they submit, so their message lacks `failure`.
        Ok(reply::Result::Refused(refusal)) if refusal.code() == Code::InvalidGres => {
            Err(details(&refusal).and_error(refusal::message(Code::InvalidGres)))
        }
        Ok(reply::Result::Refused(refusal)) => Err(refused(failure, &refusal)),
        Ok(_) => Err(failed(failure, muster_client::Error::UnexpectedReply)),
        Err(error) => Err(failed(failure, error)),
    }
}

/// Checks `--clusters`, and gives the cluster's name if there was such an option.
pub async fn chosen_cluster(
    connection: &mut ClusterConnection,
    asked: &[String],
) -> Result<Option<String>, Exit> {
    if asked.is_empty() {
        return Ok(None);
    }
    let cluster = connection.read(queries::name_query()).await?.cluster_name;
    queries::check_clusters(asked, &cluster).and(Ok(Some(cluster)))
}

/// The request for a job with these components.
pub fn submission(specs: Vec<JobSpec>, payload: Payload, keep_all_limits: bool) -> Submit {
    let mut specs = specs.into_iter();
    Submit {
        spec: specs.next(),
        components: specs.collect(),
        payload: Some(payload),
        keep_all_limits,
        ..Submit::default()
    }
}

/// `--test-only`: for each component, a line that says when and where it would start by itself.
pub async fn test_only(
    connection: &mut ClusterConnection,
    command: &str,
    specs: impl IntoIterator<Item = JobSpec>,
) -> Result<Exit, Exit> {
    let mut lines = Exit::silent(0);
    for spec in specs {
        lines = forecast(connection, command, spec).await?.into_iter().fold(lines, Exit::and_named);
    }
    Ok(lines)
}

async fn forecast(
    connection: &mut ClusterConnection,
    command: &str,
    spec: JobSpec,
) -> Result<Vec<String>, Exit> {
    let failure = |mut refusal: Refusal| {
        if refusal.code() == Code::NoSuchNodes {
            // Slurm does not say here which resource is lacking.
            refusal.detail.clear();
        }
        let cause = refusal::cause(&refusal);
        details(&refusal).and_bare(format_args!("allocation failure: {cause}"))
    };
    let mut answer = connection.read(Subject::Trial(spec)).await?;
    let job =
        answer.refused.map_or(Ok(answer.jobs.pop().unwrap_or_default()), Err).map_err(failure)?;
    let Forecast { start_ms, partition, nodes, cpus, .. } =
        job.forecast.ok_or_else(|| failure(refusal::refuse(Code::NodesUnavailable)))?;
    let id = job.id;
    let start = output::style(command).time(start_ms, answer.now_ms);
    let line = format!(
        "Job {id} to start at {start} using {cpus} processors on nodes {nodes} in partition {partition}"
    );
    Ok(answer.filter_message.lines().map(String::from).chain([line]).collect())
}

pub fn refused(failure: &str, refusal: &Refusal) -> Exit {
    details(refusal).and_error(format_args!("{failure}: {}", refusal::cause(refusal)))
}

fn details(refusal: &Refusal) -> Exit {
    Exit::refusing(refusal).with_status(failure_status())
}

pub fn failed(failure: &str, cause: impl Display) -> Exit {
    Exit::error(format_args!("{failure}: {cause}")).with_status(failure_status())
}

pub fn failure_status() -> u8 {
    status_from_variable("SLURM_EXIT_ERROR")
}

/// The exit status that `variable` holds, or 1. A script sets such a variable to tell a failure of
/// the command from a failure of the program that the command ran.
pub fn status_from_variable(variable: &str) -> u8 {
    let chosen = env::var(variable).ok().and_then(|text| text.parse().ok());
    chosen.filter(|&status| status != 0).unwrap_or(1)
}
