//! The witness protocol: what a log sends, and when a witness may cosign it.

use std::fmt;
use std::str::FromStr;

use crate::checkpoint::{SignedCheckpoint, TreeCheckpoint};
use crate::text::{Malformed, number, read_proof, write_proof};
use crate::tree::{EMPTY_HASH, Hash, check_tree};

/// The last part of the path to which a log posts a [`ConsistencyProof`].
pub const ADD_CHECKPOINT: &str = "add-checkpoint";
/// The media type of the answer that gives the size of the witness's tree.
pub const SIZE_MEDIA_TYPE: &str = "text/x.tlog.size";

/// A checkpoint, and the proof that its tree begins with the tree of `old_size` leaves.
#[derive(Clone, Debug, PartialEq)]
pub struct ConsistencyProof {
    pub old_size: u64,
    /// Empty if `old_size` is 0, or is the checkpoint's size.
    pub hashes: Vec<Hash>,
    pub checkpoint: SignedCheckpoint,
}

/// Why a witness does not cosign a checkpoint that the log has signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Objection {
    /// The proof begins at another size than the witness has seen. The log may try again.
    OtherOldSize,
    /// The tree is smaller than the one at which the proof begins.
    Shrunk,
    /// The tree has the size that the witness has seen, and another root.
    OtherRoot,
    /// The proof does not lead from the root that the witness has seen to the new one.
    NotExtended,
}

impl ConsistencyProof {
    /// Says whether the checkpoint extends `seen`, the last one that was accepted. The caller has checked
    /// the checkpoint's signature.
    pub fn extends(&self, seen: Option<&TreeCheckpoint>) -> Result<(), Objection> {
        let new = self.checkpoint.claimed();
        let (seen_size, seen_root) = seen.map_or((0, EMPTY_HASH), |seen| (seen.size, seen.root));
        if self.old_size > new.size {
            return Err(Objection::Shrunk);
        }
        if self.old_size != seen_size {
            return Err(Objection::OtherOldSize);
        }
        if new.size == seen_size && new.root != seen_root {
            return Err(Objection::OtherRoot);
        }
        let holds = match seen_size {
            0 => self.hashes.is_empty(),
            _ => check_tree(&self.hashes, new.size, new.root, seen_size, seen_root).is_ok(),
        };
        holds.then_some(()).ok_or(Objection::NotExtended)
    }
}

impl fmt::Display for ConsistencyProof {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "old {}", self.old_size)?;
        write_proof(out, &self.hashes)?;
        write!(out, "\n{}", self.checkpoint)
    }
}

impl FromStr for ConsistencyProof {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let (head, checkpoint) =
            text.split_once("\n\n").ok_or(Malformed("no checkpoint follows the proof"))?;
        let mut lines = head.split('\n');
        let old_size = lines.next().and_then(|line| number(line.strip_prefix("old ")?));
        Ok(Self {
            old_size: old_size.ok_or(Malformed("the first line is not `old SIZE`"))?,
            hashes: read_proof(lines)?,
            checkpoint: checkpoint.parse()?,
        })
    }
}
