//! How a supervisor learns that the machine is going down in order.
//!
//! `muster agent --stop-jobs` tells it on its FIFO, or it gets SIGTERM. A service manager may send that
//! to the job's processes first, so
//! the end of a script that could be due to SIGTERM is believed only after a short wait.

use std::time::{Duration, Instant};

use muster_proto::v1::{Outcome, outcome};
use muster_slurm::units::Time;
use nix::sys::signal::Signal::SIGTERM;
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::job::{Blame, Fault};
use super::start::Leader;
use super::sys::{Wait, wait_for};
use crate::machine;
use crate::spool::Folder;

pub const SHUT_DOWN: &str = "the node was shut down";
/// The agent is stopped before the jobs are. Without one, no outcome is reported any later for this wait.
const WAIT: Duration = Duration::from_secs(1);
/// For a script that only had a handler, which is common and no sign of a shutdown.
const SHORT_WAIT: Duration = Duration::from_millis(200);
/// What a shell exits with when SIGTERM has killed its last command.
const TERMINATED: u32 = 128 + SIGTERM as u32;

pub struct Reboot<'a> {
    folder: &'a Folder,
    signals: SignalFd,
    since: Option<Time>,
}

impl<'a> Reboot<'a> {
    pub fn watch(folder: &'a Folder) -> Result<Self, Fault> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let signals = SignalFd::with_flags(&SIGTERM.into(), flags)
            .blame(Fault::node, "cannot watch for SIGTERM")?;
        Ok(Self { folder, signals, since: None })
    }

    pub fn interests<'w>(&'w self, wait: &mut Wait<'w>) {
        wait.readable(&self.signals);
    }

    /// Whether SIGTERM has come since the last call.
    pub fn take_signal(&mut self) -> bool {
        let has_come = matches!(self.signals.read_signal(), Ok(Some(_)));
        if has_come {
            self.begin();
        }
        has_come
    }

    pub fn begin(&mut self) {
        self.since.get_or_insert_with(machine::now);
    }

    pub fn has_begun(&self) -> bool {
        self.since.is_some()
    }

    /// Programs have ended that nobody told to. Waits for SIGTERM if that may be why.
    pub fn await_signal(&mut self, script: Option<&Leader>) {
        let patience = match script.map(|script| (script.exit(), script.caught_sigterm)) {
            _ if self.has_begun() => return,
            _ if !self.folder.has_agent() => WAIT,
            Some(((code, signal), _)) if code == TERMINATED || signal == SIGTERM as u32 => WAIT,
            Some((_, true)) => SHORT_WAIT,
            Some((_, false)) | None => Duration::ZERO,
        };
        wait_for(&[&self.signals], Some(Instant::now() + patience));
        self.take_signal();
    }

    /// What a unit ends with, whatever its programs exited with. `None` if no shutdown has begun.
    pub fn outcome(&self) -> Option<Outcome> {
        self.since.map(lost_to_shutdown)
    }
}

pub fn lost_to_shutdown(since: Time) -> Outcome {
    Outcome {
        kind: outcome::Kind::Lost.into(),
        signal: SIGTERM as u32,
        detail: SHUT_DOWN.into(),
        end_ms: since.0,
        ..Outcome::default()
    }
}
