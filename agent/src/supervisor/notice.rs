//! The lines that Muster adds to a job's standard error. Tools look for them, so they read as Slurm's.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use jiff::tz::TimeZone;
use muster_core::syntax::moment;
use rustix::process::Signal;

use super::job::Job;
use super::{account, sys};
use crate::machine;

/// How long a line may hold up the end of a job.
const WRITE_LIMIT: Duration = Duration::from_secs(1);

fn line(text: &str) -> String {
    format!("slurmstepd: error: {text}\n")
}

/// Writes a line from the job's own process.
pub fn complain(text: &str) {
    let _ = io::stderr().write_all(line(text).as_bytes());
}

/// `why` is empty, or is like `" DUE TO TIME LIMIT"`.
pub fn cancelled(job: &Job, why: &str) -> String {
    let (id, node) = (job.attempt.job, &job.share.node);
    let time = moment::format(machine::now(), &TimeZone::system());
    format!("*** JOB {id} ON {node} CANCELLED AT {time}{why} ***")
}

pub fn out_of_memory(job: &Job, kills: u64) -> String {
    let (id, mib) = (job.attempt.job, job.share.memory_mib);
    let limit = if mib > 0 { format!(" Its limit was {mib} MiB.") } else { String::new() };
    format!(
        "Detected {kills} oom-kill event(s) in StepId={id}.batch. The job ran out of memory.{limit}"
    )
}

/// Appends a line from a process of its own, which runs as the owner and is killed if it hangs.
pub fn append(job: &Job, text: &str) {
    let write = |_| {
        // SAFETY: this process ends in `_exit`, and touches none of its parent's descriptors.
        let is_detached = unsafe { sys::close_others(None) }.and(sys::silence(true)).is_ok();
        if is_detached && account::assume(&job.owner).is_ok() {
            let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
            let file = File::options().append(true).custom_flags(flags).open(job.stderr());
            let _ = file.and_then(|mut file| file.write_all(line(text).as_bytes()));
        }
    };
    if let Ok(writer) = sys::fork(None, write) {
        sys::wait_for(&[writer.pidfd.as_fd()], Some(Instant::now() + WRITE_LIMIT));
        writer.signal(Signal::KILL);
    }
}
