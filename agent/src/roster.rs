//! How far each of the node's units has got, for those who want a word with its supervisor.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use muster_slurm::units::Unit;
use tokio::sync::watch;

use crate::spool::Folder;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Starting,
    /// Its socket takes calls.
    Started,
    Ended,
}

#[derive(Clone)]
pub struct Roster {
    spool: Arc<Path>,
    stages: watch::Sender<BTreeMap<Unit, Stage>>,
}

impl Roster {
    pub fn new(spool: &Path) -> Self {
        Self { spool: spool.into(), stages: watch::Sender::default() }
    }

    pub fn set(&self, unit: Unit, stage: Stage) {
        self.stages.send_modify(|stages| _ = stages.insert(unit, stage));
    }

    pub fn forget(&self, unit: Unit) {
        self.stages.send_modify(|stages| _ = stages.remove(&unit));
    }

    pub fn spool(&self) -> &Path {
        &self.spool
    }

    pub fn subscribe(&self) -> watch::Receiver<BTreeMap<Unit, Stage>> {
        self.stages.subscribe()
    }

    pub fn folder(&self, unit: Unit) -> Folder {
        Folder::of(&self.spool, unit)
    }

    /// Returns at once for a unit that the node does not have.
    pub async fn outwait_start(&self, unit: Unit) {
        self.until(unit, |stage| stage != Some(Stage::Starting)).await;
    }

    /// Waits for the node to be given the unit, too.
    pub async fn await_start(&self, unit: Unit) {
        self.until(unit, |stage| stage.is_some_and(|stage| stage != Stage::Starting)).await;
    }

    async fn until(&self, unit: Unit, is_met: impl Fn(Option<Stage>) -> bool) {
        let _ = self.stages.subscribe().wait_for(|stages| is_met(stages.get(&unit).copied())).await;
    }

    /// The running units that are not steps.
    pub fn jobs(&self) -> Vec<Unit> {
        let stages = self.stages.borrow();
        let jobs =
            stages.iter().filter(|(unit, stage)| unit.step.is_none() && **stage == Stage::Started);
        jobs.map(|(&unit, _)| unit).collect()
    }
}
