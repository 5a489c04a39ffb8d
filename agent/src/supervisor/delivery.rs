//! Writes a part of a file that `sbcast` sends. A process of the job's owner does it, and answers the
//! caller itself.

use std::ffi::OsStr;
use std::fs::{self, File, FileTimes, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use muster_proto::v1::{FileAttributes, FilePart, Payload};
use tonic::Code;

use super::fault::describe;
use super::job::LaunchedJob;
use super::process::start::TaskProcess;
use super::protocol::socket::{SupervisorConnection, SupervisorReply};
use super::sys;
use crate::cgroup::Cgroup;

pub fn start(
    job: &LaunchedJob,
    cgroup: Option<&Cgroup>,
    part: &FilePart,
    mut caller: SupervisorConnection,
) {
    let refusal = |cause| SupervisorReply::refused(Code::Aborted, cause);
    let path = Path::new(OsStr::from_bytes(&part.path));
    let started = TaskProcess::start(job, cgroup, &[caller.descriptor()], |setup| {
        let owner =
            setup.become_owner(&Payload::default(), || Ok(())).map_err(|fault| fault.0.detail);
        let failed = |error| format!("cannot write {}: {}", path.display(), describe(&error));
        let written = owner.and_then(|_| write(path, part, &job.share.node).map_err(failed));
        caller.answer(written.map_or_else(refusal, |()| SupervisorReply::Over(())));
        sys::exit(0)
    });
    if let Err(error) = started {
        caller.answer(refusal(format!("cannot start a process: {error}")));
    }
}

/// The parts gather under another name, so that no program runs half a file. That name has the node in
/// it, since nodes may share the folder.
fn write(path: &Path, part: &FilePart, node: &str) -> io::Result<()> {
    let partial = path.with_file_name(format!(".sbcast.{node}.{:016x}", part.transfer));
    let write = || {
        if !part.replaces && path.symlink_metadata().is_ok() {
            return Err(io::Error::from_raw_os_error(libc::EEXIST));
        }
        let mut options = File::options();
        options.write(true).create(part.offset == 0).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let file = options.open(&partial)?;
        file.write_all_at(&part.data, part.offset)?;
        let Some(FileAttributes { mode, accessed_ms, modified_ms }) = part.attributes else {
            return Ok(());
        };
        let time =
            |ms: i64| SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(ms.max(0) as u64));
        if let Some((accessed, modified)) =
            accessed_ms.and_then(time).zip(modified_ms.and_then(time))
        {
            file.set_times(FileTimes::new().set_accessed(accessed).set_modified(modified))?;
        }
        file.set_permissions(Permissions::from_mode(mode & 0o777))?;
        fs::rename(&partial, path)
    };
    if !path.is_absolute() {
        return Err(ErrorKind::InvalidInput.into());
    }
    write().inspect_err(|_| drop(fs::remove_file(&partial)))
}
