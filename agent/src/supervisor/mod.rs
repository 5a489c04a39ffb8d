//! The process that runs one unit and outlives the agent.
//!
//! It gets a `UnitAssignment` on standard input and its FIFO of orders as standard output, and it
//! writes an outcome to the spool. It has one thread and never touches a path that a user named, so
//! no job can block it.
//!
//! `supervise` calls `attempt::run` or `step::run`. Each starts processes through `process`, and
//! then polls a `UnitMonitor` and its sockets until the processes have ended.

mod attempt;
mod cleanup;
mod environment;
mod error_line;
mod fault;
mod hooks;
mod job;
mod monitor;
mod notice;
mod process;
pub mod protocol;
mod script;
mod step;
mod sys;

use std::fs::File;
use std::io;
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

pub use fault::is_shortage;
pub use monitor::reboot::lost_to_shutdown;
use muster_proto::v1::Outcome;
use nix::sys::prctl;
use nix::sys::signal::SigSet;
use nix::unistd::{geteuid, setsid};
pub use protocol::orders::{SupervisorOrder, UnitAssignment};

use self::error_line::log;
use self::fault::{OrFault, StartFault};
use self::job::LaunchedJob;
use self::protocol::socket::SupervisorListener;
use crate::machine;
use crate::spool::UnitFolder;

const RECORD_PAUSE: Duration = Duration::from_secs(1);

/// Runs the unit that has this spool folder. If the unit has already run and lost its supervisor,
/// cleans up after it instead, and fails if its Epilog fails.
///
/// Only an agent calls this, in a new process that has one thread and has opened nothing.
pub fn supervise(folder: &Path) -> ExitCode {
    let folder = UnitFolder(folder.into());
    let is_lost = matches!((folder.connect(), folder.has_begun()), (Ok(None), Ok(true)));
    let supervised = match is_lost {
        true => detach().and_then(|()| cleanup::run(&folder).map_err(io::Error::other)),
        false => receive_assignment(&folder).and_then(|(assignment, control, listener)| {
            let mut outcome = run(&folder, assignment, &control, listener)
                .unwrap_or_else(|StartFault(outcome)| *outcome);
            if outcome.end_ms == 0 {
                outcome.end_ms = machine::now().0;
            }
            record(&folder, &outcome)
        }),
    };
    supervised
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
    prctl::set_child_subreaper(true)?;
    prctl::set_name(c"muster-job")?;
    std::env::set_current_dir("/")?;
    // SAFETY: nothing in this process owns a descriptor above 2. Any that is open was leaked to it.
    unsafe { sys::close_others(&[]) }
}

/// Takes the assignment, the FIFO and the listening socket that the agent passed.
fn receive_assignment(
    folder: &UnitFolder,
) -> io::Result<(UnitAssignment, File, SupervisorListener)> {
    if folder.connect()?.is_none() || folder.has_begun()? {
        return Err(io::Error::other("no unit waits here for a supervisor"));
    }
    detach()?;
    let (assignment, listener) = UnitAssignment::unpack(io::stdin())?;
    let control = io::stdout().as_fd().try_clone_to_owned()?.into();
    sys::redirect_to_null(false)?;
    Ok((assignment, control, SupervisorListener::new(listener)?))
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

/// Records the outcome. A full copy-on-write file system refuses even a write to preallocated
/// space, so this retries until there is room or the spool is gone.
fn record(folder: &UnitFolder, outcome: &Outcome) -> io::Result<()> {
    for failures in 0_u64.. {
        match folder.record_outcome(outcome) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(error),
            Err(error) if failures == 0 => log(folder, &error),
            Err(_) => std::thread::sleep(RECORD_PAUSE),
            Ok(()) => break,
        }
    }
    Ok(())
}
