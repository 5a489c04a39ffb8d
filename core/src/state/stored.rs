//! What each user keeps on the controllers: large attachments on their disks, and long lists in memory.

use std::sync::Arc;

use imbl::OrdMap;
use muster_proto::v1::Attached;
use muster_slurm::lists;
use muster_slurm::units::{AttachmentName, Uid};
use serde::{Deserialize, Serialize};

use super::Job;

/// The large attachments that have not been erased.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Kept {
    /// With the bytes of all their copies.
    attachments: OrdMap<AttachmentName, (Uid, u64)>,
    totals: OrdMap<Uid, u64>,
}

impl Kept {
    pub fn of(&self, owner: Uid) -> u64 {
        self.totals.get(&owner).copied().unwrap_or(0)
    }

    pub fn add(&mut self, owner: Uid, attached: &Attached) -> Option<()> {
        let name = AttachmentName(attached.name[..].try_into().ok()?);
        self.attachments.entry(name).or_insert((owner, 0)).1 += attached.bytes;
        *self.totals.entry(owner).or_default() += attached.bytes;
        Some(())
    }

    pub fn erase(&mut self, name: &[u8]) {
        let erased =
            name.try_into().ok().and_then(|it| self.attachments.remove(&AttachmentName(it)));
        if let Some((owner, bytes)) = erased {
            self.totals.insert(owner, self.of(owner).saturating_sub(bytes));
        }
    }
}

/// The weight of the lists of each user's live jobs. A specification that jobs share counts once.
#[derive(Clone, Default)]
pub(super) struct LiveLists {
    /// By the address of a specification, how many jobs have it.
    holders: OrdMap<usize, u32>,
    totals: OrdMap<Uid, usize>,
}

impl LiveLists {
    pub fn of(&self, owner: Uid) -> usize {
        self.totals.get(&owner).copied().unwrap_or(0)
    }

    pub fn add(&mut self, job: &Job) {
        let weight @ 1.. = lists::weight(&job.spec) else { return };
        let holders = self.holders.entry(Arc::as_ptr(&job.spec).addr()).or_default();
        *holders += 1;
        if *holders == 1 {
            *self.totals.entry(job.uid()).or_default() += weight;
        }
    }

    pub fn remove(&mut self, job: &Job) {
        let weight @ 1.. = lists::weight(&job.spec) else { return };
        let address = Arc::as_ptr(&job.spec).addr();
        match self.holders.remove(&address) {
            Some(holders @ 2..) => self.holders.extend([(address, holders - 1)]),
            _ => self.totals[&job.uid()] -= weight,
        }
    }
}
