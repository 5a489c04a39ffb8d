//! A job's folder below `BasePath`, which only root can enter.
//!
//! It holds the *source*, where the private folders are kept, and a file that the job's supervisor
//! locks. A folder whose file is not locked has been abandoned, and anybody may remove it. So no
//! crash leaves files for good, even one that takes the spool, and several nodes may share a
//! `BasePath`.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use muster_slurm::units::JobId;

use crate::machine::process::DEFAULT_PATH;
use crate::machine::random_tag;

const LOCK_FILE: &str = "muster.lock";
const FOLDER_MODE: u32 = 0o700;

pub struct JobFolder {
    path: PathBuf,
    source: PathBuf,
    _lock: File,
}

impl JobFolder {
    /// Makes `JOB/.JOB`, as Slurm does. If `JOB` is taken, the folder gets a random suffix.
    pub fn claim(base: &Path, makes_base: bool, job: JobId) -> io::Result<Self> {
        if makes_base {
            DirBuilder::new().recursive(true).mode(0o755).create(base)?;
        }
        check_base(base)?;
        let make = |path: PathBuf| DirBuilder::new().mode(FOLDER_MODE).create(&path).map(|()| path);
        let path = match make(base.join(job.to_string())) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                make(base.join(format!("{job}.{}", random_tag()?)))?
            }
            made => made?,
        };
        let fill = || {
            let source = make(path.join(format!(".{job}")))?;
            // The file gets its name once it is locked, or the folder would look abandoned.
            let draft = path.join(LOCK_FILE).with_extension("new");
            let lock = File::create_new(&draft)?;
            lock.lock()?;
            fs::rename(draft, path.join(LOCK_FILE))?;
            Ok(Self { path: path.clone(), source, _lock: lock })
        };
        fill().inspect_err(|_: &io::Error| drop(fs::remove_dir_all(&path)))
    }

    pub fn source(&self) -> &Path {
        &self.source
    }

    pub fn remove(&self) -> Result<(), String> {
        remove(&self.path)
            .map_err(|error| format!("cannot remove {}: {error}", self.path.display()))
    }
}

/// A user who could rename a job's folder could lead root's mounts and removals elsewhere.
fn check_base(base: &Path) -> io::Result<()> {
    let found = fs::metadata(base)?;
    let is_open = found.mode() & 0o022 != 0 && found.mode() & libc::S_ISVTX == 0;
    if found.uid() != 0 || is_open {
        return Err(io::Error::other("it must be root's, and sticky if others can write to it"));
    }
    Ok(())
}

/// Removes each job's folder that no supervisor holds. One that resists is left for the next call.
pub fn remove_abandoned(base: &Path) {
    let entries = check_base(base).and_then(|()| fs::read_dir(base));
    for entry in entries.into_iter().flatten().flatten() {
        // This follows no link, and no user can make a folder of root's.
        let is_roots = entry
            .metadata()
            .is_ok_and(|it| it.is_dir() && it.uid() == 0 && it.mode() & 0o777 == FOLDER_MODE);
        if is_roots
            && let Ok(lock) = File::options().write(true).open(entry.path().join(LOCK_FILE))
            && lock.try_lock().is_ok()
            // Another process may have just removed the folder, and a new job taken its name.
            && lock.metadata().is_ok_and(|it| it.nlink() > 0)
        {
            let _ = remove(&entry.path());
        }
    }
}

/// The lock's file goes last, so that a removal that is cut short is taken up again.
///
/// `rm` follows no link, stays out of other file systems, and takes a tree of any depth.
/// `fs::remove_dir_all` needs a descriptor and a stack frame for each level.
fn remove(folder: &Path) -> io::Result<()> {
    let lock = folder.join(LOCK_FILE);
    let entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut others = entries.collect::<io::Result<Vec<_>>>()?;
    others.retain(|path| *path != lock);
    let mut command = Command::new("rm");
    command.env_clear().env("PATH", DEFAULT_PATH).args(["-rf", "--one-file-system", "--"]);
    let status = command.args(others).status()?;
    if !status.success() {
        return Err(io::Error::other(format!("rm failed with {status}")));
    }
    fs::remove_file(lock)?;
    fs::remove_dir(folder)
}
