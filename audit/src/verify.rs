//! `muster log verify` and `muster log head`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use clap::Args;
use jiff::tz::TimeZone;
use muster_client::console::Exit;
use muster_client::visible::visible;
use muster_client::{Connection, console};
use muster_commands::refusals::granted;
use muster_controller::audit::{Copy, Verifier, damage};
use muster_proto::json::Json;
use muster_proto::v1::query::Subject;
use muster_proto::v1::verification::{Flaw, Result as Outcome, Sound};
use muster_proto::v1::{Head, HeadQuery, Verification, VerifyRequest};

use super::progress::Bar;
use super::source::Source;
use super::{NAME, when};

/// Of all files of heads together: about ten thousand heads, which still fit in one request.
const HEAD_BYTES: u64 = 12 << 20;

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    source: Source,
    /// Also check a copy of the same controller's `attachments` folder
    #[arg(long, value_name = "DIR", requires = "from")]
    attachments: Option<PathBuf>,
    /// Prove that the log still holds the heads in this file
    #[arg(long, value_name = "FILE")]
    head: Vec<PathBuf>,
}

#[derive(Args)]
pub struct TakeHead {
    #[command(flatten)]
    source: Source,
}

impl TakeHead {
    pub async fn run(self) -> Result<(), Exit> {
        let head = match self.source.copy()? {
            None => signed_head(&mut Connection::find()?).await?,
            Some(copy) => {
                let checked = check_copy(&Copy { attachments: None, ..copy }, Vec::new());
                let head = head_of(&checked).map_err(Exit::error)?;
                console::notice(NAME, "a copy has no key, so this head is not signed");
                head
            }
        };
        console::print(head.to_json() + "\n")
    }
}

/// Unsigned.
pub fn head_of(checked: &Verification) -> Result<Head, String> {
    let Sound { cluster, time_ms, hash, epoch, .. } = sound(checked)?.clone();
    let (index, hash) = (checked.entries - 1, hex::encode(hash));
    Ok(Head { cluster, index, hash, time_ms, epoch, ..Head::default() })
}

async fn signed_head(connection: &mut Connection) -> Result<Head, Exit> {
    let answer = granted(connection.read(Subject::Head(HeadQuery {})).await?)?;
    Ok(answer.head.ok_or(muster_client::Error::UnexpectedReply)?)
}

impl Verify {
    pub async fn run(self) -> Result<(), Exit> {
        let (mut heads, mut room) = (Vec::new(), HEAD_BYTES);
        for path in &self.head {
            let read = read_heads(path, &mut room);
            heads.extend(
                read.map_err(|cause| Exit::error(format_args!("{}: {cause}", path.display())))?,
            );
        }
        let copy = self
            .source
            .copy()?
            .map(|copy| Copy { attachments: self.attachments.or(copy.attachments), ..copy });
        let Verdict { facts, faults } = check(copy, heads).await?;
        let lines =
            facts.iter().map(|(name, value)| format!("{name:12} {}\n", visible(value.as_bytes())));
        console::print(String::from_iter(lines))?;
        match faults.is_empty() {
            true => console::print("The log is sound.\n"),
            false => Err(faults.iter().fold(Exit::silent(1), Exit::and_error)),
        }
    }
}

/// The log is sound if there are no faults.
#[derive(Clone)]
pub struct Verdict {
    pub facts: Vec<(&'static str, String)>,
    pub faults: Vec<String>,
}

/// Of a copy, or else of every controller's own files.
pub async fn check(copy: Option<Copy>, heads: Vec<Head>) -> Result<Verdict, Exit> {
    let (checked, attachments) = match copy {
        None => (check_cluster(heads.clone()).await?, true),
        Some(copy) => (vec![check_copy(&copy, heads.clone())], copy.attachments.is_some()),
    };
    Ok(judge(&checked, attachments, &heads))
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

fn check_copy(copy: &Copy, heads: Vec<Head>) -> Verification {
    let reader = match copy.reader() {
        Ok(reader) => reader,
        Err(error) => {
            return Verification {
                result: Some(Outcome::Flaw(damage(0, error))),
                ..<_>::default()
            };
        }
    };
    let mut bar = Bar::new("verifying");
    let verifier =
        Verifier { reader, packs: copy.packs(), through: None, heads, digests: BTreeMap::new() };
    verifier.run(
        |_: &Verification, progress| {
            bar.set(progress);
            ControlFlow::Continue(())
        },
        |_| false,
    )
}

/// Each controller is held to the leader's present head, besides those that were kept.
async fn check_cluster(mut heads: Vec<Head>) -> Result<Vec<Verification>, Exit> {
    let mut connection = Connection::find()?;
    let head = signed_head(&mut connection).await?;
    let through = head.index;
    heads.push(head);
    let mut reports = connection.verify(VerifyRequest { through, heads }).await?;
    let (mut bar, mut latest) = (Bar::new("verifying"), BTreeMap::new());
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

fn judge(all: &[Verification], had_attachments: bool, heads: &[Head]) -> Verdict {
    let good = Vec::from_iter(all.iter().filter_map(|it| Some((it, sound(it).ok()?))));
    let mut faults = Vec::from_iter(all.iter().filter_map(|it| sound(it).err()));
    let Some(&(first, agreed)) = good.first() else {
        faults.extend(all.is_empty().then(|| "no controller reported".into()));
        return Verdict { facts: Vec::new(), faults };
    };
    // During an upgrade, releases may lay the same state out in different ways.
    let agrees =
        |it: &Sound| if it.layout == agreed.layout { it == agreed } else { it.hash == agreed.hash };
    let differing = good.iter().filter(|(_, sound)| !agrees(sound));
    faults.extend(differing.map(|(it, _)| {
        format!("{} and {} come to different states", first.controller, it.controller)
    }));

    let mut facts = vec![
        ("cluster", agreed.cluster.clone()),
        ("head", format!("#{} {}", first.entries - 1, hex::encode(&agreed.hash))),
        ("time", when::format(agreed.time_ms, &TimeZone::system())),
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
    if !first.controller.is_empty() {
        let same = good.iter().filter(|(_, sound)| agrees(sound)).map(|(it, _)| &*it.controller);
        facts.push(("the same on", Vec::from_iter(same).join(", ")));
    }
    Verdict { facts, faults }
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
