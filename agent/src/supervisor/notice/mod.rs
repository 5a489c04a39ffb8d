//! The lines that Muster adds to a job's standard error. Tools search for them, so they are worded
//! as in Slurm.

pub mod lost_job;

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use jiff::tz::TimeZone;
use muster_proto::v1::User;
use muster_slurm::syntax::duration::padded;
use muster_slurm::syntax::moment;

use super::error_line::line;
use super::job::LaunchedJob;
use super::monitor::UnitMonitor;
use super::namespace::on_node;
use super::process::account;
use super::protocol::ending::EndReason;
use crate::machine;

/// How long a line may hold up the end of a job.
const WRITE_LIMIT: Duration = Duration::from_secs(1);

pub fn cancelled(job: &LaunchedJob, ending: EndReason) -> Option<String> {
    let id = job.attempt.job;
    let node = &job.share.node;
    let why = ending.reason()?;
    let what = job.step.map_or(format!("JOB {id}"), |step| format!("STEP {id}.{}", step.0));
    let time = moment::format(machine::now(), &TimeZone::system());
    Some(format!("*** {what} ON {node} CANCELLED AT {time}{why} ***"))
}

/// Returns the last line for a killed unit's output, to be written once its processes are gone.
pub fn closing_line(job: &LaunchedJob, monitor: &UnitMonitor) -> Option<String> {
    let fate = match monitor.ending()? {
        EndReason::TimeLimit => match monitor.limit_reached {
            Some(limit) => {
                let limit = limit.saturating_sub(job.over_time.horizon());
                format!("reached its time limit of {}", padded(limit.as_secs()))
            }
            None => "reached the end of its reservation".into(),
        },
        EndReason::Preempted => match monitor.displaced_by {
            Some(job) => format!("was preempted by job {job}"),
            None => "was preempted".into(),
        },
        EndReason::NodeLost => format!("lost its node {}", monitor.lost_node.as_ref()?),
        EndReason::Superseded => format!("lost its node {}, which did not answer,", job.share.node),
        _ => return None,
    };
    Some(format!(
        "{} {fate} after running for {}",
        subject(job),
        padded(monitor.ran_for().as_secs())
    ))
}

/// Returns the line for a job whose end no supervisor saw.
pub fn lost(job: &LaunchedJob) -> String {
    format!(
        "{} lost its node {}, which crashed or killed its supervisor",
        subject(job),
        job.share.node
    )
}

/// Names the attempt too, because attempts share a file, and an earlier attempt's line may follow a
/// later attempt's output.
fn subject(job: &LaunchedJob) -> String {
    match job.restarts() {
        0 => format!("Job {}", job.attempt.job),
        restarts => format!("Job {} (restart {restarts})", job.attempt.job),
    }
}

pub fn out_of_memory(job: &LaunchedJob, kills: u64, limit_mib: u64) -> String {
    let id = job.attempt.job;
    let (step, what) = job.step.map_or(("batch".into(), "job"), |it| (it.0.to_string(), "step"));
    let limit = if limit_mib > 0 { format!(" Its limit was {limit_mib} MiB.") } else { "".into() };
    format!(
        "Detected {kills} oom-kill event(s) in StepId={id}.{step}. The {what} ran out of memory.{limit}"
    )
}

/// Appends a line from a child process, which runs as the owner and is killed if it hangs.
pub fn append(owner: &User, path: &Path, text: &str) {
    account::run_as(owner, WRITE_LIMIT, || {
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let mut file = File::options().append(true).custom_flags(flags).open(on_node(path))?;
        file.write_all(line(text).as_bytes())
    });
}
