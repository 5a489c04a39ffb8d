//! A tree's checkpoint: its size and root, as the log signs them and witnesses cosign them.

use std::fmt;
use std::str::FromStr;

use crate::Unproven;
use crate::key::{KeyRole, SigningKey, VerifierKey, is_name_character};
use crate::note::{Note, NoteSignature};
use crate::text::{Malformed, number};
use crate::tree::Hash;

#[derive(Clone, Debug, PartialEq)]
pub struct TreeCheckpoint {
    /// Names the log. No two checkpoints of one origin may conflict.
    pub origin: String,
    /// The number of leaves.
    pub size: u64,
    pub root: Hash,
}

/// A checkpoint with signatures, none of which has been checked.
#[derive(Clone, Debug, PartialEq)]
pub struct SignedCheckpoint {
    checkpoint: TreeCheckpoint,
    note: Note,
}

/// The origin of a cluster's log in one epoch, which is also the name of the log's key.
pub fn origin(cluster: &str, epoch: u64) -> String {
    let cluster: String = cluster.chars().filter(|&it| is_name_character(it)).take(50).collect();
    format!("muster/{cluster}/{epoch}")
}

impl TreeCheckpoint {
    pub fn sign(self, key: &SigningKey) -> SignedCheckpoint {
        let text = format!("{}\n{}\n{}\n", self.origin, self.size, self.root);
        let signatures = vec![NoteSignature::new(key.verifier(), key.sign(&text))];
        SignedCheckpoint { checkpoint: self, note: Note { text, signatures } }
    }
}

impl SignedCheckpoint {
    /// What the text claims, whoever has signed it.
    pub fn claimed(&self) -> &TreeCheckpoint {
        &self.checkpoint
    }

    /// Returns the checkpoint if the log whose key this is has signed it.
    pub fn verify(&self, key: &VerifierKey) -> Result<&TreeCheckpoint, Unproven> {
        if key.role() != KeyRole::Log || key.name() != self.checkpoint.origin {
            let origin = self.checkpoint.origin.clone();
            return Err(Unproven::OtherLog { origin, key: key.name().into() });
        }
        self.note.signed_by(key, |bytes| key.accepts(&self.note.text, bytes).then_some(()))?;
        Ok(&self.checkpoint)
    }

    fn cosigned_text(&self, seconds: u64) -> String {
        format!("cosignature/v1\ntime {seconds}\n{}", self.note.text)
    }

    /// A witness's statement that at `seconds` since 1970 this was the largest tree that it knew.
    pub fn cosignature(&self, witness: &SigningKey, seconds: u64) -> NoteSignature {
        let signature = witness.sign(&self.cosigned_text(seconds));
        NoteSignature::new(witness.verifier(), [&seconds.to_be_bytes()[..], &signature].concat())
    }

    /// Drops every signature but those by this key.
    pub fn with_signatures_of(mut self, key: &VerifierKey) -> Self {
        self.note.signatures.retain(|signature| signature.is_by(key));
        self
    }

    pub fn add_signature(&mut self, signature: NoteSignature) {
        self.note.signatures.push(signature);
    }

    /// Returns when the witness cosigned the checkpoint, in seconds since 1970.
    pub fn cosigned_at(&self, witness: &VerifierKey) -> Result<u64, Unproven> {
        self.note.signed_by(witness, |bytes| {
            let (seconds, signature) = bytes.split_first_chunk()?;
            let seconds = u64::from_be_bytes(*seconds);
            witness.accepts(&self.cosigned_text(seconds), signature).then_some(seconds)
        })
    }
}

impl fmt::Display for SignedCheckpoint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.note.fmt(out)
    }
}

impl FromStr for SignedCheckpoint {
    type Err = Malformed;

    /// Lines after the root are extensions. They are signed and kept, and mean nothing here.
    fn from_str(text: &str) -> Result<Self, Malformed> {
        let note: Note = text.parse()?;
        let mut lines = note.text.lines();
        let origin = lines.next().filter(|origin| !origin.is_empty());
        let size = lines.next().and_then(number);
        let root = lines.next().and_then(|line| Hash::parse_hash(line).ok());
        let (Some(origin), Some(size), Some(root)) = (origin, size, root) else {
            return Err(Malformed("a checkpoint begins with an origin, a size and a root hash"));
        };
        Ok(Self { checkpoint: TreeCheckpoint { origin: origin.into(), size, root }, note })
    }
}
