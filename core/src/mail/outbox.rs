//! The facts about mail: what waits to be sent, and what must not be said twice.

use imbl::{OrdMap, OrdSet};
use muster_proto::v1::{MailDue, MailType};
use muster_slurm::units::JobId;
use serde::{Deserialize, Serialize};

use crate::state::Job;

type Marks = OrdMap<JobId, OrdSet<MailType>>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Outbox {
    last_serial: u64,
    waiting: OrdMap<u64, MailDue>,
    /// The milestones that each live attempt has passed.
    passed: Marks,
    /// The mail that was due for each live array as a whole.
    arrays: Marks,
}

impl Outbox {
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn first_after(&self, serial: u64) -> Option<MailDue> {
        self.waiting.range(serial + 1..).next().map(|(_, mail)| *mail)
    }

    pub(super) fn has(&self, serial: u64) -> bool {
        self.waiting.contains_key(&serial)
    }

    pub(super) fn next_serial(&self) -> u64 {
        self.last_serial + 1
    }

    pub(super) fn has_passed(&self, job: JobId, milestone: MailType) -> bool {
        self.passed.get(&job).is_some_and(|passed| passed.contains(&milestone))
    }

    pub(super) fn has_spoken_for(&self, (array, kind): (JobId, MailType)) -> bool {
        self.arrays.get(&array).is_some_and(|kinds| kinds.contains(&kind))
    }

    pub(crate) fn pass(&mut self, job: JobId, milestone: MailType) {
        self.passed.entry(job).or_default().insert(milestone);
    }

    pub(crate) fn add(&mut self, mail: MailDue, live_array: Option<JobId>) {
        self.last_serial = mail.serial;
        self.waiting.insert(mail.serial, mail);
        if let Some(array) = live_array {
            self.arrays.entry(array).or_default().insert(mail.kind());
        }
    }

    pub(crate) fn remove(&mut self, serial: u64) {
        self.waiting.remove(&serial);
    }

    /// Drops the marks of an attempt that has ended, and of its array if that is over.
    pub(crate) fn forget(&mut self, ended: &Job) {
        self.passed.remove(&ended.id());
        if ended.end().is_some_and(|end| end.tally.is_some()) {
            self.arrays.remove(&ended.family());
        }
    }
}
