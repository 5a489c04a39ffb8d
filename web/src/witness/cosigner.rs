//! What a witness does with one request: it cosigns and remembers, or refuses, perhaps with an alarm.

use std::io;
use std::path::PathBuf;

use jiff::Timestamp;
use muster_tlog::witness::{ConsistencyProof, Objection};
use muster_tlog::{NoteSignature, SignedCheckpoint, SigningKey, Unproven, VerifierKey};

use super::folder::WitnessFolder;

pub struct Cosigner {
    pub folder: WitnessFolder,
    pub key: SigningKey,
    /// The keys of the logs that are witnessed.
    pub logs: Vec<VerifierKey>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Cosigned(NoteSignature),
    UnknownLog,
    Unsigned(Unproven),
    Refused { objection: Objection, seen_size: u64 },
}

/// A sign of a fork that the witness has not reported before.
pub struct Alarm {
    pub summary: String,
    /// The summary, the last checkpoint that was cosigned, and the request.
    pub report: PathBuf,
}

/// The part of an origin that a restore leaves as it is, and the epoch.
fn cluster_and_epoch(origin: &str) -> Option<(&str, u64)> {
    let (cluster, epoch) = origin.rsplit_once('/')?;
    Some((cluster, epoch.parse().ok()?))
}

impl Cosigner {
    /// The `&mut` makes checking and storing one step.
    pub fn add_checkpoint(
        &mut self,
        proof: ConsistencyProof,
        now: Timestamp,
    ) -> io::Result<(Verdict, Option<Alarm>)> {
        let new = proof.checkpoint.claimed();
        let Some(log) = self.logs.iter().find(|log| log.name() == new.origin) else {
            return Ok((Verdict::UnknownLog, self.alarm_if_restored(&proof, now)?));
        };
        if let Err(cause) = proof.checkpoint.verify(log) {
            return Ok((Verdict::Unsigned(cause), None));
        }
        let seen = self.folder.checkpoint(&new.origin)?;
        let Err(objection) = proof.extends(seen.as_ref().map(SignedCheckpoint::claimed)) else {
            let mut checkpoint = proof.checkpoint.with_signatures_of(log);
            let signature = checkpoint.cosignature(&self.key, now.as_second().unsigned_abs());
            checkpoint.add_signature(signature.clone());
            self.folder.keep(&checkpoint)?;
            return Ok((Verdict::Cosigned(signature), None));
        };
        let Some(seen) = seen else {
            return Ok((Verdict::Refused { objection, seen_size: 0 }, None));
        };
        let seen_size = seen.claimed().size;
        let size = new.size;
        let fork = match objection {
            _ if size == seen_size && new.root != seen.claimed().root => {
                Some(("conflict", format!("has signed two different trees of {size} leaves")))
            }
            // A controller that is told the witness's size sends this if its own tree is smaller.
            Objection::Shrunk if proof.old_size == seen_size => {
                Some(("shrunk", format!("has gone back from {seen_size} leaves to {size}")))
            }
            Objection::NotExtended if size > seen_size => Some((
                "rewritten",
                format!(
                    "has a tree of {size} leaves that does not begin with the {seen_size} that were cosigned"
                ),
            )),
            _ => None,
        };
        let alarm = match fork {
            Some((kind, what)) => self.raise(kind, &what, &seen, &proof, now)?,
            None => None,
        };
        Ok((Verdict::Refused { objection, seen_size }, alarm))
    }

    /// A restore gives a cluster a later epoch and another key, so nothing can show who sent this.
    fn alarm_if_restored(
        &self,
        proof: &ConsistencyProof,
        now: Timestamp,
    ) -> io::Result<Option<Alarm>> {
        let Some((cluster, epoch)) = cluster_and_epoch(&proof.checkpoint.claimed().origin) else {
            return Ok(None);
        };
        let epochs = self.logs.iter().filter_map(|log| {
            let (known_cluster, known_epoch) = cluster_and_epoch(log.name())?;
            (known_cluster == cluster).then_some((known_epoch, log.name()))
        });
        let Some((_, origin)) = epochs.max().filter(|(latest, _)| *latest < epoch) else {
            return Ok(None);
        };
        let Some(seen) = self.folder.checkpoint(origin)? else { return Ok(None) };
        let what = format!(
            "seems to have been restored: a checkpoint of epoch {epoch} came, whose key this witness lacks"
        );
        self.raise("restored", &what, &seen, proof, now)
    }

