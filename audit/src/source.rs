//! Where a command reads the log: the live cluster or, with `--from`, a copy of one controller's files.

use std::any::Any;
use std::ops::{ControlFlow, RangeInclusive};
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, io};

use clap::Args;
use muster_client::console::Exit;
use muster_client::{ClusterConnection, EventStream, HistoricalSource, LogCopyMoment, console};
use muster_commands::queries;
use muster_commands::queries::refusals::{granted, refused};
use muster_controller::audit::{ArchiveMoment, CachedLogCopy, CopiedLog, EventReader};
use muster_core::view::audit::EventMatcher;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, EventsQuery, LoggedEvent, Moment};

use super::progress::TerminalProgress;
use super::{PROGRAM_NAME, log_time};

type KeepReading = Result<ControlFlow<()>, Exit>;

#[derive(Args)]
pub struct LogSource {
    /// Read a backup, a copy of a controller's `log` folder or a shadow's folder, and not the cluster
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
}

impl LogSource {
    pub fn is_copy(&self) -> bool {
        self.from.is_some()
    }

    /// Returns the files that `--from` names, or `None` for the live cluster.
    pub(crate) fn copy(&self) -> Result<Option<CopiedLog>, Exit> {
        let Some(folder) = &self.from else { return Ok(None) };
        match folder.read_dir() {
            Ok(_) => Ok(Some(CopiedLog::at(folder))),
            Err(cause) => {
                Err(Exit::error(format_args!("cannot read {}: {cause}", folder.display())))
            }
        }
    }

    /// Opens the copy with its index, through which any moment can be read. Only one process can use an
    /// index at a time, so this waits for any other command that has it.
    pub(crate) fn archive(&self) -> Result<Option<Arc<CachedLogCopy>>, Exit> {
        let is_taken = || {
            console::advise(PROGRAM_NAME, "waiting for another `muster` that reads the same copy")
        };
        let open =
            |copy| Ok(CachedLogCopy::open(copy, &caches()?, is_taken).map_err(Exit::error)?.into());
        self.copy()?.map(open).transpose()
    }

    /// Makes every later connection of this process read the cluster as of `moment`.
    pub async fn read_as_of(&self, moment: Moment) -> Result<(), Exit> {
        let historical = resolve_moment(self.archive()?, moment).await?;
        if let Some(notice) = past_the_end(moment, &historical) {
            console::notice(PROGRAM_NAME, notice);
        }
        historical.set_for_process();
        Ok(())
    }

    /// Connects to the live cluster, or with `--from` to the cluster as of the end of the copy.
    pub(crate) async fn connect(&self) -> Result<ClusterConnection, Exit> {
        if self.is_copy() {
            self.read_as_of(Moment::default()).await?;
        }
        Ok(ClusterConnection::find()?)
    }

    /// Passes the matching events to `take`, a page at a time. A copy is read from its start, and needs
    /// no index.
    pub(crate) async fn events(
        &self,
        query: EventsQuery,
        bar: &mut TerminalProgress,
        mut take: impl FnMut(Vec<LoggedEvent>, &mut TerminalProgress) -> KeepReading,
    ) -> Result<(), Exit> {
        let offer = |events, progress| {
            bar.set(progress);
            take(events, bar)
        };
        let Some(copy) = self.copy()? else {
            return from_cluster(&ClusterConnection::find()?, query, u64::MAX, offer).await;
        };
        let indexes = query.from_index..=u64::MAX;
        from_copy(copy.events(EventMatcher::new(query).map_err(refused)?), indexes, offer)
    }
}

/// Returns the notice for a reader who asked for a time after the end of the log.
pub fn past_the_end(asked: Moment, found: &HistoricalSource) -> Option<String> {
    // A time is given to the second, and the log may end within that second.
    asked.time_ms.filter(|asked| asked - found.time_ms >= 1000)?;
    let end = log_time::format(found.time_ms, &jiff::tz::TimeZone::system());
    Some(format!("the log goes no further than {end}, so this is as of then"))
}

