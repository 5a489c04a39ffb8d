//! Checks that each attachment matches its name, and that none is missing unless the log says that
//! it was erased.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use muster_core::facts::event_traits::{AttachmentUse, EventTraits};
use muster_core::policy::retention::PayloadParts;
use muster_proto::v1::Batch;
use muster_slurm::units::{AttachmentName, Uid};

use crate::replica::handed_in;

#[derive(Default)]
pub struct AttachmentChecker {
    keys: BTreeMap<Uid, [u8; 32]>,
    /// The attachments that are missing with no erasure logged so far, each with the first entry
    /// that lacks it.
    pub missing: BTreeMap<AttachmentName, u64>,
}

impl AttachmentChecker {
    /// Takes in one entry, and returns whether its attachments match their names. `standing` is the
    /// entry's batch unless that is void.
    ///
    /// A void batch's attachments are named under keys that may never have taken effect, and no job
    /// has them, so only their checksums are checked.
    pub fn follow(
        &mut self,
        index: u64,
        standing: Option<&Batch>,
        carried: &[([u8; 32], Option<Bytes>)],
    ) -> bool {
        let events = standing
            .iter()
            .flat_map(|batch| &batch.transactions)
            .flat_map(|transaction| &transaction.events);
        // Private texts are named under no key.
        let keyed = |(name, owner, part)| (name, (part != PayloadParts::TEXTS).then_some(owner));
        let mut owners = BTreeMap::from_iter(standing.into_iter().flat_map(handed_in).map(keyed));
        let mut erased = BTreeSet::new();
        for usage in events.filter_map(|event| EventTraits::of(event.kind.as_ref()?).attachments) {
            match usage {
                AttachmentUse::Erasure(erasure) => {
                    erased.extend(erasure.attachments.iter().map(|name| &name[..]))
                }
                AttachmentUse::OwnerKey(made) => {
                    let Some((name, key)) = carried.iter().find(|(name, _)| made.key == name[..])
                    else {
                        return false;
                    };
                    let Ok(key) = key.as_deref().unwrap_or_default().try_into() else {
                        return false;
                    };
                    self.keys.insert(Uid(made.uid), key);
                    owners.insert(AttachmentName(*name), Some(Uid(made.uid)));
                }
                AttachmentUse::Payload(_) => {}
            }
        }
        for name in erased.into_iter().flat_map(<[u8; 32]>::try_from) {
            self.missing.remove(&AttachmentName(name));
        }
        carried.iter().all(|(name, bytes)| {
            let Some(bytes) = bytes else {
                self.missing.entry(AttachmentName(*name)).or_insert(index);
                return true;
            };
            let is_named = |owner: &Option<Uid>| match owner {
                Some(owner) => {
                    self.keys.get(owner).is_some_and(|key| blake3::keyed_hash(key, bytes) == *name)
                }
                None => blake3::hash(bytes) == *name,
            };
            owners.get(&AttachmentName(*name)).is_none_or(is_named)
        })
    }
}
