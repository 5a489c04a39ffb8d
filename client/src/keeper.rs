//! `muster keep`: watches an allocation while the `srun` or `salloc` that holds it is stopped, as by
//! Ctrl-Z or a debugger. It ends with that command, so `InactiveLimit` still frees a dead one's job.

use std::os::unix::process::{CommandExt, parent_id};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;
use std::{fs, io, thread};

use muster_slurm::units::JobId;

use crate::console::{self, Exit};
use crate::{Connection, Watch};

pub const VERB: &str = "keep";
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// The process ends when this is dropped, or when the pipe to it is closed by its parent's death.
pub struct Keeper(Child);

impl Keeper {
    pub fn spawn(job: JobId) -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        // In a group of its own, it gets none of the terminal's signals.
        command.arg0("muster").args([VERB, &job.0.to_string()]).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(Self)
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub fn main(job: JobId) -> ExitCode {
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        std::process::exit(0)
    });
    console::finish("muster", crate::block_on(keep(job)))
}

async fn keep(job: JobId) -> Result<(), Exit> {
    let mut watch = Watch::new(&Connection::find()?, job, None);
    loop {
        tokio::time::sleep(LOOK_INTERVAL).await;
        if is_parent_stopped() {
            // The agent may be away, and the job is asked after again in any case.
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
