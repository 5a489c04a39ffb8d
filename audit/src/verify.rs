//! `muster log verify`, which checks every byte and replays every event, and `muster log head`, which
//! prints the log's last index and hash.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use clap::Args;
use jiff::tz::TimeZone;
use muster_client::console::Exit;
use muster_client::visible::visible;
use muster_client::{ClusterConnection, console};
use muster_commands::queries::refusals::granted;
use muster_controller::audit::{CopiedLog, LogVerifier, damage};
use muster_proto::json::Json;
use muster_proto::v1::query::Subject;
use muster_proto::v1::verification::{Flaw, Result as Outcome, Sound};
use muster_proto::v1::{Head, HeadQuery, Verification, VerifyRequest};

use super::fairness::PolicyArgs;
use super::progress::TerminalProgress;
use super::source::LogSource;
use super::{PROGRAM_NAME, log_time};

/// The limit on all files of heads together. It allows about ten thousand heads, which fit in one
/// request.
const HEAD_BYTES: u64 = 12 << 20;

#[derive(Args)]
pub struct LogVerifyArgs {
    #[command(flatten)]
    source: LogSource,
    /// Also check a copy of the same controller's `attachments` folder
    #[arg(long, value_name = "DIR", requires = "from")]
    attachments: Option<PathBuf>,
    /// Prove that the log still holds the heads in this file
    #[arg(long, value_name = "FILE")]
    head: Vec<PathBuf>,
    #[command(flatten)]
    policy: PolicyArgs,
}

#[derive(Args)]
pub struct LogHeadArgs {
    #[command(flatten)]
    source: LogSource,
}

impl LogHeadArgs {
    pub async fn run(self) -> Result<(), Exit> {
        let head = match self.source.copy()? {
            None => signed_head(&mut ClusterConnection::find()?).await?,
            Some(copy) => {
                let checked = check_copy(&CopiedLog { attachments: None, ..copy }, Vec::new());
                let head = unsigned_head(&checked).map_err(Exit::error)?;
                console::notice(PROGRAM_NAME, "a copy has no key, so this head is not signed");
                head
            }
        };
        console::print(head.to_json() + "\n")
    }
}

/// Makes an unsigned head for the end of a verified log. The error says why the log is not sound.
pub fn unsigned_head(checked: &Verification) -> Result<Head, String> {
    let Sound { cluster, time_ms, hash, epoch, .. } = sound(checked)?.clone();
    let index = checked.entries - 1;
    let hash = hex::encode(hash);
    Ok(Head { cluster, index, hash, time_ms, epoch, ..Head::default() })
}

async fn signed_head(connection: &mut ClusterConnection) -> Result<Head, Exit> {
    let answer = granted(connection.read(Subject::Head(HeadQuery {})).await?)?;
    Ok(answer.head.ok_or(muster_client::Error::UnexpectedReply)?)
}

impl LogVerifyArgs {
    pub async fn run(self) -> Result<(), Exit> {
        let policy = self.policy.check()?;
        let mut heads = Vec::new();
        let mut room = HEAD_BYTES;
        for path in &self.head {
            let read = read_heads(path, &mut room);
            heads.extend(
                read.map_err(|cause| Exit::error(format_args!("{}: {cause}", path.display())))?,
            );
        }
        let copy = self
            .source
            .copy()?
            .map(|copy| CopiedLog { attachments: self.attachments.or(copy.attachments), ..copy });
        let VerificationReport { facts, faults } = check(copy, heads).await?;
        let lines =
            facts.iter().map(|(name, value)| format!("{name:12} {}\n", visible(value.as_bytes())));
        console::print(String::from_iter(lines))?;
        if !faults.is_empty() {
            return Err(faults.iter().fold(Exit::silent(1), Exit::and_error));
        }
        console::print("The log is sound.\n")?;
        match policy {
            Some(policy) => policy.run(&self.source).await,
            None => Ok(()),
        }
    }
}

