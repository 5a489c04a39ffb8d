//! The state that all requests share: the log, the time at which it begins, and its last verification.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use muster_audit::{LogSource, OpenLog, VerificationReport, read_events};
use muster_client::console::Exit;
use muster_client::{ClusterConnection, HistoricalSource};
use muster_proto::v1::query::Subject;
use muster_proto::v1::{Answer, ControllerStatus, EventsQuery, LoggedEvent, Moment};

use crate::closures::ClosureLog;
use crate::request::PageError;

/// How long a read may take. This is longer than an election, and than a long poll for new events.
const PATIENCE: Duration = Duration::from_secs(5);

/// One running `muster web`. It is opened once, and each request then calls `connect` for its moment.
pub struct Dashboard {
    log: OpenLog,
    /// The last moment that was resolved. It is cached because a user opens many pages at one moment.
    last_resolved: Mutex<Option<(Moment, Arc<HistoricalSource>)>>,
    founded_ms: OnceLock<i64>,
    closures: Mutex<ClosureLog>,
    verification_state: Mutex<VerificationState>,
}

#[derive(Clone)]
pub enum VerificationState {
    NotBegun,
    Running,
    /// The user is neither an auditor nor an administrator.
    NotAllowed,
    Done {
        time_ms: i64,
        report: Result<VerificationReport, String>,
    },
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Dashboard {
    pub fn open(source: &LogSource) -> Result<Self, Exit> {
        Ok(Self {
            log: OpenLog::open(source)?,
            last_resolved: Mutex::default(),
            founded_ms: OnceLock::new(),
            closures: Mutex::default(),
            verification_state: VerificationState::NotBegun.into(),
        })
    }

    pub fn is_copy(&self) -> bool {
        self.log.is_copy()
    }

    /// Returns the time at which a copied log ends, or `None` for a live cluster.
    pub fn end_ms(&self) -> Option<i64> {
        Some(self.log.end_of_copy().ok()??.time_ms)
    }

    /// Connects as of `moment`. Without a moment, connects to the present or to the end of the copy.
    pub async fn connect(&self, moment: Option<Moment>) -> Result<ClusterConnection, PageError> {
        let Some(moment) = moment else { return self.latest() };
        let known = lock(&self.last_resolved).clone().filter(|(last, _)| *last == moment);
        let historical = match known {
            Some((_, historical)) => historical,
            None => Arc::new(self.log.resolve_moment(moment).await?),
        };
        // Neither the end of the log nor a future time is cached, since both resolve to later entries as
        // the log grows.
        let is_fixed = moment.index.is_some() || moment.time_ms == Some(historical.time_ms);
        *lock(&self.last_resolved) = is_fixed.then(|| (moment, historical.clone()));
        Ok(ClusterConnection::as_of(Some(historical))?)
    }

    fn latest(&self) -> Result<ClusterConnection, PageError> {
        Ok(ClusterConnection::as_of(self.log.end_of_copy()?)?.with_retry_timeout(PATIENCE))
    }

    /// Returns the controllers' present status, or `None` for a copied log or if they cannot be asked.
    pub async fn controllers(&self) -> Option<Vec<ControllerStatus>> {
        self.latest().ok()?.controllers().await.ok()
    }

    pub async fn founded_ms(&self) -> Result<i64, PageError> {
        if self.founded_ms.get().is_none() {
            let query = EventsQuery::default();
            let take = |events: Vec<LoggedEvent>| {
                let found = events.first().map(|it| self.founded_ms.get_or_init(|| it.time_ms));
                if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            };
            read_events(&self.latest()?, query, u64::MAX, take).await?;
        }
        self.founded_ms
            .get()
            .copied()
            .ok_or_else(|| PageError::Unavailable("The cluster has not been founded.".into()))
    }

    /// Returns the outages and reservations that ended between `since_ms` and the answer `cluster`.
    pub async fn closures(
        &self,
        connection: &ClusterConnection,
        since_ms: i64,
        cluster: &Answer,
    ) -> Result<ClosureLog, PageError> {
        let known = lock(&self.closures).clone();
        let all = known.extend(connection, since_ms, cluster).await?;
        *lock(&self.closures) = all.clone();
        Ok(all)
    }

    pub async fn await_events_after(&self, after: u64) -> Result<(), PageError> {
        let query =
            EventsQuery { from_index: after.saturating_add(1), follow: true, ..<_>::default() };
        Ok(self.latest()?.read(Subject::Events(query)).await.map(drop)?)
    }

    /// Returns the state of the last verification, and starts the first one if none has been started.
    pub fn verification_state(self: &Arc<Self>) -> VerificationState {
        if matches!(*lock(&self.verification_state), VerificationState::NotBegun) {
            self.verify();
        }
        lock(&self.verification_state).clone()
    }

    /// Starts a verification on a background thread, unless one is running.
    pub fn verify(self: &Arc<Self>) {
        if matches!(
            std::mem::replace(&mut *lock(&self.verification_state), VerificationState::Running),
            VerificationState::Running
        ) {
            return;
        }
        let dashboard = self.clone();
        std::thread::spawn(move || {
            let outcome = muster_client::block_on(dashboard.verify_if_allowed());
            // A copy now ends before any damage that was found.
            *lock(&dashboard.last_resolved) = None;
            let time_ms = Timestamp::now().as_millisecond();
            *lock(&dashboard.verification_state) = match outcome.transpose() {
                None => VerificationState::NotAllowed,
                Some(report) => {
                    let report = report.map_err(|exit| exit.to_string());
                    VerificationState::Done { time_ms, report }
                }
            };
        });
    }

    async fn verify_if_allowed(&self) -> Result<Option<VerificationReport>, Exit> {
        match self.log.may_verify().await? {
            true => self.log.verify().await.map(Some),
            false => Ok(None),
        }
    }
}
