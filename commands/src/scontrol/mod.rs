//! `scontrol`: shows the cluster in full, and changes it.

mod assoc_mgr;
mod cluster;
mod config;
mod job;
mod job_actions;
mod job_control;
mod license;
mod power;
mod processes;
mod record;
mod reservation;
mod show;
mod step;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_keys;
mod topology;
pub(crate) mod update;
pub(crate) mod update_job;
mod update_reservation;
mod verbs;
mod words;

use std::ffi::OsString;
use std::io::{self, BufRead, Read};
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{BlockingClient, console};
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, reply};
use muster_slurm::limits::HOSTLIST_BYTES;

use crate::options::{CommandSyntax, OperandOrder, Opt, OptionValue, set};
use crate::table::TableWriter;
use crate::{json, output, queries};

const NAME: &str = "scontrol";
/// The longest line that is accepted on standard input, in bytes.
const LONGEST_LINE: usize = 2 * HOSTLIST_BYTES;

#[derive(Default)]
pub(crate) struct ScontrolSettings {
    /// Whether hidden partitions are shown.
    all: bool,
    details: bool,
    future: bool,
    json: bool,
    one_line: bool,
    quiet: bool,
    clusters: Vec<String>,
}

/// The settings and the connection of one run of `scontrol`, which may handle many commands.
#[derive(Default)]
struct ScontrolShell {
    switches: ScontrolSettings,
    /// The client is made when it is first needed, since host lists need no cluster.
    client: Option<BlockingClient>,
    ended: bool,
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut shell = ScontrolShell::default();
    shell.switches.all = queries::sees_hidden();
    let operands = command().parse(&mut shell.switches, args)?;
    let words: Vec<String> = operands.iter().map(|word| word.to_string_lossy().into()).collect();
    if words.is_empty() { run_interactively(&mut shell) } else { verbs::run(&mut shell, &words) }
}

/// Takes commands from standard input, and fails at the end if any of them failed.
fn run_interactively(shell: &mut ScontrolShell) -> Result<(), Exit> {
    let mut status = 0;
    while !shell.ended {
        console::print("scontrol: ")?;
        let mut line = Vec::new();
        let read = io::stdin().lock().take(LONGEST_LINE as u64).read_until(b'\n', &mut line);
        match read.map_err(|error| Exit::error(format_args!("cannot read a command: {error}")))? {
            0 => return console::print("\n").and(Err(Exit::silent(status))),
            LONGEST_LINE => {
                return Err(Exit::error(format!("a line must be under {LONGEST_LINE} bytes")));
            }
            _ => {}
        }
        if let Err(exit) = verbs::run(shell, &words::split(&String::from_utf8_lossy(&line))) {
            console::complain(NAME, &exit);
            status = status.max(exit.status);
        }
    }
    Err(Exit::silent(status))
}

pub(crate) fn command() -> CommandSyntax<ScontrolSettings> {
    type O = Opt<ScontrolSettings>;
    let clusters = |s: &mut ScontrolSettings, v: OptionValue| set(&mut s.clusters, v.list());
    let options = vec![
        O::flag("all")
            .short('a')
            .env(&["SCONTROL_ALL"])
            .does("Show hidden partitions and their jobs", |s, _| set(&mut s.all, true)),
        O::value("clusters", "NAME")
            .short('M')
            .env(&["SLURM_CLUSTERS"])
            .does("This cluster's name", clusters),
        O::value("cluster", "NAME").short('M').does("", clusters),
        O::flag("details").short('d').does("Show more", |s, _| set(&mut s.details, true)),
        O::flag("federation").satisfied("Show this cluster, which is in no federation"),
        O::flag("future")
            .short('F')
            .env(&["SCONTROL_FUTURE"])
            .does("Show nodes in the state FUTURE", |s, _| set(&mut s.future, true)),
        O::flag("hide").does("Do not show hidden partitions", |s, _| set(&mut s.all, false)),
        json::option(|s: &mut ScontrolSettings, v| json::choose(&mut s.json, v)),
        json::yaml(),
        O::flag("local").satisfied("Show this cluster alone"),
        O::flag("oneliner")
            .short('o')
            .does("A line for each record", |s, _| set(&mut s.one_line, true)),
        O::flag("quiet")
            .short('Q')
            .does("Leave out what is not found", |s, _| set(&mut s.quiet, true)),
        O::flag("sibling").satisfied("Show siblings in a federation, of which there are none"),
        O::value("uid", "USER").short('u'),
        O::flag("verbose").short('v').ignored(),
        O::help().short('h'),
        O::usage(),
        O::version(),
    ];
    CommandSyntax {
        name: NAME,
        operands: "[COMMAND]",
        summary: verbs::SUMMARY,
        order: OperandOrder::Permute,
        misuse_status: 1,
        options,
    }
}

impl ScontrolShell {
    fn client(&mut self) -> Result<&mut BlockingClient, Exit> {
        let client = self.client.take().map_or_else(BlockingClient::connect, Ok)?;
        Ok(self.client.insert(client))
    }

    fn load(&mut self, call: &str, subject: Subject) -> Result<Answer, Exit> {
        let answer = queries::load(self.client()?, call, subject)?;
        queries::check_clusters(&self.switches.clusters, &answer.cluster_name)?;
        Ok(answer)
    }

    /// Gives the client after checking `--clusters`, so that a change meant for another cluster is
    /// not made to this one.
    fn checked_client(&mut self) -> Result<&mut BlockingClient, Exit> {
        if !self.switches.clusters.is_empty() {
            self.load("slurm_load_jobs", queries::name_query())?;
        }
        self.client()
    }

    fn execute(&mut self, action: Action) -> Result<reply::Result, Exit> {
        Ok(self.checked_client()?.execute(action)?)
    }

    fn print<T>(
        &self,
        now_ms: i64,
        render: impl FnOnce(&mut TableWriter) -> io::Result<T>,
    ) -> Result<T, Exit> {
        output::print(&output::style(NAME), now_ms, render)
    }
}
