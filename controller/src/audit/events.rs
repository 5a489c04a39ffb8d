//! Serves the log's events, a page at a time. A page depends on nothing but the log and where it begins,
//! so any leader can serve the next.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use muster_core::audit::{Annotated, Brief, Choice, annotate};
use muster_core::state::State;
use muster_proto::v1::{Answer, Batch, EventPage, EventsQuery, User};
use muster_raft::{Committed, Log, Runtime};
use muster_slurm::units::{Attempt, JobId, Time};
use prost::Message;
use tokio::time::{Instant, sleep, timeout_at};

use crate::answer::{Failure, Reading};
use crate::replica::{batch, lock};
use crate::service::{Controller, World};
use crate::turnstile::Place;

/// A page ends once it is this large, or once so much of the log has been looked through for it.
const PAGE_BYTES: usize = 256 << 10;
const SEARCHED_BYTES: usize = 4 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(3);
/// Between two looks for one reader, so that those who wait cost little on a busy cluster.
const PAUSE: Duration = Duration::from_millis(10);
/// Of the newest entries' events, which all who follow will ask for.
const RECENT_BYTES: usize = 16 << 20;
/// How many jobs are remembered while one page is made.
const BRIEFS: usize = 1024;
/// A reader who names more jobs than this is woken by any batch.
const JOBS_WATCHED: usize = 64;

#[derive(Default)]
pub struct Recent {
    /// Each with its bytes.
    entries: BTreeMap<u64, (Arc<[Annotated]>, usize)>,
    bytes: usize,
}

impl Recent {
    fn insert(&mut self, index: u64, events: Arc<[Annotated]>) {
        let nodes = |event: &Annotated| event.logged.job.as_ref().map_or(0, |job| job.nodes.len());
        let size = |event: &Annotated| {
            size_of::<Annotated>()
                + size_of::<String>() * nodes(event)
                + 4 * event.logged.encoded_len()
        };
        let bytes = size_of::<Annotated>() + events.iter().map(size).sum::<usize>();
        self.bytes += bytes;
        self.bytes -= self.entries.insert(index, (events, bytes)).map_or(0, |(_, old)| old);
        while self.bytes > RECENT_BYTES && self.entries.len() > 1 {
            self.bytes -= self.entries.pop_first().map_or(0, |(_, (_, old))| old);
        }
    }
}

type Briefs = BTreeMap<Attempt, Option<Arc<Brief>>>;

impl<W: World> Controller<W> {
    pub(crate) async fn events(
        &self,
        user: User,
        query: EventsQuery,
        place: &Place,
    ) -> Result<Answer, Failure> {
        let (mut from, follows) = ((query.from_index, query.from_ordinal), query.follow);
        let (choice, deadline) = (Arc::new(Choice::new(query)?), Instant::now() + LONGEST_WAIT);
        loop {
            let reading = self.present(user.clone());
            let (heading, seen) = (reading.heading(), pulse(&reading.state, &choice.jobs));
            let (log, recent) = (self.log.clone(), self.auditing.recent.clone());
            let pager = Pager { reading, log, recent, choice: choice.clone() };
            let mut page = place.work::<W, _>(move || pager.page(from)).await??;
            let is_level = page.next_index > page.last_index;
            page.is_last |= is_level && (!follows || Time(heading.now_ms) > choice.window.until);
            if page.is_last || !is_level || !page.events.is_empty() || Instant::now() >= deadline {
                return Ok(Answer { page: Some(page), ..heading });
            }
            from = (page.next_index, page.next_ordinal);
            sleep(PAUSE).await;
            let news =
                self.replica.when(|state| (pulse(state, &choice.jobs) != seen).then_some(()));
            let _ = timeout_at(deadline, news).await;
        }
    }
}

/// Changes with any batch or, if a few jobs are named, with the life of any of them.
fn pulse(state: &State, jobs: &BTreeSet<JobId>) -> Vec<(u64, u64)> {
    if !(1..=JOBS_WATCHED).contains(&jobs.len()) {
        return Vec::from_iter(state.last_batch().map(|id| (id.term, id.sequence)));
    }
    let of = |id: &JobId| {
        let ended = state.array(*id).map_or(0, |array| array.ended.len() + 1);
        (state.job(*id).map_or(0, |job| job.revision), ended.into())
    };
    jobs.iter().map(of).collect()
}

struct Pager<R: Runtime> {
    reading: Reading,
    log: Log<R>,
    recent: Arc<Mutex<Recent>>,
    choice: Arc<Choice>,
}

impl<R: Runtime> Pager<R> {
    /// This blocks.
    fn page(&self, (index, ordinal): (u64, u32)) -> io::Result<EventPage> {
        let (last_index, sight) = (self.reading.position.index, self.reading.sight());
        let voids = self.reading.history.voids(index)?;
        let first = self.seek(index, &voids)?;
        let mut page = EventPage { next_index: first, last_index, ..EventPage::default() };
        page.next_ordinal = if first == index { ordinal } else { 0 };
        let (mut bytes, mut searched, mut briefs) = (0, 0, Briefs::new());
        for entry in self.log.entries(first..last_index + 1) {
            crate::pool::proceed()?;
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
                if self.choice.picks(&event.logged) && sight.sees_event(event) {
                    bytes += event.logged.encoded_len();
                    let mut logged = event.logged.clone();
                    sight.redact_event(&mut logged, |id| self.reading.find(id));
                    page.events.push(logged);
                }
                page.next_ordinal += 1;
            }
            (page.next_index, page.next_ordinal) = (page.next_index + 1, 0);
            searched += entry.body.map_or(0, |body| body.len());
            if searched >= SEARCHED_BYTES {
                break;
            }
        }
        Ok(page)
    }

    /// The first index from `low` on that is not before the window. Times never go back.
    fn seek(&self, mut low: u64, voids: &BTreeSet<u64>) -> io::Result<u64> {
        let (since, mut high) = (self.choice.window.since, self.reading.position.index + 1);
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

    fn events(&self, entry: &Committed, briefs: &mut Briefs) -> io::Result<Arc<[Annotated]>> {
        let (Reading { state, history, .. }, index) = (&self.reading, entry.position.index);
        if let Some((events, _)) = lock(&self.recent).entries.get(&index) {
            return Ok(events.clone());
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
            let brief = job.map(|job| Arc::new(Brief::from(&*job)));
            io::Result::Ok(briefs.entry(wanted).or_insert(brief).clone())
        };
        let events: Arc<[_]> = annotate(index, batch(entry)?.unwrap_or_default(), find)?.into();
        lock(&self.recent).insert(index, events.clone());
        Ok(events)
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::LoggedEvent;

    use super::*;

    #[test]
    fn the_cache_is_bounded_by_bytes_however_few_its_events() {
        let mut recent = Recent::default();
        for index in 0..100 {
            let logged = LoggedEvent { reporter: "x".repeat(1 << 20), ..LoggedEvent::default() };
            recent.insert(index, Arc::new([Annotated { logged, job: None }]));
        }
        assert!(recent.entries.len() < 16 && recent.entries.contains_key(&99));
    }
}
