//! Serves the log's events a page at a time. A page depends only on the log and on where the page
//! begins, so any leader can serve the next.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster_core::state::State;
use muster_core::view::audit::{
    AnnotatedEvent, AttemptSummary, EventMatcher, add_replaced, annotate,
};
use muster_proto::v1::{Answer, Batch, EventPage, EventsQuery, User};
use muster_raft::{Committed, Log, Runtime};
use muster_slurm::units::{Attempt, JobId, Time};
use prost::Message;
use tokio::time::{Instant, sleep, timeout_at};

use crate::controller::Controller;
use crate::controller::event_cache::EventCache;
use crate::error::RequestError;
use crate::limiter::per_user::CallSlot;
use crate::limiter::read_pool;
use crate::lock::lock;
use crate::platform::Platform;
use crate::query::context::QueryContext;
use crate::query::texts::TextReader;
use crate::replica::batch;

/// A page ends once it is this large, or once `SEARCHED_BYTES` of the log have been searched for
/// it.
const PAGE_BYTES: usize = 256 << 10;
const SEARCHED_BYTES: usize = 4 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// The pause between two searches for one reader, so that waiting readers cost little on a busy
/// cluster.
const PAUSE: Duration = Duration::from_millis(10);
/// How many jobs' summaries are remembered while one page is made.
const BRIEFS: usize = 1024;
/// A reader who names more jobs than this is woken by any batch.
const JOBS_WATCHED: usize = 64;

type BriefCache = BTreeMap<Attempt, Option<Arc<AttemptSummary>>>;

impl<P: Platform> Controller<P> {
    pub(crate) async fn events(
        &self,
        user: User,
        query: EventsQuery,
        slot: &CallSlot,
    ) -> Result<Answer, RequestError> {
        let mut from = (query.from_index, query.from_ordinal);
        let follows = query.follow;
        let choice = Arc::new(EventMatcher::new(query)?);
        let deadline = Instant::now() + LONGEST_WAIT;
        loop {
            let context = self.present(user.clone());
            let heading = context.heading();
            let seen = change_marker(&context.state, &choice);
            let log = self.log.clone();
            let event_cache = self.event_cache.clone();
            let texts = self.text_reader(&context.history);
            let pager = EventPager { context, texts, log, event_cache, choice: choice.clone() };
            let mut page = slot.run_blocking::<P, _>(move || pager.page(from)).await??;
            let is_level = page.next_index > page.last_index;
            page.is_last |= is_level && (!follows || Time(heading.now_ms) > choice.window.until);
            if page.is_last || !is_level || !page.events.is_empty() || Instant::now() >= deadline {
                return Ok(Answer { page: Some(page), ..heading });
            }
            from = (page.next_index, page.next_ordinal);
            sleep(PAUSE).await;
            let news =
                self.replica.when(|state| (change_marker(state, &choice) != seen).then_some(()));
            let _ = timeout_at(deadline, news).await;
        }
    }
}

/// Returns a value that changes with any batch or, if a few jobs are named, with any change to
/// those jobs.
fn change_marker(state: &State, choice: &EventMatcher) -> Vec<(u64, u64)> {
    let Some(jobs) = choice.whole_jobs().filter(|jobs| jobs.len() <= JOBS_WATCHED) else {
        return Vec::from_iter(state.last_batch().map(|id| (id.term, id.sequence)));
    };
    let of = |id: &JobId| {
        let ended = state.array(*id).map_or(0, |array| array.ended.len() + 1);
        (state.job(*id).map_or(0, |job| job.revision), ended.into())
    };
    jobs.iter().map(of).collect()
}

struct EventPager<R: Runtime> {
    context: QueryContext,
    texts: TextReader,
    log: Log<R>,
    event_cache: Arc<Mutex<EventCache>>,
    choice: Arc<EventMatcher>,
}

