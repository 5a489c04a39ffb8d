//! Folds what comes from another scheduler: its jobs, which go straight to the history, and its balances.

use std::sync::Arc;
use std::time::Duration;

use muster_proto::v1::{Hold, ImportedJob, JobState, UsageImported};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Time};

use super::apply::{ApplyError, Result, attempt, need};
use super::{End, Job, Part, Payer, PayloadNames, Phase, Run, State};

impl State {
    pub(super) fn import(&mut self, imported: &ImportedJob) -> Result<Job> {
        let attempt = attempt(imported.attempt)?;
        if self.job(attempt.job).is_some() {
            return Err(ApplyError::Illegal(attempt.job));
        }
        let part = imported.tasks.as_ref().map(|part| {
            let tasks = need(TaskSet::from_ranges(&part.ranges), "tasks")?;
            Ok(Arc::new(Part { array: JobId(part.array), tasks }))
        });
        let suspended = Duration::from_millis(imported.suspended_ms);
        let run = imported.start_ms.zip(imported.allocation.clone()).map(|(start, allocation)| {
            Run::imported(Time(start), allocation, suspended, &imported.steps)
        });
        let end = End {
            serial: self.facts.endings,
            state: imported.state(),
            at: Time(imported.end_ms),
            run,
            outcome: imported.outcome.clone(),
            stop: imported.stop.clone(),
            requeued: imported.state() == JobState::Requeued,
            tally: None,
            was_dependent: false,
            priority: imported.priority,
            is_imported: true,
        };
        let job = Job {
            attempt,
            owner: need(imported.owner.clone(), "owner")?,
            spec: Arc::new(need(imported.spec.clone(), "spec")?),
            payload: PayloadNames::default(),
            part: part.transpose()?,
            dependency: None,
            submitted: Time(imported.submit_ms),
            eligible: imported.eligible_ms.map(Time),
            hold: Hold::None,
            mishaps: 0,
            phase: Phase::Ended(Box::new(end)),
            revision: 1,
            own_revision: 1,
        };
        if let Some(start) = imported.start_ms {
            let ran = Time(imported.end_ms).since(Time(start)).saturating_sub(suspended);
            self.facts.meters.charge(&job, ran, imported, self.facts.now);
        }
        self.facts.directory.note_job(&job.spec);
        self.take_id(attempt.job);
        self.facts.endings += 1;
        self.facts.history_revision += 1;
        Ok(job)
    }

    pub(super) fn import_usage(&mut self, imported: &UsageImported) {
        for balance in &imported.balances {
            self.facts.meters.take_balance(balance, Time(imported.taken_ms), self.facts.now);
        }
    }

    /// What a payer used elsewhere up to this time is covered by a reset or a balance, its own or that of
    /// an account above it.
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

    /// New jobs get higher ones.
    pub(super) fn take_id(&mut self, id: JobId) {
        let (first, last) = self.facts.issued.unwrap_or((id, id));
        self.facts.issued = Some((first.min(id), last.max(id)));
    }
}
