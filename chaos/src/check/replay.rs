//! Rebuilds the state from one controller's files alone, and compares it with every digest that any
//! replica ever had.

use std::ops::ControlFlow;

use muster_controller::audit::Verifier;
use muster_controller::replica::digest;
use muster_core::state::State;
use muster_proto::v1::Batch;
use muster_proto::v1::verification::Result as Outcome;
use muster_raft::{Disk, Packs, Reader};
use prost::Message;

use super::witness::Witness;
use super::{Rule, Verdict, require};

/// The committed entries on a disk, which must be all that were ever applied.
fn read(witness: &Witness, disk: impl Disk) -> Verdict<Vec<muster_raft::Committed>> {
    let entries = Reader::new(disk).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries = entries.map_err(|error| Rule::Readable.broken(error))?;
    let is_whole = entries.iter().map(|entry| &entry.position).eq(&witness.positions);
    let (found, due) = (entries.len(), witness.entries());
    require!(OneHistory, is_whole, "a disk's {found} entries are not the {due} that were applied");
    Ok(entries)
}

/// As `muster log verify` does, which must find no fault in any run.
fn verify(witness: &Witness, disk: impl Disk + Clone) -> Verdict {
    let reader = Reader::new(disk.clone()).map_err(|error| Rule::Readable.broken(error))?;
    let (packs, through) = (Some(Packs::new(disk)), Some(witness.entries() - 1));
    let verifier =
        Verifier { reader, packs, through, heads: Vec::new(), digests: witness.digests.clone() };
    let result = verifier.run(|_, _| ControlFlow::Continue(()), |_| false).result;
    require!(SameDigest, matches!(result, Some(Outcome::Sound(_))), "verifying gives {result:?}");
    Ok(())
}

/// `disks` are those of controllers that have applied everything and come to rest.
pub fn replay(witness: &Witness, disks: impl IntoIterator<Item = impl Disk + Clone>) -> Verdict {
    let mut entries = Vec::new();
    for disk in disks {
        witness.audit.check_packs(disk.clone())?;
        if std::mem::replace(&mut entries, read(witness, disk.clone())?).is_empty() {
            verify(witness, disk)?;
        }
    }
    let mut state = State::default();
    for entry in entries {
        let index = entry.position.index;
        if let Some(body) = entry.body {
            let batch = Batch::decode(body).map_err(|error| Rule::Readable.broken(error))?;
            let applied = state.apply(&batch, entry.position.term);
            applied.map_err(|error| Rule::SameDigest.broken(format!("entry {index}: {error}")))?;
        }
        let is_sampled = index.is_multiple_of(4);
        require!(
            SameDigest,
            !is_sampled || state.has_true_indexes(),
            "an index is wrong at entry {index}"
        );
        let agrees = witness.digests.get(&index).is_none_or(|live| *live == digest(&state));
        require!(SameDigest, agrees, "a replay differs from the replicas at entry {index}");
    }
    Ok(())
}
