//! Counts the bytes of large attachments that each user keeps on the controllers' disks.

use imbl::OrdMap;
use muster_proto::v1::Attached;
use muster_slurm::units::{AttachmentName, Uid};
use serde::{Deserialize, Serialize};

/// The large attachments that have not been erased.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct AttachmentBytes {
    /// The owner of each attachment, and the bytes of all its copies.
    attachments: OrdMap<AttachmentName, (Uid, u64)>,
    totals: OrdMap<Uid, u64>,
}

impl AttachmentBytes {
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
            name.try_into().ok().and_then(|hash| self.attachments.remove(&AttachmentName(hash)));
        if let Some((owner, bytes)) = erased {
            self.totals.insert(owner, self.of(owner).saturating_sub(bytes));
        }
    }
}