struct CopyAtMoment {
    archive: Arc<CachedLogCopy>,
    past: ArchiveMoment,
}

impl LogCopyMoment for CopyAtMoment {
    fn answer(&self, subject: Subject) -> io::Result<Answer> {
        self.past.answer(subject)
    }
}

/// Returns the copied log that a historical source reads, or `None` if it reads the live cluster's past.
pub fn archive_of(historical: &HistoricalSource) -> Option<&Arc<CachedLogCopy>> {
    let copy: &dyn Any = historical.copy.as_deref()?;
    Some(&copy.downcast_ref::<CopyAtMoment>()?.archive)
}

/// Resolves a moment to an entry of the archive or, without an archive, of the live cluster's log.
pub async fn resolve_moment(
    archive: Option<Arc<CachedLogCopy>>,
    moment: Moment,
) -> Result<HistoricalSource, Exit> {
    if let Some(archive) = archive {
        return moment_of_copy(archive, moment);
    }
    let answer = ClusterConnection::find()?.read_at(Some(moment), queries::name_query()).await?;
    let heading = granted(answer)?;
    Ok(HistoricalSource { index: heading.index, time_ms: heading.now_ms, copy: None })
}

pub fn moment_of_copy(
    archive: Arc<CachedLogCopy>,
    moment: Moment,
) -> Result<HistoricalSource, Exit> {
    let mut bar = TerminalProgress::new("indexing");
    let past = archive.at(moment, |done, all| bar.set((done, all)));
    let past = past.map_err(Exit::error)?.map_err(refused)?;
    let Answer { index, now_ms, .. } = past.heading();
    let copy = Some(Box::new(CopyAtMoment { archive, past }) as _);
    Ok(HistoricalSource { index, time_ms: now_ms, copy })
}

/// Passes the matching events to `take`, a page at a time. Stops after the entry `last`, or at the
/// connection's moment if that is earlier.
pub async fn read_events(
    connection: &ClusterConnection,
    query: EventsQuery,
    last: u64,
    mut take: impl FnMut(Vec<LoggedEvent>) -> ControlFlow<()>,
) -> Result<(), Exit> {
    let first = query.from_index;
    let last = connection.historical_source().map_or(last, |it| it.index.min(last));
    let offer = |events, _| Ok(take(events));
    match connection.historical_source().and_then(archive_of) {
        Some(archive) => from_copy(
            archive.events(EventMatcher::new(query).map_err(refused)?, first),
            first..=last,
            offer,
        ),
        None => from_cluster(connection, query, last, offer).await,
    }
}

fn from_copy(
    events: io::Result<EventReader>,
    indexes: RangeInclusive<u64>,
    mut offer: impl FnMut(Vec<LoggedEvent>, (u64, u64)) -> KeepReading,
) -> Result<(), Exit> {
    let mut events = events.map_err(Exit::error)?.within(indexes);
    while let Some(some) = events.next().transpose().map_err(Exit::error)? {
        if offer(some, events.progress())?.is_break() {
            break;
        }
    }
    Ok(())
}

async fn from_cluster(
    connection: &ClusterConnection,
    query: EventsQuery,
    last: u64,
    mut offer: impl FnMut(Vec<LoggedEvent>, (u64, u64)) -> KeepReading,
) -> Result<(), Exit> {
    let mut stream = EventStream::new(connection, query, PROGRAM_NAME);
    let mut start = None;
    loop {
        let mut page = stream.next().await?;
        page.refused.map_or(Ok(()), |refusal| Err(refused(refusal)))?;
        page.events.retain(|event| event.index <= last);
        let start = *start.get_or_insert(page.next_index);
        let progress = (page.next_index - start, (page.last_index + 1).saturating_sub(start));
        if offer(page.events, progress)?.is_break() || page.is_last || page.next_index > last {
            return Ok(());
        }
    }
}

pub fn caches() -> Result<PathBuf, Exit> {
    let named = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let folder = named.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(folder
        .ok_or_else(|| Exit::error("set XDG_CACHE_HOME to a folder for the index"))?
        .join("muster"))
}
