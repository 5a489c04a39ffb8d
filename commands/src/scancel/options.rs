//! The options of `scancel`, and the ids that follow them.

use std::ffi::OsString;

use muster_client::console::Exit;
use muster_proto::v1::JobState;
use muster_slurm::syntax::{hostlist, signal};
use muster_slurm::tasks::TaskSet;

use super::{NAME, ScancelSettings};
use crate::host::users;
use crate::options::{CommandSyntax, OperandOrder, Opt, OptionValue, put};
use crate::rehearsal;
use crate::views::step::SlurmStepId;
use crate::views::target;
use crate::views::target::{JobSelector, is_separator};

type O = Opt<ScancelSettings>;

pub fn command() -> CommandSyntax<ScancelSettings> {
    let clusters = |s: &mut ScancelSettings, v: OptionValue| put(&mut s.clusters, Ok(v.list()));
    let options = vec![
        O::value("account", "NAME")
            .short('A')
            .env(&["SCANCEL_ACCOUNT"])
            .does("Only jobs of this account", |s, v| {
                put(&mut s.filter.accounts, Ok(vec![v.text().to_lowercase()]))
            }),
        O::value("name", "NAME")
            .short('n')
            .env(&["SCANCEL_NAME"])
            .does("Only jobs of this name", name),
        O::value("jobname", "NAME").short('n').does("", name),
        O::value("partition", "NAME")
            .short('p')
            .env(&["SCANCEL_PARTITION"])
            .does("Only jobs in this partition", |s, v| put(&mut s.filter.partitions, only(v))),
        O::value("qos", "NAME")
            .short('q')
            .env(&["SCANCEL_QOS"])
            .does("Only jobs of this quality of service", |s, v| {
                put(&mut s.filter.qos, Ok(vec![v.text().to_lowercase()]))
            }),
        O::value("state", "STATE")
            .short('t')
            .env(&["SCANCEL_STATE"])
            .does("Only PENDING, RUNNING or SUSPENDED jobs", state),
        O::value("user", "USER")
            .short('u')
            .env(&["SCANCEL_USER"])
            .does("Only this user's jobs", user),
        O::flag("me").does("Only your own jobs", |s, _| {
            put(&mut s.filter.uids, Ok(vec![users::current_uid()]))
        }),
        O::value("nodelist", "HOSTS")
            .short('w')
            .does("Only jobs on these nodes; a value with a slash is a file of them", nodes),
        O::value("wckey", "KEY")
            .env(&["SCANCEL_WCKEY"])
            .does("Only jobs with this workload key", |s, v| put(&mut s.filter.wckeys, only(v))),
        O::value("reservation", "NAME")
            .short('R')
            .does("Only jobs in this reservation", |s, v| put(&mut s.filter.reservations, only(v))),
        O::value("clusters", "NAME")
            .short('M')
            .env(&["SLURM_CLUSTERS"])
            .does("This cluster's name, or all", clusters),
        O::value("cluster", "NAME").short('M').does("", clusters),
        O::value("signal", "SIGNAL")
            .short('s')
            .does("Send this signal to the jobs' steps, in place of ending them", send),
        O::flag("batch")
            .short('b')
            .env(&["SCANCEL_BATCH"])
            .does("Signal the script alone", |s, _| put(&mut s.batch, Ok(true))),
        O::flag("cron")
            .short('c')
            .env(&["SCANCEL_CRON"])
            .does("Jobs of crontabs too, where the site guards those", |s, _| {
                put(&mut s.cron, Ok(true))
            }),
        O::flag("dry-run").does(rehearsal::HELP, |s, _| put(&mut s.dry_run, Ok(true))),
        O::flag("full")
            .short('f')
            .env(&["SCANCEL_FULL"])
            .does("Signal the script and all that it started", |s, _| put(&mut s.full, Ok(true))),
        O::flag("interactive")
            .short('i')
            .env(&["SCANCEL_INTERACTIVE"])
            .does("Ask about each job", |s, _| put(&mut s.interactive, Ok(true))),
        O::flag("quiet")
            .short('Q')
            .does("Say nothing of jobs that have ended", |s, _| put(&mut s.quiet, Ok(true))),
        O::flag("verbose")
            .short('v')
            .env(&["SCANCEL_VERBOSE"])
            .does("Report on each job", |s, _| put(&mut s.verbose, Ok(true))),
        O::flag("ctld")
            .env(&["SCANCEL_CTLD"])
            .satisfied("Accepted: every request goes through the controllers"),
        O::flag("hurry")
            .short('H')
            .env(&["SCANCEL_HURRY"])
            .satisfied("Accepted: there is no staging to skip"),
        O::help(),
        O::usage(),
        O::version(),
        O::value("sibling", "CLUSTER"),
    ];
    CommandSyntax {
        name: NAME,
        operands: "[JOB...]",
        summary: "End or signal the jobs that match every filter and, if ids are given, have one of them.",
        order: OperandOrder::Permute,
        misuse_status: 1,
        options,
    }
}

