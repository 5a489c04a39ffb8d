//! Folds the events about steps, and about the signals and partial ends of any unit. No index depends on them.

use std::sync::Arc;

use muster_proto::v1::{StepEnded, StepStarted, UnitId};
use muster_slurm::units::{Attempt, Time, Unit};

use super::fields::{ApplyError, Result, need, payload, unit};
use crate::facts::Facts;
use crate::facts::records::job::{Job, JobPhase};
use crate::facts::records::node_positions::NodePositions;
use crate::facts::records::run::{JobRun, RunningStep, UnitProgress};

impl Facts {
    pub(super) fn start_step(&mut self, started: &StepStarted) -> Result<()> {
        let Unit { attempt, step: id } = unit(started.unit)?;
        let step = RunningStep {
            spec: need(started.spec.clone(), "spec")?,
            payload: payload(started.payload.as_ref())?,
            started: self.now,
            shares: started.shares.clone(),
            positions: NodePositions::new(started.shares.iter().map(RunningStep::node_of)),
            revision: self.job(attempt.job).map_or(0, |job| job.revision + 1),
            inherited_memory_mib: started.inherited_memory_mib,
            suspension: Default::default(),
            progress: UnitProgress::default(),
        };
        let run = self.run_mut(attempt)?;
        let id = id.filter(|id| *id >= run.next_step()).ok_or(ApplyError::Illegal(attempt.job))?;
        run.step_secrets.extend(step.payload.all());
        run.steps.insert(id, Arc::new(step));
        Ok(())
    }

    fn run_mut(&mut self, id: Attempt) -> Result<&mut JobRun> {
        match self.jobs.get_mut(id.job) {
            Some(Job { attempt, phase: JobPhase::Running(run), revision, .. })
                if *attempt == id =>
            {
                *revision += 1;
                Ok(run)
            }
            _ => Err(ApplyError::Illegal(id.job)),
        }
    }

    pub(super) fn progress(&mut self, id: Option<UnitId>) -> Result<&mut UnitProgress> {
        let Unit { attempt, step } = unit(id)?;
        let job = self.jobs.get_mut(attempt.job).ok_or(ApplyError::Illegal(attempt.job))?;
        let revision = job.revision + 1;
        let Some(id) = step else {
            job.own_revision = revision;
            return Ok(&mut self.run_mut(attempt)?.progress);
        };
        let step = self.run_mut(attempt)?.steps.get_mut(&id).map(Arc::make_mut);
        let step = step.ok_or(ApplyError::Illegal(attempt.job))?;
        step.revision = revision;
        Ok(&mut step.progress)
    }

    pub(super) fn end_step(&mut self, ended: &StepEnded) -> Result<()> {
        let Unit { attempt, step } = unit(ended.unit)?;
        let outcome = need(ended.outcome.clone(), "outcome")?;
        let run = self.run_mut(attempt)?;
        let retired = run.retire(need(step, "step")?, ended.state(), Time(ended.end_ms), outcome);
        retired.ok_or(ApplyError::Illegal(attempt.job))
    }
}
