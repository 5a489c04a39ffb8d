//! The options of `scancel`, and the ids that follow them.

use std::ffi::OsString;

use muster_client::console::Exit;
use muster_proto::v1::JobState;
use muster_slurm::syntax::{hostlist, signal};
use muster_slurm::tasks::TaskSet;

use super::{NAME, Settings};
use crate::options::{Command, Opt, Order, Value, put};
use crate::users;
use crate::views::step::StepKey;
use crate::views::target::{self, Target, is_separator};

type Row = Opt<Settings>;

pub fn command() -> Command<Settings> {
    let clusters = |s: &mut Settings, v: Value| put(&mut s.clusters, Ok(v.list()));
    let options = vec![
        Row::value("account", "NAME")
            .short('A')
            .env(&["SCANCEL_ACCOUNT"])
            .does("Only jobs of this account", |s, v| {
                put(&mut s.filter.accounts, Ok(vec![v.text().to_lowercase()]))
            }),
        Row::value("name", "NAME")
            .short('n')
            .env(&["SCANCEL_NAME"])
            .does("Only jobs of this name", name),
        Row::value("jobname", "NAME").short('n').does("", name),
        Row::value("partition", "NAME")
            .short('p')
            .env(&["SCANCEL_PARTITION"])
            .does("Only jobs in this partition", |s, v| put(&mut s.filter.partitions, only(v))),
        Row::value("qos", "NAME")
            .short('q')
            .env(&["SCANCEL_QOS"])
            .does("Only jobs of this quality of service", |s, v| {
                put(&mut s.filter.qos, Ok(vec![v.text().to_lowercase()]))
            }),
        Row::value("state", "STATE")
            .short('t')
            .env(&["SCANCEL_STATE"])
            .does("Only PENDING, RUNNING or SUSPENDED jobs", state),
        Row::value("user", "USER")
            .short('u')
            .env(&["SCANCEL_USER"])
            .does("Only this user's jobs", user),
        Row::flag("me").does("Only your own jobs", |s, _| {
            put(&mut s.filter.uids, Ok(vec![users::current_uid()]))
        }),
        Row::value("nodelist", "HOSTS")
            .short('w')
            .does("Only jobs on these nodes; a value with a slash is a file of them", nodes),
        Row::value("wckey", "KEY")
            .env(&["SCANCEL_WCKEY"])
            .does("Only jobs with this workload key", |s, v| put(&mut s.filter.wckeys, only(v))),
        Row::value("reservation", "NAME")
            .short('R')
            .does("Only jobs in this reservation", |s, v| put(&mut s.filter.reservations, only(v))),
        Row::value("clusters", "NAME")
            .short('M')
            .env(&["SLURM_CLUSTERS"])
            .does("This cluster's name, or all", clusters),
        Row::value("cluster", "NAME").short('M').does("", clusters),
        Row::value("signal", "SIGNAL")
            .short('s')
            .does("Send this signal to the jobs' steps, in place of ending them", send),
        Row::flag("batch")
            .short('b')
            .env(&["SCANCEL_BATCH"])
            .does("Signal the script alone", |s, _| put(&mut s.batch, Ok(true))),
        Row::flag("full")
            .short('f')
            .env(&["SCANCEL_FULL"])
            .does("Signal the script and all that it started", |s, _| put(&mut s.full, Ok(true))),
        Row::flag("interactive")
            .short('i')
            .env(&["SCANCEL_INTERACTIVE"])
            .does("Ask about each job", |s, _| put(&mut s.interactive, Ok(true))),
        Row::flag("quiet")
            .short('Q')
            .does("Say nothing of jobs that have ended", |s, _| put(&mut s.quiet, Ok(true))),
        Row::flag("verbose")
            .short('v')
            .env(&["SCANCEL_VERBOSE"])
            .does("Report on each job", |s, _| put(&mut s.verbose, Ok(true))),
        Row::flag("ctld")
            .env(&["SCANCEL_CTLD"])
            .satisfied("Accepted: every request goes through the controllers"),
        Row::flag("hurry")
            .short('H')
            .env(&["SCANCEL_HURRY"])
            .satisfied("Accepted: there is no staging to skip"),
        Row::help(),
        Row::usage(),
        Row::version(),
        Row::value("sibling", "CLUSTER"),
    ];
    Command {
        name: NAME,
        operands: "[JOB...]",
        summary: "End or signal the jobs that match every filter and, if ids are given, have one of them.",
        order: Order::Permute,
        misuse_status: 1,
        options,
    }
}

