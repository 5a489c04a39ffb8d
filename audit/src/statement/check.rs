//! `muster statement --check`: makes a kept statement again at the head that it cites, and compares.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use muster_client::console::Exit;
use muster_client::{ClusterConnection, console};
use muster_commands::queries::refusals::granted;
use muster_controller::audit::CachedLogCopy;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Head, HeadQuery, Moment, Statement, StatementQuery};

use super::document::Format;
use crate::source::{LogSource, resolve_moment};
use crate::{PROGRAM_NAME, log_time};

/// The largest statement that is read. It allows about a million lines.
const STATEMENT_BYTES: u64 = 256 << 20;
/// How far an open statement's time may be past that of the log's next entry. That entry may have been
/// on its way, or stamped by a leader with a slower clock.
const SLACK_MS: i64 = 60_000;

pub(super) async fn check(path: &Path, source: &LogSource) -> Result<(), Exit> {
    let in_file = |cause: String| Exit::error(format_args!("{}: {cause}", path.display()));
    let document = read_file(path).map_err(|cause| in_file(cause.to_string()))?;
    let document =
        &document.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let format = Format::of(document);
    let kept = format.read(document);
    let kept =
        kept.map_err(|cause| in_file(format!("not what `muster statement` prints: {cause}")))?;
    let head = kept.head.clone().unwrap_or_default();

    let log = Log(source.archive()?);
    let end = log.head(Moment::default()).await?;
    let at = |index: u64| Moment { index: Some(index.min(end.index)), time_ms: None };
    let found = log.head(at(head.index)).await?;
    if (found.index, &found.hash) != (head.index, &head.hash) {
        // A fork takes two entries, and its epoch begins with the second.
        let epoch = log.head(at(found.index + 1)).await?.epoch;
        return Err(in_file(why_not_held(&head, &Head { epoch, ..found })));
    }

    let query = StatementQuery {
        account: kept.account.clone(),
        user: kept.user.clone(),
        start_ms: Some(kept.start_ms),
        end_ms: Some(kept.end_ms),
        summed: kept.summed,
    };
    let cited = Moment { index: Some(head.index), time_ms: Some(head.time_ms) };
    let made = super::read(&mut log.connect(cited).await?, query).await?;
    if made.user != kept.user || made.summed && !kept.summed && !source.is_copy() {
        return Err(in_file("PrivateData hides part of it from you, so it was not checked".into()));
    }
    compare(format, document, &kept, &made).map_err(in_file)?;

    // Running jobs count up to an open statement's time, so that must be a time of its entry.
    let earlier_ms = head.time_ms - SLACK_MS;
    if earlier_ms > found.time_ms {
        let then = log.head(Moment { index: None, time_ms: Some(earlier_ms) }).await?;
        if then.index > head.index || then.time_ms < earlier_ms && !source.is_copy() {
            return Err(in_file(format!(
                "#{} was not the log's last entry at its time",
                head.index
            )));
        }
        if then.time_ms < earlier_ms {
            let doubt = "the copy ends before the statement's time, up to which running jobs count";
            console::notice(PROGRAM_NAME, doubt);
        }
    }
    let status = if made.closed { "Its period is closed" } else { "Its period was open then" };
    console::print(format!(
        "The statement follows from the log up to #{} {}. {status}.\n",
        found.index, found.hash
    ))
}

fn read_file(path: &Path) -> std::io::Result<String> {
    let mut text = String::new();
    match File::open(path)?.take(STATEMENT_BYTES + 1).read_to_string(&mut text)? as u64 {
        ..=STATEMENT_BYTES => Ok(text),
        _ => Err(std::io::Error::other(format!("a statement may take {STATEMENT_BYTES} bytes"))),
    }
}

/// A copy, or else the live cluster's log.
struct Log(Option<Arc<CachedLogCopy>>);

impl Log {
    async fn connect(&self, moment: Moment) -> Result<ClusterConnection, Exit> {
        let past = resolve_moment(self.0.clone(), moment).await?;
        Ok(ClusterConnection::as_of(Some(past.into()))?)
    }

    async fn head(&self, moment: Moment) -> Result<Head, Exit> {
        let answer = granted(self.connect(moment).await?.read(Subject::Head(HeadQuery {})).await?)?;
        Ok(answer.head.ok_or(muster_client::Error::UnexpectedReply)?)
    }
}

/// `found` is the log's head at the cited index, or its last if the log is shorter.
fn why_not_held(cited: &Head, found: &Head) -> String {
    let index = cited.index;
    match () {
        () if found.cluster != cited.cluster => {
            format!("it is of the cluster {}, and this log is of {}", cited.cluster, found.cluster)
        }
        () if found.epoch > cited.epoch => format!(
            "the history has forked: at {} the cluster was restored or rebuilt from before #{index}, \
             so the statement is of history that this log has lost",
            log_time::of_epoch(found.epoch)
        ),
        () if found.epoch < cited.epoch => format!(
            "the history has forked: the statement is of the cluster as it was restored or rebuilt at \
             {}, and this log is not",
            log_time::of_epoch(cited.epoch)
        ),
        () if found.index < index => format!(
            "it cites #{index}, and the log ends at #{}: the log is older than the statement, or was cut off",
            found.index
        ),
        () => format!(
            "it cites another hash for #{index} than the log has: either it was edited, or the history \
             up to there was rewritten"
        ),
    }
}

/// Names the first line that differs. Spacing, quotes and the zones of times do not count.
fn compare(
    format: Format,
    document: &str,
    kept: &Statement,
    made: &Statement,
) -> Result<(), String> {
    let zone = TimeZone::system();
    if format == Format::Json {
        // JSON is one long line, so the difference is shown in the words of CSV.
        compare(Format::Csv, &Format::Csv.write(kept, &zone), kept, made)?;
        return if kept == made {
            Ok(())
        } else {
            Err("it differs from what the log gives".into())
        };
    }
    let meaning = |line: &str| {
        let instant =
            |cell: String| cell.parse::<Timestamp>().map_or(cell, |time| time.to_string());
        Vec::from_iter(format.cells(line).into_iter().map(instant))
    };
    let truth = format.write(made, &zone);
    let [mut kept, mut made] =
        [document, &truth].map(|text| text.lines().map(str::trim).filter(|line| !line.is_empty()));
    loop {
        match (kept.next(), made.next()) {
            (None, None) => return Ok(()),
            (Some(kept), Some(made)) if meaning(kept) == meaning(made) => {}
            (kept, made) => {
                let [kept, made] = [kept, made].map(|line| match line {
                    Some(line) => format!("`{}`", Format::Text.cells(line).join(" ")),
                    None => "nothing".into(),
                });
                return Err(format!("it has {kept} where the log gives {made}"));
            }
        }
    }
}
