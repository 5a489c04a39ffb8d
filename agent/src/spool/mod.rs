//! What a node keeps on disk: a folder for each unit, from its launch until it is forgotten.
//!
//! A unit's folder holds these files:
//! - `control`, a FIFO. The supervisor holds it open until it has written the outcome.
//! - `socket`, on which the supervisor answers the agent and, for a job, the supervisors of its steps.
//! - `slurm_script`, which the supervisor makes before anything runs, and only if it is not there.
//!   It is empty for a unit that has no script.
//! - `outcome`, which is allocated before the job starts, so that a full disk cannot refuse it.
//! - `epitaph`, for a job with a script: the line that its output gets if the supervisor is lost.
//! - `epilog`, until the Epilog has succeeded: what it needs if the supervisor is lost. A running hook locks it.
//! - `containers`, for a job that has had a container: where its containers' files are.
//! - `gpus`, for a unit whose GPUs can be measured: their UUIDs, one to a line.
//! - `awaited`, for a script that waits for the Prologs of other nodes: their names, one to a line.
//! - `private-dirs` and `x11-cookies`, for a job that has those: what to remove if the supervisor is lost.

mod commands;
pub mod lease;
mod outcome;

use std::borrow::Borrow;
use std::fs::{DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, PermissionsExt, fchown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};
use std::{fs, io};

use anyhow::{Context, bail};
pub use commands::CommandSymlinks;
use muster_proto::v1::User;
use muster_slurm::units::{Attempt, JobId, StepId, Unit};
use nix::sys::stat::Mode;
use nix::unistd::{geteuid, mkfifo};

/// Users can traverse the spool to reach their scripts, but cannot list it.
const FOLDER_MODE: u32 = 0o711;
/// An agent that has just been killed holds its locks a moment longer.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// The node's spool folder, locked against other agents for as long as this value lives.
pub struct Spool {
    path: PathBuf,
    id: String,
    term: File,
    _lock: File,
}

impl Spool {
    /// Creates the spool if necessary, and locks other agents out of it.
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let open = || {
            DirBuilder::new().recursive(true).mode(0o755).create(path)?;
            let path = path.canonicalize()?;
            let _lock = lock(&path.join("lock"))?;
            fs::set_permissions(&path, Permissions::from_mode(FOLDER_MODE))?;
            let term = private().create(true).open(path.join("term"))?;
            if term.metadata()?.len() == 0 {
                term.write_all_at(&0_u64.to_le_bytes(), 0)?;
            }
            anyhow::Ok(Self { id: identify(&path.join("id"))?, path, term, _lock })
        };
        open().with_context(|| format!("cannot use the spool {}", path.display()))
    }

    /// Returns the random id that was made with the spool.
    pub fn id(&self) -> &str {
        &self.id
    }

    pub fn term(&self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.term.read_exact_at(&mut bytes, 0)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// The write needs no fsync, because no leader relaunches a unit on a node that has rebooted.
    pub fn keep_term(&self, term: u64) -> io::Result<()> {
        self.term.write_all_at(&term.to_le_bytes(), 0)
    }

    /// The file that lists the cgroups under which this spool's jobs may be, one to a line.
    pub fn cgroup_list(&self) -> PathBuf {
        self.path.join("cgroups")
    }

    /// The file that holds the port that the last agent was given by the kernel.
    pub fn port_file(&self) -> PathBuf {
        self.path.join("port")
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn folder(&self, unit: Unit) -> UnitFolder {
        UnitFolder::of(&self.path, unit)
    }

    pub fn units(&self) -> io::Result<Vec<Unit>> {
        units_in(&self.path)
    }
}

pub fn units_in(spool: &Path) -> io::Result<Vec<Unit>> {
    let parse = |name: &str| {
        let mut parts = name.splitn(3, '.');
        let job = JobId(parts.next()?.parse().ok()?);
        let attempt = Attempt { job, number: parts.next()?.parse().ok()? };
        let step = parts.next().map(str::parse).transpose().ok()?;
        Some(Unit { attempt, step: step.map(StepId) })
    };
    let entries = fs::read_dir(spool)?.collect::<io::Result<Vec<_>>>()?;
    Ok(entries.iter().filter_map(|entry| parse(entry.file_name().to_str()?)).collect())
}

fn identify(path: &Path) -> anyhow::Result<String> {
    match fs::read_to_string(path) {
        Ok(id) if id.len() == 16 && id.bytes().all(|byte| byte.is_ascii_hexdigit()) => Ok(id),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        // The file is missing, or a crash has cut it short.
        _ => {
            let id = crate::machine::random_tag()?;
            fs::write(path, &id)?;
            Ok(id)
        }
    }
}

/// Takes a lock that lasts as long as the file is open.
pub fn lock(path: &Path) -> anyhow::Result<File> {
    let file = private().create(true).open(path)?;
    let deadline = Instant::now() + LOCK_PATIENCE;
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Err(TryLockError::WouldBlock) if Instant::now() > deadline => {
                bail!("another agent is using it")
            }
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

/// Calls `action` with a path through the folder's descriptor, because a socket's address holds
/// only 107 bytes.
pub fn by_short_path<T>(
    folder: &Path,
    name: impl AsRef<Path>,
    action: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    let folder = File::open(folder)?;
    action(&PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name))
}

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600);
    options
}

/// One unit's folder.
#[derive(Clone, Debug)]
pub struct UnitFolder(pub PathBuf);

impl UnitFolder {
    pub fn of(spool: &Path, unit: Unit) -> Self {
        Self(spool.join(unit.to_string()))
    }

    pub fn spool(&self) -> &Path {
        self.0.parent().unwrap_or(&self.0)
    }

