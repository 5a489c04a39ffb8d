//! Reads the history index: ended attempts by end time, id and array, the cluster's capacity of
//! resources over time, and which log entries are void.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;

use muster_core::facts::{ArrayOutcome, Job};
use muster_core::state::State;
use muster_core::view::TimeWindow;
use muster_core::view::report::{CapacityChange, ClusterCapacity};
use muster_proto::v1::{JobRemarks, ReplacedByEntry};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{Attempt, JobId, Time};
use muster_slurm::usage::Period;
use prost::Message;
use serde::de::DeserializeOwned;

use super::job_row::SpecCache;
use super::key::{LifespanClass, PartKey};
use super::pending_rows::{PendingRows, SEVERAL_TASKS, array_outcome_of};
use super::store::HistoryStore;
use super::{codec, key};
use crate::limiter::read_pool;

/// The whole index: the rows in the store, and the pending rows of one snapshot. The store may
/// already have later rows too. The methods block.
#[derive(Clone)]
pub struct HistoryIndex {
    pub(super) store: Arc<dyn HistoryStore>,
    pub(super) pending_rows: PendingRows,
    specs: SpecCache,
}

/// The most rows and bytes that are read from the store at once.
const CHUNK_ROWS: usize = 512;
const CHUNK_BYTES: usize = 1 << 20;

impl HistoryIndex {
    pub(super) fn new(store: Arc<dyn HistoryStore>, pending_rows: PendingRows) -> Self {
        Self { store, pending_rows, specs: SpecCache::default() }
    }

    pub fn find(&self, attempt: Attempt) -> io::Result<Option<Arc<Job>>> {
        if let Some(job) = self.pending_rows.jobs.get(&attempt) {
            return Ok(Some(job.clone()));
        }
        self.store.get(&key::id(attempt))?.map(|key| self.row(&key)).transpose()
    }

    /// Returns an attempt that the index has returned before. It is an error if the attempt is
    /// missing.
    pub fn attempt(&self, attempt: Attempt) -> io::Result<Arc<Job>> {
        self.find(attempt)?.ok_or_else(|| io::Error::other("a job has left the history index"))
    }

    fn row(&self, key: &[u8]) -> io::Result<Arc<Job>> {
        self.specs.decode(&*self.store, &self.store.get(key)?.unwrap_or_default())
    }

    /// Visits the values from the key `first` through the keys that begin with `last`.
    fn values(
        &self,
        first: &[u8],
        last: &[u8],
        mut visit: impl FnMut(&[u8]) -> io::Result<ControlFlow<()>>,
    ) -> io::Result<ControlFlow<()>> {
        self.scan(first, last, |_, value| value.to_vec(), |value| visit(&value))
    }

