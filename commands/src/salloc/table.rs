//! The options of `salloc` that are not rows of [`muster_slurm::job_options`], and their variables.

use std::io::{IsTerminal, stdin};

use muster_client::console::Exit;
use muster_slurm::job_options::SubmitCommand::Salloc;
use muster_slurm::syntax::signal;

use super::{NAME, SallocSettings};
use crate::allocation::WaitOptions;
use crate::host::signals::Signal;
use crate::job::{self, MISUSE, OptionVariables, invalid};
use crate::options::{CommandSyntax, OperandOrder, Opt, OptionValue, put};
use crate::x11::X11Nodes;

const VARIABLES: OptionVariables = &[
    ("bell", &["SALLOC_BELL"]),
    ("immediate", &["SALLOC_IMMEDIATE"]),
    ("kill-command", &["SALLOC_KILL_CMD"]),
    ("no-bell", &["SALLOC_NO_BELL"]),
    ("verbose", &["SALLOC_DEBUG"]),
    ("wait-all-nodes", &["SALLOC_WAIT_ALL_NODES"]),
];

type SallocOption = Opt<SallocSettings>;

pub fn command() -> CommandSyntax<SallocSettings> {
    let own = [
        SallocOption::flag("no-shell")
            .does("Run nothing, and keep the allocation until it is cancelled", |s, _| {
                put(&mut s.no_shell, Ok(true))
            }),
        SallocOption::optional("kill-command", "SIGNAL")
            .short('K')
            .does("Signal the command if the allocation is revoked", kill_command),
        SallocOption::flag("bell")
            .does("Ring when the allocation is granted", |s, _| put(&mut s.bell, Ok(true))),
        SallocOption::flag("no-bell").does("Do not ring", |s, _| put(&mut s.bell, Ok(false))),
        SallocOption::value("wait-all-nodes", "0|1")
            .satisfied("Accepted: a job starts only on nodes that are ready"),
        SallocOption::optional("get-user-env", "MODE"),
        X11Nodes::option(),
    ];
    CommandSyntax {
        name: NAME,
        operands: "[COMMAND [ARGUMENTS...]]",
        summary: "Hold an allocation while a command, or your shell, runs on this host.\n\
                  Within it, srun starts tasks on the allocation's nodes.",
        order: OperandOrder::StopAtOperand,
        misuse_status: MISUSE,
        options: job::options_with(
            Salloc,
            own.into_iter().chain(WaitOptions::options()),
            VARIABLES,
        ),
    }
}

/// On a terminal the default is SIGHUP, because an interactive shell ignores SIGTERM.
fn kill_command(settings: &mut SallocSettings, value: OptionValue) -> Result<(), Exit> {
    let chosen = match value.given {
        None if stdin().is_terminal() => Some(Signal::SIGHUP),
        None => Some(Signal::SIGTERM),
        Some(_) => signal::parse(&value.text())
            .ok()
            .and_then(|number| number.cast_signed().try_into().ok()),
    };
    put(
        &mut settings.kill_signal,
        chosen.map(Some).ok_or_else(|| invalid(value, "expected a signal's name")),
    )
}
