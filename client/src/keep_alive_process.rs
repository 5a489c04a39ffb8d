//! Starts and stops the `muster keep` process of an `srun` or `salloc`. The module `keep_alive` is
//! what it runs.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use muster_slurm::units::JobId;

/// The subcommand of `muster` that the process is started with.
pub const VERB: &str = "keep";

/// A running `muster keep`. The process ends when this is dropped, or when its parent's death
/// closes its standard input.
pub struct KeepAliveProcess(Child);

impl KeepAliveProcess {
    pub fn spawn(job: JobId) -> io::Result<Self> {
        let mut command = Command::new("/proc/self/exe");
        // A process group of its own keeps the terminal's signals from the process.
        command.arg0("muster").args([VERB, &job.0.to_string()]).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().map(Self)
    }
}

impl Drop for KeepAliveProcess {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
