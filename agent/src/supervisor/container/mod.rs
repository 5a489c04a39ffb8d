//! Runs a script, or a node's tasks of a step, in a container.
//!
//! The unit's first task has a runtime make the container: `enroot` if the node has it, and `runc`
//! otherwise. It does so as the job's owner and in the unit's cgroup. The runtime starts only a shell
//! there, the `holder`. Each task then enters the holder's `namespaces` and executes its own program,
//! so it stays the supervisor's child, with the same streams, signals and limits as any other task.
//!
//! The supervisor's part is `UnitContainer`, and a task's is `ContainerEntry`.

mod cdi;
mod enroot;
mod entry;
mod folders;
mod holder;
mod namespaces;
mod rootfs;
mod runc;
mod runtime;
mod saver;
mod seccomp;
mod setup;
mod tools;

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;

use muster_proto::v1::{ContainerImage, ContainerOptions};
use prost::Message;

pub use self::entry::ContainerEntry;
pub use self::folders::JobContainers;
use self::saver::ContainerReport;
use super::fault::{OrFault, StartFault};
use super::job::LaunchedJob;
use super::process::tree::ProcessTree;
use super::sys::PollSet;
use crate::spool::UnitFolder;

/// More than the owner's processes have to report.
const REPORT_BYTES: u64 = 8192;

/// A unit's container, as its supervisor sees it.
///
/// Give the tasks the entry that `prepare` returns. Then `register` with each `PollSet`, and call
/// `follow` after each wait. Once its processes are gone, a step calls `remove`, and a job
/// `JobContainers::remove`.
pub struct UnitContainer {
    folders: JobContainers,
    /// `--container-save`, until a failure to save has been told.
    save_path: Option<String>,
    /// Carries reports from the first task and from the saver. `None` once both are gone.
    socket: Option<UnixStream>,
    received: Vec<u8>,
    have_tasks_ended: bool,
}

impl UnitContainer {
    /// Returns `None` for a unit that asks for no container.
    pub fn prepare(
        job: &LaunchedJob,
        folder: &UnitFolder,
        options: &Option<Box<ContainerOptions>>,
    ) -> Result<Option<(Self, ContainerEntry)>, StartFault> {
        let Some(options) = options.as_deref() else { return Ok(None) };
        let prepare = || {
            let folders = JobContainers::name(job, folder)?;
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            let entry = ContainerEntry::new(options.clone(), folders.clone(), theirs)?;
            let container = Self {
                folders,
                save_path: Some(options.save_path.clone()).filter(|path| !path.is_empty()),
                socket: Some(ours),
                received: Vec::new(),
                have_tasks_ended: false,
            };
            std::io::Result::Ok(Some((container, entry)))
        };
        prepare().or_fault(StartFault::job, "cannot prepare a container")
    }

    pub fn register<'a>(&'a self, wait: &mut PollSet<'a>) {
        self.socket.iter().filter(|_| self.have_tasks_ended).for_each(|it| wait.readable(it));
    }

    /// Once all tasks have ended, tells the saver to begin, and reads the reports. Nothing is saved if
    /// a task never ran its program, so that a mistyped command replaces no file.
    pub fn follow(&mut self, processes: &mut ProcessTree) {
        if processes.tasks.iter().any(|task| task.status.is_none()) {
            return;
        }
        let is_first = !std::mem::replace(&mut self.have_tasks_ended, true);
        let mut tasks = processes.tasks.iter_mut();
        let have_all_run = tasks.all(|task| task.progress().is_some_and(|it| it.detail.is_empty()));
        self.socket.take_if(|socket| {
            if is_first {
                // This fails if there is no saver.
                let _ = if have_all_run {
                    socket.write_all(&[1])
                } else {
                    socket.shutdown(Shutdown::Write)
                };
            }
            let room = REPORT_BYTES - self.received.len() as u64;
            let read = (&*socket).take(room).read_to_end(&mut self.received);
            !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        });
    }

    /// Whether the tasks have ended, and the container is still being saved.
    pub fn is_saving(&self) -> bool {
        self.have_tasks_ended && self.socket.is_some()
    }

    /// Returns a line, once, if the tasks have ended and their container should have been saved.
    pub fn take_save_failure(&mut self) -> Option<String> {
        let report = self.have_tasks_ended.then(|| self.report())?;
        let path = self.save_path.take().filter(|_| report.has_started && !report.is_saved)?;
        Some(format!("the container was not saved to {path}"))
    }

    fn report(&self) -> ContainerReport {
        ContainerReport::decode(&*self.received).unwrap_or_default()
    }

    pub fn image(&self) -> Option<Box<ContainerImage>> {
        self.report().image.map(Box::new)
    }

    /// Removes all that a step made, except a named container.
    pub fn remove(self, job: &LaunchedJob) {
        self.folders.remove_unit(job);
    }
}
