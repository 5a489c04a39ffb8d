//! What outlasts a request: where the log is, when it begins, and how its last verification went.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use muster_audit::verify::Verdict;
use muster_audit::{Source, source, verify};
use muster_client::console::Exit;
use muster_client::{Connection, Vantage};
use muster_controller::audit::Copy;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{ControllerStatus, EventsQuery, LoggedEvent, Moment};

use super::visit::Trouble;

/// Longer than an election, and than a wait for news.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Site {
    /// With the cluster as of its end.
    copy: Option<(Copy, Arc<Vantage>)>,
    /// A reader goes from page to page at one moment.
    last_visited: Mutex<Option<(Moment, Arc<Vantage>)>>,
    founded_ms: OnceLock<i64>,
    check: Mutex<Check>,
}

#[derive(Clone)]
pub enum Check {
    NotBegun,
    Running,
    Done { time_ms: i64, verdict: Result<Verdict, String> },
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Site {
    pub async fn open(source: &Source) -> Result<Self, Exit> {
        let copy = match source.copy()? {
            Some(copy) => Some((
                copy,
                Arc::new(source::vantage(source.archive("web")?, Moment::default()).await?),
            )),
            None => Connection::find().map(|_| None)?,
        };
        let (last_visited, founded_ms) = Default::default();
        Ok(Self { copy, last_visited, founded_ms, check: Check::NotBegun.into() })
    }

    /// When a copy's log ends. `None` for a live cluster.
    pub fn end_ms(&self) -> Option<i64> {
        self.copy.as_ref().map(|(_, end)| end.time_ms)
    }

    /// As of a moment, or else of the present or a copy's end.
    pub async fn connect(&self, moment: Option<Moment>) -> Result<Connection, Trouble> {
        let Some(moment) = moment else { return self.latest() };
        let known = lock(&self.last_visited).clone().filter(|(last, _)| *last == moment);
        let vantage = match known {
            Some((_, vantage)) => vantage,
            None => {
                let archive =
                    self.copy.as_ref().and_then(|(_, end)| source::archive_of(end).cloned());
                Arc::new(source::vantage(archive, moment).await?)
            }
        };
        // The end of the log moves on, and so does a time that has yet to come.
        let is_fixed = moment.index.is_some() || moment.time_ms == Some(vantage.time_ms);
        *lock(&self.last_visited) = is_fixed.then(|| (moment, vantage.clone()));
        Ok(Connection::as_of(Some(vantage))?)
    }

    fn latest(&self) -> Result<Connection, Trouble> {
        Ok(Connection::as_of(self.copy.as_ref().map(|(_, end)| end.clone()))?
            .with_patience(PATIENCE))
    }

    /// Those of the present. A copy has none.
    pub async fn controllers(&self) -> Option<Vec<ControllerStatus>> {
        self.latest().ok()?.controllers().await.ok()
    }

    pub async fn founded_ms(&self) -> Result<i64, Trouble> {
        if self.founded_ms.get().is_none() {
            let query = EventsQuery::default();
            let take = |events: Vec<LoggedEvent>| {
                let found = events.first().map(|it| self.founded_ms.get_or_init(|| it.time_ms));
                if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            };
            source::events(&self.latest()?, query, u64::MAX, take).await?;
        }
        self.founded_ms
            .get()
            .copied()
            .ok_or_else(|| Trouble::Away("The cluster has not been founded.".into()))
    }

    pub async fn await_news(&self, after: u64) -> Result<(), Trouble> {
        let query =
            EventsQuery { from_index: after.saturating_add(1), follow: true, ..<_>::default() };
        Ok(self.latest()?.read(Subject::Events(query)).await.map(drop)?)
    }

    /// Begins the first verification, if nobody has.
    pub fn check(self: &Arc<Self>) -> Check {
        if matches!(*lock(&self.check), Check::NotBegun) {
            self.verify();
        }
        lock(&self.check).clone()
    }

    /// In the background, and one at a time.
    pub fn verify(self: &Arc<Self>) {
        if matches!(std::mem::replace(&mut *lock(&self.check), Check::Running), Check::Running) {
            return;
        }
        let site = self.clone();
        std::thread::spawn(move || {
            let copy = site.copy.as_ref().map(|(copy, _)| copy.clone());
            let verdict = muster_client::block_on(verify::check(copy, Vec::new()))
                .map_err(|it| it.to_string());
            *lock(&site.check) =
                Check::Done { time_ms: Timestamp::now().as_millisecond(), verdict };
        });
    }
}