    fn raise(
        &self,
        kind: &str,
        what: &str,
        seen: &SignedCheckpoint,
        request: &ConsistencyProof,
        now: Timestamp,
    ) -> io::Result<Option<Alarm>> {
        let tree = seen.claimed();
        let summary = format!("{now:.0} the log {} {what}", tree.origin);
        let report = format!("{summary}\n\nLast cosigned:\n{seen}\nRefused:\n{request}");
        let kept =
            self.folder.keep_alarm(&format!("{}-{}-{kind}", tree.origin, tree.size), &report)?;
        Ok(kept.map(|report| Alarm { summary, report }))
    }
}

#[cfg(test)]
mod tests {
    use muster_tlog::tree::{node_hash, record_hash};
    use muster_tlog::{KeyRole, TreeCheckpoint};

    use super::*;

    fn log_key(origin: &str, seed: u8) -> SigningKey {
        SigningKey::from_seed(origin, KeyRole::Log, &[seed; 32]).unwrap()
    }

    /// A tree of one or two leaves, with the proof from `old_size`.
    fn proof(key: &SigningKey, leaves: &[u8], old_size: u64) -> ConsistencyProof {
        let hashes = Vec::from_iter(leaves.iter().map(|leaf| record_hash(&[*leaf])));
        let root = hashes.iter().copied().reduce(node_hash).unwrap();
        let origin = key.verifier().name().into();
        let checkpoint = TreeCheckpoint { origin, size: leaves.len() as u64, root }.sign(key);
        let hashes = if old_size == 1 { hashes[1..].to_vec() } else { Vec::new() };
        ConsistencyProof { old_size, hashes, checkpoint }
    }

    #[test]
    fn replays_and_strangers_raise_no_alarm_and_a_fork_raises_one() {
        let scratch = tempfile::tempdir().unwrap();
        let folder = WitnessFolder(scratch.path().into());
        let _lock = folder.lock().unwrap();
        let log = log_key("muster/lab/5", 1);
        let key = folder.key("auditor").unwrap();
        let mut cosigner = Cosigner { folder, key, logs: vec![log.verifier().clone()] };
        let mut add = |proof| {
            let (verdict, alarm) = cosigner.add_checkpoint(proof, Timestamp::UNIX_EPOCH).unwrap();
            (verdict, alarm.is_some())
        };
        let refused = |objection| Verdict::Refused { objection, seen_size: 2 };

        assert!(matches!(add(proof(&log, b"a", 0)), (Verdict::Cosigned(_), false)));
        assert!(matches!(add(proof(&log, b"ab", 1)), (Verdict::Cosigned(_), false)));
        assert_eq!(add(proof(&log, b"a", 0)), (refused(Objection::OtherOldSize), false));
        assert_eq!(add(proof(&log, b"ab", 9)), (refused(Objection::Shrunk), false));
        let stranger = add(proof(&log_key("muster/lab/5", 2), b"ax", 2));
        assert!(matches!(stranger, (Verdict::Unsigned(_), false)));
        for other in ["muster/lab/4", "muster/lob/6", "elsewhere"] {
            assert_eq!(add(proof(&log_key(other, 2), b"a", 0)), (Verdict::UnknownLog, false));
        }

        assert_eq!(add(proof(&log, b"ax", 2)), (refused(Objection::OtherRoot), true));
        assert_eq!(add(proof(&log, b"ax", 2)), (refused(Objection::OtherRoot), false));
        assert!(matches!(add(proof(&log, b"ab", 2)), (Verdict::Cosigned(_), false)));
    }
}