    /// Whether an agent holds the spool. The check takes the lock for a moment, and an agent that
    /// starts just then retries.
    pub fn has_agent(&self) -> bool {
        File::open(self.spool().join("lock")).is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    /// Creates the folder with its outcome file and FIFO, and returns the supervisor's end of the
    /// FIFO.
    pub fn create(&self) -> io::Result<File> {
        fs::create_dir(&self.0)?;
        fs::set_permissions(&self.0, Permissions::from_mode(FOLDER_MODE))?;
        let mut room = private().create_new(true).open(self.0.join(outcome::FILE_NAME))?;
        room.write_all(&[0; outcome::FILE_BYTES])?;
        let control = self.0.join("control");
        mkfifo(&control, Mode::S_IRUSR | Mode::S_IWUSR)?;
        // The supervisor's end is open for writing too, so it reads no end of file when an agent
        // exits.
        private().custom_flags(libc::O_NONBLOCK).open(control)
    }

    /// The agent's end of the FIFO, or `None` if there is no supervisor.
    pub fn connect(&self) -> io::Result<Option<File>> {
        let mut options = OpenOptions::new();
        match options.write(true).custom_flags(libc::O_NONBLOCK).open(self.0.join("control")) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENXIO | libc::ENOENT)) => {
                Ok(None)
            }
            opened => opened.map(Some),
        }
    }

    pub fn listen(&self) -> io::Result<UnixListener> {
        by_short_path(&self.0, "socket", |path| {
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, Permissions::from_mode(0o600)).map(|()| listener)
        })
    }

    /// Connects to the supervisor's socket. Returns `None` if there is no supervisor.
    pub fn call(&self) -> io::Result<Option<UnixStream>> {
        match by_short_path(&self.0, "socket", |path| UnixStream::connect(path)) {
            Err(error)
                if matches!(error.raw_os_error(), Some(libc::ECONNREFUSED | libc::ENOENT)) =>
            {
                Ok(None)
            }
            stream => stream.map(Some),
        }
    }

    pub fn launched_at(&self) -> io::Result<SystemTime> {
        self.0.join("socket").metadata()?.modified()
    }

    pub fn keep_gpus(&self, uuids: &[String]) -> io::Result<()> {
        self.keep_lines("gpus", uuids)
    }

    pub fn gpus(&self) -> Vec<String> {
        self.lines("gpus").unwrap_or_default()
    }

    pub fn keep_awaited(&self, nodes: &[String]) -> io::Result<()> {
        self.keep_lines("awaited", nodes)
    }

    pub fn awaited(&self) -> io::Result<Vec<String>> {
        self.lines("awaited")
    }

    fn keep_lines(&self, name: &str, lines: &[impl Borrow<str>]) -> io::Result<()> {
        if lines.is_empty() { Ok(()) } else { fs::write(self.0.join(name), lines.join("\n")) }
    }

    fn lines(&self, name: &str) -> io::Result<Vec<String>> {
        match fs::read_to_string(self.0.join(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            text => Ok(text?.lines().map(String::from).collect()),
        }
    }

    /// The one file that all hooks of the node lock under `PrologFlags=Serial`.
    pub fn hook_lock(&self) -> io::Result<File> {
        private().create(true).open(self.spool().join("hook-lock"))
    }

    pub fn lost_notice(&self) -> PathBuf {
        self.0.join("epitaph")
    }

    pub fn keep_lost_notice(&self, bytes: &[u8]) -> io::Result<()> {
        private().create_new(true).open(self.lost_notice())?.write_all(bytes)
    }

    pub fn epilog(&self) -> PathBuf {
        self.0.join("epilog")
    }

    pub fn keep_epilog(&self, bytes: &[u8]) -> io::Result<()> {
        private().create_new(true).open(self.epilog())?.write_all(bytes)
    }

    pub fn private_dirs(&self) -> PathBuf {
        self.0.join("private-dirs")
    }

    pub fn x11_cookies(&self) -> PathBuf {
        self.0.join("x11-cookies")
    }

    pub fn containers(&self) -> PathBuf {
        self.0.join("containers")
    }

    /// Keeps the record, unless there is one. Steps may call this at once, so each writes the file in
    /// its own folder, `unit`, and then links it.
    pub fn keep_containers(&self, unit: &Self, bytes: &[u8]) -> io::Result<()> {
        let draft = unit.containers().with_extension("new");
        private().create_new(true).open(&draft)?.write_all(bytes)?;
        match fs::hard_link(draft, self.containers()) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            linked => linked,
        }
    }

    pub fn script(&self) -> PathBuf {
        self.0.join("slurm_script")
    }

    /// Whether anything of the unit may have run.
    pub fn has_begun(&self) -> io::Result<bool> {
        self.script().try_exists()
    }

    /// Writes the script, which marks the unit as begun. Fails if the unit has begun before.
    pub fn begin(&self, script: &[u8], owner: &User) -> io::Result<()> {
        let mut file = private().create_new(true).open(self.script())?;
        file.write_all(script)?;
        file.set_permissions(Permissions::from_mode(0o500))?;
        if geteuid().is_root() {
            fchown(&file, Some(owner.uid), Some(owner.gid))?;
        }
        Ok(())
    }

    pub fn remove(&self) -> io::Result<()> {
        match fs::remove_dir_all(&self.0) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_begins_once() {
        let spool = tempfile::tempdir().unwrap();
        let folder = UnitFolder(spool.path().into());
        folder.begin(b"", &User::default()).unwrap();
        let again = folder.begin(b"", &User::default()).unwrap_err();
        assert_eq!(again.kind(), ErrorKind::AlreadyExists);
    }
}
