//! The site's programs that are due to run, which wait in the facts until a leader has run them.

use imbl::OrdMap;
use muster_proto::v1::{ProgramDue, ProgramKind};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DuePrograms {
    last_serial: u64,
    /// Each kind is a queue of its own, so that a slow program holds up no other.
    waiting: OrdMap<(ProgramKind, u64), ProgramDue>,
}

impl DuePrograms {
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Those of one kind with a serial above `serial`, in order.
    pub fn after(&self, kind: ProgramKind, serial: u64) -> impl Iterator<Item = &ProgramDue> {
        self.waiting.range((kind, serial + 1)..=(kind, u64::MAX)).map(|(_, due)| due)
    }

    pub fn get(&self, kind: ProgramKind, serial: u64) -> Option<&ProgramDue> {
        self.waiting.get(&(kind, serial))
    }

    pub(crate) fn next_serial(&self) -> u64 {
        self.last_serial + 1
    }

    pub(super) fn add(&mut self, due: ProgramDue) {
        self.last_serial = due.serial;
        self.waiting.insert((due.kind(), due.serial), due);
    }

    pub(super) fn remove(&mut self, kind: ProgramKind, serial: u64) -> Option<ProgramDue> {
        self.waiting.remove(&(kind, serial))
    }
}
