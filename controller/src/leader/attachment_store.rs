//! Turns a job's secrets into attachments. Each is named by a hash under its owner's key, so the
//! log lets nobody test a guess at a script. Private texts are salted instead, and so need no key.
//! An attachment that this leader has already stored is not stored again.

use std::collections::BTreeMap;

use bytes::Bytes;
use muster_core::facts::PayloadNames;
use muster_core::state::State;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{OwnerKeyMade, Payload, PrivateTexts};
use muster_raft::Attachment;
use muster_slurm::cost::{Work, charge};
use muster_slurm::units::{AttachmentName, Time, Uid};
use prost::Message;

use super::round::LeaderRound;
use crate::payload::split;

pub type AttachmentKey = [u8; 32];

/// How many names are remembered. Forgetting one costs only a second copy.
const REMEMBERED: usize = 100_000;

#[derive(Default)]
pub struct AttachmentStore {
    keys: BTreeMap<Uid, AttachmentKey>,
    /// The attachments that this leader has stored, each with when it was last handed in.
    stored: BTreeMap<AttachmentName, Time>,
    /// The attachment that each user's private texts were last given, by the hash of the texts.
    texts: BTreeMap<(Uid, [u8; 32]), AttachmentName>,
    /// The secret from which the next salt is made.
    salt_seed: [u8; 32],
}

impl AttachmentStore {
    pub fn has_key(&self, owner: Uid) -> bool {
        self.keys.contains_key(&owner)
    }

    pub fn learn_key(&mut self, owner: Uid, key: AttachmentKey) {
        self.keys.insert(owner, key);
    }

    /// Stores the owner's key if the log has none, and returns the event that says so.
    pub fn attach_key(&self, state: &State, owner: Uid, round: &mut LeaderRound) -> Option<Kind> {
        state.owner_key(owner).is_none().then(|| {
            let bytes = Bytes::copy_from_slice(&self.keys[&owner]);
            let name = self.name(owner, &bytes);
            round.attach(Attachment { name: name.0, bytes });
            Kind::OwnerKeyMade(OwnerKeyMade { uid: owner.0, key: name.into() })
        })
    }

    /// Returns the names of a payload's attachments, and the attachments that have yet to be
    /// stored.
    pub fn prepare(
        &self,
        state: &State,
        owner: Uid,
        payload: Payload,
    ) -> (PayloadNames, Vec<Attachment>) {
        let attachments = split(payload, state.format())
            .map(|bytes| Attachment { name: self.name(owner, &bytes).0, bytes });
        charge(Work::Item, attachments.iter().map(|it| it.bytes.len() / 8).sum());
        let [script, environment, invocation] =
            attachments.each_ref().map(|attachment| AttachmentName(attachment.name));
        let mut unstored: Vec<Attachment> = Vec::new();
        for attachment in attachments {
            let is_repeat = unstored.iter().any(|other| other.name == attachment.name);
            if !is_repeat && !self.stored.contains_key(&AttachmentName(attachment.name)) {
                unstored.push(attachment);
            }
        }
        (PayloadNames { script, environment, invocation }, unstored)
    }

    /// Adds attachments to the round. An event of the same round must name them, or nothing would
    /// ever erase them.
    pub fn store(
        &mut self,
        now: Time,
        names: PayloadNames,
        unstored: Vec<Attachment>,
        round: &mut LeaderRound,
    ) {
        self.make_room();
        self.stored.extend(names.all().map(|name| (name, now)));
        unstored.into_iter().for_each(|attachment| round.attach(attachment));
    }

    pub fn seed_salts(&mut self, seed: [u8; 32]) {
        self.salt_seed = seed;
    }

    /// Returns the name of an attachment with these texts, and adds that to the round if it is new.
    /// Texts that were erased get a new salt, so that they come back to no job that lost them.
    pub fn store_texts(
        &mut self,
        now: Time,
        owner: Uid,
        texts: Vec<String>,
        round: &mut LeaderRound,
    ) -> AttachmentName {
        self.make_room();
        let mut texts = PrivateTexts { texts, ..PrivateTexts::default() };
        let key = (owner, blake3::hash(&texts.encode_to_vec()).into());
        let known = self.texts.get(&key).copied().filter(|name| self.stored.contains_key(name));
        let name = known.unwrap_or_else(|| {
            let derive = |purpose| blake3::keyed_hash(&self.salt_seed, purpose);
            texts.salt = derive(b"salt").as_bytes().to_vec().into();
            self.salt_seed = derive(b"seed").into();
            let bytes = Bytes::from(texts.encode_to_vec());
            let name = blake3::hash(&bytes).into();
            round.attach(Attachment { name, bytes });
            AttachmentName(name)
        });
        self.texts.insert(key, name);
        self.stored.insert(name, now);
        name
    }

    fn make_room(&mut self) {
        if self.stored.len().max(self.texts.len()) >= REMEMBERED {
            self.stored.clear();
            self.texts.clear();
        }
    }

    pub fn was_handed_in_after(&self, name: &AttachmentName, time: Time) -> bool {
        self.stored.get(name).is_some_and(|last| *last > time)
    }

    /// Forgets erased attachments, so that they are stored again if they are handed in again.
    pub fn forget(&mut self, names: &[Bytes]) {
        for name in names.iter().flat_map(|name| name[..].try_into()) {
            self.stored.remove(&AttachmentName(name));
        }
    }

    fn name(&self, owner: Uid, bytes: &[u8]) -> AttachmentName {
        AttachmentName(blake3::keyed_hash(&self.keys[&owner], bytes).into())
    }
}