    /// Visits what `take` makes of each key and value. The rows are read in chunks, so that the store is
    /// free while `visit` runs.
    pub(super) fn scan<T>(
        &self,
        first: &[u8],
        last: &[u8],
        take: impl Fn(&[u8], &[u8]) -> T,
        mut visit: impl FnMut(T) -> io::Result<ControlFlow<()>>,
    ) -> io::Result<ControlFlow<()>> {
        let within = |key: &[u8]| key <= last || key.starts_with(last);
        let mut next = Some(first.to_vec());
        while let Some(from) = next.take() {
            read_pool::proceed()?;
            let mut chunk = Vec::new();
            let mut bytes = 0;
            self.store.scan(&from, &mut |key, value| {
                let is_full = chunk.len() == CHUNK_ROWS || bytes >= CHUNK_BYTES;
                if !within(key) || is_full {
                    next = within(key).then(|| key.to_vec());
                    return Ok(ControlFlow::Break(()));
                }
                bytes += value.len();
                chunk.push(take(key, value));
                Ok(ControlFlow::Continue(()))
            })?;
            for row in chunk {
                read_pool::proceed()?;
                if visit(row)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Returns the ended attempts of one job, in order.
    pub fn attempts(&self, job: JobId) -> io::Result<Vec<Arc<Job>>> {
        let first = Attempt { job, number: 0 };
        let last = Attempt { job, number: u32::MAX };
        let mut found: BTreeMap<_, _> = self
            .pending_rows
            .jobs
            .range(first..=last)
            .map(|(id, job)| (*id, job.clone()))
            .collect();
        let _ = self.follow(&key::id(first), &key::id(last), |job| {
            found.insert(job.attempt, job);
            ControlFlow::Continue(())
        })?;
        Ok(found.into_values().collect())
    }

    /// Finds an attempt in `state`, or else in the history.
    pub fn live_or_ended(&self, state: &State, attempt: Attempt) -> io::Result<Option<Arc<Job>>> {
        let live = state.job(attempt.job).filter(|job| job.attempt == attempt);
        let mut found = live.or(self.pending_rows.jobs.get(&attempt)).cloned();
        if found.is_none() {
            let _ = self.follow(&key::id(attempt), &key::id(attempt), |job| {
                found = Some(job);
                ControlFlow::Break(())
            })?;
        }
        Ok(found)
    }

    /// Returns the job's attempts that had ended by `state`, in order.
    pub fn attempts_by(&self, job: JobId, state: &State) -> io::Result<Vec<Arc<Job>>> {
        let mut attempts = self.attempts(job)?;
        attempts.retain(|attempt| state.has_seen(attempt));
        Ok(attempts)
    }

    /// Returns the job's last attempt that had ended by `state`.
    pub fn last_attempt(&self, job: JobId, state: &State) -> io::Result<Option<Arc<Job>>> {
        Ok(self.attempts_by(job, state)?.into_iter().max_by_key(|job| job.sequence()))
    }

    /// Visits the ended attempts that held any of these tasks of an array, or any task if `tasks`
    /// is `None`. They come in no order, and some may come twice.
    pub fn parts(
        &self,
        array: JobId,
        tasks: Option<&TaskSet>,
        mut visit: impl FnMut(Arc<Job>) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let mut offer = |job: Arc<Job>| {
            let part = job.part.as_ref().filter(|part| part.array == array);
            let is_wanted = part.is_some_and(|part| {
                tasks.is_none_or(|tasks| tasks.common(&part.tasks).next().is_some())
            });
            if is_wanted { visit(job) } else { ControlFlow::Continue(()) }
        };
        let mut flow = self.pending_rows.parts_of(array).cloned().try_for_each(&mut offer);
        for (first, last) in task_spans(tasks) {
            if flow.is_continue() {
                flow =
                    self.follow(&key::task(array, first), &key::task(array, last), &mut offer)?;
            }
        }
        Ok(())
    }

    /// Returns those of `ids`, which must ascend, that are arrays with ended parts. A run of plain jobs
    /// costs one look-up.
    pub fn arrays_among(&self, ids: impl Iterator<Item = JobId>) -> io::Result<Vec<JobId>> {
        let first_from = |id| {
            let mut found = None;
            self.store.scan(&key::task(id, 0), &mut |key, _| {
                found = PartKey::parse(key).map(|part| part.array);
                Ok(ControlFlow::Break(()))
            })?;
            io::Result::Ok(found)
        };
        let mut arrays = Vec::new();
        let mut next = first_from(JobId(0))?;
        for id in ids {
            if next.is_some_and(|next| next < id) {
                next = first_from(id)?;
            }
            if next == Some(id) || self.pending_rows.parts_of(id).next().is_some() {
                arrays.push(id);
            }
        }
        Ok(arrays)
    }

    /// Visits the ids of the jobs that [`parts`](Self::parts) would give, and perhaps of other parts of the
    /// array. This is far cheaper, since it reads no job.
    pub fn part_ids(
        &self,
        array: JobId,
        tasks: Option<&TaskSet>,
        mut visit: impl FnMut(JobId) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let is_wanted = |task| task == SEVERAL_TASKS || tasks.is_none_or(|it| it.contains(task));
        let mut flow = self.pending_rows.parts_of(array).try_for_each(|job| visit(job.id()));
        for (first, last) in task_spans(tasks) {
            if flow.is_break() {
                break;
            }
            let last = key::task(array, last);
            let take = |key: &[u8], _: &[u8]| PartKey::parse(key);
            flow = self.scan(&key::task(array, first), &last, take, |found| {
                let wanted = found.filter(|part| is_wanted(part.task));
                Ok(wanted.map_or(ControlFlow::Continue(()), |part| visit(part.job)))
            })?;
        }
        Ok(())
    }

    /// Returns an array's outcome as of the last time that all its tasks had ended.
    pub fn array_outcome(&self, array: JobId) -> io::Result<Option<ArrayOutcome>> {
        let mut lasts = Vec::from_iter(self.pending_rows.parts_of(array).cloned());
        let _ = self.follow(&key::last(array), &key::last(array), |job| {
            lasts.push(job);
            ControlFlow::Continue(())
        })?;
        let outcomes = lasts.iter().filter_map(|job| Some((job.end()?.at, array_outcome_of(job)?)));
        Ok(outcomes.max_by_key(|(at, _)| *at).map(|(_, outcome)| outcome.clone()))
    }

    /// What the first `count` changes of all remarks say of this job.
    pub fn remarks_on(&self, job: JobId, count: u64) -> io::Result<JobRemarks> {
        let mut merged = JobRemarks::default();
        let prefix = key::remarks_on(job);
        let _ = self.values(&prefix, &prefix, |row| {
            let (number, remarks) = row.split_first_chunk().ok_or(io::ErrorKind::InvalidData)?;
            if u64::from_be_bytes(*number) < count {
                merged.merge(remarks)?;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        for (_, remarks) in self.pending_rows.remarks.range((job, 0)..(job, count)) {
            merged.merge(&remarks.encode_to_vec()[..])?;
        }
        Ok(merged)
    }

    /// Visits the jobs that a range of keys points to, from `first` through the keys that begin
    /// with `last`.
    fn follow(
        &self,
        first: &[u8],
        last: &[u8],
        mut visit: impl FnMut(Arc<Job>) -> ControlFlow<()>,
    ) -> io::Result<ControlFlow<()>> {
        self.values(first, last, |key| self.row(key).map(&mut visit))
    }

    /// Visits the ended attempts that were alive at some time of `window`, each once and in no
    /// order.
    pub fn alive_in(
        &self,
        TimeWindow { since, until }: TimeWindow,
        mut visit: impl FnMut(Arc<Job>) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let was_alive =
            |job: &Job| job.submitted <= until && job.end().is_some_and(|end| since <= end.at);
        let recent = self.pending_rows.jobs.values().filter(|job| was_alive(job));
        let mut flow = recent.cloned().try_for_each(&mut visit);
        for lifespan in LifespanClass::all() {
            if flow.is_break() {
                break;
            }
            let first = key::first_end(lifespan, since);
            let last = key::first_end(lifespan, until + lifespan.longest());
            flow = self.values(&first, &last, |value| {
                let job = self.specs.decode(&*self.store, value)?;
                let is_new = was_alive(&job) && !self.pending_rows.jobs.contains_key(&job.attempt);
                Ok(if is_new { visit(job) } else { ControlFlow::Continue(()) })
            })?;
        }
        Ok(())
    }

    /// Returns the capacity at the start of the period and after each change within it, in order. Log
    /// entries after `through` are left out, since an entry from a leader with a slower clock may
    /// fall within the period.
    pub fn capacities(
        &self,
        period: Period,
        through: u64,
    ) -> io::Result<Vec<(Time, ClusterCapacity)>> {
        let last = (period.until, u64::MAX);
        let mut found = BTreeMap::new();
        let mut note = |((time, index), change): ((Time, u64), CapacityChange)| {
            if index > through {
                return ControlFlow::Continue(());
            }
            let is_enough = time <= period.since && change.is_complete;
            found.insert((time, index), change);
            if is_enough { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let recent = self.pending_rows.capacities.range(..=last).rev();
        if recent
            .map(|(at, change)| (*at, (**change).clone()))
            .try_for_each(&mut note)
            .is_continue()
        {
            scan_rows(&*self.store, &key::capacity(last), note)?;
        }
        let mut capacity = ClusterCapacity::default();
        let mut capacities = Vec::new();
        for ((time, _), change) in found {
            change.apply_to(&mut capacity);
            if time <= period.since {
                capacities.clear();
            }
            capacities.push((time, capacity.clone()));
        }
        Ok(capacities)
    }

    /// What the events of this entry replaced.
    pub fn replaced_by(&self, index: u64) -> io::Result<ReplacedByEntry> {
        let row = match self.pending_rows.replaced.get(&index) {
            Some(row) => row.to_vec(),
            None => self.store.get(&key::numbered(key::REPLACED, index))?.unwrap_or_default(),
        };
        Ok(ReplacedByEntry::decode(&row[..])?)
    }

    /// Returns the indexes of the void log entries from `first` on.
    pub fn voids(&self, first: u64) -> io::Result<BTreeSet<u64>> {
        let mut found = BTreeSet::from_iter(self.pending_rows.voids.range(first..).copied());
        scan_rows(&*self.store, &key::numbered(key::VOID, first), |index: u64| {
            found.insert(index);
            ControlFlow::Continue(())
        })?;
        Ok(found)
    }
}

/// Visits the stored rows from the key `from` on, for as long as they are of that key's kind.
pub(super) fn scan_rows<T: DeserializeOwned>(
    store: &dyn HistoryStore,
    from: &[u8],
    mut visit: impl FnMut(T) -> ControlFlow<()>,
) -> io::Result<()> {
    store.scan(from, &mut |key, value| match key.first() == from.first() {
        true => Ok(visit(codec::decode(value)?)),
        false => Ok(ControlFlow::Break(())),
    })
}

/// The ranges of an array's task keys that may point to jobs with these tasks.
fn task_spans(tasks: Option<&TaskSet>) -> impl Iterator<Item = (u32, u32)> {
    let spans: Vec<_> = match tasks {
        Some(few) if few.len() < 1024 => few.iter().map(|task| (task, task)).collect(),
        Some(many) => many.first().zip(many.last()).into_iter().collect(),
        None => vec![(0, SEVERAL_TASKS - 1)],
    };
    spans.into_iter().chain([(SEVERAL_TASKS, SEVERAL_TASKS)])
}

#[cfg(test)]
mod tests {
    use muster_core::facts::{JobEnd, JobPhase, PayloadNames};
    use muster_core::view::report::CapacityRecorder;
    use muster_proto::v1::{Hold, JobState};
    use muster_raft::Position;

    use super::*;
    use crate::replica::RedbHistoryStore;

    fn ended(id: u64, submitted: Time, at: Time) -> Arc<Job> {
        let end = JobEnd {
            serial: id,
            state: JobState::Cancelled,
            at,
            run: None,
            outcome: None,
            stop: None,
            requeued: false,
            array_outcome: None,
            was_dependent: false,
            priority: None,
            is_imported: false,
        };
        Arc::new(Job {
            attempt: Attempt { job: JobId(id), number: 0 },
            owner: Arc::default(),
            labels: <_>::default(),
            spec: Arc::default(),
            payload: PayloadNames::default(),
            part: None,
            dependency: None,
            submitted,
            eligible: None,
            hold: Hold::None,
            node_failures: 0,
            phase: JobPhase::Ended(end.into()),
            revision: 0,
            own_revision: 0,
        })
    }

    #[test]
    fn a_window_has_the_jobs_that_were_alive_in_it_however_long_they_lived() {
        let hours = [0, 1, 2, 6, 7, 24, 25, 168, 169, 1440, 1441, 99_999];
        let times = hours.into_iter().flat_map(|hour| [0, 1].map(|ms| Time(hour * 3_600_000 + ms)));
        let spans = times.clone().flat_map(|from| times.clone().map(move |to| (from, to)));
        let spans = Vec::from_iter(spans.filter(|(from, to)| from <= to));
        let jobs = (0..).zip(&spans).map(|(id, &(from, to))| ended(id, from, to));
        let all = PendingRows { jobs: jobs.map(|it| (it.attempt, it)).collect(), ..<_>::default() };

        let folder = tempfile::tempdir().unwrap();
        let store: Arc<dyn HistoryStore> =
            Arc::new(RedbHistoryStore::open_checked(folder.path(), |it| it).unwrap());
        let pending_rows = HistoryIndex::new(store.clone(), all.clone());
        let check = |history: &HistoryIndex| {
            for &(since, until) in spans.iter().chain([&(Time(0), Time::FOR_EVER)]) {
                let mut found = Vec::new();
                let note = |job: Arc<Job>| {
                    found.push(job.id().0);
                    ControlFlow::Continue(())
                };
                history.alive_in(TimeWindow { since, until }, note).unwrap();
                found.sort();
                let alive =
                    (0..).zip(&spans).filter(|(_, (from, to))| *from <= until && since <= *to);
                assert_eq!(found, Vec::from_iter(alive.map(|(id, _)| id)), "{since:?} {until:?}");
            }
        };
        check(&pending_rows);
        all.write_to(&*store, Position { term: 1, index: 1, ..Position::default() }, None).unwrap();
        check(&HistoryIndex::new(store.clone(), all));
        check(&HistoryIndex::new(store, PendingRows::default()));
    }

    #[test]
    fn a_period_has_the_last_supply_before_it_and_those_within_it_written_or_not() {
        let folder = tempfile::tempdir().unwrap();
        let store = Arc::new(RedbHistoryStore::open_checked(folder.path(), |store| store).unwrap());
        let at = |times: &[i64]| PendingRows {
            capacities: times
                .iter()
                .map(|&time| {
                    (
                        (Time(time), time as u64),
                        Arc::new(CapacityRecorder::default().record(ClusterCapacity::default())),
                    )
                })
                .collect(),
            ..PendingRows::default()
        };
        at(&[10, 20, 30, 40])
            .write_to(&*store, Position { term: 1, index: 1, ..Position::default() }, None)
            .unwrap();
        let history = HistoryIndex::new(store, at(&[50, 60]));
        let found = |since, until, through| {
            let capacities =
                history.capacities(Period { since: Time(since), until: Time(until) }, through);
            Vec::from_iter(capacities.unwrap().into_iter().map(|(time, _)| time.0))
        };
        assert_eq!(
            (found(25, 35, 99), found(45, 55, 99), found(65, 70, 99), found(0, 5, 99)),
            (vec![20, 30], vec![40, 50], vec![60], vec![])
        );
        assert_eq!((found(15, 70, 35), found(45, 70, 35)), (vec![10, 20, 30], vec![30]));
    }
}
