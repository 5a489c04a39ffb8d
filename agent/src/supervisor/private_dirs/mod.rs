//! A job's private `/tmp` and `/dev/shm` on one node, as `job_container.conf` describes them.
//!
//! The files are in a `JobFolder` below `BasePath`, and `mounts` puts them in place in a mount
//! namespace. Scripts and removals can take long, so they run in a child of the supervisor.

mod job_folder;
mod mounts;
mod scripts;

use std::path::{Path, PathBuf};
use std::{fs, io};

use muster_proto::v1::{MountNamespace, PrivateDirs, outcome};
use nix::unistd::{geteuid, gethostname};
use prost::Message;

use self::job_folder::{JobFolder, remove_abandoned};
use self::scripts::SiteScript;
use super::fault::{OrFault, StartFault};
use super::job::LaunchedJob;
use super::namespace::JobNamespace;
use crate::spool::UnitFolder;

/// Work for a child of the supervisor. An error is a sentence.
pub type Chore<'a> = &'a dyn Fn() -> Result<(), String>;

/// What the spool keeps, so that another process can clean up if the supervisor is lost.
#[derive(Message)]
struct SavedTeardown {
    #[prost(string, tag = "1")]
    base_path: String,
    #[prost(message, optional, tag = "2")]
    epilog: Option<SiteScript>,
}

/// Call `claim`, then `set_up`, and once the job's processes are gone `tear_down`, even if `set_up`
/// has failed.
pub struct JobPrivateDirs<'a> {
    job: &'a LaunchedJob,
    settings: &'a PrivateDirs,
    folder: JobFolder,
    saved: SavedTeardown,
    saved_at: PathBuf,
    namespace: Option<JobNamespace>,
}

impl<'a> JobPrivateDirs<'a> {
    pub fn claim(
        job: &'a LaunchedJob,
        settings: &'a PrivateDirs,
        unit: &UnitFolder,
    ) -> Result<Self, StartFault> {
        if !geteuid().is_root() {
            return Err(StartFault::node("JobContainerType needs an agent that runs as root"));
        }
        let host = gethostname().or_fault(StartFault::node, "cannot get the host's name")?;
        let host = host.to_string_lossy();
        let host = host.split('.').next().unwrap_or_default();
        let base_path = settings.base_path().replacen("%h", host, 1);
        let base_path = base_path.replacen("%n", &job.share.node, 1);
        let folder =
            JobFolder::claim(base_path.as_ref(), settings.makes_base_path(), job.attempt.job)
                .map_err(|error| fault(error, &format!("cannot use BasePath {base_path}")))?;
        let PrivateDirs { clone_epilog, clone_epilog_wait_s, .. } = settings;
        let epilog =
            SiteScript::new("CloneNSEpilog", clone_epilog, *clone_epilog_wait_s, job, &folder);
        let saved = SavedTeardown { base_path, epilog };
        Ok(Self { job, settings, folder, saved, saved_at: unit.private_dirs(), namespace: None })
    }

    /// Leaves the supervisor inside the job's namespace. `run` does a chore, and waits for it.
    pub fn set_up(
        &mut self,
        mut run: impl FnMut(Chore) -> Result<(), String>,
    ) -> Result<(), StartFault> {
        let Self { job, settings, .. } = *self;
        let folder = &self.folder;
        fs::write(&self.saved_at, self.saved.encode_to_vec())
            .or_fault(StartFault::node, "cannot write to the spool")?;

        let init = SiteScript::new("InitScript", &settings.init_script, None, job, folder);
        run(&|| {
            remove_abandoned(self.saved.base_path.as_ref());
            init.iter().try_for_each(|script| script.run(None))
        })
        .map_err(script_fault)?;

        let namespace = JobNamespace::create(|| mounts::mount_all(job, settings, folder.source()))
            .map_err(|error| fault(error, "cannot mount the job's private folders"))?;
        let namespace = &*self.namespace.insert(namespace);

        let PrivateDirs { clone_script, clone_script_wait_s, .. } = settings;
        if let Some(script) =
            SiteScript::new("CloneNSScript", clone_script, *clone_script_wait_s, job, folder)
        {
            run(&|| script.run(Some(namespace.address()))).map_err(script_fault)?;
        }
        namespace.enter().or_fault(StartFault::node, "cannot enter the job's namespace")
    }

    pub fn namespace(&self) -> Option<&MountNamespace> {
        self.namespace.as_ref().map(JobNamespace::address)
    }

    /// Takes the supervisor out of the namespace, and removes the files. What cannot be removed is
    /// tried again when the node's next job starts.
    pub fn tear_down(self, run: impl FnOnce(Chore) -> Result<(), String>) -> Result<(), String> {
        let left = self.namespace.iter().try_for_each(JobNamespace::leave);
        left.map_err(|error| format!("cannot leave the job's namespace: {error}"))?;
        run(&|| {
            let ran = self.saved.epilog.iter().try_for_each(|script| script.run(self.namespace()));
            let removed = self.folder.remove();
            // If this removal fails, `CloneNSEpilog` at worst runs twice.
            let _ = fs::remove_file(&self.saved_at);
            ran.and(removed)
        })
    }
}

/// As in Slurm, a batch job is then requeued and held, and the node stays in service.
fn script_fault(detail: String) -> StartFault {
    let mut fault = StartFault::prolog(detail);
    fault.0.spares_node = true;
    fault
}

/// Any job can fill `BasePath`, and that passes when the job ends. So the node is not drained, and
/// the job that finds no room is tried again.
fn fault(error: io::Error, doing: &str) -> StartFault {
    let is_full = matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded);
    let mut fault = Err::<(), _>(error).or_fault(StartFault::node, doing).unwrap_err();
    if is_full {
        fault.0.set_kind(outcome::Kind::Lost);
    }
    fault
}

/// Cleans up after a job whose supervisor is lost. Its namespace has ended with its processes.
pub fn clean_up(unit: &UnitFolder) -> Result<(), String> {
    let Ok(bytes) = fs::read(unit.private_dirs()) else { return Ok(()) };
    // A power cut may have truncated the file.
    let saved = SavedTeardown::decode(&*bytes).unwrap_or_default();
    let ran = saved.epilog.iter().try_for_each(|script| script.run(None));
    remove_abandoned(Path::new(&saved.base_path));
    let _ = fs::remove_file(unit.private_dirs());
    ran
}
