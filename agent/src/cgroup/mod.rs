//! Cgroups, v2 and v1, below the agent's own cgroup or a configured one.
//!
//! `CgroupTree` holds the agent's folder in each hierarchy, and `Cgroup` is one set of limits and
//! counters there. A job's cgroup holds no process. It has a leaf for the script, a leaf for each
//! step, and a leaf for adopted logins. `CgroupMembers` reaches the processes by path alone, so
//! `CgroupRoots` can find those of a unit that an earlier agent started under another cgroup.

mod devices;
mod job;
mod limits;
mod members;
mod tree;

use std::io;
use std::path::Path;

pub use devices::GpuFilter;
pub use job::{Cgroup, MemoryCharge};
pub use limits::MemoryLimit;
pub use members::CgroupRoots;
use muster_slurm::units::{Attempt, StepId};
pub use tree::{CgroupTree, unenforced};

use crate::machine::read_generated;

const SCRIPT: &str = "script";
const LOGINS: &str = "logins";
const STEP_PREFIX: &str = "step-";

fn job_name(attempt: Attempt) -> String {
    format!("job-{attempt}")
}

fn step_name(step: StepId) -> String {
    format!("{STEP_PREFIX}{}", step.0)
}

/// Writes one of a cgroup's files. An error includes the file's path.
fn set(folder: impl AsRef<Path>, file: &str, value: &str) -> io::Result<()> {
    let path = folder.as_ref().join(file);
    std::fs::write(&path, value).map_err(|error| at(&path, error))
}

/// Reads one of a cgroup's files. Returns an empty string if the kernel or the cgroup lacks the
/// file.
fn get(folder: impl AsRef<Path>, file: &str) -> String {
    read_generated(folder.as_ref().join(file)).unwrap_or_default().trim().into()
}

fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
