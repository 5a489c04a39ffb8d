//! The ended jobs that `sacctmgr modify job` names in a copy of the log. A replay forgets a job at its
//! end, so these are found by replaying the copy once more.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use muster_core::facts::{Facts, Job};
use muster_core::index::IndexedFacts;
use muster_core::state::LogFollower;
use muster_core::view::audit::AnnotatedEvent;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Batch, JobRemarks};
use muster_raft::LogReader;
use muster_slurm::units::JobId;
use prost::Message;

use crate::replica::batch;

#[derive(Default)]
pub(super) struct RemarkedJobs {
    attempts: BTreeMap<JobId, Vec<Arc<Job>>>,
    /// For each remark in the log, what the earlier remarks on its job had set.
    earlier: Vec<JobRemarks>,
}

impl RemarkedJobs {
    /// `open` gives a reader at the log's start. Reading stops at any damage, which the reader of the
    /// events reports when it gets there.
    pub fn read(open: impl Fn() -> io::Result<LogReader>) -> io::Result<Self> {
        let mut found = Self::default();
        for (batch, _) in batches(open()?) {
            found.attempts.extend(remarks_in(&batch).map(|it| (JobId(it.job), Vec::new())));
        }
        let mut state = IndexedFacts::from(Facts::default());
        let mut latest = BTreeMap::<u64, JobRemarks>::new();
        for (batch, term) in batches(open()?) {
            if state.accepts(&batch, term).is_none() {
                continue;
            }
            let Ok(ended) = LogFollower::apply(&mut state, &batch, term) else { break };
            for job in ended {
                if let Some(attempts) = found.attempts.get_mut(&job.id()) {
                    attempts.push(Arc::new(job));
                }
            }
            for remarks in remarks_in(&batch) {
                let merged = latest.entry(remarks.job).or_default();
                found.earlier.push(merged.clone());
                merged.merge(&remarks.encode_to_vec()[..])?;
            }
        }
        Ok(found)
    }

    pub fn attempts(&self, job: JobId) -> &[Arc<Job>] {
        self.attempts.get(&job).map(Vec::as_slice).unwrap_or_default()
    }

    /// Gives an event what it replaced, if it is a remark.
    pub fn complete(&self, event: &mut AnnotatedEvent) {
        if let Some((job, number)) = event.remark()
            && let Some(earlier) = self.earlier.get(number as usize)
        {
            event.add_remarked(self.attempts(job), earlier.clone());
        }
    }
}

pub(super) fn remarks_in(batch: &Batch) -> impl Iterator<Item = &JobRemarks> {
    let events = batch.transactions.iter().flat_map(|transaction| &transaction.events);
    events.filter_map(|event| match &event.kind {
        Some(Kind::JobRemarked(remarks)) => Some(remarks),
        _ => None,
    })
}

/// Each batch, with its entry's term.
fn batches(reader: LogReader) -> impl Iterator<Item = (Batch, u64)> {
    let entries = reader.map_while(Result::ok);
    entries.filter_map(|entry| Some((batch(&entry).ok()??, entry.position.term)))
}
