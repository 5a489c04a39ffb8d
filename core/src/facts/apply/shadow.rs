//! Folds what only a shadow's log holds. Slurm decided those jobs, and does things that Muster never
//! does.

use std::sync::Arc;

use muster_proto::v1::stop::Cause;
use muster_proto::v1::{ImportedJob, JobEnded, JobState, TasksSplit};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::JobId;

use super::fields::{ApplyError, Result, need};
use crate::facts::Facts;
use crate::facts::change::FactsChange;
use crate::facts::records::job::{Job, JobPhase};

impl Facts {
    /// The `operator_uid` of a log that no controller runs, because `muster shadow` writes it.
    pub const SHADOW_OPERATOR: u32 = u32::MAX;

    pub fn is_shadow(&self) -> bool {
        self.founded().is_some_and(|founded| founded.operator_uid == Self::SHADOW_OPERATOR)
    }

    /// Ends a live attempt, and gives the history Slurm's own record of it.
    pub(super) fn end_as_imported(&mut self, imported: &ImportedJob) -> Result<(FactsChange, Job)> {
        let mut job = self.imported_record(imported)?;
        let requeue = imported.state() == JobState::Requeued
            || imported.stop.as_ref().is_some_and(|stop| stop.cause() == Cause::Requeued);
        let &ImportedJob { attempt, state, end_ms, .. } = imported;
        let (change, shadowed) =
            self.end(&JobEnded { attempt, state, end_ms, requeue, ..JobEnded::default() })?;
        if let JobPhase::Ended(end) = &mut job.phase {
            end.requeued = requeue;
            end.array_outcome = shadowed.end().and_then(|end| end.array_outcome.clone());
        }
        Ok((change, job))
    }

    /// Takes tasks from a pending array. Slurm gives such tasks neither an id nor a record.
    pub(super) fn drop_tasks(&mut self, dropped: &TasksSplit) -> Result<FactsChange> {
        let array = JobId(dropped.from);
        let tasks = need(TaskSet::from_ranges(&dropped.tasks), "tasks")?;
        let old = self.find(array, Job::is_pending)?;
        let mut rest = old.part.as_deref().cloned().ok_or(ApplyError::Illegal(array))?;
        rest.tasks.remove(&tasks);
        if rest.tasks.is_empty() || rest.tasks.len() + tasks.len() != old.task_count() {
            return Err(ApplyError::Illegal(array));
        }
        if let Some(outcome) = self.array_outcomes.get_mut(&rest.array) {
            outcome.end(&tasks, JobState::Cancelled, self.now);
        }
        let new = self.revise(&old, |job| job.part = Some(Arc::new(rest)));
        Ok(FactsChange::Revised { old, new })
    }
}
