//! Checks attachments against their names, and that none is gone unless the log says that it was erased.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use muster_proto::v1::Batch;
use muster_proto::v1::event::Kind;
use muster_slurm::units::{AttachmentName, Uid};

use crate::replica::handed_in;

#[derive(Default)]
pub struct Secrets {
    keys: BTreeMap<Uid, [u8; 32]>,
    /// Those that are gone with no erasure yet to account for it, each with the first entry that lacks it.
    pub missing: BTreeMap<AttachmentName, u64>,
}

impl Secrets {
    /// The attachments of a void batch are named under keys that may never have stood, and no job has
    /// them, so only their checksums count. Returns whether all others are as they are named.
    pub fn follow(
        &mut self,
        index: u64,
        standing: Option<&Batch>,
        carried: &[([u8; 32], Option<Bytes>)],
    ) -> bool {
        let events = standing.iter().flat_map(|it| &it.transactions).flat_map(|it| &it.events);
        let named = standing.into_iter().flat_map(handed_in);
        let mut owners = BTreeMap::from_iter(named.map(|(name, owner, _)| (name, owner)));
        let mut erased = BTreeSet::new();
        for event in events.flat_map(|event| &event.kind) {
            match event {
                Kind::Erased(it) => erased.extend(it.attachments.iter().map(|name| &name[..])),
                Kind::OwnerKeyMade(made) => {
                    let Some((name, key)) = carried.iter().find(|(name, _)| made.key == name[..])
                    else {
                        return false;
                    };
                    let Ok(key) = key.as_deref().unwrap_or_default().try_into() else {
                        return false;
                    };
                    self.keys.insert(Uid(made.uid), key);
                    owners.insert(AttachmentName(*name), Uid(made.uid));
                }
                _ => {}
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
            let is_named = |owner| {
                self.keys.get(owner).is_some_and(|key| blake3::keyed_hash(key, bytes) == *name)
            };
            owners.get(&AttachmentName(*name)).is_none_or(is_named)
        })
    }
}
