//! The options that only `salloc` has, and its variables.

use std::io::{IsTerminal, stdin};

use muster_client::console::Exit;
use muster_slurm::syntax::signal;

use super::{NAME, Settings};
use crate::allocation::Manner;
use crate::job::{self, MISUSE, Variables, invalid};
use crate::options::{Command, Opt, Order, Value, put};
use crate::signals::Signal;

const VARIABLES: Variables = &[
    ("account", &["SALLOC_ACCOUNT"]),
    ("acctg-freq", &["SALLOC_ACCTG_FREQ"]),
    ("bb", &["SALLOC_BURST_BUFFER"]),
    ("bell", &["SALLOC_BELL"]),
    ("clusters", &["SALLOC_CLUSTERS", "SLURM_CLUSTERS"]),
    ("constraint", &["SALLOC_CONSTRAINT"]),
    ("container", &["SALLOC_CONTAINER"]),
    ("core-spec", &["SALLOC_CORE_SPEC"]),
    ("cpus-per-gpu", &["SALLOC_CPUS_PER_GPU"]),
    ("exclusive", &["SALLOC_EXCLUSIVE"]),
    ("gpus", &["SALLOC_GPUS"]),
    ("gpus-per-node", &["SALLOC_GPUS_PER_NODE"]),
    ("gpus-per-task", &["SALLOC_GPUS_PER_TASK"]),
    ("gres", &["SALLOC_GRES"]),
    ("hint", &["SALLOC_HINT", "SLURM_HINT"]),
    ("immediate", &["SALLOC_IMMEDIATE"]),
    ("kill-command", &["SALLOC_KILL_CMD"]),
    ("mem", &["SALLOC_MEM_PER_NODE"]),
    ("mem-per-cpu", &["SALLOC_MEM_PER_CPU"]),
    ("mem-per-gpu", &["SALLOC_MEM_PER_GPU"]),
    ("no-bell", &["SALLOC_NO_BELL"]),
    ("no-kill", &["SALLOC_NO_KILL"]),
    ("overcommit", &["SALLOC_OVERCOMMIT"]),
    ("partition", &["SALLOC_PARTITION"]),
    ("qos", &["SALLOC_QOS"]),
    ("reservation", &["SALLOC_RESERVATION"]),
    ("signal", &["SALLOC_SIGNAL"]),
    ("time", &["SALLOC_TIMELIMIT"]),
    ("verbose", &["SALLOC_DEBUG"]),
    ("wait-all-nodes", &["SALLOC_WAIT_ALL_NODES"]),
    ("wckey", &["SALLOC_WCKEY"]),
];

type Row = Opt<Settings>;

pub fn command() -> Command<Settings> {
    let own = [
        Row::flag("no-shell")
            .does("Run nothing, and keep the allocation until it is cancelled", |s, _| {
                put(&mut s.no_shell, Ok(true))
            }),
        Row::optional("kill-command", "SIGNAL")
            .short('K')
            .does("Signal the command if the allocation is revoked", kill_command),
        Row::flag("bell")
            .does("Ring when the allocation is granted", |s, _| put(&mut s.bell, Ok(true))),
        Row::flag("no-bell").does("Do not ring", |s, _| put(&mut s.bell, Ok(false))),
        Row::value("wait-all-nodes", "0|1")
            .satisfied("Accepted: a job starts only on nodes that are ready"),
        Row::optional("get-user-env", "MODE"),
        Row::optional("x11", "NODES"),
    ];
    Command {
        name: NAME,
        operands: "[COMMAND [ARGUMENTS...]]",
        summary: "Hold an allocation while a command, or your shell, runs on this host.\n\
                  Within it, srun starts tasks on the allocation's nodes.",
        order: Order::StopAtOperand,
        misuse_status: MISUSE,
        options: job::options_with(own.into_iter().chain(Manner::options()), VARIABLES),
    }
}

/// An interactive shell ignores SIGTERM.
fn kill_command(settings: &mut Settings, value: Value) -> Result<(), Exit> {
    let chosen = match value.given {
        None if stdin().is_terminal() => Some(Signal::SIGHUP),
        None => Some(Signal::SIGTERM),
        Some(_) => {
            signal::parse(&value.text()).ok().and_then(|it| it.cast_signed().try_into().ok())
        }
    };
    put(
        &mut settings.kill_signal,
        chosen.map(Some).ok_or_else(|| invalid(value, "expected a signal's name")),
    )
}
