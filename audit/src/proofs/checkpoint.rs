//! `muster log key`, and `muster log checkpoint`, which takes a checkpoint or checks a kept one.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::{Args, Subcommand};
use muster_client::console::Exit;
use muster_client::{ClusterConnection, console};
use muster_commands::queries::refusals::granted;
use muster_controller::audit::{CopiedLog, ReadProgress};
use muster_controller::replica::RedbHistoryStore;
use muster_controller::tree::{EventTree, SAVE_BYTES};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, CheckpointQuery};
use muster_tlog::witness::{ConsistencyProof, Objection};
use muster_tlog::{KeyRole, TreeCheckpoint};

use super::files::{fault, read, read_checkpoint, read_key};
use crate::progress::TerminalProgress;
use crate::source::LogSource;

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct LogCheckpointArgs {
    /// Also print the proof that the new checkpoint extends the one in this file
    #[arg(long, value_name = "FILE")]
    since: Option<PathBuf>,
    #[command(subcommand)]
    verb: Option<CheckpointVerb>,
}

#[derive(Subcommand)]
enum CheckpointVerb {
    /// Prove that the log still begins with the history of a kept checkpoint
    Verify(CheckpointVerifyArgs),
}

#[derive(Args)]
struct CheckpointVerifyArgs {
    /// A kept checkpoint or receipt
    file: PathBuf,
    /// What `muster log key` printed
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    #[command(flatten)]
    source: LogSource,
    /// Read what `muster log checkpoint --since` printed, and not the cluster
    #[arg(long, value_name = "FILE", conflicts_with = "from")]
    proof: Option<PathBuf>,
}

async fn ask(old_size: u64) -> Result<Answer, Exit> {
    let subject = Subject::Checkpoint(CheckpointQuery { old_size });
    granted(ClusterConnection::find()?.read(subject).await?)
}

async fn proof_from(old_size: u64) -> Result<ConsistencyProof, Exit> {
    ask(old_size).await?.proof.parse().map_err(Exit::error)
}

pub async fn print_log_key() -> Result<(), Exit> {
    console::print(ask(0).await?.log_key + "\n")
}

impl LogCheckpointArgs {
    pub async fn run(self) -> Result<(), Exit> {
        if let Some(CheckpointVerb::Verify(verify)) = self.verb {
            return verify.run().await;
        }
        let Some(path) = self.since else {
            return console::print(proof_from(0).await?.checkpoint.to_string());
        };
        let kept = read_checkpoint(&path)?;
        let proof = proof_from(kept.claimed().size).await?;
        check_extension(&proof, kept.claimed(), &path)?;
        console::print(proof.to_string())
    }
}

impl CheckpointVerifyArgs {
    async fn run(self) -> Result<(), Exit> {
        let key = read_key(&self.key, KeyRole::Log)?;
        let signed = read_checkpoint(&self.file)?;
        let kept = signed.verify(&key).map_err(|cause| fault(&self.file, cause))?;
        let holder = if let Some(copy) = self.source.copy()? {
            check_copy(&copy, kept, &self.file)?;
            "The copy".into()
        } else if let Some(path) = &self.proof {
            let proof: ConsistencyProof = read(path, "a consistency proof")?;
            let later = proof.checkpoint.verify(&key).map_err(|cause| fault(path, cause))?;
            check_extension(&proof, kept, &self.file)?;
            format!("The checkpoint of {} leaves", later.size)
        } else {
            check_extension(&proof_from(kept.size).await?, kept, &self.file)?;
            "The cluster's log".into()
        };
        let TreeCheckpoint { origin, size, .. } = kept;
        console::print(format!("{holder} begins with the {size} leaves that {origin} signed.\n"))
    }
}

fn cut_off(path: &Path, kept: &TreeCheckpoint, size: u64) -> Exit {
    fault(path, format_args!("the checkpoint has {} leaves, and the log only {size}", kept.size))
}

fn rewritten(path: &Path, kept: &TreeCheckpoint) -> Exit {
    fault(path, format_args!("the log's first {} leaves are not the checkpoint's", kept.size))
}

fn check_extension(
    proof: &ConsistencyProof,
    kept: &TreeCheckpoint,
    path: &Path,
) -> Result<(), Exit> {
    proof.extends(Some(kept)).map_err(|objection| match objection {
        Objection::Shrunk => cut_off(path, kept, proof.checkpoint.claimed().size),
        Objection::OtherRoot | Objection::NotExtended => rewritten(path, kept),
        Objection::OtherOldSize => {
            let sizes = format!("{} leaves, and the proof begins at {}", kept.size, proof.old_size);
            fault(path, format_args!("the checkpoint has {sizes}"))
        }
    })
}

/// Builds the copy's tree in a temporary folder, as far as the checkpoint goes.
fn check_copy(copy: &CopiedLog, kept: &TreeCheckpoint, path: &Path) -> Result<(), Exit> {
    let folder = tempfile::tempdir().map_err(Exit::error)?;
    let store = RedbHistoryStore::open(folder.path(), || {}).map_err(Exit::error)?;
    let mut tree = EventTree::open(Arc::new(store), SAVE_BYTES, |_| false);
    let mut reader = copy.reader().map_err(Exit::error)?;
    let sizes = ReadProgress::new(&reader);
    let mut bar = TerminalProgress::new("hashing");
    loop {
        match tree.root_at(kept.size).map_err(Exit::error)? {
            Some(root) if root == kept.root => return Ok(()),
            Some(_) => return Err(rewritten(path, kept)),
            None => bar.set(sizes.of(&reader)),
        }
        let first = tree.next_index();
        let entries = reader.by_ref().map(|entry| entry.map_err(std::io::Error::other));
        tree.advance(entries, true).map_err(Exit::error)?;
        if tree.next_index() == first {
            return Err(cut_off(path, kept, tree.size()));
        }
    }
}
