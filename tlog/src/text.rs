//! The pieces of text that the formats share: numbers, base64 and lines of hashes.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::tree::Hash;

/// A proof has one hash for each level of the tree.
const PROOF_HASHES: usize = 63;

/// Text that is not in the format. The message says what is wrong with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub &'static str);

/// A number with no sign and no leading zero.
pub fn number(text: &str) -> Option<u64> {
    text.parse().ok().filter(|number: &u64| number.to_string() == text)
}

pub fn decode(text: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(text).ok()
}

pub fn encode(bytes: &[u8]) -> String {
    BASE64_STANDARD.encode(bytes)
}

pub fn read_proof<'a>(lines: impl Iterator<Item = &'a str>) -> Result<Vec<Hash>, Malformed> {
    let hashes: Result<Vec<Hash>, _> = lines.take(PROOF_HASHES + 1).map(Hash::parse_hash).collect();
    match hashes {
        Ok(hashes) if hashes.len() <= PROOF_HASHES => Ok(hashes),
        Ok(_) => Err(Malformed("the proof has more than 63 hashes")),
        Err(_) => Err(Malformed("a line of the proof is not a SHA-256 hash in base64")),
    }
}

pub fn write_proof(out: &mut fmt::Formatter, hashes: &[Hash]) -> fmt::Result {
    hashes.iter().try_for_each(|hash| writeln!(out, "{hash}"))
}
