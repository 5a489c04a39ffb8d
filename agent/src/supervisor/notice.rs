//! The lines that Muster adds to a job's standard error. Tools look for them, so they read as Slurm's.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use jiff::tz::TimeZone;
use muster_proto::v1::User;
use muster_slurm::syntax::duration::padded;
use muster_slurm::syntax::moment;
use rustix::process::Signal;

use super::ending::Ending;
use super::job::Job;
use super::watch::Watch;
use super::{account, sys};
use crate::machine;

const PREFIX: &str = "slurmstepd: error: ";
/// How long a line may hold up the end of a job.
const WRITE_LIMIT: Duration = Duration::from_secs(1);

pub fn line(text: &str) -> String {
    format!("{PREFIX}{text}\n")
}

/// Writes a line from the job's own process.
pub fn complain(text: &str) {
    let _ = io::stderr().write_all(line(text).as_bytes());
}

pub fn cancelled(job: &Job, ending: Ending) -> Option<String> {
    let (id, node, why) = (job.attempt.job, &job.share.node, ending.reason()?);
    let what = job.step.map_or(format!("JOB {id}"), |step| format!("STEP {id}.{}", step.0));
    let time = moment::format(machine::now(), &TimeZone::system());
    Some(format!("*** {what} ON {node} CANCELLED AT {time}{why} ***"))
}

/// What ends the output of a unit that was killed, once its processes can write no more.
pub fn last_words(job: &Job, watch: &Watch) -> Option<String> {
    let fate = match watch.ending()? {
        Ending::TimeLimit => match watch.limit_reached {
            Some(limit) => format!("reached its time limit of {}", padded(limit.as_secs())),
            None => "reached the end of its reservation".into(),
        },
        Ending::Preempted => match watch.displaced_by {
            Some(job) => format!("was preempted by job {job}"),
            None => "was preempted".into(),
        },
        Ending::NodeLost => format!("lost its node {}", watch.lost_node.as_ref()?),
        Ending::Superseded => format!("lost its node {}, which did not answer,", job.share.node),
        _ => return None,
    };
    Some(format!("{} {fate} after running for {}", subject(job), padded(watch.ran_for().as_secs())))
}

/// For when no supervisor saw the job end.
pub fn lost(job: &Job) -> String {
    format!(
        "{} lost its node {}, which crashed or killed its supervisor",
        subject(job),
        job.share.node
    )
}

/// Attempts share a file, and an earlier one's line may come after a later one's output.
fn subject(job: &Job) -> String {
    match job.attempt.number {
        0 => format!("Job {}", job.attempt.job),
        restarts => format!("Job {} (restart {restarts})", job.attempt.job),
    }
}

pub fn out_of_memory(job: &Job, kills: u64, limit_mib: u64) -> String {
    let id = job.attempt.job;
    let (step, what) = job.step.map_or(("batch".into(), "job"), |it| (it.0.to_string(), "step"));
    let limit = if limit_mib > 0 { format!(" Its limit was {limit_mib} MiB.") } else { "".into() };
    format!(
        "Detected {kills} oom-kill event(s) in StepId={id}.{step}. The {what} ran out of memory.{limit}"
    )
}

/// Appends a line from a process of its own, which runs as the owner and is killed if it hangs.
pub fn append(owner: &User, path: &Path, text: &str) {
    let write = |_| {
        // SAFETY: this process ends in `_exit`, and touches none of its parent's descriptors.
        let is_detached = unsafe { sys::close_others(&[]) }.and(sys::silence(true)).is_ok();
        if is_detached && account::assume(owner).is_ok() {
            let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
            let file = File::options().append(true).custom_flags(flags).open(path);
            let _ = file.and_then(|mut file| file.write_all(line(text).as_bytes()));
        }
    };
    if let Ok(writer) = sys::fork(None, write) {
        sys::wait_for(&[&writer.pidfd], Some(Instant::now() + WRITE_LIMIT));
        writer.signal(Signal::KILL);
    }
}
