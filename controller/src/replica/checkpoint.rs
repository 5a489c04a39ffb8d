//! Encodes a checkpoint: the facts at one log position, so that a restart need not replay what came
//! before. The encoding is a BLAKE3 hash, followed by the bytes that it covers: the layout, a
//! header and the facts.

use std::io;

use muster_core::facts::Facts;
use muster_core::index::IndexedFacts;
use muster_raft::Position;
use serde::{Deserialize, Serialize};

use super::codec;
use super::codec::LAYOUT;

/// A hash of the facts. It is equal on all controllers whose states are equal.
pub type StateDigest = [u8; 32];

pub fn digest(state: &IndexedFacts) -> StateDigest {
    let mut hasher = io::BufWriter::new(blake3::Hasher::new());
    codec::encode_into(state.facts(), &mut hasher);
    hasher.into_inner().expect("hashing cannot fail").finalize().into()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CheckpointHeader {
    pub position: Position,
    /// The total size of all records up to that position.
    pub log_bytes: u64,
}

pub struct EncodedCheckpoint {
    pub bytes: Vec<u8>,
    /// Where in `bytes` the facts begin.
    facts_at: usize,
}

impl EncodedCheckpoint {
    /// The same as [`digest`], without encoding the facts again.
    pub fn digest(&self) -> StateDigest {
        blake3::hash(&self.bytes[self.facts_at..]).into()
    }
}

pub fn encode(header: CheckpointHeader, state: &IndexedFacts) -> EncodedCheckpoint {
    let mut bytes = vec![0; blake3::OUT_LEN];
    codec::encode_into(&(LAYOUT, header), &mut bytes);
    let facts_at = bytes.len();
    codec::encode_into(state.facts(), &mut bytes);
    let (hash, body) = bytes.split_at_mut(blake3::OUT_LEN);
    hash.copy_from_slice(blake3::hash(body).as_bytes());
    EncodedCheckpoint { bytes, facts_at }
}

pub fn decode(bytes: &[u8]) -> io::Result<(CheckpointHeader, Facts)> {
    let whole =
        bytes.split_at_checked(blake3::OUT_LEN).filter(|(hash, body)| blake3::hash(body) == **hash);
    let (_, body) = whole.ok_or_else(|| io::Error::other("it is damaged"))?;
    if codec::decode::<String>(body)? != LAYOUT {
        return Err(io::Error::other("another version wrote it"));
    }
    let (_, header, facts): (String, CheckpointHeader, Facts) = codec::decode(body)?;
    Ok((header, facts))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_checkpoint_reads_back_only_if_it_is_whole(
            (index, term, hash) in any::<(u64, u64, [u8; 32])>(),
            place: prop::sample::Index,
            bit in 0..8u8,
        ) {
            let header = CheckpointHeader { position: Position { index, term, hash }, log_bytes: 0 };
            let mut bytes = encode(header, &IndexedFacts::default()).bytes;
            prop_assert_eq!(decode(&bytes).unwrap().0, header);
            let place = place.index(bytes.len());
            prop_assert!(decode(&bytes[..place]).is_err());
            bytes[place] ^= 1u8 << bit;
            prop_assert!(decode(&bytes).is_err());
        }
    }
}