impl<R: Runtime> EventPager<R> {
    /// Makes the page that begins at this entry and this event within it. This blocks.
    fn page(&self, (index, ordinal): (u64, u32)) -> io::Result<EventPage> {
        let last_index = self.context.position.index;
        let privacy = self.context.privacy();
        let voids = self.context.history.voids(index)?;
        let first = self.seek(index, &voids)?;
        let mut page = EventPage { next_index: first, last_index, ..EventPage::default() };
        page.next_ordinal = if first == index { ordinal } else { 0 };
        let mut bytes = 0;
        let mut searched = 0;
        let mut briefs = BriefCache::new();
        for entry in self.log.entries(first..last_index + 1) {
            read_pool::proceed()?;
            let entry = entry?;
            let events = if voids.contains(&page.next_index) {
                Arc::default()
            } else {
                self.events(&entry, &mut briefs)?
            };
            for event in events.iter().skip(page.next_ordinal as usize) {
                page.is_last = Time(event.logged.time_ms) > self.choice.window.until;
                if page.is_last || bytes >= PAGE_BYTES {
                    return Ok(page);
                }
                let show = |event: &_| {
                    privacy.shown_event(
                        event,
                        |id| self.context.find(id),
                        |name| self.texts.read(name),
                    )
                };
                if privacy.sees_event(event)
                    && let Some(logged) = self.choice.pick(event, show)
                {
                    bytes += logged.encoded_len();
                    page.events.push(logged);
                }
                self.texts.check()?;
                page.next_ordinal += 1;
            }
            page.next_index += 1;
            page.next_ordinal = 0;
            searched += entry.body.map_or(0, |body| body.len());
            if searched >= SEARCHED_BYTES {
                break;
            }
        }
        Ok(page)
    }

    /// Finds the first index from `low` on that is not before the window. The log's times never go
    /// back, so this is a binary search.
    fn seek(&self, mut low: u64, voids: &BTreeSet<u64>) -> io::Result<u64> {
        let since = self.choice.window.since;
        let mut high = self.context.position.index + 1;
        let mut tried = low;
        while low < high && since > Time(0) {
            let standing = self.log.entries(tried..high).map(|entry| {
                let entry = entry?;
                Ok(batch(&entry)?.filter(|_| !voids.contains(&entry.position.index)))
            });
            let next: io::Result<Option<Batch>> =
                standing.filter_map(Result::transpose).next().transpose();
            match next? {
                Some(batch) if Time(batch.time_ms) < since => low = tried + 1,
                _ => high = tried,
            }
            tried = low.midpoint(high);
        }
        Ok(low)
    }

    fn events(
        &self,
        entry: &Committed,
        briefs: &mut BriefCache,
    ) -> io::Result<Arc<[AnnotatedEvent]>> {
        let QueryContext { state, history, .. } = &self.context;
        let index = entry.position.index;
        if let Some(events) = lock(&self.event_cache).get(index) {
            return Ok(events);
        }
        let batch = batch(entry)?.unwrap_or_default();
        // An event after the window is needed, since it ends the stream.
        if !self.choice.may_pick(&batch) && Time(batch.time_ms) <= self.choice.window.until {
            return Ok(Arc::default());
        }
        let find = |wanted: Attempt| {
            if let Some(known) = briefs.get(&wanted) {
                return Ok(known.clone());
            }
            let job = match state.job(wanted.job) {
                Some(live) if live.attempt == wanted => Some(live.clone()),
                _ => history.find(wanted)?,
            };
            if briefs.len() == BRIEFS {
                briefs.pop_first();
            }
            let brief = job.map(|job| Arc::new(AttemptSummary::from(&*job)));
            io::Result::Ok(briefs.entry(wanted).or_insert(brief).clone())
        };
        let mut events = annotate(index, batch, find)?;
        add_replaced(&mut events, history.replaced_by(index)?);
        for event in &mut events {
            if let Some((job, number)) = event.remark() {
                event.add_remarked(&history.attempts(job)?, history.remarks_on(job, number)?);
            }
        }
        let events: Arc<[_]> = events.into();
        lock(&self.event_cache).insert(index, events.clone());
        Ok(events)
    }
}
