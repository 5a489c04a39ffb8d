//! Proofs over small trees in memory, through their text.

use crate::tree::{self, Hash, HashReader};
use crate::witness::{ConsistencyProof, Objection};
use crate::*;

const ORIGIN: &str = "muster/lab/0";

struct Tree {
    size: u64,
    hashes: Vec<Hash>,
}

impl HashReader for Tree {
    fn read_hashes(&self, indexes: &[u64]) -> Result<Vec<Hash>, tree::Error> {
        Ok(indexes.iter().map(|&index| self.hashes[index as usize]).collect())
    }
}

fn log_key() -> SigningKey {
    SigningKey::from_seed(ORIGIN, KeyRole::Log, &[1; 32]).unwrap()
}

impl Tree {
    /// Each byte is one leaf.
    fn of(leaves: &str) -> Self {
        let mut tree = Self { size: 0, hashes: Vec::new() };
        for leaf in leaves.bytes() {
            tree.hashes.extend(tree::stored_hashes(tree.size, &[leaf], &tree).unwrap());
            tree.size += 1;
        }
        tree
    }

    fn checkpoint(&self) -> SignedCheckpoint {
        let root = tree::tree_hash(self.size, self).unwrap();
        TreeCheckpoint { origin: ORIGIN.into(), size: self.size, root }.sign(&log_key())
    }

    fn proof_from(&self, old_size: u64) -> ConsistencyProof {
        let hashes = tree::prove_tree(self.size, old_size, self).unwrap_or_default();
        let proof = ConsistencyProof { old_size, hashes, checkpoint: self.checkpoint() };
        proof.to_string().parse().unwrap()
    }
}

#[test]
fn a_key_survives_its_text_and_no_edit_of_it() {
    let key = log_key().verifier().clone();
    let text = key.to_string();
    assert_eq!(format!("\u{feff}{text}\r\n").parse(), Ok(key));
    assert!(text.replace("lab", "lob").parse::<VerifierKey>().is_err());
    assert!(text[..text.len() - 4].parse::<VerifierKey>().is_err());
    assert!(SigningKey::from_seed("a b", KeyRole::Log, &[0; 32]).is_err());
    assert_eq!(origin("my lab+\n", 7), "muster/mylab/7");
}

#[test]
fn a_checkpoint_holds_only_under_its_own_key() {
    let text = Tree::of("abc").checkpoint().to_string();
    let verify = |text: &str, key: SigningKey| {
        text.parse::<SignedCheckpoint>().unwrap().verify(key.verifier()).map(|tree| tree.size)
    };
    let key = |name, seed| SigningKey::from_seed(name, KeyRole::Log, &[seed; 32]).unwrap();
    assert_eq!(verify(&text, log_key()), Ok(3));
    assert!(matches!(verify(&text, key(ORIGIN, 2)), Err(Unproven::Unsigned(_))));
    assert!(matches!(verify(&text, key("muster/lab/9", 1)), Err(Unproven::OtherLog { .. })));
    let edited = text.replace("\n3\n", "\n4\n");
    assert!(matches!(verify(&edited, log_key()), Err(Unproven::BadSignature(_))));
    assert!(text.replace("\n3\n", "\n03\n").parse::<SignedCheckpoint>().is_err());
}

#[test]
fn a_cosignature_carries_its_time() {
    let witness = SigningKey::from_seed("auditor", KeyRole::Witness, &[3; 32]).unwrap();
    let mut checkpoint = Tree::of("abc").checkpoint();
    let cosignature = checkpoint.cosignature(&witness, 1_800_000_000);
    checkpoint.add_signature(cosignature.clone());
    let checkpoint: SignedCheckpoint = checkpoint.to_string().parse().unwrap();
    assert_eq!(checkpoint.cosigned_at(witness.verifier()), Ok(1_800_000_000));
    assert!(checkpoint.verify(log_key().verifier()).is_ok());

    let mut other = Tree::of("abd").checkpoint();
    other.add_signature(cosignature);
    assert!(matches!(other.cosigned_at(witness.verifier()), Err(Unproven::BadSignature(_))));
}

#[test]
fn an_inclusion_proof_holds_for_its_leaf_alone() {
    let tree = Tree::of("abcdefg");
    for (index, leaf) in (0..).zip("abcdefg".bytes()) {
        let hashes = tree::prove_record(tree.size, index, &tree).unwrap();
        let extra = vec![leaf; index as usize];
        let made = InclusionProof { extra, index, hashes, checkpoint: tree.checkpoint() };
        let proof: InclusionProof = made.to_string().parse().unwrap();
        assert_eq!(proof, made);
        assert!(proof.verify(&[leaf], log_key().verifier()).is_ok());
        assert_eq!(proof.verify(b"z", log_key().verifier()), Err(Unproven::NotIncluded));
    }
}

#[test]
fn only_a_tree_that_begins_with_the_seen_one_extends_it() {
    let leaves = "abcdefghi";
    for seen_size in 1..leaves.len() {
        let seen = Tree::of(&leaves[..seen_size]).checkpoint();
        let judge = |leaves: &str, old_size: usize| {
            Tree::of(leaves).proof_from(old_size as u64).extends(Some(seen.claimed()))
        };
        assert_eq!(judge(leaves, seen_size), Ok(()));
        assert_eq!(judge(&leaves[..seen_size], seen_size), Ok(()));
        assert_eq!(judge(leaves, seen_size - 1), Err(Objection::OtherOldSize));
        assert_eq!(judge(&leaves[..seen_size - 1], seen_size), Err(Objection::Shrunk));
        for changed in leaves[..seen_size].chars() {
            let rewritten = leaves.replace(changed, "X");
            assert_eq!(judge(&rewritten, seen_size), Err(Objection::NotExtended));
            assert_eq!(judge(&rewritten[..seen_size], seen_size), Err(Objection::OtherRoot));
        }
    }
    assert_eq!(Tree::of(leaves).proof_from(0).extends(None), Ok(()));
}
