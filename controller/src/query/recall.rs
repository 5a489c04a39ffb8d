//! Reads from the history what a decision needs to know of jobs that have ended.

use std::collections::BTreeSet;
use std::io;
use std::ops::ControlFlow;

use muster_core::decide::{AttachmentOwner, EndedJobs, HistoryLookup};
use muster_core::facts::Job;
use muster_core::policy::retention::PayloadParts;
use muster_core::state::State;
use muster_slurm::limits::{JOBS_PER_COMMAND, JOBS_PER_RECALL};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::{AttachmentName, JobId};

use crate::error::RequestError;
use crate::replica::HistoryIndex;

/// The ended jobs that are read for one page of a command.
const JOBS_PER_PAGE: usize = 512;

/// Reads what `lookup` asks for. This blocks.
pub fn read(
    state: &State,
    history: &HistoryIndex,
    lookup: HistoryLookup,
) -> Result<EndedJobs, RequestError> {
    let mut past = EndedJobs::default();
    check_count(lookup.jobs.len())?;
    match lookup.after {
        Some(after) => read_page(state, history, &lookup, after, &mut past)?,
        None => lookup.jobs.iter().try_for_each(|id| read_job(state, history, *id, &mut past))?,
    }
    for &attempt in &lookup.attempts {
        let ended = history.find(attempt)?.filter(|job| state.has_seen(job));
        past.attempts.extend(ended.map(|job| (attempt, job)));
        past.credited.extend(history.is_credited(attempt, state)?.then_some(attempt));
    }
    let arrays = past.jobs.values().filter_map(|job| Some(job.part.as_ref()?.array));
    for array in BTreeSet::from_iter(arrays) {
        past.array_outcomes.extend(history.array_outcome(array)?.map(|outcome| (array, outcome)));
    }
    past.secrets = match lookup.secrets {
        None => BTreeSet::new(),
        Some(AttachmentOwner::User(uid)) => {
            history.kept(|_, indexed| indexed.owner == Some(uid))?
        }
        Some(AttachmentOwner::Environments) => {
            history.kept(|_, it| it.parts == PayloadParts::ENVIRONMENT)?
        }
        Some(AttachmentOwner::Job(id)) => secrets(history, id)?,
    };
    Ok(EndedJobs { lookup, ..past })
}

/// Adds to `past` the first of the named jobs and arrays' parts that have ended and are above `after`.
fn read_page(
    state: &State,
    history: &HistoryIndex,
    lookup: &HistoryLookup,
    after: JobId,
    past: &mut EndedJobs,
) -> Result<(), RequestError> {
    let arrays = history.arrays_among(lookup.tasks.keys().copied())?;
    let mut ids = lookup.jobs.clone();
    for array in &arrays {
        history.part_ids(*array, lookup.tasks[array].as_ref(), |id| {
            ids.extend((id > after).then_some(id));
            match ids.len() > JOBS_PER_RECALL {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            }
        })?;
    }
    check_count(ids.len())?;
    // A command with a long filter gets longer pages.
    let length = lookup.tasks.len().clamp(JOBS_PER_PAGE, JOBS_PER_COMMAND);
    let mut ended = ids.into_iter().filter(|id| state.job(*id).is_none());
    let page = Vec::from_iter(ended.by_ref().take(length));
    page.iter().try_for_each(|id| read_job(state, history, *id, past))?;
    past.through = ended.next().and(page.last().copied());

    // The page refuses an array that has none of the named tasks, so it must see one part that has.
    let Some(through) = past.through else { return Ok(()) };
    for array in arrays.into_iter().filter(|array| after < *array && *array <= through) {
        let tasks = &lookup.tasks[&array];
        let has_named = |job: &Job| {
            let both = job.part.as_ref().zip(tasks.as_ref());
            both.is_none_or(|(part, tasks)| tasks.common(&part.tasks).next().is_some())
        };
        let mut read = Ok(());
        // The attempt that held a task need not be its job's last, since the task may have split
        // from a later attempt.
        history.parts(array, tasks.as_ref(), |part| {
            read = read_job(state, history, part.id(), past);
            match read.is_err() || past.jobs.get(&part.id()).is_some_and(|last| has_named(last)) {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            }
        })?;
        read?;
    }
    Ok(())
}

fn check_count(jobs: usize) -> Result<(), RequestError> {
    if jobs > JOBS_PER_RECALL {
        let detail = format!("one command may name {JOBS_PER_RECALL} jobs that have ended");
        return Err(refuse_with(Code::TooLarge, detail).into());
    }
    Ok(())
}

/// Adds a job to `past`, if it had ended by this state.
fn read_job(
    state: &State,
    history: &HistoryIndex,
    id: JobId,
    past: &mut EndedJobs,
) -> io::Result<()> {
    if state.job(id).is_some() {
        return Ok(());
    }
    let attempts = history.attempts_by(id, state)?;
    let Some(last) = attempts.iter().max_by_key(|job| job.sequence()).cloned() else {
        return Ok(());
    };
    let address = muster_slurm::private_texts::name(&last.spec.mail_attachment);
    let address = address.map(|name| history.attachment_entry(name)).transpose()?;
    if lost_parts(history, &last)?.contains(&true) || address.is_some_and(|it| it.is_lost_to(&last))
    {
        past.erased.insert(id);
    }
    if last.is_imported() {
        past.imported.insert(id, attempts);
    }
    past.jobs.insert(id, last);
    Ok(())
}

/// Returns, for each part of the job's payload, whether it was erased or the job never had it.
pub fn lost_parts(history: &HistoryIndex, job: &Job) -> io::Result<[bool; 3]> {
    let is_lost = |name| {
        history.attachment_entry(name).map(|indexed| job.is_imported() || indexed.is_lost_to(job))
    };
    let [script, environment, invocation] = job.payload.all().map(is_lost);
    Ok([script?, environment?, invocation?])
}

fn secrets(history: &HistoryIndex, id: JobId) -> io::Result<BTreeSet<AttachmentName>> {
    let mut names = BTreeSet::new();
    history.attempts(id)?.iter().for_each(|job| names.extend(job.secrets()));
    history.parts(id, None, |task| {
        names.extend(task.secrets());
        ControlFlow::Continue(())
    })?;
    let kept =
        names.into_iter().map(|name| Ok(history.attachment_entry(name)?.carrier().map(|_| name)));
    kept.filter_map(Result::transpose).collect()
}