/// An empty value stays an entry, which matches less than no entry would.
fn only(value: Value) -> Result<Vec<String>, Exit> {
    Ok(vec![value.text().into()])
}

fn name(settings: &mut Settings, value: Value) -> Result<(), Exit> {
    put(&mut settings.filter.names, only(value))
}

fn state(settings: &mut Settings, value: Value) -> Result<(), Exit> {
    let states: &[_] = match value.text().to_ascii_uppercase().as_str() {
        "PD" | "PENDING" => &[JobState::Pending, JobState::SpecialExit],
        "R" | "RUNNING" => &[JobState::Running],
        "CG" | "COMPLETING" => &[JobState::Completing],
        "S" | "SUSPENDED" => &[JobState::Suspended],
        _ => {
            let exit = Exit::silent(1)
                .and_bare(format_args!("Invalid job state specified: {}", value.text()));
            return Err(exit.and_bare("Valid job states are PENDING, RUNNING, and SUSPENDED"));
        }
    };
    put(&mut settings.filter.states, Ok(states.iter().map(|&state| state.into()).collect()))
}

fn user(settings: &mut Settings, value: Value) -> Result<(), Exit> {
    let name = value.text();
    let uid =
        users::uid(&name).ok_or_else(|| Exit::error(format_args!("Invalid user name: {name}")))?;
    put(&mut settings.filter.uids, Ok(vec![uid]))
}

/// An empty list is refused, since as a filter it would match every job.
fn nodes(settings: &mut Settings, value: Value) -> Result<(), Exit> {
    let list = crate::job::hosts(value)?;
    match hostlist::expand(&list) {
        Ok(hosts) if hosts.is_empty() => Err(Exit::error("--nodelist names no node")),
        Ok(_) => put(&mut settings.filter.nodes, Ok(list)),
        Err(error) => Err(Exit::error(format_args!("Invalid --nodelist: {error}"))),
    }
}

fn send(settings: &mut Settings, value: Value) -> Result<(), Exit> {
    let text = value.text();
    let unknown = |expected| {
        Exit::silent(1).and_bare(format_args!("Unknown job signal: {text}")).and_advice(expected)
    };
    put(&mut settings.signal, signal::parse(&text).map(Some).map_err(unknown))
}

/// Each once, in rising order. An empty word is refused, lest a variable that was unset widen a filter.
pub fn targets(operands: &[OsString]) -> Result<Vec<Target>, Exit> {
    let mut targets = Vec::new();
    for operand in operands {
        let text = operand.to_string_lossy();
        for word in target::split(text.trim_matches(is_separator)) {
            let target = Target::parse(word)
                .filter(|it| it.job > 0 && !it.is_component() && it.step != Some(StepKey::Other));
            targets.push(target.ok_or_else(|| bad_id(word))?);
        }
    }
    targets.sort_by_key(|it| (it.job, it.tasks.as_ref().map(TaskSet::first), it.step));
    targets.dedup();
    Ok(targets)
}

fn bad_id(word: &str) -> Exit {
    let exit = Exit::error(format_args!("Invalid job id {word}"));
    match Target::parse(word) {
        Some(id) if id.is_component() => exit.and_error("heterogeneous jobs are not supported yet"),
        _ => exit,
    }
}
