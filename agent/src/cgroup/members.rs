//! The processes in a job's cgroups, and the removal of those cgroups.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use muster_slurm::units::Unit;
use rustix::process::Signal;

use super::{LOGINS, SCRIPT, STEP_PREFIX, Tree, at, get, job_name, set, step_name};
use crate::process::signal_each;

const RETRY_PAUSE: Duration = Duration::from_millis(10);
/// A supervisor leaves its cgroup a moment after it lets go of its FIFO.
const REMOVAL_LIMIT: Duration = Duration::from_secs(5);

/// A job's cgroup in each hierarchy. Any of them may be missing.
pub struct Members(pub(super) Vec<PathBuf>);

impl Members {
    pub fn pids(&self) -> BTreeSet<i32> {
        let lists =
            self.0.iter().flat_map(|it| deepest_first(it)).map(|it| get(it, "cgroup.procs"));
        let pids = |list: String| Vec::from_iter(list.lines().filter_map(|pid| pid.parse().ok()));
        lists.flat_map(pids).collect()
    }

    pub fn kill(&self) {
        // Only v2 has `cgroup.kill`, since Linux 5.14. On v1, freezing keeps forks from outrunning us.
        self.set_all("cgroup.kill", "1");
        self.set_all("freezer.state", "FROZEN");
        signal_each(|| self.pids(), &[Signal::KILL]);
        self.set_all("freezer.state", "THAWED");
        // On v1 a frozen process outlives SIGKILL, and a leaf that was frozen by itself stays so.
        let freezers = self.0.iter().filter(|folder| folder.join("freezer.state").exists());
        for child in freezers.flat_map(fs::read_dir).flatten().flatten() {
            let name = child.file_name().into_string().unwrap_or_default();
            if name == SCRIPT || name == LOGINS || name.starts_with(STEP_PREFIX) {
                let _ = set(child.path(), "freezer.state", "THAWED");
            }
        }
    }

    /// Returns whether there is a freezer. v2 has one since Linux 5.2.
    pub fn set_frozen(&self, is_frozen: bool) -> bool {
        let (v2, v1) = if is_frozen { ("1", "FROZEN") } else { ("0", "THAWED") };
        self.0.iter().any(|folder| {
            set(folder, "cgroup.freeze", v2).or_else(|_| set(folder, "freezer.state", v1)).is_ok()
        })
    }

    fn set_all(&self, file: &str, value: &str) {
        for folder in &self.0 {
            let _ = set(folder, file, value);
        }
    }

    pub fn remove(&self) -> io::Result<()> {
        self.0.iter().try_for_each(|folder| remove(folder))
    }

    /// Kills and removes. Returns whether that was done within `limit`.
    pub fn destroy(&self, limit: Duration) -> bool {
        let destroy = || {
            self.kill();
            self.remove()
        };
        // Only an empty cgroup can be removed, and most are empty. To freeze one makes the kernel patch itself.
        self.0.iter().all(|folder| fs::remove_dir(folder).is_ok()) || retry(limit, destroy).is_ok()
    }
}

/// Every cgroup under which the agents of one spool have put jobs.
pub struct Roots(BTreeSet<PathBuf>);

impl Roots {
    pub fn read(list: &Path) -> io::Result<Self> {
        match fs::read_to_string(list) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self(BTreeSet::new())),
            text => Ok(Self(text?.lines().map(PathBuf::from).collect())),
        }
    }

    /// Adds `tree` to the list. Earlier trees are removed if the spool holds no unit.
    pub fn extend(list: &Path, tree: &Tree, is_idle: bool) -> io::Result<Self> {
        let Self(earlier) = Self::read(list)?;
        let mut roots: BTreeSet<_> = tree.folders().into_iter().map(PathBuf::from).collect();
        let stays = |root: &&PathBuf| root.exists() && !(is_idle && remove(root).is_ok());
        roots.extend(Vec::from_iter(earlier.difference(&roots).filter(stays).cloned()));
        if roots != earlier {
            let draft = list.with_extension("new");
            fs::write(
                &draft,
                String::from_iter(roots.iter().map(|it| format!("{}\n", it.display()))),
            )?;
            fs::rename(draft, list)?;
        }
        Ok(Self(roots))
    }

    pub fn of(&self, unit: Unit) -> Members {
        let mut path = PathBuf::from(job_name(unit.attempt));
        path.extend(unit.step.map(step_name));
        Members(self.0.iter().map(|root| root.join(&path)).collect())
    }

    pub fn remove(&self) -> anyhow::Result<()> {
        let remove_all = || self.0.iter().try_for_each(|root| remove(root));
        retry(REMOVAL_LIMIT, remove_all).map_err(|error| anyhow::anyhow!("cannot remove {error}"))
    }
}

/// A cgroup and those below it.
fn deepest_first(folder: &Path) -> Vec<PathBuf> {
    // Each folder within adds a link. To list a cgroup's many files is slow.
    let is_parent = fs::metadata(folder).is_ok_and(|it| it.nlink() != 2);
    let entries = is_parent.then(|| fs::read_dir(folder)).into_iter().flatten().flatten().flatten();
    let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children.flat_map(|child| deepest_first(&child.path())).chain([folder.into()]).collect()
}

fn remove(folder: &Path) -> io::Result<()> {
    let remove_one = |folder: &Path| match fs::remove_dir(folder) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(at(folder, error)),
        _ => Ok(()),
    };
    remove_one(folder).or_else(|_| deepest_first(folder).iter().try_for_each(|it| remove_one(it)))
}

fn retry(limit: Duration, action: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let deadline = Instant::now() + limit;
    loop {
        match action() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(RETRY_PAUSE),
            result => return result,
        }
    }
}
