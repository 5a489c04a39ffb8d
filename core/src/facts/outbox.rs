//! The facts about mail: what waits to be sent, and what must not be sent twice.

use imbl::{OrdMap, OrdSet};
use muster_proto::v1::{MailDue, MailType};
use muster_slurm::private_texts;
use muster_slurm::units::{AttachmentName, JobId};
use serde::{Deserialize, Serialize};

use super::records::job::Job;

type MailTypesByJob = OrdMap<JobId, OrdSet<MailType>>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct MailOutbox {
    last_serial: u64,
    waiting: OrdMap<u64, MailDue>,
    /// The milestones that each live attempt has passed.
    passed: MailTypesByJob,
    /// The kinds of mail that have been due for each live array as a whole.
    arrays: MailTypesByJob,
}

impl MailOutbox {
    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    pub fn first_after(&self, serial: u64) -> Option<MailDue> {
        self.waiting.range(serial + 1..).next().map(|(_, mail)| mail.clone())
    }

    /// The attachments with the addresses of the mails that wait, each with its job.
    pub fn addresses(&self) -> impl Iterator<Item = (AttachmentName, JobId)> {
        self.waiting.values().filter_map(|mail| {
            let job = mail.array.unwrap_or(mail.attempt.unwrap_or_default().job);
            Some((private_texts::name(&mail.address)?, JobId(job)))
        })
    }

    pub(crate) fn has(&self, serial: u64) -> bool {
        self.waiting.contains_key(&serial)
    }

    pub(crate) fn next_serial(&self) -> u64 {
        self.last_serial + 1
    }

    pub(crate) fn has_passed(&self, job: JobId, milestone: MailType) -> bool {
        self.passed.get(&job).is_some_and(|passed| passed.contains(&milestone))
    }

    pub(crate) fn has_array_mail(&self, (array, kind): (JobId, MailType)) -> bool {
        self.arrays.get(&array).is_some_and(|kinds| kinds.contains(&kind))
    }

    pub(super) fn pass(&mut self, job: JobId, milestone: MailType) {
        self.passed.entry(job).or_default().insert(milestone);
    }

    pub(super) fn add(&mut self, mail: MailDue, live_array: Option<JobId>) {
        self.last_serial = mail.serial;
        if let Some(array) = live_array {
            self.arrays.entry(array).or_default().insert(mail.kind());
        }
        self.waiting.insert(mail.serial, mail);
    }

    pub(super) fn remove(&mut self, serial: u64) {
        self.waiting.remove(&serial);
    }

    /// Forgets the milestones of an ended attempt, and the mail of its array if the whole array has
    /// ended.
    pub(super) fn forget(&mut self, ended: &Job) {
        self.passed.remove(&ended.id());
        if ended.end().is_some_and(|end| end.array_outcome.is_some()) {
            self.arrays.remove(&ended.submitted_id());
        }
    }
}
