//! A step's PMIx server on this node: a process of the job's owner, in the step's cgroup.
//!
//! libpmix starts threads, so the supervisor never loads it. The supervisor only carries the server's
//! messages to and from `srun`, which joins the nodes.

mod library;
mod server;

use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use muster_proto::v1::Payload;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{getegid, geteuid};

use super::local_step::LocalStep;
use crate::machine::random_tag;
use crate::supervisor::environment::{Variables, matches};
use crate::supervisor::fault::{OrFault, StartFault};
use crate::supervisor::job::LaunchedJob;
use crate::supervisor::process::start::TaskProcess;
use crate::supervisor::process::tree::ProcessTree;
use crate::supervisor::{environment, sys};

/// The room for one task's variables, or for the cause of a failure.
const SLOT_BYTES: usize = 8192;
/// What an enclosing launcher may have set, and would lead a task to that launcher.
const INHERITED: [&str; 3] = ["PMIX_*", "PMI_*", "OMPI_MCA_ess*"];
const REMOVAL_LIMIT: Duration = Duration::from_secs(5);

/// The folder for the server's socket files and the tasks' session files.
pub struct PmixFolder(PathBuf);

impl PmixFolder {
    pub fn name() -> Result<Self, StartFault> {
        let random = random_tag().map_err(StartFault::node)?;
        Ok(Self(format!("/tmp/muster-pmix.{random}").into()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Removes the folder with its owner's rights. Call this once the step's processes are gone.
    pub fn remove(self, job: &LaunchedJob) {
        let removal = TaskProcess::start(job, None, &[], |setup| {
            setup.become_owner(&Payload::default(), || Ok(()))?;
            sys::exit(fs::remove_dir_all(&self.0).is_err().into())
        });
        if let Ok(TaskProcess { process, .. }) = removal
            && process.pidfd.wait(REMOVAL_LIMIT)
        {
            let _ = sys::reap(process.pid);
        }
    }
}

/// Brings each task the variables that lead it to the server. Slot 0 is for a failure, and each
/// later slot for one task.
pub struct PmixHandover {
    slots: File,
    /// The server closes this pipe once it has filled the slots.
    filled: PipeReader,
    /// Tasks send the uid and gid that they see as their own, which a container may have mapped. The
    /// server closes this socket once it admits those.
    ids: UnixStream,
}

impl PmixHandover {
    /// Starts the server, which talks to `srun` through `socket`.
    pub fn start(
        local_step: &LocalStep,
        processes: &ProcessTree,
        folder: &PmixFolder,
        socket: UnixStream,
    ) -> Result<Self, StartFault> {
        let start = || {
            let slots = File::from(memfd_create("pmix", MFdFlags::MFD_CLOEXEC)?);
            let (filled, filling) = io::pipe()?;
            let (ids, mut told_ids) = UnixStream::pair()?;
            let keep =
                [slots.as_raw_fd(), filling.as_raw_fd(), told_ids.as_raw_fd(), socket.as_raw_fd()];
            processes.spawn(local_step.job, &keep, |setup| {
                let fill = |slot: usize, text: &[u8]| {
                    let text = &text[..text.len().min(SLOT_BYTES)];
                    let _ = slots.write_all_at(text, (slot * SLOT_BYTES) as u64);
                };
                let mut filling = Some(filling);
                let mut prepare = || {
                    setup.become_owner(&Payload::default(), || Ok(())).map_err(|it| it.0.detail)?;
                    let (pmix, tasks) = server::start(local_step, &folder.0, &socket)?;
                    for (slot, task) in (1..).zip(&tasks) {
                        fill(slot, &pmix.task_variables(task)?);
                    }
                    filling = None;
                    let mut ids = [[0; 4]; 2];
                    told_ids.read_exact(ids.as_flattened_mut()).map_err(|it| it.to_string())?;
                    tasks
                        .iter()
                        .try_for_each(|task| pmix.register_task(task, ids.map(u32::from_ne_bytes)))
                };
                prepare().unwrap_or_else(|cause| fill(0, cause.as_bytes()));
                drop((filling, told_ids));
                server::serve(&socket)
            })?;
            io::Result::Ok(Self { slots, filled, ids })
        };
        start().or_fault(StartFault::job, "cannot start the PMIx server")
    }

    pub fn descriptors(&self) -> [RawFd; 3] {
        [self.slots.as_raw_fd(), self.filled.as_raw_fd(), self.ids.as_raw_fd()]
    }

    /// Waits for the server, in the process of the task at `index`. A user's `PMIX_MCA_` settings stay,
    /// unless the server has its own.
    pub fn apply(&self, index: usize, variables: &mut Variables) -> Result<(), StartFault> {
        let own = (&self.filled).read(&mut [0]).and_then(|_| self.read(index + 1));
        let own = own.or_fault(StartFault::job, "cannot hear from the PMIx server")?;
        let own = environment::parse(own.split(|byte| *byte == 0));
        self.check()?;
        if own.is_empty() {
            return Err(StartFault::job("the PMIx server did not start: it has died"));
        }
        let is_inherited = |name: &[u8]| INHERITED.iter().any(|pattern| matches(pattern, name));
        variables.retain(|name, _| name.starts_with(b"PMIX_MCA_") || !is_inherited(name));
        variables.extend(own);
        Ok(())
    }

    /// Waits until the server admits the task. Call this once the task is in its container, if it has one.
    pub fn await_admission(&self) -> Result<(), StartFault> {
        let ids = [geteuid().as_raw(), getegid().as_raw()].map(u32::to_ne_bytes);
        // Either call may fail if another task was quicker.
        let _ = (&self.ids).write_all(ids.as_flattened()).and_then(|()| (&self.ids).read(&mut [0]));
        self.check()
    }

    fn check(&self) -> Result<(), StartFault> {
        match &*String::from_utf8_lossy(&self.read(0).unwrap_or_default()).replace('\0', "") {
            "" => Ok(()),
            cause => Err(StartFault::job(format!("the PMIx server did not start: {cause}"))),
        }
    }

    fn read(&self, slot: usize) -> io::Result<Vec<u8>> {
        let mut text = vec![0; SLOT_BYTES];
        self.slots.read_at(&mut text, (slot * SLOT_BYTES) as u64).map(|_| text)
    }
}
