//! The processes in a job's cgroups, and the removal of those cgroups.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use muster_slurm::units::Unit;

use super::{CgroupTree, LOGINS, SCRIPT, STEP_PREFIX, at, get, job_name, set, step_name};
use crate::machine::process::signal_each;

const RETRY_PAUSE: Duration = Duration::from_millis(10);
/// A supervisor leaves its cgroup a moment after it lets go of its FIFO.
const REMOVAL_LIMIT: Duration = Duration::from_secs(5);

/// A job's cgroup in each hierarchy. Any of them may be missing.
pub struct CgroupMembers(pub(super) Vec<PathBuf>);

impl CgroupMembers {
    pub fn pids(&self) -> BTreeSet<i32> {
        let lists = self
            .0
            .iter()
            .flat_map(|root| deepest_first(root))
            .map(|folder| get(folder, "cgroup.procs"));
        let pids = |list: String| Vec::from_iter(list.lines().filter_map(|pid| pid.parse().ok()));
        lists.flat_map(pids).collect()
    }

    pub fn kill(&self) {
        // Only v2 has `cgroup.kill`, since Linux 5.14. Without it the cgroup is frozen, so
        // that no process forks during the kill.
        let is_killed = self.0.iter().all(|folder| set(folder, "cgroup.kill", "1").is_ok());
        let is_frozen = !is_killed && self.set_frozen(true);
        signal_each(|| self.pids(), &[libc::SIGKILL]);
        if is_frozen {
            self.set_frozen(false);
        }
        // On v1 a frozen process survives SIGKILL, and a child cgroup that was frozen directly
        // stays frozen when its parent thaws.
        let freezers = self.0.iter().filter(|folder| folder.join("freezer.state").exists());
        for child in freezers.flat_map(fs::read_dir).flatten().flatten() {
            let name = child.file_name().into_string().unwrap_or_default();
            if name == SCRIPT || name == LOGINS || name.starts_with(STEP_PREFIX) {
                let _ = set(child.path(), "freezer.state", "THAWED");
            }
        }
    }

    /// Returns whether the cgroup has a freezer. Cgroup v2 has one since Linux 5.2.
    pub fn set_frozen(&self, is_frozen: bool) -> bool {
        let (v2, v1) = if is_frozen { ("1", "FROZEN") } else { ("0", "THAWED") };
        self.0.iter().any(|folder| {
            set(folder, "cgroup.freeze", v2).or_else(|_| set(folder, "freezer.state", v1)).is_ok()
        })
    }

    pub fn remove(&self) -> io::Result<()> {
        self.0.iter().try_for_each(|folder| remove(folder))
    }

    /// Kills the processes and removes the cgroups. Returns whether that succeeded within `limit`.
    pub fn destroy(&self, limit: Duration) -> bool {
        let destroy = || {
            self.kill();
            self.remove()
        };
        // Most cgroups are empty by now, so removal is tried first. Freezing is costly, because the
        // kernel patches its own code for it.
        self.0.iter().all(|folder| fs::remove_dir(folder).is_ok()) || retry(limit, destroy).is_ok()
    }
}

/// Every cgroup under which the agents of one spool have put jobs.
pub struct CgroupRoots(BTreeSet<PathBuf>);

impl CgroupRoots {
    pub fn read(list: &Path) -> io::Result<Self> {
        match fs::read_to_string(list) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self(BTreeSet::new())),
            text => Ok(Self(text?.lines().map(PathBuf::from).collect())),
        }
    }

    /// Adds `tree` to the file `list`, and removes the trees of earlier agents if `is_idle` says
    /// that the spool holds no unit.
    pub fn extend(list: &Path, tree: &CgroupTree, is_idle: bool) -> io::Result<Self> {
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

    pub fn of(&self, unit: Unit) -> CgroupMembers {
        let mut path = PathBuf::from(job_name(unit.attempt));
        path.extend(unit.step.map(step_name));
        CgroupMembers(self.0.iter().map(|root| root.join(&path)).collect())
    }

    pub fn remove(&self) -> anyhow::Result<()> {
        let remove_all = || self.0.iter().try_for_each(|root| remove(root));
        retry(REMOVAL_LIMIT, remove_all).map_err(|error| anyhow::anyhow!("cannot remove {error}"))
    }
}

/// Lists a cgroup and its descendants, children before parents.
fn deepest_first(folder: &Path) -> Vec<PathBuf> {
    // A folder with two links has no subfolder. This check avoids the slow listing of a cgroup's
    // many files.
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
    remove_one(folder)
        .or_else(|_| deepest_first(folder).iter().try_for_each(|child| remove_one(child)))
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
