//! Turns a job's secrets into attachments. Each is named by a hash under its owner's key, so the log
//! lets nobody test a guess at a script, and one that this leader has already stored is not stored again.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use muster_core::state::{PayloadNames, State};
use muster_core::units::{AttachmentName, Uid};
use muster_proto::v1::event::Kind;
use muster_proto::v1::{OwnerKeyMade, Payload};
use muster_raft::Attachment;
use prost::Message;

use super::round::Round;

pub type Key = [u8; 32];

/// How many names are remembered. Forgetting one costs only a second copy.
const REMEMBERED: usize = 100_000;

#[derive(Default)]
pub struct Vault {
    keys: BTreeMap<Uid, Key>,
    stored: BTreeSet<AttachmentName>,
}

impl Vault {
    pub fn has_key(&self, owner: Uid) -> bool {
        self.keys.contains_key(&owner)
    }

    pub fn learn_key(&mut self, owner: Uid, key: Key) {
        self.keys.insert(owner, key);
    }

    /// Stores the owner's key if the log has none, and returns the event that says so.
    pub fn attach_key(&mut self, state: &State, owner: Uid, round: &mut Round) -> Option<Kind> {
        state.owner_key(owner).is_none().then(|| {
            let name = self.attach(owner, Bytes::copy_from_slice(&self.keys[&owner]), round);
            Kind::OwnerKeyMade(OwnerKeyMade { uid: owner.0, key: name.into() })
        })
    }

    pub fn attach_payload(
        &mut self,
        owner: Uid,
        payload: Payload,
        round: &mut Round,
    ) -> PayloadNames {
        PayloadNames {
            script: self.attach(owner, payload.script, round),
            environment: self.attach(
                owner,
                payload.environment.unwrap_or_default().encode_to_vec().into(),
                round,
            ),
            invocation: self.attach(
                owner,
                payload.invocation.unwrap_or_default().encode_to_vec().into(),
                round,
            ),
        }
    }

    fn attach(&mut self, owner: Uid, bytes: Bytes, round: &mut Round) -> AttachmentName {
        let name = AttachmentName(blake3::keyed_hash(&self.keys[&owner], &bytes).into());
        if self.stored.len() == REMEMBERED {
            self.stored.clear();
        }
        if self.stored.insert(name) {
            round.attach(Attachment { name: name.0, bytes });
        }
        name
    }
}
