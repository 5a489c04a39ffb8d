//! Reads from the history what a decision needs to know of jobs that have ended.

use std::collections::BTreeSet;
use std::io;
use std::ops::ControlFlow;

use muster_core::decide::{AttachmentOwner, EndedJobs, HistoryLookup};
use muster_core::facts::Job;
use muster_core::policy::retention::PayloadParts;
use muster_core::state::State;
use muster_slurm::limits::JOBS_PER_RECALL;
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::{AttachmentName, JobId};

use crate::error::RequestError;
use crate::replica::HistoryIndex;

/// Reads what `lookup` asks for. This blocks.
pub fn read(
    state: &State,
    history: &HistoryIndex,
    lookup: HistoryLookup,
) -> Result<EndedJobs, RequestError> {
    let mut past = EndedJobs::default();
    check_count(&lookup.jobs)?;
    lookup.jobs.iter().try_for_each(|id| read_job(state, history, *id, &mut past))?;
    let mut ids = lookup.jobs.clone();
    for (array, tasks) in &lookup.tasks {
        // A job that is no array has no tasks to look for.
        if past.jobs.get(array).is_some_and(|job| job.part.is_none()) {
            continue;
        }

        history.parts(*array, tasks.as_ref(), |job| {
            ids.insert(job.id());
            if ids.len() > JOBS_PER_RECALL {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;
    }
    check_count(&ids)?;
    // The attempt that held a task need not be its job's last, since the task may have split from a
    // later attempt.
    ids.difference(&lookup.jobs).try_for_each(|id| read_job(state, history, *id, &mut past))?;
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

fn check_count(ids: &BTreeSet<JobId>) -> Result<(), RequestError> {
    if ids.len() > JOBS_PER_RECALL {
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
    if lost_parts(history, &last)?.contains(&true) {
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
