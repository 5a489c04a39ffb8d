//! `scontrol`: shows the cluster in full, and changes it.

mod cluster;
mod control;
mod held;
mod job;
mod record;
mod reserve;
mod show;
mod step;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_keys;
mod update;
mod update_job;
mod verbs;
mod words;

use std::ffi::OsString;
use std::io::{self, BufRead, Read};
use std::process::ExitCode;

use muster_client::console::Exit;
use muster_client::{Client, console};
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, reply};
use muster_slurm::limits::HOSTLIST_BYTES;

use crate::options::{Command, Opt, Order, Value};
use crate::table::Page;
use crate::views::{self, set};

const NAME: &str = "scontrol";
/// The bytes of a line on standard input.
const LONGEST_LINE: usize = 2 * HOSTLIST_BYTES;

#[derive(Default)]
pub(crate) struct Switches {
    /// Whether hidden partitions are shown.
    all: bool,
    details: bool,
    future: bool,
    json: bool,
    one_line: bool,
    quiet: bool,
    clusters: Vec<String>,
}

/// What lasts from one command to the next.
#[derive(Default)]
struct Session {
    switches: Switches,
    /// Made when first needed, since host lists need no cluster.
    client: Option<Client>,
    ended: bool,
}

pub fn main(args: Vec<OsString>) -> ExitCode {
    console::finish(NAME, run(&args))
}

fn run(args: &[OsString]) -> Result<(), Exit> {
    let mut session = Session::default();
    session.switches.all = views::sees_hidden();
    let operands = command().parse(&mut session.switches, args)?;
    let words: Vec<String> = operands.iter().map(|word| word.to_string_lossy().into()).collect();
    if words.is_empty() { converse(&mut session) } else { verbs::run(&mut session, &words) }
}

/// Takes commands from standard input, and fails at the end if any did.
fn converse(session: &mut Session) -> Result<(), Exit> {
    let mut status = 0;
    while !session.ended {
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
        if let Err(exit) = verbs::run(session, &words::split(&String::from_utf8_lossy(&line))) {
            console::complain(NAME, &exit);
            status = status.max(exit.status);
        }
    }
    Err(Exit::silent(status))
}

pub(crate) fn command() -> Command<Switches> {
    type O = Opt<Switches>;
    let clusters = |s: &mut Switches, v: Value| set(&mut s.clusters, v.list());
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
        O::flag("json").does("Show as JSON", |s, _| set(&mut s.json, true)),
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
    Command {
        name: NAME,
        operands: "[COMMAND]",
        summary: verbs::SUMMARY,
        order: Order::Permute,
        misuse_status: 1,
        options,
    }
}

impl Session {
    fn client(&mut self) -> Result<&mut Client, Exit> {
        let client = self.client.take().map_or_else(Client::connect, Ok)?;
        Ok(self.client.insert(client))
    }

    fn load(&mut self, call: &str, subject: Subject) -> Result<Answer, Exit> {
        let answer = views::load(self.client()?, call, subject)?;
        views::check_clusters(&self.switches.clusters, &answer.cluster_name)?;
        Ok(answer)
    }

    /// For a change: what was meant for another cluster must not be done to this one.
    fn checked_client(&mut self) -> Result<&mut Client, Exit> {
        if !self.switches.clusters.is_empty() {
            self.load("slurm_load_jobs", views::name_query())?;
        }
        self.client()
    }

    fn execute(&mut self, action: Action) -> Result<reply::Result, Exit> {
        Ok(self.checked_client()?.execute(action)?)
    }

    fn print<T>(
        &self,
        now_ms: i64,
        render: impl FnOnce(&mut Page) -> io::Result<T>,
    ) -> Result<T, Exit> {
        views::print(&views::style(NAME), now_ms, render)
    }
}