/// What a verification found. The log is sound if there are no faults.
#[derive(Clone)]
pub struct VerificationReport {
    pub facts: Vec<(&'static str, String)>,
    pub faults: Vec<String>,
}

/// Verifies a copy or, without one, every controller's own files. The log must still hold each of
/// `heads`.
pub async fn check(copy: Option<CopiedLog>, heads: Vec<Head>) -> Result<VerificationReport, Exit> {
    let (checked, attachments) = match copy {
        None => (check_cluster(heads.clone()).await?, true),
        Some(copy) => (vec![check_copy(&copy, heads.clone())], copy.attachments.is_some()),
    };
    Ok(summarise(&checked, attachments, &heads))
}

fn read_heads(path: &Path, room: &mut u64) -> Result<Vec<Head>, Box<dyn std::error::Error>> {
    let mut text = String::new();
    let length = File::open(path)?.take(*room + 1).read_to_string(&mut text)?;
    *room = room
        .checked_sub(length as u64)
        .ok_or(format!("heads may take {HEAD_BYTES} bytes; the last one proves all before it"))?;
    let heads = Head::all_from_json(text.trim_start_matches('\u{feff}'));
    let heads = heads.map_err(|cause| format!("not what `muster log head` prints: {cause}"))?;
    match heads.is_empty() || heads.iter().any(|head| head.hash.is_empty()) {
        true => Err("it holds no head".into()),
        false => Ok(heads),
    }
}

pub(crate) fn check_copy(copy: &CopiedLog, heads: Vec<Head>) -> Verification {
    let reader = match copy.reader() {
        Ok(reader) => reader,
        Err(error) => {
            return Verification {
                result: Some(Outcome::Flaw(damage(0, error))),
                ..<_>::default()
            };
        }
    };
    let mut bar = TerminalProgress::new("verifying");
    let verifier =
        LogVerifier { reader, packs: copy.packs(), through: None, heads, digests: BTreeMap::new() };
    verifier.run(
        |_: &Verification, progress| {
            bar.set(progress);
            ControlFlow::Continue(())
        },
        |_| false,
    )
}

/// Checks each controller's files against `heads` and against the leader's present head.
async fn check_cluster(mut heads: Vec<Head>) -> Result<Vec<Verification>, Exit> {
    let mut connection = ClusterConnection::find()?;
    let head = signed_head(&mut connection).await?;
    let through = head.index;
    heads.push(head);
    let mut reports = connection.verify(VerifyRequest { through, heads }).await?;
    let mut bar = TerminalProgress::new("verifying");
    let mut latest = BTreeMap::new();
    let broken = |status: tonic::Status| {
        Exit::error(format_args!("the check broke off: {}", status.message()))
    };
    while let Some(report) = reports.message().await.map_err(broken)? {
        latest.insert(report.controller.clone(), report);
        let busy = latest.values().filter(|it| it.result.is_none()).map(|it| it.entries);
        bar.set((busy.min().unwrap_or(through), through));
    }
    Ok(latest.into_values().collect())
}

fn sound(checked: &Verification) -> Result<&Sound, String> {
    let whose = if checked.controller.is_empty() {
        String::new()
    } else {
        format!("{}: ", checked.controller)
    };
    Err(match &checked.result {
        Some(Outcome::Sound(sound)) => return Ok(sound),
        Some(Outcome::Flaw(Flaw { index, file, cause, .. })) if file.is_empty() => {
            format!("{whose}bad from #{index}: {cause}")
        }
        Some(Outcome::Flaw(Flaw { index, file, offset, cause })) => {
            format!("{whose}bad from #{index}, in {file} at offset {offset}: {cause}")
        }
        Some(Outcome::Excuse(excuse)) => format!("{whose}not checked: {excuse}"),
        None => format!("{whose}not checked to the end"),
    })
}

pub(crate) fn summarise(
    all: &[Verification],
    had_attachments: bool,
    heads: &[Head],
) -> VerificationReport {
    let good = Vec::from_iter(all.iter().filter_map(|it| Some((it, sound(it).ok()?))));
    let mut faults = Vec::from_iter(all.iter().filter_map(|it| sound(it).err()));
    let Some(&(first, agreed)) = good.first() else {
        faults.extend(all.is_empty().then(|| "no controller reported".into()));
        return VerificationReport { facts: Vec::new(), faults };
    };
    // During an upgrade, two releases may encode the same state differently, so only the logs' hashes
    // can be compared.
    let agrees = |other: &Sound| {
        if other.layout == agreed.layout { other == agreed } else { other.hash == agreed.hash }
    };
    let differing = good.iter().filter(|(_, sound)| !agrees(sound));
    faults.extend(differing.map(|(checked, _)| {
        format!("{} and {} come to different states", first.controller, checked.controller)
    }));

    let mut facts = vec![
        ("cluster", agreed.cluster.clone()),
        ("head", format!("#{} {}", first.entries - 1, hex::encode(&agreed.hash))),
        ("time", log_time::format(agreed.time_ms, &TimeZone::system())),
        ("digest", hex::encode(&agreed.digest)),
        ("events", first.events.to_string()),
        ("void entries", first.void_batches.to_string()),
        (
            "attachments",
            match had_attachments {
                true => format!("{} sound, {} erased", first.attachments, first.erased_attachments),
                false => "none were supplied, so scripts and environments were not checked".into(),
            },
        ),
        ("kept heads", proof(heads)),
    ];
    if agreed.epoch > 0 {
        let began = log_time::of_epoch(agreed.epoch);
        let lost = "so it may lack what was logged, stated or closed before then";
        facts.push(("forked", format!("restored or rebuilt at {began}, {lost}")));
    }
    if !first.controller.is_empty() {
        let same = good.iter().filter(|(_, sound)| agrees(sound)).map(|(it, _)| &*it.controller);
        facts.push(("the same on", Vec::from_iter(same).join(", ")));
    }
    VerificationReport { facts, faults }
}

fn proof(heads: &[Head]) -> String {
    let unsigned = heads.iter().filter(|head| head.signature.is_empty()).count();
    match heads.iter().map(|head| head.index).max() {
        None => "none were given, so a log that was rewritten whole or cut off would pass".into(),
        Some(last) if unsigned == 0 => {
            format!("{} held, so nothing up to #{last} has changed", heads.len())
        }
        Some(last) => format!(
            "{} held ({unsigned} unsigned), so nothing up to #{last} has changed",
            heads.len()
        ),
    }
}
