//! What only a batch script's process does before it begins.

use std::convert::Infallible;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use muster_proto::v1::{Outcome, Payload};
use nix::errno::Errno;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::{AccessFlags, access, dup2_stderr, dup2_stdin, dup2_stdout};

use super::job::{Blame, Fault, Job};
use super::start::{Start, bad_interpreter, open_input, open_output, redirected};
use super::{environment, task_hook};
use crate::cgroup::Tree;

pub fn run(
    start: &Start,
    cgroups: &Tree,
    payload: &Payload,
    path: &Path,
) -> Result<Infallible, Fault> {
    let (job, doing) = (start.job, format!("cannot execute {}", path.display()));
    let account = start.become_owner(payload, || check_spool(path).blame(Fault::node, &doing))?;
    open_files(job)?;
    let inherited = start.inherit(payload, account)?;
    let mut variables = environment::compose(job, cgroups, inherited, std::process::id());
    start.settle(job.work_dir(), &mut variables)?;
    task_hook::prolog(job, &mut variables)?;

    access(path, AccessFlags::X_OK).blame(Fault::job, &doing)?;
    let given = payload.invocation.iter().flat_map(|it| &it.arguments).map(|it| it.to_vec());
    let arguments = [path.as_os_str().as_bytes().into()].into_iter().chain(given).collect();
    let errno = start.execute(payload, path, arguments, &variables)?;
    // The script is known to be executable, so most errors are about its interpreter.
    let Fault(outcome) = Fault::job(match errno {
        Errno::E2BIG | Errno::ENOMEM | Errno::EAGAIN => format!("execve(): {}", errno.desc()),
        _ => bad_interpreter(&payload.script, errno),
    });
    Err(Fault(Box::new(Outcome { exit_code: errno as u32, ..*outcome })))
}

/// Whether the owner can reach the spool, and programs may run from it.
fn check_spool(path: &Path) -> nix::Result<()> {
    let is_noexec = statvfs(path)?.flags().contains(FsFlags::ST_NOEXEC);
    if is_noexec { Err(Errno::EACCES) } else { Ok(()) }
}

/// Standard error comes before standard input, so that it can say what is wrong with that.
fn open_files(job: &Job) -> Result<(), Fault> {
    let append = job.spec.append.unwrap_or(job.attempt.number > 0);
    let (stdout, stderr) = (job.stdout(), job.stderr());
    let output = open_output(&stdout, job.work_dir(), append)?;
    redirected(dup2_stdout(&output).and_then(|()| dup2_stderr(&output)))?;
    if stderr != stdout {
        redirected(dup2_stderr(open_output(&stderr, job.work_dir(), append)?))?;
    }
    job.stdin().map_or(Ok(()), |path| redirected(dup2_stdin(open_input(&path)?)))
}
