//! One attachment's row in the history index.

use std::collections::BTreeSet;
use std::io;

use muster_core::facts::Job;
use muster_core::policy::retention::PayloadParts;
use muster_slurm::units::{AttachmentName, Time, Uid};
use serde::{Deserialize, Serialize};

use super::store::HistoryStore;
use super::{codec, key};

/// What the index knows of one attachment. Every field only grows, so that entries for one
/// attachment can be merged in any order, and more than once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AttachmentIndexEntry {
    /// The owner is `None` for a user's key, which is never erased.
    pub owner: Option<Uid>,
    /// The parts of a payload that the attachment has been handed in as.
    pub parts: PayloadParts,
    /// The indexes of the log entries that carry the attachment, from `shredded_below` on.
    pub copies: BTreeSet<u64>,
    /// The last log entry that carried the attachment in format 1.
    pub last_of_format_1: Option<u64>,
    /// No log entry before this index still has the attachment on this controller's disk.
    pub shredded_below: u64,
    /// When the attachment was last handed in, or a job that had it ended. It is in the future
    /// while the attachment is kept for an undo.
    pub used: Time,
    /// The log index of the attachment's last erasure, and how many attempts had ended by then.
    pub erased: Option<(u64, u64)>,
}

impl AttachmentIndexEntry {
    pub(super) fn load(store: &dyn HistoryStore, name: AttachmentName) -> io::Result<Option<Self>> {
        let row =
            store.get(&key::attachment(name))?.map(|it| codec::decode::<(AttachmentName, _)>(&it));
        Ok(row.transpose()?.map(|(_, indexed)| indexed))
    }

    pub(super) fn merged(mut self, other: Option<Self>) -> Self {
        let other = other.unwrap_or_default();
        let shredded_below = self.shredded_below.max(other.shredded_below);
        self.copies.extend(other.copies);
        Self {
            copies: self.copies.split_off(&shredded_below),
            shredded_below,
            parts: self.parts.with(other.parts),
            last_of_format_1: self.last_of_format_1.max(other.last_of_format_1),
            owner: self.owner.max(other.owner),
            used: self.used.max(other.used),
            erased: self.erased.max(other.erased),
        }
    }

    /// Returns the index of a log entry whose copy has not been erased.
    pub fn carrier(&self) -> Option<u64> {
        self.copies.last().copied().filter(|last| self.stands(*last))
    }

    pub fn is_erasable(&self) -> bool {
        self.owner.is_some() && self.carrier().is_some()
    }

    pub fn has_copy_of_format_1(&self) -> bool {
        self.last_of_format_1.is_some_and(|copy| self.stands(copy))
    }

    fn stands(&self, copy: u64) -> bool {
        self.erased.is_none_or(|(at, _)| at <= copy)
    }

    /// Whether the attachment was erased after `job` ended. The owner may hand in the same bytes
    /// again, but that gives nothing back to the jobs that lost them.
    pub fn is_lost_to(&self, job: &Job) -> bool {
        self.erased.zip(job.end()).is_some_and(|((_, endings), end)| end.serial < endings)
    }
}
