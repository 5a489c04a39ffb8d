//! `pam_muster.so`: admits a login only to a node where its user has a job, and moves the login
//! into that job.
//!
//! libpam calls `pam_sm_acct_mgmt` and `pam_sm_open_session`. Each runs `muster adopt`, which asks
//! the agent, and turns its exit status into a PAM result. The module runs as root inside sshd,
//! after `pam_env` may have read a file that the user wrote. So the module reads no variable, and
//! gives `muster adopt` a clean environment.
//!
//! When a session opens, the module also enters the job's mount namespace and sets its `DISPLAY`.

mod libpam;

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Command, Output};

use libpam::{Handle, PERMISSION_DENIED, SESSION_ERROR, SUCCESS};
use nix::sched::{CloneFlags, setns};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::unistd::User;

const DEFAULT_PROGRAM: &str = "/usr/bin/muster";
const USAGE: &str =
    "pam_muster takes program=/PATH, socket=/PATH, join_container=false and disable_x11=1";

/// # Safety
/// libpam is the caller.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pam_sm_acct_mgmt(
    handle: Handle,
    _flags: c_int,
    count: c_int,
    words: *const *const c_char,
) -> c_int {
    // SAFETY: libpam passes the words of the module's line in this form.
    let words = unsafe { libpam::words(count, words) };
    if admits(&handle, &words, "account") { SUCCESS } else { PERMISSION_DENIED }
}

/// # Safety
/// libpam is the caller.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pam_sm_open_session(
    handle: Handle,
    _flags: c_int,
    count: c_int,
    words: *const *const c_char,
) -> c_int {
    // SAFETY: libpam passes the words of the module's line in this form.
    let words = unsafe { libpam::words(count, words) };
    if admits(&handle, &words, "open_session") { SUCCESS } else { SESSION_ERROR }
}

#[unsafe(no_mangle)]
pub extern "C" fn pam_sm_close_session(
    _handle: Handle,
    _flags: c_int,
    _count: c_int,
    _words: *const *const c_char,
) -> c_int {
    SUCCESS
}

fn admits(handle: &Handle, words: &[&CStr], phase: &str) -> bool {
    adopt(handle, words, phase).inspect_err(|cause| handle.report(cause)).is_ok()
}

fn adopt(handle: &Handle, words: &[&CStr], phase: &str) -> Result<(), String> {
    let user = handle.user().ok_or("PAM names no user")?;
    // Root is always admitted, so that an administrator can repair a broken node.
    if User::from_name(&user).is_ok_and(|found| found.is_some_and(|user| user.uid.is_root())) {
        return Ok(());
    }
    let mut program = Path::new(DEFAULT_PROGRAM);
    let mut socket = None;
    let (mut joins_container, mut sets_display) = (true, true);
    for word in words {
        let path = |key: &str| {
            let value = word.to_bytes().strip_prefix(key.as_bytes())?;
            Some(Path::new(OsStr::from_bytes(value))).filter(|path| path.is_absolute())
        };
        match (path("program="), path("socket="), word.to_bytes()) {
            (Some(path), ..) => program = path,
            (_, Some(path), _) => socket = Some(path),
            (.., b"join_container=true") => joins_container = true,
            (.., b"join_container=false") => joins_container = false,
            (.., b"disable_x11=0") => sets_display = true,
            (.., b"disable_x11=1") => sets_display = false,
            _ => return Err(format!("{USAGE}: {word:?}")),
        }
    }
    let mut command = Command::new(program);
    command.env_clear().envs([("PAM_USER", &*user), ("PAM_TYPE", phase)]).current_dir("/");
    command.arg("adopt").args(socket.iter().flat_map(|path| [Path::new("--socket"), path]));
    let output = run(command).map_err(|cause| format!("{}: {cause}", program.display()))?;
    match String::from_utf8_lossy(&output.stderr).trim() {
        _ if output.status.success() => {}
        "" => return Err(format!("{}: {}", program.display(), output.status)),
        refusal => return Err(refusal.to_owned()),
    }
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        match line.split_once(' ') {
            Some(("namespace", address)) if joins_container => enter(address)
                .map_err(|cause| format!("cannot enter the job's private folders: {cause}"))?,
            Some(("variable", entry)) if sets_display => handle.set_variable(entry),
            _ => {}
        }
    }
    Ok(())
}

/// Enters a mount namespace. The path has a pid in it, so the inode confirms that it is the job's.
fn enter(address: &str) -> io::Result<()> {
    let (inode, path) = address.split_once(' ').ok_or(io::ErrorKind::InvalidData)?;
    let namespace = File::open(path)?;
    if inode.parse() != Ok(namespace.metadata()?.ino()) {
        return Err(io::Error::other("the job has ended"));
    }
    Ok(setns(namespace, CloneFlags::CLONE_NEWNS)?)
}

/// Suspends the host program's handler for SIGCHLD during the run, because that handler could reap
/// the child.
fn run(mut command: Command) -> io::Result<Output> {
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: the default action runs no code.
    let hosts = unsafe { sigaction(Signal::SIGCHLD, &default) }?;
    let output = command.output();
    // SAFETY: it is the action that the host had installed.
    unsafe { sigaction(Signal::SIGCHLD, &hosts) }?;
    output
}
