//! Checks the controllers' Merkle trees, and the checkpoints and receipts that are made from them.

use std::collections::BTreeMap;

use muster_proto::v1::{Answer, ControllerStatus};
use muster_tlog::witness::ConsistencyProof;
use muster_tlog::{InclusionProof, KeyRole, SigningKey, VerifierKey};

use super::checker::ClusterChecker;
use super::{Rule, RuleResult, require};

pub const CHECKPOINT_SEED: [u8; 32] = [1; 32];
const RECEIPT_BYTES: usize = 8 << 10;

/// Every root that a controller has reported, by the size of its tree.
#[derive(Default)]
pub struct TreeRoots(BTreeMap<u64, Vec<u8>>);

impl TreeRoots {
    pub fn reported(&mut self, status: &ControllerStatus) -> RuleResult {
        let ControllerStatus { name, tree_size, tree_root, .. } = status;
        let first = self.0.entry(*tree_size).or_insert_with(|| tree_root.to_vec());
        let agrees = *tree_size == 0 || first == tree_root;
        require!(SameDigest, agrees, "{name} has another tree of {tree_size} leaves");
        Ok(())
    }
}

fn key(origin: &str) -> RuleResult<VerifierKey> {
    let key = SigningKey::from_seed(origin, KeyRole::Log, &CHECKPOINT_SEED).map_err(misread)?;
    Ok(key.verifier().clone())
}

fn misread(cause: impl ToString) -> super::Violation {
    Rule::Reads.broken(cause)
}

/// The checkpoint must cover the first `entries` of the log, and have the root that all report.
pub fn check_checkpoint(checker: &ClusterChecker, entries: u64, answer: &Answer) -> RuleResult {
    let proof: ConsistencyProof = answer.proof.parse().map_err(misread)?;
    let tree =
        proof.checkpoint.verify(&answer.log_key.parse().map_err(misread)?).map_err(misread)?;
    let events = checker.events.iter().filter(|((index, _), _)| *index < entries).count();
    let is_reported = checker.tree_roots.0.get(&tree.size).is_none_or(|it| it[..] == tree.root.0);
    require!(Reads, is_reported && tree.size >= events as u64, "the checkpoint is {tree:?}");
    Ok(())
}

/// The receipt must prove the job's record as the log has it. Returns the attempt's number, and its state
/// as the leaf names it.
pub fn check_receipt(
    checker: &ClusterChecker,
    job: u64,
    answer: &Answer,
) -> RuleResult<(usize, String)> {
    let proof: InclusionProof = answer.proof.parse().map_err(misread)?;
    proof.verify(&proof.extra, &key(&proof.checkpoint.claimed().origin)?).map_err(misread)?;
    let leaf = String::from_utf8_lossy(&proof.extra);
    let lines = BTreeMap::from_iter(leaf.lines().filter_map(|line| line.split_once(' ')));
    let number = |key| lines.get(key).and_then(|value| value.parse::<u64>().ok());
    let attempt = number("attempt").unwrap_or(0) as usize;
    let state = format!("JOB_STATE_{}", lines.get("state").unwrap_or(&""));

    let logged_job = checker.audit.jobs.get(&job);
    let logged = logged_job.and_then(|logged_job| logged_job.attempts.get(attempt));
    let agrees = logged_job.zip(logged).is_some_and(|(logged_job, logged)| {
        let cpu_seconds = number("cpus").unwrap_or(0) * number("elapsed-s").unwrap_or(0);
        let earlier: u64 = logged_job.attempts[..attempt].iter().map(|it| it.cpu_seconds()).sum();
        let shown_earlier = number("earlier-cpu-s").unwrap_or(earlier);
        let has_its_end = logged.state().as_str_name() == state
            && earlier + logged.cpu_seconds() == shown_earlier + cpu_seconds;
        let is_one_task = number("task-count") == Some(1);
        let task = number("tasks").filter(|_| is_one_task);
        number("job") == Some(job)
            && number("uid") == Some(logged_job.owner.uid.into())
            && (number("end-ms").is_none() || has_its_end)
            && (shown_earlier == earlier || number("lost-nodes").is_some())
            && task.is_none_or(|task| logged_job.tasks.iter().eq([&(task as u32)]))
    });
    require!(Reads, agrees, "a receipt has {leaf:?}, and the log has {logged:?}");
    require!(Reads, answer.proof.len() < RECEIPT_BYTES, "a receipt is long: {leaf:?}");
    Ok((attempt, state))
}
