//! Reads from the history what a decision needs to know of jobs that have ended.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use muster_core::decide::{Past, Recall};
use muster_core::limits::JOBS_PER_RECALL;
use muster_core::refusal::{Code, refuse_with};

use crate::answer::Failure;
use crate::replica::History;

/// This blocks.
pub fn read(history: &History, recall: Recall) -> Result<Past, Failure> {
    let mut past = Past::default();
    for id in &recall.jobs {
        past.jobs.extend(history.attempts(*id)?.pop().map(|job| (*id, job)));
    }
    for (array, tasks) in &recall.tasks {
        history.parts(*array, tasks.as_ref(), |job| {
            let last = past.jobs.entry(job.id()).or_insert_with(|| job.clone());
            if last.attempt < job.attempt {
                *last = job;
            }
            if past.jobs.len() > JOBS_PER_RECALL {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })?;
    }
    if past.jobs.len() > JOBS_PER_RECALL {
        let detail = format!("one command may name {JOBS_PER_RECALL} jobs that have ended");
        return Err(refuse_with(Code::TooLarge, detail).into());
    }
    let arrays = past.jobs.values().filter_map(|job| Some(job.part.as_ref()?.array));
    for array in BTreeSet::from_iter(arrays) {
        past.tallies.extend(history.tally(array)?.map(|tally| (array, tally)));
    }
    Ok(Past { recall, ..past })
}
