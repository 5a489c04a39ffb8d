//! The process that runs one unit and outlives the agent.
//!
//! The agent's `fork_server` starts it with a `UnitAssignment` and a FIFO of orders, and it
//! writes an outcome to the spool. It has one thread and never touches a path that a user named, so
//! no job can block it.
//!
//! `supervise` calls `attempt::run` or `step::run`. Each starts processes through `process`, and
//! then polls a `UnitMonitor` and its sockets until the processes have ended.

mod attempt;
mod cleanup;
mod container;
mod delivery;
mod environment;
mod error_line;
mod fault;
mod fork_server;
mod hooks;
mod job;
mod monitor;
mod namespace;
mod notice;
mod private_dirs;
mod process;
pub mod protocol;
mod script;
mod step;
mod sys;
mod x11;

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

pub use fault::is_shortage;
pub use monitor::reboot::lost_to_shutdown;
use muster_proto::v1::{Outcome, outcome};
use nix::sys::prctl;
use nix::sys::signal::SigSet;
use nix::unistd::{geteuid, setsid};
pub use protocol::orders::{OwnerGroups, SupervisorOrder, UnitAssignment};

use self::error_line::log;
use self::fault::{OrFault, StartFault};
use self::job::LaunchedJob;
use self::protocol::fork_request::ForkRequest;
use self::protocol::socket::SupervisorListener;
use crate::machine;
use crate::spool::UnitFolder;

const RECORD_PAUSE: Duration = Duration::from_secs(1);

/// The `argv[0]` of a supervisor. Health checks treat a user's process as a stray unless an
/// ancestor's command line has `slurmstepd`.
pub const SUPERVISOR_NAME: &CStr = c"muster slurmstepd";

/// With a path that ends in a slash, serves as the fork server of that spool. With the folder of a
/// unit that has lost its supervisor, cleans up after the unit, and fails if its Epilog fails.
///
/// Only an agent calls this, in a new process that has one thread and has opened nothing.
pub fn supervise(path: &Path) -> ExitCode {
    let mut folder = UnitFolder(path.into());
    let mut work = || {
        detach()?;
        if !path.as_os_str().as_bytes().ends_with(b"/") {
            return clean_up(&folder);
        }
        let Some(request) = fork_server::serve(path)? else { return Ok(()) };
        folder = request.folder.clone();
        run_and_record(&folder, request)
    };
    work()
        .inspect_err(|error| log(&folder, error))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Leaves the agent's Unix session, and closes any descriptor that the agent leaked.
fn detach() -> io::Result<()> {
    // The job's process inherits the mask and the default actions, and clears the mask just before
    // `execve`.
    SigSet::all().thread_set_mask()?;
    sys::reset_signal_actions();
    setsid()?;
    std::env::set_current_dir("/")?;
    // SAFETY: nothing in this process owns a descriptor above 2. Any that is open was leaked to it.
    unsafe { sys::close_others(&[]) }
}

fn become_supervisor() -> nix::Result<()> {
    prctl::set_child_subreaper(true)?;
    prctl::set_name(c"muster-job")
}

fn clean_up(folder: &UnitFolder) -> io::Result<()> {
    if folder.connect()?.is_some() || !folder.has_begun()? {
        return Err(io::Error::other("no unit here has lost its supervisor"));
    }
    become_supervisor()?;
    cleanup::run(folder).map_err(io::Error::other)
}

fn run_and_record(folder: &UnitFolder, request: ForkRequest) -> io::Result<()> {
    sys::redirect_to_null(false)?;
    setsid()?;
    become_supervisor()?;
    let (assignment, control, listener) = request.open()?;
    let mut outcome = run(folder, assignment, &control, SupervisorListener::new(listener)?)
        .unwrap_or_else(|StartFault(outcome)| *outcome);
    if outcome.end_ms == 0 {
        outcome.end_ms = machine::now().0;
    }
    record(folder, &outcome, control)
}

fn run(
    folder: &UnitFolder,
    assignment: UnitAssignment,
    control: &File,
    listener: SupervisorListener,
) -> Result<Outcome, StartFault> {
    let job = LaunchedJob::new(&assignment, folder)?;
    let agent = geteuid();
    let owner = &job.owner;
    if !agent.is_root() && agent.as_raw() != owner.uid {
        return Err(StartFault::job(format!(
            "the agent of {} runs as uid {agent}, not as root, so it cannot run a job of {}",
            job.share.node, owner.name
        )));
    }
    let payload = assignment.launch.payload.as_ref().filter(|_| job.step.is_none());
    folder
        .begin(payload.map_or(&[], |payload| &payload.script), owner)
        .or_fault(StartFault::node, format!("cannot write {}", folder.script().display()))?;
    match job.step {
        None => attempt::run(folder, &job, assignment, control, listener),
        Some(id) => step::run(folder, &job, id, assignment, control, listener),
    }
}

/// Records the outcome, and closes the FIFO, upon which the agent reports it.
///
/// The report of a plain end runs beside the sync. Any other end may be part of a shutdown, which
/// must wait for the sync.
fn record(folder: &UnitFolder, outcome: &Outcome, control: File) -> io::Result<()> {
    let is_plain = outcome.kind() == outcome::Kind::Ran && outcome.detail.is_empty();
    let mut control = Some(control);
    let file = persist(folder, || folder.open_outcome())?;
    persist(folder, || {
        let recorded = file.write(outcome).and_then(|()| {
            control.take_if(|_| is_plain);
            file.sync()
        });
        recorded.or_else(|error| if file.is_removed() { Ok(()) } else { Err(error) })
    })
}

/// A full copy-on-write file system refuses even a write to preallocated space, so this retries
/// until there is room or the spool is gone.
fn persist<T>(folder: &UnitFolder, mut action: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let mut has_failed = false;
    loop {
        match action() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(error),
            Err(_) if has_failed => std::thread::sleep(RECORD_PAUSE),
            Err(error) => log(folder, &error),
            done => return done,
        }
        has_failed = true;
    }
}
