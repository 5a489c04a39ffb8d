//! Detects that the machine is shutting down in an orderly way.
//!
//! The supervisor gets either an order from `muster agent --stop-jobs` or SIGTERM. A service
//! manager may signal the job's processes first. So when SIGTERM could explain a script's end, the
//! supervisor waits briefly for its own SIGTERM.

use std::time::{Duration, Instant};

use muster_proto::v1::{Outcome, outcome};
use muster_slurm::units::Time;
use nix::sys::signal::Signal::SIGTERM;
use nix::sys::signalfd::{SfdFlags, SignalFd};

use crate::machine;
use crate::spool::UnitFolder;
use crate::supervisor::fault::{OrFault, StartFault};
use crate::supervisor::process::start::TaskProcess;
use crate::supervisor::sys::{PollSet, wait_for};

pub const SHUT_DOWN: &str = "the node was shut down";
/// The wait when the script died of SIGTERM, or when no agent runs. A shutdown stops the agent
/// before the jobs, and without an agent the wait delays no report.
const WAIT: Duration = Duration::from_secs(1);
/// The wait when the script merely had a handler for SIGTERM, which is common and no sign of a
/// shutdown.
const SHORT_WAIT: Duration = Duration::from_millis(200);
/// What a shell exits with when SIGTERM has killed its last command.
const TERMINATED: u32 = 128 + SIGTERM as u32;

pub struct ShutdownDetector<'a> {
    folder: &'a UnitFolder,
    signals: SignalFd,
    since: Option<Time>,
}

impl<'a> ShutdownDetector<'a> {
    pub fn new(folder: &'a UnitFolder) -> Result<Self, StartFault> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let signals = SignalFd::with_flags(&SIGTERM.into(), flags)
            .or_fault(StartFault::node, "cannot watch for SIGTERM")?;
        Ok(Self { folder, signals, since: None })
    }

    pub fn register<'w>(&'w self, wait: &mut PollSet<'w>) {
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

    /// Call this when programs have ended without an order. It waits briefly for SIGTERM if a
    /// shutdown may be the cause.
    pub fn await_signal(&mut self, script: Option<&TaskProcess>) {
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

    /// Returns the outcome that replaces the programs' own, or `None` if no shutdown has begun.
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
