//! The commands of `scontrol` that take a list of jobs: holds, requeues and suspensions.

use std::collections::BTreeSet;

use muster_client::console;
use muster_client::console::Exit;
use muster_client::visible::visible;
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Hold, JobFilter, JobMessage, JobRefusal, JobsChanged, QueueQuery, Requeue, SetHold, Suspend,
};
use muster_slurm::error_numbers;
use muster_slurm::limits::JOBS_PER_COMMAND;
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::syntax::{array, hostlist};
use muster_slurm::tasks::TaskSet;

use super::words::{Keyword, find, too_few};
use super::{NAME, ScontrolShell};
use crate::queries;
use crate::views::target;
use crate::views::target::JobSelector;

const CALL: &str = "slurm_suspend";

/// Holds or releases jobs. Each word is a list of ids, or `Name=` and a name.
pub fn hold(shell: &mut ScontrolShell, words: &[String], hold: Hold) -> Result<(), Exit> {
    let verb = if hold == Hold::None { "release" } else { "hold" };
    let command = |filter, after| Action::SetHold(SetHold { filter, hold: hold.into(), after });
    let report = |job: &str, code| {
        refused(job, finished(code)).and_bare(format_args!("{CALL} error: {}", finished(code)))
    };
    for_each(shell, verb, words, job_filter, command, |refusal| match refusal {
        JobListFailure::Unreadable(word) => report(word, Code::InvalidJobId),
        JobListFailure::Refused(refusal) if refusal.tasks.is_empty() => {
            let line = refusal_line(refusal, finished(refusal.code()));
            // Slurm prints no second line for `slurm.ERROR`.
            match error_numbers::message(refusal.slurm_error) {
                _ if refusal.slurm_error == error_numbers::UNSPECIFIED => line,
                cause => {
                    let cause = cause.unwrap_or(finished(refusal.code()).into());
                    line.and_bare(format_args!("{CALL} error: {cause}"))
                }
            }
        }
        JobListFailure::Refused(refusal) => refusal_line(refusal, finished(refusal.code())),
    })
}

/// Requeues jobs. The ids may follow `Incomplete` and, with a hold, `State=SpecialExit`.
pub fn requeue(
    shell: &mut ScontrolShell,
    mut words: &[String],
    mut hold: Hold,
) -> Result<(), Exit> {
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
        Action::Requeue(Requeue { filter, hold: hold.into(), after, only_incomplete, before: 0 })
    };
    for_each(shell, verb, words, id_filter, command, plainly)
}

pub fn suspend(shell: &mut ScontrolShell, words: &[String], resume: bool) -> Result<(), Exit> {
    let command = |filter, after| Action::Suspend(Suspend { filter, resume, after });
    for_each(shell, if resume { "resume" } else { "suspend" }, words, id_filter, command, plainly)
}

