//! The process for `--container-save`, and what it and the first task report to the supervisor.
//!
//! The saver is forked before the first task enters the container. So it has the owner's rights, the
//! job's variables and the task's standard error, and it stays in the unit's cgroup.

use std::fs;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use muster_proto::v1::ContainerImage;
use nix::sys::wait::waitpid;
use nix::unistd::setsid;
use prost::Message;

use super::runtime::{Runtime, Workplace};
use super::tools::say;
use crate::supervisor::sys;

/// Each report sets only its own fields, so the supervisor decodes them all as one.
#[derive(Clone, PartialEq, Message)]
pub struct ContainerReport {
    #[prost(message, optional, tag = "1")]
    pub image: Option<ContainerImage>,
    #[prost(bool, tag = "2")]
    pub has_started: bool,
    #[prost(bool, tag = "3")]
    pub is_saved: bool,
}

impl ContainerReport {
    pub fn send(&self, mut supervisor: &UnixStream) {
        // A supervisor that is gone takes the unit with it.
        let _ = supervisor.write_all(&self.encode_to_vec());
    }
}

/// Starts the saver, which waits for a byte from the supervisor.
pub fn start(
    work: &Workplace,
    runtime: &dyn Runtime,
    rootfs: &Path,
    path: &Path,
    mut supervisor: &UnixStream,
) -> Result<(), String> {
    let mut wait_and_save = || {
        // SAFETY: this process ends in `_exit`, and touches no other descriptor again.
        unsafe { sys::close_others(&[supervisor.as_raw_fd()]) }?;
        sys::redirect_to_null(false)?;
        setsid()?;
        supervisor.read_exact(&mut [0])?;
        // A signal for the tasks is pending here too, and a new process starts without it.
        let saving = sys::fork(None, |_| match save(work, runtime, rootfs, path) {
            Ok(()) => ContainerReport { is_saved: true, ..<_>::default() }.send(supervisor),
            Err(cause) => say(&cause),
        })?;
        std::io::Result::Ok(waitpid(saving.pid, None)?)
    };
    // The saver is forked twice, so that the task has no child that it did not start.
    let intermediate = sys::fork(None, |_| drop(sys::fork(None, |_| drop(wait_and_save()))));
    let started = intermediate.and_then(|it| Ok(waitpid(it.pid, None)?));
    started.map(drop).map_err(|error| format!("cannot prepare to save the container: {error}"))
}

/// The file is written under another name first. So a failure leaves an earlier file as it was, and
/// the nodes of a step can all save to one shared path.
fn save(work: &Workplace, runtime: &dyn Runtime, rootfs: &Path, path: &Path) -> Result<(), String> {
    let partial = work.folder.adopt("saved", path.with_file_name(format!(".{}", work.unique)))?;
    work.tools.run(runtime.export(work, rootfs, &partial)?)?;
    let renamed = fs::File::open(&partial).and_then(|file| file.sync_all());
    let renamed = renamed.and_then(|()| fs::rename(&partial, path));
    renamed.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    work.tools.progress(&format!("saved to {}", path.display()));
    Ok(())
}
