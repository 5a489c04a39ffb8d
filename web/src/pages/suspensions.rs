//! When jobs were suspended. A job's view has only its last suspension or resumption, so the others are
//! read from the log.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::time::{Duration, Instant};

use muster_audit::read_events;
use muster_commands::views::job::DisplayedJob;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{EventsQuery, JobState, JobSuspended, LoggedEvent};

use crate::request::{PageError, PageRequest};

/// A search of the log is given up after this long.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Suspensions {
    /// By job and attempt: the time of each change, and whether it suspended the attempt.
    changes: BTreeMap<(u64, u32), Vec<(i64, bool)>>,
    is_given_up: bool,
}

/// A time through which a job either ran or was suspended.
pub struct RunStretch {
    pub span: Range<i64>,
    pub is_suspended: bool,
}

impl Suspensions {
    /// Reads what happened to `jobs` from `since_ms` on.
    pub async fn read(
        request: &PageRequest<'_>,
        jobs: &[DisplayedJob<'_>],
        since_ms: i64,
    ) -> Result<Self, PageError> {
        let views = jobs.iter().map(|job| job.view).filter(|it| it.suspend_ms >= Some(since_ms));
        let mut found = Self::default();
        let Some(first_start) = views.clone().filter_map(|it| it.start_ms).min() else {
            return Ok(found);
        };
        let query = EventsQuery {
            since_ms: Some(first_start.max(since_ms)),
            until_ms: views.clone().filter_map(|it| it.suspend_ms).max(),
            jobs: views.map(|it| it.id).collect(),
            kinds: vec!["job_suspended".into()],
            ..EventsQuery::default()
        };
        let began = Instant::now();
        let take = |events: Vec<LoggedEvent>| {
            if began.elapsed() > PATIENCE {
                found = Self { is_given_up: true, ..Self::default() };
                return ControlFlow::Break(());
            }
            events.into_iter().for_each(|event| found.note(event));
            ControlFlow::Continue(())
        };
        read_events(&request.connection, query, u64::MAX, take).await?;
        Ok(found)
    }

    fn note(&mut self, logged: LoggedEvent) {
        if let Some(Kind::JobSuspended(change)) = logged.event.and_then(|event| event.kind)
            && let JobSuspended { attempt: Some(id), suspended } = change
        {
            self.changes.entry((id.job, id.attempt)).or_default().push((logged.time_ms, suspended));
        }
    }

    /// Returns what a reader must know of a chart that was drawn from this. It is mostly empty.
    pub fn caveat(&self) -> &'static str {
        match self.is_given_up {
            true => "The log is too long to search, so suspensions that have ended are not drawn.",
            false => "",
        }
    }

    /// Divides a part of the job's run at each suspension and resumption.
    pub fn divide(&self, job: &DisplayedJob, span: Range<i64>) -> Vec<RunStretch> {
        let present = job.view.suspend_ms.filter(|_| job.state() == JobState::Suspended);
        let present = present.map(|since| (since, true));
        let logged = self.changes.get(&(job.view.id, job.view.attempt));
        let changes = logged.map_or(present.as_slice(), Vec::as_slice);
        let last = changes.last().is_some_and(|(_, suspends)| *suspends);
        // Each change ends a stretch of the other kind.
        let ends = changes.iter().map(|&(time, suspends)| (time, !suspends));
        let mut start = span.start;
        let mut stretches =
            Vec::from_iter(ends.chain([(span.end, last)]).map(|(end, is_suspended)| {
                let end = end.min(span.end).max(start);
                RunStretch { span: std::mem::replace(&mut start, end)..end, is_suspended }
            }));
        stretches.retain(|stretch| !stretch.span.is_empty() || changes.is_empty());
        stretches
    }
}
