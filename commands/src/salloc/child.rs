//! Runs the command of `salloc`, and manages the terminal that the two share.
//!
//! The command starts in `salloc`'s process group, so the keys of job control reach both. A shell
//! makes a group of its own and takes the terminal. If the shell is killed or suspends itself,
//! `salloc` takes the terminal back.

use std::io::{ErrorKind, stdin};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use muster_client::console::Exit;
use nix::sys::signal::{SigSet, SigmaskHow, kill, killpg, raise};
use nix::sys::termios::{SetArg, Termios, tcsetattr};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{Pid, getpgid, getpgrp, tcgetpgrp, tcsetpgrp};

use crate::host::signals::Signal;
use crate::host::terminal;
use crate::views::job::JobExitCode;

pub struct SallocChild {
    /// The process is not reaped until the end, so its pid cannot be reused.
    process: std::process::Child,
    /// The terminal's modes, if `salloc` was in the foreground at the start.
    modes: Option<Termios>,
}

fn in_foreground() -> bool {
    tcgetpgrp(stdin()) == Ok(getpgrp())
}

/// Makes `group` the foreground group. SIGTTOU is blocked meanwhile, since the call may come from
/// the background.
fn give_terminal(group: Pid) {
    if let Ok(mask) = SigSet::from(Signal::SIGTTOU).thread_swap_mask(SigmaskHow::SIG_BLOCK) {
        tcsetpgrp(stdin(), group).ok();
        mask.thread_set_mask().ok();
    }
}

impl SallocChild {
    pub fn spawn(mut command: Command) -> Result<Self, Exit> {
        let modes = terminal::current_modes().ok().filter(|_| in_foreground());
        let spawned = command.spawn();
        let program = command.get_program().display();
        spawned.map(|process| Self { process, modes }).map_err(|error| match error.kind() {
            ErrorKind::NotFound => {
                Exit::error(format_args!("Unable to find command \"{program}\""))
            }
            _ => Exit::error(format_args!("Unable to exec command \"{program}\": {error}")),
        })
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.process.id().cast_signed())
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).ok();
    }

    /// Forwards a signal, unless the terminal has already sent it to the command.
    pub fn pass_on(&self, signal: Signal) {
        if !(matches!(signal, Signal::SIGINT | Signal::SIGQUIT) && in_foreground()) {
            self.signal(signal);
        }
    }

    /// Gives the command's exit code if it has ended. Call this after SIGCHLD.
    pub fn check(&mut self) -> Option<JobExitCode> {
        let own_group = getpgid(Some(self.pid())) == Ok(self.pid());
        let stopped = waitid(Id::Pid(self.pid()), WaitPidFlag::WSTOPPED | WaitPidFlag::WNOHANG);
        if own_group && self.modes.is_some() && matches!(stopped, Ok(WaitStatus::Stopped(..))) {
            self.suspend_too();
        }
        let status = self.process.try_wait().transpose()?.ok();
        let (code, signal) = status.map_or((Some(1), None), |it| (it.code(), it.signal()));
        if own_group
            && signal.is_some()
            && let Some(modes) = &self.modes
        {
            give_terminal(getpgrp());
            tcsetattr(stdin(), SetArg::TCSANOW, modes).ok();
        }
        let [status, signal] = [code, signal].map(|it| it.unwrap_or(0).unsigned_abs());
        Some(JobExitCode { status, signal })
    }

    /// Stops `salloc` along with its command, since the parent shell gets its prompt back only when
    /// `salloc` stops.
    fn suspend_too(&self) {
        give_terminal(getpgrp());
        raise(Signal::SIGTSTP).ok();
        if in_foreground() {
            give_terminal(self.pid());
        }
        killpg(self.pid(), Signal::SIGCONT).ok();
    }
}
