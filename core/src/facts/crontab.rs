//! What the log has recorded of a user's crontab.

use muster_proto::v1::{CronEntry, UtcOffset};
use muster_slurm::units::{AttachmentName, JobId};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct CrontabRecord {
    /// An entry whose job is not live was cancelled, and stays so.
    pub entries: Vec<CronEntry>,
    pub offsets: Vec<UtcOffset>,
    pub text: AttachmentName,
}

impl CrontabRecord {
    pub fn jobs(&self) -> impl Iterator<Item = JobId> {
        self.entries.iter().map(|entry| JobId(entry.job))
    }
}
