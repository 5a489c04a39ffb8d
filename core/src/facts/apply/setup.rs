//! Folds the events that lead a configuring job to its launch.

use muster_proto::v1::{AttemptId, ProgramEnded, ProgramKind};
use muster_slurm::units::Attempt;

use super::fields::{Result, need};
use crate::facts::Facts;
use crate::facts::change::FactsChange;

impl Facts {
    pub(super) fn end_program(&mut self, ended: &ProgramEnded) -> Result<FactsChange> {
        let due = need(self.programs.remove(ended.kind(), ended.serial), "program")?;
        let is_prolog = due.kind() == ProgramKind::Prolog && ended.failure.is_empty();
        match due.attempt.map(Attempt::from).filter(|it| is_prolog && self.is_configuring(*it)) {
            Some(attempt) => self.revise_run(attempt, |run| {
                run.setup.iter_mut().for_each(|setup| setup.awaits_prolog = false)
            }),
            None => Ok(FactsChange::Unindexed),
        }
    }

    /// As in Slurm, a job neither pays for the time that its nodes took to boot, nor loses it.
    pub(super) fn make_ready(&mut self, id: AttemptId) -> Result<FactsChange> {
        let attempt = Attempt::from(id);
        let job = self.find(attempt.job, |_| self.is_configuring(attempt))?;
        let booted = job.running().filter(|run| run.setup.is_some_and(|setup| setup.boots));
        let now = self.now;
        if let Some(run) = booted {
            self.meters.run(&job, now);
            self.meters.halt(&job, run.started, now);
        }
        let change = self.revise_run(attempt, |run| {
            run.setup = None;
            if booted.is_some() {
                run.started = now;
            }
        });
        // Jobs that depend on this one go by its start, which may have moved.
        change.map(|change| match change {
            FactsChange::Revised { old, new } => FactsChange::Started { old, new },
            other => other,
        })
    }

    pub fn is_configuring(&self, attempt: Attempt) -> bool {
        self.live(attempt.into()).is_some_and(|live| live.run.setup.is_some())
    }
}