/// Makes a list of one entry. An empty value stays an entry, since an empty list would match every
/// job.
fn only(value: OptionValue) -> Result<Vec<String>, Exit> {
    Ok(vec![value.text().into()])
}

fn name(settings: &mut ScancelSettings, value: OptionValue) -> Result<(), Exit> {
    put(&mut settings.filter.names, only(value))
}

fn state(settings: &mut ScancelSettings, value: OptionValue) -> Result<(), Exit> {
    let states: &[_] = match value.text().to_ascii_uppercase().as_str() {
        "PD" | "PENDING" => &[JobState::Pending, JobState::SpecialExit],
        "R" | "RUNNING" => &[JobState::Running, JobState::Configuring],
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

fn user(settings: &mut ScancelSettings, value: OptionValue) -> Result<(), Exit> {
    let name = value.text();
    let uid =
        users::uid(&name).ok_or_else(|| Exit::error(format_args!("Invalid user name: {name}")))?;
    put(&mut settings.filter.uids, Ok(vec![uid]))
}

/// An empty list is refused, since as a filter it would match every job.
fn nodes(settings: &mut ScancelSettings, value: OptionValue) -> Result<(), Exit> {
    let list = crate::job::hosts(value)?;
    match hostlist::expand(&list) {
        Ok(hosts) if hosts.is_empty() => Err(Exit::error("--nodelist names no node")),
        Ok(_) => put(&mut settings.filter.nodes, Ok(list)),
        Err(error) => Err(Exit::error(format_args!("Invalid --nodelist: {error}"))),
    }
}

fn send(settings: &mut ScancelSettings, value: OptionValue) -> Result<(), Exit> {
    let text = value.text();
    let unknown = |expected| {
        Exit::silent(1).and_bare(format_args!("Unknown job signal: {text}")).and_advice(expected)
    };
    put(&mut settings.signal, signal::parse(&text).map(Some).map_err(unknown))
}

/// Parses the ids, and sorts them without repeats. An empty word is refused, so that an unset shell
/// variable cannot widen a filter.
pub fn targets(operands: &[OsString]) -> Result<Vec<JobSelector>, Exit> {
    let mut targets = Vec::new();
    for operand in operands {
        let text = operand.to_string_lossy();
        for word in target::split(text.trim_matches(is_separator)) {
            let target = JobSelector::parse(word)
                .filter(|target| target.job > 0 && target.step != Some(SlurmStepId::Other));
            targets.push(target.ok_or_else(|| Exit::error(format_args!("Invalid job id {word}")))?);
        }
    }
    targets.sort_by_key(|target| {
        (target.job, target.component, target.tasks.as_ref().map(TaskSet::first), target.step)
    });
    targets.dedup();
    Ok(targets)
}
