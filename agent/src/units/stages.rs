//! Tracks the stage of each of the node's units, for the tasks that need to call its supervisor.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use muster_slurm::units::Unit;
use tokio::sync::watch;

use crate::spool::UnitFolder;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UnitStage {
    Starting,
    /// The supervisor's socket accepts calls.
    Started,
    Ended,
}

#[derive(Clone)]
pub struct UnitStages {
    spool: Arc<Path>,
    stages: watch::Sender<BTreeMap<Unit, UnitStage>>,
}

impl UnitStages {
    pub fn new(spool: &Path) -> Self {
        Self { spool: spool.into(), stages: watch::Sender::default() }
    }

    pub fn set(&self, unit: Unit, stage: UnitStage) {
        self.stages.send_modify(|stages| _ = stages.insert(unit, stage));
    }

    pub fn forget(&self, unit: Unit) {
        self.stages.send_modify(|stages| _ = stages.remove(&unit));
    }

    pub fn spool(&self) -> &Path {
        &self.spool
    }

    pub fn subscribe(&self) -> watch::Receiver<BTreeMap<Unit, UnitStage>> {
        self.stages.subscribe()
    }

    pub fn folder(&self, unit: Unit) -> UnitFolder {
        UnitFolder::of(&self.spool, unit)
    }

    /// Returns at once for a unit that the node does not have.
    pub async fn wait_while_starting(&self, unit: Unit) {
        self.until(unit, |stage| stage != Some(UnitStage::Starting)).await;
    }

    /// Waits until the node has been given the unit and has started its supervisor.
    pub async fn await_start(&self, unit: Unit) {
        self.until(unit, |stage| stage.is_some_and(|stage| stage != UnitStage::Starting)).await;
    }

    async fn until(&self, unit: Unit, is_met: impl Fn(Option<UnitStage>) -> bool) {
        let _ = self.stages.subscribe().wait_for(|stages| is_met(stages.get(&unit).copied())).await;
    }

    /// The running units that are not steps.
    pub fn jobs(&self) -> Vec<Unit> {
        let stages = self.stages.borrow();
        let jobs = stages
            .iter()
            .filter(|(unit, stage)| unit.step.is_none() && **stage == UnitStage::Started);
        jobs.map(|(&unit, _)| unit).collect()
    }
}
