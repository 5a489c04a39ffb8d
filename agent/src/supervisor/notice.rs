//! The lines that Muster adds to a job's standard error. Tools look for them, so they read as Slurm's.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use jiff::tz::TimeZone;
use muster_core::syntax::moment;
use rustix::process::Signal;

use super::ending::Ending;
use super::job::Job;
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

pub fn cancelled(job: &Job, ending: Ending, displaced_by: Option<u64>) -> Option<String> {
    let (id, node, why) = (job.attempt.job, &job.share.node, ending.reason()?);
    let what = job.step.map_or(format!("JOB {id}"), |step| format!("STEP {id}.{}", step.0));
    let time = moment::format(machine::now(), &TimeZone::system());
    let notice = format!("*** {what} ON {node} CANCELLED AT {time}{why} ***");
    Some(match displaced_by.filter(|_| ending == Ending::Preempted) {
        Some(other) => format!("{notice}\n{PREFIX}Job {id} was preempted by job {other}"),
        None => notice,
    })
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
pub fn append(job: &Job, path: &Path, text: &str) {
    let write = |_| {
        // SAFETY: this process ends in `_exit`, and touches none of its parent's descriptors.
        let is_detached = unsafe { sys::close_others(&[]) }.and(sys::silence(true)).is_ok();
        if is_detached && account::assume(&job.owner).is_ok() {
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
