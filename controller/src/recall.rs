//! Reads from the history what a decision needs to know of jobs that have ended.

use std::collections::BTreeSet;
use std::io;
use std::ops::ControlFlow;

use muster_core::audit::Parts;
use muster_core::decide::{Holder, Past, Recall};
use muster_core::state::{Job, State};
use muster_slurm::limits::JOBS_PER_RECALL;
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::units::{AttachmentName, JobId};

use crate::answer::Failure;
use crate::replica::History;

/// This blocks.
pub fn read(state: &State, history: &History, recall: Recall) -> Result<Past, Failure> {
    let mut ids = recall.jobs.clone();
    for (array, tasks) in &recall.tasks {
        history.parts(*array, tasks.as_ref(), |job| {
            ids.insert(job.id());
            if ids.len() > JOBS_PER_RECALL {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;
    }
    if ids.len() > JOBS_PER_RECALL {
        let detail = format!("one command may name {JOBS_PER_RECALL} jobs that have ended");
        return Err(refuse_with(Code::TooLarge, detail).into());
    }
    // The attempt that held a task need not be its job's last: the task may have split from a later one.
    let mut past = Past::default();
    for id in ids.into_iter().filter(|id| state.job(*id).is_none()) {
        past.jobs.extend(history.last_attempt(id, state)?.map(|job| (id, job)));
    }
    let arrays = past.jobs.values().filter_map(|job| Some(job.part.as_ref()?.array));
    for array in BTreeSet::from_iter(arrays) {
        past.tallies.extend(history.tally(array)?.map(|tally| (array, tally)));
    }
    for job in past.jobs.values() {
        if lost_parts(history, job)?.contains(&true) {
            past.erased.insert(job.id());
        }
        if job.is_imported() {
            let mut attempts = history.attempts(job.id())?;
            attempts.retain(|attempt| state.has_seen(attempt));
            past.imported.insert(job.id(), attempts);
        }
    }
    past.secrets = match recall.secrets {
        None => BTreeSet::new(),
        Some(Holder::User(uid)) => history.kept(|_, custody| custody.owner == Some(uid))?,
        Some(Holder::Environments) => history.kept(|_, it| it.parts == Parts::ENVIRONMENT)?,
        Some(Holder::Job(id)) => secrets(history, id)?,
    };
    Ok(Past { recall, ..past })
}

/// For each of its payload's names, whether it has lost that to an erasure, or never had it.
pub fn lost_parts(history: &History, job: &Job) -> io::Result<[bool; 3]> {
    let is_lost = |name| history.custody(name).map(|it| job.is_imported() || it.is_lost_to(job));
    let [script, environment, invocation] = job.payload.all().map(is_lost);
    Ok([script?, environment?, invocation?])
}

fn secrets(history: &History, id: JobId) -> io::Result<BTreeSet<AttachmentName>> {
    let mut names = BTreeSet::new();
    history.attempts(id)?.iter().for_each(|job| names.extend(job.secrets()));
    history.parts(id, None, |task| {
        names.extend(task.secrets());
        ControlFlow::Continue(())
    })?;
    let kept = names.into_iter().map(|name| Ok(history.custody(name)?.carrier().map(|_| name)));
    kept.filter_map(Result::transpose).collect()
}
