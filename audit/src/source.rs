//! Where a command reads the log: the cluster, or a copy of one controller's files.

use std::any::Any;
use std::ops::{ControlFlow, RangeInclusive};
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, io};

use clap::Args;
use muster_client::console::Exit;
use muster_client::{Connection, EventStream, LogCopy, Vantage, console};
use muster_commands::refusals::{granted, refused};
use muster_commands::views;
use muster_controller::audit::{Archive, Copy, Events, Past};
use muster_core::audit::Choice;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, EventsQuery, LoggedEvent, Moment};

use super::progress::Bar;
use super::{NAME, when};

type Flow = Result<ControlFlow<()>, Exit>;

#[derive(Args)]
pub struct Source {
    /// Read a copy of a controller's `log` folder, and not the cluster
    #[arg(long, value_name = "DIR")]
    from: Option<PathBuf>,
}

impl Source {
    pub fn copy(&self) -> Result<Option<Copy>, Exit> {
        let Some(folder) = &self.from else { return Ok(None) };
        match folder.read_dir() {
            Ok(_) => Ok(Some(Copy::at(folder))),
            Err(cause) => {
                Err(Exit::error(format_args!("cannot read {}: {cause}", folder.display())))
            }
        }
    }

    /// The copy, with the index that reaches any moment of it. An index serves one process at a time, so one
    /// that stays has a `cache` apart from the others'.
    pub fn archive(&self, cache: &str) -> Result<Option<Arc<Archive>>, Exit> {
        let is_taken =
            || console::advise(NAME, "waiting for another `muster` that reads the same copy");
        let open = |copy| {
            Ok(Archive::open(copy, &caches()?.join(cache), is_taken).map_err(Exit::error)?.into())
        };
        self.copy()?.map(open).transpose()
    }

    /// Has this process see the cluster as of `moment`.
    pub async fn travel(&self, moment: Moment) -> Result<(), Exit> {
        let vantage = vantage(self.archive("")?, moment).await?;
        // A time names a whole second, which need not be over.
        if moment.time_ms.is_some_and(|asked| asked - vantage.time_ms >= 1000) {
            let end = when::format(vantage.time_ms, &jiff::tz::TimeZone::system());
            console::notice(
                NAME,
                format_args!("the log goes no further than {end}, so this is as of then"),
            );
        }
        vantage.adopt();
        Ok(())
    }

    /// With a copy, has this process see the cluster as of its end.
    pub async fn connect(&self) -> Result<Connection, Exit> {
        if self.from.is_some() {
            self.travel(Moment::default()).await?;
        }
        Ok(Connection::find()?)
    }

    /// Gives the events to `take` a few at a time. A copy is read from its start, and needs no index.
    pub async fn events(
        &self,
        query: EventsQuery,
        bar: &mut Bar,
        mut take: impl FnMut(Vec<LoggedEvent>, &mut Bar) -> Flow,
    ) -> Result<(), Exit> {
        let offer = |events, progress| {
            bar.set(progress);
            take(events, bar)
        };
        let Some(copy) = self.copy()? else {
            return from_cluster(&Connection::find()?, query, u64::MAX, offer).await;
        };
        let indexes = query.from_index..=u64::MAX;
        from_copy(copy.events(Choice::new(query).map_err(refused)?), indexes, offer)
    }
}

struct CopyAtMoment {
    archive: Arc<Archive>,
    past: Past,
}

impl LogCopy for CopyAtMoment {
    fn answer(&self, subject: Subject) -> io::Result<Answer> {
        self.past.answer(subject)
    }
}

/// The copied log that a vantage is in, if it is not in the cluster's own past.
pub fn archive_of(vantage: &Vantage) -> Option<&Arc<Archive>> {
    let copy: &dyn Any = vantage.copy.as_deref()?;
    Some(&copy.downcast_ref::<CopyAtMoment>()?.archive)
}

/// Without an archive, the cluster is asked about its own past.
pub async fn vantage(archive: Option<Arc<Archive>>, moment: Moment) -> Result<Vantage, Exit> {
    let (heading, copy) = match archive {
        None => {
            (granted(Connection::find()?.read_at(Some(moment), views::name_query()).await?)?, None)
        }
        Some(archive) => {
            let mut bar = Bar::new("indexing");
            let past = archive.at(moment, |done, all| bar.set((done, all)));
            let past = past.map_err(Exit::error)?.map_err(refused)?;
            (past.heading(), Some(Box::new(CopyAtMoment { archive, past }) as _))
        }
    };
    Ok(Vantage { index: heading.index, time_ms: heading.now_ms, copy })
}

/// Gives `take` the events up to the entry `last`, as far as the connection sees.
pub async fn events(
    connection: &Connection,
    query: EventsQuery,
    last: u64,
    mut take: impl FnMut(Vec<LoggedEvent>) -> ControlFlow<()>,
) -> Result<(), Exit> {
    let (first, last) =
        (query.from_index, connection.vantage().map_or(last, |it| it.index.min(last)));
    let offer = |events, _| Ok(take(events));
    match connection.vantage().and_then(archive_of) {
        Some(archive) => from_copy(
            archive.events(Choice::new(query).map_err(refused)?, first),
            first..=last,
            offer,
        ),
        None => from_cluster(connection, query, last, offer).await,
    }
}

fn from_copy(
    events: io::Result<Events>,
    indexes: RangeInclusive<u64>,
    mut offer: impl FnMut(Vec<LoggedEvent>, (u64, u64)) -> Flow,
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
    connection: &Connection,
    query: EventsQuery,
    last: u64,
    mut offer: impl FnMut(Vec<LoggedEvent>, (u64, u64)) -> Flow,
) -> Result<(), Exit> {
    let (mut stream, mut start) = (EventStream::new(connection, query, NAME), None);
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

fn caches() -> Result<PathBuf, Exit> {
    let named = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let folder = named.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(folder
        .ok_or_else(|| Exit::error("set XDG_CACHE_HOME to a folder for the index"))?
        .join("muster"))
}