enum JobListFailure<'a> {
    Unreadable(&'a str),
    Refused(&'a JobRefusal),
}

/// Sends a command for each word. A failure for one word does not stop the others.
fn for_each(
    shell: &mut ScontrolShell,
    verb: &str,
    words: &[String],
    select: fn(&str) -> Option<JobFilter>,
    command: impl Fn(Option<JobFilter>, u64) -> Action,
    explain: impl Fn(JobListFailure) -> Exit,
) -> Result<(), Exit> {
    if words.is_empty() {
        return Err(too_few(verb));
    }
    shell.client()?.begin_command()?;
    let mut status = 0;
    let mut report = |failure: JobListFailure| {
        console::complain(NAME, &explain(failure));
        status = 1;
    };
    for word in words {
        let Some(filter) = select(word) else {
            report(JobListFailure::Unreadable(word));
            continue;
        };
        for filter in by_id(shell, filter)? {
            let changed = change(shell, CALL, |after| command(Some(filter.clone()), after))?;
            changed.refusals.iter().for_each(|refusal| report(JobListFailure::Refused(refusal)));
        }
    }
    if status == 0 { Ok(()) } else { Err(Exit::silent(status)) }
}

/// Turns a filter by name into filters by the ids of the live jobs with that name, since the leader
/// reports a refusal only for a job that is named by its id. No job is in two of the filters, and a
/// name that matches no job gives no filter.
pub fn by_id(shell: &mut ScontrolShell, filter: JobFilter) -> Result<Vec<JobFilter>, Exit> {
    if filter.names.is_empty() {
        return Ok(vec![filter]);
    }
    let query = QueueQuery { filter: Some(filter.clone()), ..QueueQuery::default() };
    let jobs = shell.load("slurm_load_jobs", Subject::Queue(query))?.jobs;
    let ids = Vec::from_iter(BTreeSet::from_iter(jobs.iter().map(|job| JobSelector::of(job).job)));
    let narrowed = |ids: &[u64]| JobFilter { ids: ids.to_vec(), ..filter.clone() };
    Ok(ids.chunks(JOBS_PER_COMMAND).map(narrowed).collect())
}

pub fn change(
    shell: &mut ScontrolShell,
    call: &str,
    command: impl Fn(u64) -> Action,
) -> Result<JobsChanged, Exit> {
    let changed = shell.checked_client()?.change_jobs(command)?;
    let changed = changed.map_err(|refusal| queries::refused_by(call, &refusal))?;
    for JobMessage { job, tasks, text } in &changed.filter_messages {
        match TaskSet::from_ranges(tasks).filter(|tasks| !tasks.is_empty()) {
            Some(tasks) => {
                let line = format!("{job}_{}: {}", array::format(&tasks), one_line(text));
                console::print(format!("{}\n", visible(line.as_bytes())))?
            }
            None => console::complain(NAME, &text.lines().fold(Exit::default(), Exit::and_error)),
        }
    }
    Ok(JobsChanged { refusals: by_array(changed.refusals), ..changed })
}

/// Merges the refusals of an array's tasks that have the same reason, so that they share a line.
pub fn by_array(mut refusals: Vec<JobRefusal>) -> Vec<JobRefusal> {
    refusals.sort_by_key(|refusal| (refusal.job, refusal.code));
    refusals.dedup_by(|next, first| {
        let is_alike = (next.job, next.code, next.slurm_error, &next.filter_message)
            == (first.job, first.code, first.slurm_error, &first.filter_message);
        if is_alike {
            first.tasks.append(&mut next.tasks);
        }
        is_alike
    });
    refusals
}

fn plainly(failure: JobListFailure) -> Exit {
    match failure {
        JobListFailure::Unreadable(word) => invalid_id(word),
        JobListFailure::Refused(refusal) => refusal_line(refusal, refusal::message(refusal.code())),
    }
}

/// The message for a refused hold or update. Slurm words these differently for a job that has
/// ended.
pub fn finished(code: Code) -> &'static str {
    if code == Code::AlreadyEnded { "Job has already finished" } else { refusal::message(code) }
}

pub fn invalid_id(word: &str) -> Exit {
    refused(word, refusal::message(Code::InvalidJobId))
}

fn refused(job: &str, message: &str) -> Exit {
    Exit::silent(1).and_bare(format_args!("{message} for job {job}"))
}

/// The error number and the lines of `job_submit.lua`, if it gave any, replace or join `message`.
pub fn refusal_line(refusal: &JobRefusal, message: &str) -> Exit {
    let JobSelector { job, tasks, .. } = JobSelector::refused(refusal);
    let message = error_numbers::message(refusal.slurm_error).unwrap_or(message.into());
    let said = &refusal.filter_message;
    match tasks {
        Some(tasks) => {
            let said =
                if said.is_empty() { String::new() } else { format!(" ({})", one_line(said)) };
            Exit::silent(1).and_bare(format!("{job}_{}: {message}{said}", array::format(&tasks)))
        }
        None => {
            let said = said.lines().fold(Exit::silent(1), Exit::and_error);
            said.and_bare(format_args!("{message} for job {job}"))
        }
    }
}

fn one_line(text: &str) -> String {
    Vec::from_iter(text.lines()).join(" ")
}

pub fn job_filter(word: &str) -> Option<JobFilter> {
    const KEYS: &[Keyword<()>] = &[("name", 4, ()), ("jobname", 7, ())];
    match word.split_once('=').filter(|(key, _)| find(KEYS, key).is_some()) {
        Some((_, name)) => Some(JobFilter { names: vec![name.into()], ..JobFilter::default() }),
        None => id_filter(word),
    }
}

/// Parses a list of ids such as `12,14_[1-3],2[0-5]`, which may follow `JobId=`.
pub fn id_filter(word: &str) -> Option<JobFilter> {
    let list = match word.split_once('=') {
        Some((key, list)) => find(&[("jobid", 3, list)], key)?.1,
        None => word,
    };
    let (tasks, jobs): (Vec<_>, Vec<_>) = target::split(list).partition(|id| id.contains('_'));
    let jobs = hostlist::expand(&jobs.join(",")).ok()?;
    let ids = jobs.iter().map(String::as_str).chain(tasks);
    let targets = ids.map(|id| JobSelector::parse(id).filter(|target| target.step.is_none()));
    let targets: Vec<_> = targets.collect::<Option<_>>()?;
    (!targets.is_empty()).then(|| target::filter(&targets))
}
