//! Rebuilds the state from one controller's files alone, and compares it with every digest that any
//! replica ever had.

use std::ops::ControlFlow;

use muster_controller::audit::LogVerifier;
use muster_controller::replica::digest;
use muster_core::state::State;
use muster_proto::v1::Batch;
use muster_proto::v1::verification::Result as Outcome;
use muster_raft::{AttachmentPacks, Disk, LogReader};
use prost::Message;

use super::checker::ClusterChecker;
use super::policy::PolicyChecker;
use super::{Rule, RuleResult, require};

/// Reads the committed entries on a disk, which must be exactly those that were ever applied.
fn read(checker: &ClusterChecker, disk: impl Disk) -> RuleResult<Vec<muster_raft::Committed>> {
    let entries = LogReader::new(disk).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries = entries.map_err(|error| Rule::Readable.broken(error))?;
    let is_whole = entries.iter().map(|entry| &entry.position).eq(&checker.positions);
    let found = entries.len();
    let due = checker.entries();
    require!(OneHistory, is_whole, "a disk's {found} entries are not the {due} that were applied");
    Ok(entries)
}

/// Verifies a disk as `muster log verify` does. No run may leave a fault for that to find.
fn verify(checker: &ClusterChecker, disk: impl Disk + Clone) -> RuleResult {
    let reader = LogReader::new(disk.clone()).map_err(|error| Rule::Readable.broken(error))?;
    let packs = Some(AttachmentPacks::new(disk));
    let through = Some(checker.entries() - 1);
    let verifier =
        LogVerifier { reader, packs, through, heads: Vec::new(), digests: checker.digests.clone() };
    let result = verifier.run(|_, _| ControlFlow::Continue(()), |_| false).result;
    require!(SameDigest, matches!(result, Some(Outcome::Sound(_))), "verifying gives {result:?}");
    Ok(())
}

/// `disks` belong to controllers that have applied every entry and are idle.
pub fn replay(
    checker: &ClusterChecker,
    disks: impl IntoIterator<Item = impl Disk + Clone>,
) -> RuleResult {
    let mut entries = Vec::new();
    for disk in disks {
        checker.audit.check_packs(disk.clone())?;
        if std::mem::replace(&mut entries, read(checker, disk.clone())?).is_empty() {
            verify(checker, disk)?;
        }
    }
    let mut state = State::default();
    let mut policy = PolicyChecker::default();
    for entry in entries {
        let index = entry.position.index;
        if let Some(body) = entry.body {
            let batch = Batch::decode(body).map_err(|error| Rule::Readable.broken(error))?;
            if state.accepts(&batch, entry.position.term).is_some() {
                policy.follow(index, batch.clone())?;
            }
            let applied = state.apply(&batch, entry.position.term);
            applied.map_err(|error| Rule::SameDigest.broken(format!("entry {index}: {error}")))?;
        }
        let is_sampled = index.is_multiple_of(4);
        require!(
            SameDigest,
            !is_sampled || state.has_true_indexes(),
            "an index is wrong at entry {index}"
        );
        let agrees = checker.digests.get(&index).is_none_or(|live| *live == digest(&state));
        require!(SameDigest, agrees, "a replay differs from the replicas at entry {index}");
    }
    Ok(())
}
