//! Where a command reads the log: the cluster, or a copy of one controller's files.

use std::env;
use std::ops::ControlFlow;
use std::path::PathBuf;

use clap::Args;
use muster_controller::audit::{Archive, Copy};
use muster_core::audit::Choice;
use muster_proto::v1::{EventsQuery, LoggedEvent, Moment};

use super::progress::Bar;
use super::{NAME, granted, refused, when};
use crate::client::{Connection, EventStream, Vantage};
use crate::console::{self, Exit};
use crate::views;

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

    /// Has this process see the cluster as of `moment`.
    pub async fn travel(&self, moment: Moment) -> Result<(), Exit> {
        let (heading, copy) = match self.copy()? {
            None => (
                granted(Connection::find()?.read_at(Some(moment), views::name_query()).await?)?,
                None,
            ),
            Some(copy) => {
                let archive = Archive::open(copy, &caches()?).map_err(Exit::error)?;
                let mut bar = Bar::new("indexing");
                let past = archive.at(moment, |done, all| bar.set((done, all)));
                let past = past.map_err(Exit::error)?.map_err(refused)?;
                (past.heading(), Some((archive, past)))
            }
        };
        // A time names a whole second, which need not be over.
        if moment.time_ms.is_some_and(|asked| asked - heading.now_ms >= 1000) {
            let end = when::format(heading.now_ms, &jiff::tz::TimeZone::system());
            console::notice(
                NAME,
                format_args!("the log goes no further than {end}, so this is as of then"),
            );
        }
        Vantage { index: heading.index, time_ms: heading.now_ms, copy }.adopt();
        Ok(())
    }

    /// With a copy, has this process see the cluster as of its end.
    pub async fn connect(&self) -> Result<Connection, Exit> {
        if self.from.is_some() {
            self.travel(Moment::default()).await?;
        }
        Ok(Connection::find()?)
    }

    /// Gives the events to `take` a few at a time, up to the moment that this process sees.
    pub async fn events(
        &self,
        query: EventsQuery,
        bar: &mut Bar,
        mut take: impl FnMut(Vec<LoggedEvent>, &mut Bar) -> Result<ControlFlow<()>, Exit>,
    ) -> Result<(), Exit> {
        let (first, vantage) = (query.from_index, Vantage::current());
        let last = vantage.map_or(u64::MAX, |vantage| vantage.index);
        let mut offer = |mut events: Vec<LoggedEvent>, progress| {
            let is_past = events.last().is_some_and(|event| event.index > last);
            events.retain(|event| (first..=last).contains(&event.index));
            bar.set(progress);
            take(events, bar).map(|flow| flow.is_break() || is_past)
        };
        let choice = || Choice::new(query.clone()).map_err(refused);
        let copied = match (vantage.and_then(|it| it.copy.as_ref()), self.copy()?) {
            (Some((archive, _)), _) => Some(archive.events(choice()?)),
            (None, Some(copy)) => Some(copy.events(choice()?)),
            (None, None) => None,
        };
        if let Some(mut events) = copied.transpose().map_err(Exit::error)? {
            while let Some(some) = events.next().transpose().map_err(Exit::error)? {
                if offer(some, events.progress())? {
                    break;
                }
            }
            return Ok(());
        }
        let (mut stream, mut start) = (EventStream::new(&Connection::find()?, query, NAME), None);
        loop {
            let page = stream.next().await?;
            page.refused.map_or(Ok(()), |refusal| Err(refused(refusal)))?;
            let start = *start.get_or_insert(page.next_index);
            let progress = (page.next_index - start, (page.last_index + 1).saturating_sub(start));
            if offer(page.events, progress)? || page.is_last || page.next_index > last {
                return Ok(());
            }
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
