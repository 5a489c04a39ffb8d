//! Sets up and executes a batch script, in the script's own process.

use std::convert::Infallible;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use muster_proto::v1::{Outcome, Payload};
use nix::errno::Errno;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, access, dup2_stderr, dup2_stdin, dup2_stdout};

use super::container::ContainerEntry;
use super::fault::{OrFault, StartFault};
use super::job::LaunchedJob;
use super::process::start::{TaskSetup, bad_interpreter, open_input, open_output, redirected};
use super::{environment, hooks};
use crate::cgroup::CgroupTree;

/// Runs in the supervisor's child: becomes the job's owner, and executes the script. It returns only
/// if that fails.
pub fn exec_script(
    setup: &TaskSetup,
    cgroups: &CgroupTree,
    payload: &Payload,
    path: &Path,
    container: Option<&mut ContainerEntry>,
) -> Result<Infallible, StartFault> {
    let job = setup.job;
    let doing = format!("cannot execute {}", path.display());
    let account =
        setup.become_owner(payload, || check_spool(path).or_fault(StartFault::node, &doing))?;
    open_files(job)?;
    let inherited = setup.inherit(payload, account)?;
    let mut variables = environment::compose(job, cgroups, inherited, std::process::id());
    setup.enter_work_dir(job.work_dir(), &mut variables)?;
    hooks::task::prolog(job, &[], &mut variables)?;
    if let Some(container) = container {
        container.mount(path, &["ro"]);
        container.enter(setup, 0, job.work_dir(), &mut variables)?;
    }

    access(path, AccessFlags::X_OK).or_fault(StartFault::job, &doing)?;
    let given = payload
        .invocation
        .iter()
        .flat_map(|invocation| &invocation.arguments)
        .map(|word| word.to_vec());
    let arguments = [path.as_os_str().as_bytes().into()].into_iter().chain(given).collect();
    let errno = setup.execute(payload, path, arguments, &variables)?;
    // The script is known to be executable, so most errors are about its interpreter.
    let StartFault(outcome) = StartFault::job(match errno {
        Errno::E2BIG | Errno::ENOMEM | Errno::EAGAIN => format!("execve(): {}", errno.desc()),
        _ => bad_interpreter(&payload.script, errno),
    });
    Err(StartFault(Box::new(Outcome { exit_code: errno as u32, ..*outcome })))
}

/// Whether the owner can reach the spool, and programs may run from it.
fn check_spool(path: &Path) -> nix::Result<()> {
    let is_noexec = statvfs(path)?.flags().contains(FsFlags::ST_NOEXEC);
    if is_noexec { Err(Errno::EACCES) } else { Ok(()) }
}

/// Standard error is opened before standard input, so that a failure to open the input can be
/// reported there.
fn open_files(job: &LaunchedJob) -> Result<(), StartFault> {
    let append = job.spec.append.unwrap_or(job.restarts() > 0);
    let stdout = job.stdout();
    let stderr = job.stderr();
    let output = open_output(&stdout, job.work_dir(), append)?;
    redirected(dup2_stdout(&output).and_then(|()| dup2_stderr(&output)))?;
    if stderr != stdout {
        redirected(dup2_stderr(open_output(&stderr, job.work_dir(), append)?))?;
    }
    job.stdin().map_or(Ok(()), |path| redirected(dup2_stdin(open_input(&path)?)))
}
