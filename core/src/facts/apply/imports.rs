//! Folds what comes from another scheduler: its jobs, which go straight to the history, and its balances.

use std::sync::Arc;
use std::time::Duration;

use muster_proto::v1::{Hold, ImportedJob, JobState, UsageImported};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Time};

use super::fields::{ApplyError, Result, attempt, need};
use crate::facts::Facts;
use crate::facts::meters::Payer;
use crate::facts::records::job::{ArrayPart, Job, JobEnd, JobPhase};
use crate::facts::records::labels::JobLabels;
use crate::facts::records::payload::PayloadNames;
use crate::facts::records::run::JobRun;

impl Facts {
    pub(super) fn imported_record(&self, imported: &ImportedJob) -> Result<Job> {
        let attempt = attempt(imported.attempt)?;
        let part = imported.tasks.as_ref().map(|part| {
            let tasks = need(TaskSet::from_ranges(&part.ranges), "tasks")?;
            Ok(Arc::new(ArrayPart { array: JobId(part.array), tasks }))
        });
        let suspended = Duration::from_millis(imported.suspended_ms);
        let run = imported.start_ms.zip(imported.allocation.clone()).map(|(start, allocation)| {
            JobRun::imported(Time(start), allocation, suspended, &imported.steps)
        });
        let end = JobEnd {
            serial: self.endings,
            state: imported.state(),
            at: Time(imported.end_ms),
            run,
            outcome: imported.outcome.clone(),
            stop: imported.stop.clone(),
            requeued: imported.state() == JobState::Requeued,
            array_outcome: None,
            was_dependent: false,
            priority: imported.priority,
            is_imported: true,
        };
        let mut spec = need(imported.spec.clone(), "spec")?;
        Ok(Job {
            attempt,
            owner: Arc::new(need(imported.owner.clone(), "owner")?),
            labels: JobLabels::take_from(&mut spec),
            spec: Arc::new(spec),
            payload: PayloadNames::default(),
            part: part.transpose()?,
            dependency: None,
            submitted: Time(imported.submit_ms),
            eligible: imported.eligible_ms.map(Time),
            hold: Hold::None,
            node_failures: 0,
            phase: JobPhase::Ended(Box::new(end)),
            revision: 1,
            own_revision: 1,
        })
    }

    pub(super) fn import(&mut self, imported: &ImportedJob) -> Result<Job> {
        let job = self.imported_record(imported)?;
        if self.job(job.id()).is_some() {
            return Err(ApplyError::Illegal(job.id()));
        }
        let suspended = Duration::from_millis(imported.suspended_ms);
        if let Some(start) = imported.start_ms {
            let ran = Time(imported.end_ms).since(Time(start)).saturating_sub(suspended);
            self.meters.charge(&job, ran, imported, self.now);
        }
        self.directory.note_job(&job.spec);
        self.take_id(job.id());
        self.endings += 1;
        self.history_revision += 1;
        Ok(job)
    }

    pub(super) fn import_usage(&mut self, imported: &UsageImported) {
        for balance in &imported.balances {
            self.meters.take_balance(balance, Time(imported.taken_ms), self.now);
        }
    }

    /// The time up to which a payer's imported usage is covered by a reset or a balance, whether
    /// the payer's own or that of an account above it.
    pub fn counted_until(&self, payer: &Payer, tres: &str) -> Time {
        let directory = self.directory();
        let association = match payer {
            Payer::Association(id) => directory.association(*id),
            Payer::Qos(_) => return self.meters().cutoff(payer, tres),
        };
        let lineage = association.into_iter().flat_map(|own| directory.lineage(own));
        let cutoffs =
            lineage.map(|above| self.meters().cutoff(&Payer::Association(above.id), tres));
        cutoffs.max().unwrap_or_default()
    }

    /// Marks an id as used, so that new jobs get higher ids.
    pub(super) fn take_id(&mut self, id: JobId) {
        let (first, last) = self.issued.unwrap_or((id, id));
        self.issued = Some((first.min(id), last.max(id)));
    }
}
