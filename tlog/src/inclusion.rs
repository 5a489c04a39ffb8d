//! A tlog-proof: the text that shows, with no log at hand, that one leaf is in a signed tree.

use std::fmt;
use std::str::FromStr;

use crate::Unproven;
use crate::checkpoint::{SignedCheckpoint, TreeCheckpoint};
use crate::key::VerifierKey;
use crate::text::{Malformed, decode, encode, number, read_proof, write_proof};
use crate::tree::{Hash, check_record, record_hash};

const HEADING: &str = "c2sp.org/tlog-proof@v1";

#[derive(Clone, Debug, PartialEq)]
pub struct InclusionProof {
    /// Whatever the reader needs to make the leaf. Nothing signs it.
    pub extra: Vec<u8>,
    /// The leaf's position in the tree.
    pub index: u64,
    /// The siblings, from the leaf up.
    pub hashes: Vec<Hash>,
    pub checkpoint: SignedCheckpoint,
}

impl InclusionProof {
    /// Returns the checkpoint if the log has signed it, and `leaf` is the data at `index` of its tree.
    pub fn verify(&self, leaf: &[u8], key: &VerifierKey) -> Result<&TreeCheckpoint, Unproven> {
        let tree = self.checkpoint.verify(key)?;
        check_record(&self.hashes, tree.size, tree.root, self.index, record_hash(leaf))
            .or(Err(Unproven::NotIncluded))?;
        Ok(tree)
    }
}

impl fmt::Display for InclusionProof {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{HEADING}")?;
        if !self.extra.is_empty() {
            writeln!(out, "extra {}", encode(&self.extra))?;
        }
        writeln!(out, "index {}", self.index)?;
        write_proof(out, &self.hashes)?;
        write!(out, "\n{}", self.checkpoint)
    }
}

impl FromStr for InclusionProof {
    type Err = Malformed;

    fn from_str(text: &str) -> Result<Self, Malformed> {
        let text = text.strip_prefix(HEADING).and_then(|rest| rest.strip_prefix('\n'));
        let text = text.ok_or(Malformed("the first line is not c2sp.org/tlog-proof@v1"))?;
        let (head, checkpoint) =
            text.split_once("\n\n").ok_or(Malformed("no checkpoint follows the proof"))?;
        let mut lines = head.split('\n').peekable();
        let extra = lines.next_if(|line| line.starts_with("extra "));
        let extra = extra.map_or(Some(Vec::new()), |line| decode(&line["extra ".len()..]));
        let index = lines.next().and_then(|line| number(line.strip_prefix("index ")?));
        Ok(Self {
            extra: extra.ok_or(Malformed("the line `extra` is not in base64"))?,
            index: index.ok_or(Malformed("the line `index N` is missing"))?,
            hashes: read_proof(lines)?,
            checkpoint: checkpoint.parse()?,
        })
    }
}
