//! The commands of `scontrol` that take a list of jobs: holds, requeues and suspensions.

use std::collections::BTreeSet;

use muster_client::console;
use muster_client::console::Exit;
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Hold, JobFilter, JobRefusal, JobsChanged, QueueQuery, Requeue, SetHold, Suspend,
};
use muster_slurm::limits::JOBS_PER_COMMAND;
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::syntax::{array, hostlist};

use super::words::{Keyword, find, too_few};
use super::{NAME, Session};
use crate::views;
use crate::views::target::{self, Target};

const CALL: &str = "slurm_suspend";

/// Each word is a list of ids, or `Name=` and a name.
pub fn hold(session: &mut Session, words: &[String], hold: Hold) -> Result<(), Exit> {
    let verb = if hold == Hold::None { "release" } else { "hold" };
    let command = |filter, after| Action::SetHold(SetHold { filter, hold: hold.into(), after });
    let report = |job: &str, code| {
        refused(job, finished(code)).and_bare(format_args!("{CALL} error: {}", finished(code)))
    };
    for_each(session, verb, words, job_filter, command, |refusal| match refusal {
        Failure::Unreadable(word) => report(word, Code::InvalidJobId),
        Failure::Refused(it) if it.tasks.is_empty() => report(&it.job.to_string(), it.code()),
        Failure::Refused(it) => refusal_line(it, finished(it.code())),
    })
}

/// The ids may follow `Incomplete` and, with a hold, `State=SpecialExit`.
pub fn requeue(session: &mut Session, mut words: &[String], mut hold: Hold) -> Result<(), Exit> {
    let verb = if hold == Hold::None { "requeue" } else { "requeuehold" };
    let mut only_incomplete = false;
    while let Some((word, rest)) = words.split_first() {
        match word.to_ascii_lowercase().as_str() {
            "incomplete" => only_incomplete = true,
            "state=specialexit" | "state=se" if hold != Hold::None => hold = Hold::RequeuedSpecial,
            _ => break,
        }
        words = rest;
    }
    let command = |filter, after| {
        Action::Requeue(Requeue { filter, hold: hold.into(), after, only_incomplete })
    };
    for_each(session, verb, words, id_filter, command, plainly)
}

pub fn suspend(session: &mut Session, words: &[String], resume: bool) -> Result<(), Exit> {
    let command = |filter, after| Action::Suspend(Suspend { filter, resume, after });
    for_each(session, if resume { "resume" } else { "suspend" }, words, id_filter, command, plainly)
}

enum Failure<'a> {
    Unreadable(&'a str),
    Refused(&'a JobRefusal),
}

/// One word that fails does not stop the rest.
fn for_each(
    session: &mut Session,
    verb: &str,
    words: &[String],
    select: fn(&str) -> Option<JobFilter>,
    command: impl Fn(Option<JobFilter>, u64) -> Action,
    explain: impl Fn(Failure) -> Exit,
) -> Result<(), Exit> {
    if words.is_empty() {
        return Err(too_few(verb));
    }
    let mut status = 0;
    let mut report = |failure: Failure| {
        console::complain(NAME, &explain(failure));
        status = 1;
    };
    for word in words {
        let Some(filter) = select(word) else {
            report(Failure::Unreadable(word));
            continue;
        };
        for filter in by_id(session, filter)? {
            let changed = change(session, CALL, |after| command(Some(filter.clone()), after))?;
            changed.refusals.iter().for_each(|refusal| report(Failure::Refused(refusal)));
        }
    }
    if status == 0 { Ok(()) } else { Err(Exit::silent(status)) }
}

/// The leader reports a refusal only of a job that is named by its id, so a name is first turned into the
/// ids of the live jobs that have it. No job is in two of the filters, and a name of no job gives none.
pub fn by_id(session: &mut Session, filter: JobFilter) -> Result<Vec<JobFilter>, Exit> {
    if filter.names.is_empty() {
        return Ok(vec![filter]);
    }
    let query = QueueQuery { filter: Some(filter.clone()), ..QueueQuery::default() };
    let jobs = session.load("slurm_load_jobs", Subject::Queue(query))?.jobs;
    let ids = Vec::from_iter(BTreeSet::from_iter(jobs.iter().map(|job| Target::of(job).job)));
    let narrowed = |ids: &[u64]| JobFilter { ids: ids.to_vec(), ..filter.clone() };
    Ok(ids.chunks(JOBS_PER_COMMAND).map(narrowed).collect())
}

pub fn change(
    session: &mut Session,
    call: &str,
    command: impl Fn(u64) -> Action,
) -> Result<JobsChanged, Exit> {
    let changed = session.checked_client()?.change_jobs(command)?;
    let changed = changed.map_err(|refusal| views::refused_by(call, &refusal))?;
    Ok(JobsChanged { refusals: by_array(changed.refusals), ..changed })
}

/// The tasks of an array that are refused for one reason get one line.
pub fn by_array(mut refusals: Vec<JobRefusal>) -> Vec<JobRefusal> {
    refusals.sort_by_key(|refusal| (refusal.job, refusal.code));
    refusals.dedup_by(|next, first| {
        let is_alike = (next.job, next.code) == (first.job, first.code);
        if is_alike {
            first.tasks.append(&mut next.tasks);
        }
        is_alike
    });
    refusals
}

fn plainly(failure: Failure) -> Exit {
    match failure {
        Failure::Unreadable(word) => invalid_id(word),
        Failure::Refused(refusal) => refusal_line(refusal, refusal::message(refusal.code())),
    }
}

/// The message of a hold or an update, which have words of their own for a job that has ended.
pub fn finished(code: Code) -> &'static str {
    if code == Code::AlreadyEnded { "Job has already finished" } else { refusal::message(code) }
}

pub fn invalid_id(word: &str) -> Exit {
    refused(word, refusal::message(Code::InvalidJobId))
}

fn refused(job: &str, message: &str) -> Exit {
    Exit::silent(1).and_bare(format_args!("{message} for job {job}"))
}

pub fn refusal_line(refusal: &JobRefusal, message: &str) -> Exit {
    let Target { job, tasks, .. } = Target::refused(refusal);
    match tasks {
        Some(tasks) => {
            Exit::silent(1).and_bare(format!("{job}_{}: {message}", array::format(&tasks)))
        }
        None => refused(&job.to_string(), message),
    }
}

pub fn job_filter(word: &str) -> Option<JobFilter> {
    const KEYS: &[Keyword<()>] = &[("name", 4, ()), ("jobname", 7, ())];
    match word.split_once('=').filter(|(key, _)| find(KEYS, key).is_some()) {
        Some((_, name)) => Some(JobFilter { names: vec![name.into()], ..JobFilter::default() }),
        None => id_filter(word),
    }
}

/// `12,14_[1-3],2[0-5]`, perhaps after `JobId=`.
pub fn id_filter(word: &str) -> Option<JobFilter> {
    let list = match word.split_once('=') {
        Some((key, list)) => find(&[("jobid", 3, list)], key)?.1,
        None => word,
    };
    let (tasks, jobs): (Vec<_>, Vec<_>) = target::split(list).partition(|id| id.contains('_'));
    let jobs = hostlist::expand(&jobs.join(",")).ok()?;
    let ids = jobs.iter().map(String::as_str).chain(tasks);
    let targets =
        ids.map(|id| Target::parse(id).filter(|it| it.step.is_none() && !it.is_component()));
    let targets: Vec<_> = targets.collect::<Option<_>>()?;
    (!targets.is_empty()).then(|| target::filter(&targets))
}
