//! A checkpoint: the facts at one log position, so that a restart need not replay what came before.
//! It is a BLAKE3 hash, then the bytes that it covers: a header, and the facts.

use std::io;

use muster_core::state::{Facts, State};
use muster_raft::Position;

use super::codec::{self, LAYOUT};

/// Equal on every controller whose state is equal.
pub type Digest = [u8; 32];

pub fn digest(state: &State) -> Digest {
    let mut hasher = io::BufWriter::new(blake3::Hasher::new());
    codec::encode_into(state.facts(), &mut hasher);
    hasher.into_inner().expect("hashing cannot fail").finalize().into()
}

pub fn encode(position: Position, state: &State) -> Vec<u8> {
    let mut bytes = vec![0; blake3::OUT_LEN];
    codec::encode_into(&(LAYOUT, position, state.facts()), &mut bytes);
    let (hash, body) = bytes.split_at_mut(blake3::OUT_LEN);
    hash.copy_from_slice(blake3::hash(body).as_bytes());
    bytes
}

pub fn decode(bytes: &[u8]) -> io::Result<(Position, State)> {
    let whole =
        bytes.split_at_checked(blake3::OUT_LEN).filter(|(hash, body)| blake3::hash(body) == **hash);
    let (_, body) = whole.ok_or_else(|| io::Error::other("it is damaged"))?;
    if codec::decode::<String>(body)? != LAYOUT {
        return Err(io::Error::other("another version wrote it"));
    }
    let (_, position, facts): (String, Position, Facts) = codec::decode(body)?;
    Ok((position, facts.into()))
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
            let position = Position { index, term, hash };
            let mut bytes = encode(position, &State::default());
            prop_assert_eq!(decode(&bytes).unwrap().0, position);
            let place = place.index(bytes.len());
            prop_assert!(decode(&bytes[..place]).is_err());
            bytes[place] ^= 1u8 << bit;
            prop_assert!(decode(&bytes).is_err());
        }
    }
}
