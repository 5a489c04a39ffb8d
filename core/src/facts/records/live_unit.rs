//! A running unit, seen the same way whether it is an attempt or one of its steps.

use muster_proto::v1::Stop;
use muster_slurm::units::{Attempt, Unit};

use crate::facts::Facts;
use crate::facts::records::job::Job;
use crate::facts::records::run::{JobRun, RunningStep, UnitProgress};

#[derive(Clone, Copy)]
pub struct LiveUnit<'a> {
    pub unit: Unit,
    pub job: &'a Job,
    pub run: &'a JobRun,
    pub step: Option<&'a RunningStep>,
}

impl Facts {
    pub fn live(&self, unit: Unit) -> Option<LiveUnit<'_>> {
        let job = self.job(unit.attempt.job).filter(|job| job.attempt == unit.attempt)?;
        let run = job.running()?;
        let step = match unit.step {
            Some(id) => Some(&**run.steps.get(&id)?),
            None => None,
        };
        Some(LiveUnit { unit, job, run, step })
    }

    /// The attempt, if it is running, followed by its running steps.
    pub fn live_units(&self, attempt: Attempt) -> impl Iterator<Item = LiveUnit<'_>> {
        self.live(attempt.into()).into_iter().flat_map(move |whole| {
            let steps = whole.run.steps.iter().map(move |(id, step)| LiveUnit {
                unit: attempt.step(*id),
                step: Some(step),
                ..whole
            });
            std::iter::once(whole).chain(steps)
        })
    }
}

impl<'a> LiveUnit<'a> {
    pub fn progress(self) -> &'a UnitProgress {
        self.step.map_or(&self.run.progress, |step| &step.progress)
    }

    /// Why the unit is stopping. A step also stops when its attempt does.
    pub fn stop(self) -> Option<&'a Stop> {
        self.progress().stop.as_ref().or(self.run.progress.stop.as_ref())
    }

    pub fn nodes(self) -> Vec<&'a str> {
        self.step.map_or_else(|| self.run.nodes().collect(), |step| step.nodes().collect())
    }

    /// Whether the unit has a part on the node that has not ended.
    pub fn is_on(self, node: &str) -> bool {
        self.place_of(node).is_some() && !self.progress().ended.contains_key(node)
    }

    /// The index of a node's share.
    pub fn place_of(self, node: &str) -> Option<usize> {
        self.step.map_or_else(|| self.run.place_of(node), |step| step.place_of(node))
    }

    pub fn node_count(self) -> usize {
        self.step.map_or(self.run.allocation.shares.len(), |step| step.shares.len())
    }
}
