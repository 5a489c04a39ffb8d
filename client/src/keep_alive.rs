//! `muster keep`: keeps an allocation alive while the `srun` or `salloc` that holds it is stopped,
//! as by Ctrl-Z or a debugger. The process ends with that command, so `InactiveLimit` still frees
//! the job of a command that died.

use std::os::unix::process::parent_id;
use std::process::ExitCode;
use std::time::Duration;
use std::{fs, io, thread};

use muster_slurm::units::JobId;

use crate::console::{self, Exit};
pub use crate::keep_alive_process::VERB;
use crate::{ClusterConnection, JobWatch};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub fn main(job: JobId) -> ExitCode {
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0)
    });
    console::finish("muster", crate::block_on(keep(job)))
}

async fn keep(job: JobId) -> Result<(), Exit> {
    let mut watch = JobWatch::new(&ClusterConnection::find()?, job, None);
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        if is_parent_stopped() {
            // An error is ignored, since the next poll asks for the job again.
            let _ = watch.next().await;
        }
    }
}

fn is_parent_stopped() -> bool {
    let status = fs::read(format!("/proc/{}/status", parent_id())).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let state = status.lines().find_map(|line| line.strip_prefix("State:"));
    state.is_some_and(|state| state.trim_start().starts_with(['T', 't']))
}
