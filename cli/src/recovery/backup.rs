//! `muster backup`: a copy of the log and all that a restore needs, taken while the controller runs.

use std::collections::BTreeMap;
use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use muster_audit::{TerminalProgress, unsigned_head};
use muster_client::BlockingClient;
use muster_controller::audit::{CopiedLog, LogVerifier};
use muster_controller::data::LogMirror;
use muster_proto::Address;
use muster_proto::json::Json;
use muster_proto::tls::{Authority, TlsFolder};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Head, HeadQuery};

use crate::host::ControllerFolders;
use crate::output::{print, replace_file};

const HEAD: &str = "head.json";
/// How long to wait for the leader's signed head. This is longer than an election.
const PATIENCE: Duration = Duration::from_secs(5);
/// The pause between tries. This is longer than a controller takes to write down its commit index.
const PAUSE: Duration = Duration::from_millis(250);
const TRIES: usize = 8;

#[derive(Args)]
pub struct BackupArgs {
    /// Where to. If it holds an earlier backup of this cluster, only what is new is copied
    folder: PathBuf,
    #[command(flatten)]
    source: ControllerFolders,
}

impl BackupArgs {
    pub fn run(self) -> Result<()> {
        let folder = &self.folder;
        let source = CopiedLog::at(&self.source.data());
        let authority = Authority::open(&self.source.credentials());
        let authority = authority.context("run this as root on a controller's host")?;
        source.reader()?;
        let is_foreign =
            folder.read_dir().is_ok_and(|mut names| {
                names.any(|entry| entry.is_ok_and(|entry| entry.file_name() != "lost+found"))
            }) && !["identity", "identity.new"].iter().any(|name| folder.join(name).exists());
        ensure!(!is_foreign, "{} holds other files; name an empty folder", folder.display());

        let owner = Address { name: "a backup".into(), host: String::new(), port: 0 };
        let mut mirror = LogMirror::open(folder, &owner)?;
        let had = mirror.head().map_or(0, |head| head.index + 1);
        // Even a first backup may copy an attachment just before the controller erases it.
        let erased_through = kept_head(folder)?.map_or(0, |head| head.index);
        let signed = signed_head();
        let mut pull = |through| {
            let mut bar = TerminalProgress::new("copying");
            mirror.pull(&source, through, erased_through, |progress| bar.set(progress))?;
            let last = mirror.head().map_or(0, |head| head.index);
            let heads = Vec::from_iter(signed.clone());
            ensure!(
                heads.iter().all(|it| it.index <= last),
                "this controller lags behind the leader"
            );
            verify(folder, last, heads)
        };
        // The controller's files change while they are read. They may not reach the signed head yet, or
        // may have lost an attachment to a later erasure. Both are cured by trying again.
        let mut pulled = pull(signed.as_ref().map_or(u64::MAX, |head| head.index));
        for _ in 1..TRIES {
            if pulled.as_ref().is_err_and(|error| !is_final(error)) {
                std::thread::sleep(PAUSE);
                pulled = pull(u64::MAX);
            }
        }
        let head = pulled?;
        let head = signed.filter(|signed| signed.index == head.index).unwrap_or(head);
        authority.save(&ca(folder))?;
        replace_file(&folder.join(HEAD), |new| fs::write(new, head.to_json() + "\n"))?;
        let added = head.index + 1 - had;
        print(format!(
            "Copied {added} new entries. The backup is sound, up to #{} {}\n",
            head.index, head.hash
        ))
    }
}

fn is_final(error: &anyhow::Error) -> bool {
    use muster_raft::StoreError::{Diverged, Io};
    matches!(error.downcast_ref(), Some(Diverged { .. } | Io { .. }))
}

/// Asks the leader for its head. Every command that was acknowledged before now is at or before that
/// entry.
fn signed_head() -> Option<Head> {
    let ask = || {
        BlockingClient::connect()?.with_retry_timeout(PATIENCE).read(Subject::Head(HeadQuery {}))
    };
    let warn =
        |error: &_| eprintln!("muster: warning: copying only what this controller has: {error}");
    ask().inspect_err(warn).ok()?.head
}

pub fn ca(backup: &Path) -> TlsFolder {
    TlsFolder::at(backup.join("ca"))
}

/// Reads the head of the last backup that was finished in this folder.
pub fn kept_head(backup: &Path) -> Result<Option<Head>> {
    let path = backup.join(HEAD);
    let read = || anyhow::Ok(Head::all_from_json(&fs::read_to_string(&path)?)?.pop());
    if path.exists() { read().with_context(|| path.display().to_string()) } else { Ok(None) }
}

/// Checks every byte of a backup and replays every event, up to the entry `through`.
pub fn verify(backup: &Path, through: u64, heads: Vec<Head>) -> Result<Head> {
    let copy = CopiedLog::at(backup);
    let mut bar = TerminalProgress::new("verifying");
    let reader = copy.reader()?;
    let packs = copy.packs();
    let through = Some(through);
    let verifier = LogVerifier { reader, packs, through, heads, digests: BTreeMap::new() };
    let progress = |_: &_, progress| {
        bar.set(progress);
        ControlFlow::Continue(())
    };
    unsigned_head(&verifier.run(progress, |_| false))
        .map_err(|flaw| anyhow!("the backup is {flaw}"))
}
