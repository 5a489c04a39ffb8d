//! The process that runs one unit and outlives the agent.
//!
//! It is given an `Assignment` on standard input and its FIFO as standard output. It has one thread,
//! and never touches a path that a user named, so nothing that a job does can block it.

mod account;
mod aftermath;
mod attempt;
mod clock;
mod ending;
mod environment;
mod epitaph;
mod family;
mod freezer;
mod job;
mod messages;
mod node_hook;
mod notice;
mod reboot;
mod script;
mod start;
mod step;
mod sys;
mod task_hook;
mod watch;
pub mod wire;

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

pub use job::is_shortage;
pub use messages::{Assignment, Control};
use muster_proto::v1::Outcome;
use nix::sys::prctl;
use nix::sys::signal::SigSet;
use nix::unistd::{geteuid, setsid};
pub use reboot::lost_to_shutdown;

use self::job::{Blame, Fault, Job};
use self::wire::Desk;
use crate::machine;
use crate::spool::Folder;

const RECORD_PAUSE: Duration = Duration::from_secs(1);

/// Runs the unit whose spool folder this is or, if it has run and lost its supervisor, does what
/// is still owed to it and fails if its Epilog does.
/// Only an agent starts this, in a process that has one thread and has opened nothing.
pub fn supervise(folder: &Path) -> ExitCode {
    let folder = Folder(folder.into());
    let is_lost = matches!((folder.connect(), folder.has_begun()), (Ok(None), Ok(true)));
    let supervised = match is_lost {
        true => detach().and_then(|()| aftermath::settle(&folder).map_err(io::Error::other)),
        false => take_up(&folder).and_then(|(assignment, control, desk)| {
            let mut outcome =
                run(&folder, assignment, &control, desk).unwrap_or_else(|Fault(it)| *it);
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

/// Leaves the agent's session, and all that it leaked.
fn detach() -> io::Result<()> {
    // The job's process inherits both, and lifts the mask at the last moment.
    SigSet::all().thread_set_mask()?;
    sys::reset_signal_actions();
    setsid()?;
    prctl::set_child_subreaper(true)?;
    prctl::set_name(c"muster-job")?;
    std::env::set_current_dir("/")?;
    // SAFETY: nothing in this process owns a descriptor above 2. Any that is open was leaked to it.
    unsafe { sys::close_others(&[]) }
}

/// Takes what the agent handed over.
fn take_up(folder: &Folder) -> io::Result<(Assignment, File, Desk)> {
    if folder.connect()?.is_none() || folder.has_begun()? {
        return Err(io::Error::other("no unit waits here for a supervisor"));
    }
    detach()?;
    let (assignment, listener) = Assignment::unpack(io::stdin())?;
    let control = io::stdout().as_fd().try_clone_to_owned()?.into();
    sys::silence(false)?;
    Ok((assignment, control, Desk::new(listener)?))
}

fn run(
    folder: &Folder,
    assignment: Assignment,
    control: &File,
    desk: Desk,
) -> Result<Outcome, Fault> {
    let job = Job::new(&assignment, folder)?;
    let (agent, owner) = (geteuid(), &job.owner);
    if !agent.is_root() && agent.as_raw() != owner.uid {
        return Err(Fault::job(format!(
            "the agent of {} runs as uid {agent}, not as root, so it cannot run a job of {}",
            job.share.node, owner.name
        )));
    }
    let payload = assignment.launch.payload.as_ref().filter(|_| job.step.is_none());
    folder
        .begin(payload.map_or(&[], |payload| &payload.script), owner)
        .blame(Fault::node, format!("cannot write {}", folder.script().display()))?;
    match job.step {
        None => attempt::run(folder, &job, assignment, control, desk),
        Some(id) => step::run(folder, &job, id, assignment, control, desk),
    }
}

/// A full copy-on-write file system refuses even the room that was set aside. Then the supervisor
/// keeps the outcome until there is room, or until the spool is gone.
fn record(folder: &Folder, outcome: &Outcome) -> io::Result<()> {
    for failures in 0_u64.. {
        match folder.record(outcome) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(error),
            Err(error) if failures == 0 => log(folder, &error),
            Err(_) => std::thread::sleep(RECORD_PAUSE),
            Ok(()) => break,
        }
    }
    Ok(())
}

fn log(folder: &Folder, error: &io::Error) {
    let _ = writeln!(io::stderr(), "muster supervise: {}: {error}", folder.0.display());
}
