//! Cgroups, v2 and v1, below the agent's own or one that it is given.
//!
//! `Tree` is the agent's part of each hierarchy, and `Cgroup` is one set of limits and counters in it.
//! A job's cgroup holds no process, only a leaf for its script, one for each step, and one for adopted
//! logins. `Members` reaches their processes and needs only paths, so `Roots` can give it for a unit
//! that an earlier agent started elsewhere.

mod devices;
mod job;
mod limits;
mod members;
mod tree;

use std::io;
use std::path::Path;

pub use devices::DeviceNumber;
pub use job::{Cgroup, Charge};
pub use limits::MemoryLimit;
pub use members::Roots;
use muster_slurm::units::{Attempt, StepId};
pub use tree::{Tree, unenforced};

const SCRIPT: &str = "script";
const LOGINS: &str = "logins";
const STEP_PREFIX: &str = "step-";

fn job_name(attempt: Attempt) -> String {
    format!("job-{attempt}")
}

fn step_name(step: StepId) -> String {
    format!("{STEP_PREFIX}{}", step.0)
}

/// Writes one of a cgroup's files. The error names it.
fn set(folder: impl AsRef<Path>, file: &str, value: &str) -> io::Result<()> {
    let path = folder.as_ref().join(file);
    std::fs::write(&path, value).map_err(|error| at(&path, error))
}

/// One of a cgroup's files, or nothing if this kernel or this cgroup lacks it.
fn get(folder: impl AsRef<Path>, file: &str) -> String {
    std::fs::read_to_string(folder.as_ref().join(file)).unwrap_or_default().trim().into()
}

fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
