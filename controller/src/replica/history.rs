//! The history index: ended attempts by end time, id and array, what the cluster had to offer over time,
//! and which entries are void.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;

use muster_core::report::{Supply, SupplyChange};
use muster_core::state::{Job, State, Tally};
use muster_core::view::Window;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{Attempt, JobId, Time};
use muster_slurm::usage::Period;
use serde::de::DeserializeOwned;

use super::key::Lifespan;
use super::row::Specs;
use super::unfiled::{SEVERAL, Unfiled, tally};
use super::{Shelf, codec, key};
use crate::pool;

/// The whole index, as of one snapshot or a little later.
#[derive(Clone)]
pub struct History {
    pub(super) shelf: Arc<dyn Shelf>,
    pub(super) unfiled: Unfiled,
    specs: Specs,
}

/// The most that is read from the shelf at once.
const CHUNK_ROWS: usize = 512;
const CHUNK_BYTES: usize = 1 << 20;

impl History {
    pub(super) fn new(shelf: Arc<dyn Shelf>, unfiled: Unfiled) -> Self {
        Self { shelf, unfiled, specs: Specs::default() }
    }

    pub fn find(&self, attempt: Attempt) -> io::Result<Option<Arc<Job>>> {
        if let Some(job) = self.unfiled.jobs.get(&attempt) {
            return Ok(Some(job.clone()));
        }
        self.shelf.get(&key::id(attempt))?.map(|key| self.row(&key)).transpose()
    }

    /// One that it has given before.
    pub fn attempt(&self, attempt: Attempt) -> io::Result<Arc<Job>> {
        self.find(attempt)?.ok_or_else(|| io::Error::other("a job has left the history index"))
    }

    fn row(&self, key: &[u8]) -> io::Result<Arc<Job>> {
        self.specs.decode(&*self.shelf, &self.shelf.get(key)?.unwrap_or_default())
    }

    /// Visits the values from the key `first` on while their keys are `within`. They are read some at a
    /// time, so that the shelf is free while `visit` runs.
    fn values(
        &self,
        first: &[u8],
        within: impl Fn(&[u8]) -> bool,
        mut visit: impl FnMut(&[u8]) -> io::Result<ControlFlow<()>>,
    ) -> io::Result<ControlFlow<()>> {
        let mut next = Some(first.to_vec());
        while let Some(from) = next.take() {
            pool::proceed()?;
            let (mut chunk, mut bytes) = (Vec::new(), 0);
            self.shelf.scan(&from, &mut |key, value| {
                let is_full = chunk.len() == CHUNK_ROWS || bytes >= CHUNK_BYTES;
                if !within(key) || is_full {
                    next = within(key).then(|| key.to_vec());
                    return Ok(ControlFlow::Break(()));
                }
                bytes += value.len();
                chunk.push(value.to_vec());
                Ok(ControlFlow::Continue(()))
            })?;
            for value in chunk {
                pool::proceed()?;
                if visit(&value)?.is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// The ended attempts of one job, in order.
    pub fn attempts(&self, job: JobId) -> io::Result<Vec<Arc<Job>>> {
        let (first, last) = (Attempt { job, number: 0 }, Attempt { job, number: u32::MAX });
        let mut found: BTreeMap<_, _> =
            self.unfiled.jobs.range(first..=last).map(|(id, job)| (*id, job.clone())).collect();
        let _ = self.follow(&key::id(first), &key::id(last), |job| {
            found.insert(job.attempt, job);
            ControlFlow::Continue(())
        })?;
        Ok(found.into_values().collect())
    }

    /// The last of them that had ended by this state.
    pub fn last_attempt(&self, job: JobId, state: &State) -> io::Result<Option<Arc<Job>>> {
        let seen = self.attempts(job)?.into_iter().filter(|job| state.has_seen(job));
        Ok(seen.max_by_key(|job| job.sequence()))
    }

    /// Visits the ended attempts that held these tasks of an array, or any, in no order and some perhaps twice.
    pub fn parts(
        &self,
        array: JobId,
        tasks: Option<&TaskSet>,
        mut visit: impl FnMut(Arc<Job>) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let mut offer = |job: Arc<Job>| {
            let part = job.part.as_ref().filter(|part| part.array == array);
            let is_wanted = part.is_some_and(|it| {
                tasks.is_none_or(|tasks| tasks.common(&it.tasks).next().is_some())
            });
            if is_wanted { visit(job) } else { ControlFlow::Continue(()) }
        };
        let recent = self.unfiled.jobs.values().filter(|job| job.family() == array);
        let mut flow = recent.cloned().try_for_each(&mut offer);
        let spans: Vec<_> = match tasks {
            Some(few) if few.len() < 1024 => few.iter().map(|task| (task, task)).collect(),
            Some(many) => many.first().zip(many.last()).into_iter().collect(),
            None => vec![(0, SEVERAL - 1)],
        };
        for (first, last) in spans.into_iter().chain([(SEVERAL, SEVERAL)]) {
            if flow.is_continue() {
                flow =
                    self.follow(&key::task(array, first), &key::task(array, last), &mut offer)?;
            }
        }
        Ok(())
    }

    /// How an array had fared when it was last over.
    pub fn tally(&self, array: JobId) -> io::Result<Option<Tally>> {
        let mut lasts =
            Vec::from_iter(self.unfiled.jobs.values().filter(|job| job.family() == array).cloned());
        let _ = self.follow(&key::last(array), &key::last(array), |job| {
            lasts.push(job);
            ControlFlow::Continue(())
        })?;
        let tallies = lasts.iter().filter_map(|job| Some((job.end()?.at, tally(job)?)));
        Ok(tallies.max_by_key(|(at, _)| *at).map(|(_, tally)| tally.clone()))
    }

    /// Visits the jobs that are pointed to by the keys from `first` to those that begin with `last`.
    fn follow(
        &self,
        first: &[u8],
        last: &[u8],
        mut visit: impl FnMut(Arc<Job>) -> ControlFlow<()>,
    ) -> io::Result<ControlFlow<()>> {
        let within = |key: &[u8]| key <= last || key.starts_with(last);
        self.values(first, within, |key| self.row(key).map(&mut visit))
    }

    /// Visits the ended attempts that were alive at some time of `window`, each once and in no order.
    pub fn alive_in(
        &self,
        Window { since, until }: Window,
        mut visit: impl FnMut(Arc<Job>) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let was_alive =
            |job: &Job| job.submitted <= until && job.end().is_some_and(|end| since <= end.at);
        let recent = self.unfiled.jobs.values().filter(|job| was_alive(job));
        let mut flow = recent.cloned().try_for_each(&mut visit);
        for lifespan in Lifespan::all() {
            if flow.is_break() {
                break;
            }
            let (first, last) = (
                key::first_end(lifespan, since),
                key::first_end(lifespan, until + lifespan.longest()),
            );
            let within = |key: &[u8]| key <= &last[..] || key.starts_with(&last);
            flow = self.values(&first, within, |value| {
                let job = self.specs.decode(&*self.shelf, value)?;
                let is_new = was_alive(&job) && !self.unfiled.jobs.contains_key(&job.attempt);
                Ok(if is_new { visit(job) } else { ControlFlow::Continue(()) })
            })?;
        }
        Ok(())
    }

    /// The supply as the period began, and each change to it within the period, in order. Entries after
    /// `through` are left out, since one from a leader with a slower clock may fall within the period.
    pub fn supplies(&self, period: Period, through: u64) -> io::Result<Vec<(Time, Supply)>> {
        let (last, mut found) = ((period.until, u64::MAX), BTreeMap::new());
        let mut note = |((time, index), change): ((Time, u64), SupplyChange)| {
            if index > through {
                return ControlFlow::Continue(());
            }
            let is_enough = time <= period.since && change.is_complete;
            found.insert((time, index), change);
            if is_enough { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let recent = self.unfiled.supplies.range(..=last).rev();
        if recent.map(|(at, it)| (*at, (**it).clone())).try_for_each(&mut note).is_continue() {
            rows(&*self.shelf, &key::supply(last), note)?;
        }
        let mut supply = Supply::default();
        let mut supplies = Vec::new();
        for ((time, _), change) in found {
            change.apply_to(&mut supply);
            if time <= period.since {
                supplies.clear();
            }
            supplies.push((time, supply.clone()));
        }
        Ok(supplies)
    }

    /// The indexes of the void entries from `first` on.
    pub fn voids(&self, first: u64) -> io::Result<BTreeSet<u64>> {
        let mut found = BTreeSet::from_iter(self.unfiled.voids.range(first..).copied());
        rows(&*self.shelf, &key::numbered(key::VOID, first), |index: u64| {
            found.insert(index);
            ControlFlow::Continue(())
        })?;
        Ok(found)
    }
}

/// Visits the rows of one kind, from a key on.
pub(super) fn rows<T: DeserializeOwned>(
    shelf: &dyn Shelf,
    from: &[u8],
    mut visit: impl FnMut(T) -> ControlFlow<()>,
) -> io::Result<()> {
    shelf.scan(from, &mut |key, value| match key.first() == from.first() {
        true => Ok(visit(codec::decode(value)?)),
        false => Ok(ControlFlow::Break(())),
    })
}

#[cfg(test)]
mod tests {
    use muster_core::report::SupplyRecorder;
    use muster_core::state::{End, PayloadNames, Phase};
    use muster_proto::v1::{Hold, JobState, User};
    use muster_raft::Position;

    use super::*;
    use crate::replica::SledShelf;

    fn ended(id: u64, submitted: Time, at: Time) -> Arc<Job> {
        let end = End {
            serial: id,
            state: JobState::Cancelled,
            at,
            run: None,
            outcome: None,
            stop: None,
            requeued: false,
            tally: None,
            was_dependent: false,
            priority: None,
            is_imported: false,
        };
        Arc::new(Job {
            attempt: Attempt { job: JobId(id), number: 0 },
            owner: User::default(),
            spec: Arc::default(),
            payload: PayloadNames::default(),
            part: None,
            dependency: None,
            submitted,
            eligible: None,
            hold: Hold::None,
            mishaps: 0,
            phase: Phase::Ended(end.into()),
            revision: 0,
            own_revision: 0,
        })
    }

    #[test]
    fn a_window_has_the_jobs_that_were_alive_in_it_however_long_they_lived() {
        let hours = [0, 1, 2, 6, 7, 24, 25, 168, 169, 1440, 1441, 99_999];
        let times = hours.into_iter().flat_map(|it| [0, 1].map(|ms| Time(it * 3_600_000 + ms)));
        let spans = times.clone().flat_map(|from| times.clone().map(move |to| (from, to)));
        let spans = Vec::from_iter(spans.filter(|(from, to)| from <= to));
        let jobs = (0..).zip(&spans).map(|(id, &(from, to))| ended(id, from, to));
        let all = Unfiled { jobs: jobs.map(|it| (it.attempt, it)).collect(), ..<_>::default() };

        let folder = tempfile::tempdir().unwrap();
        let shelf: Arc<dyn Shelf> = Arc::new(SledShelf::open(folder.path(), |it| it).unwrap());
        let unfiled = History::new(shelf.clone(), all.clone());
        let check = |history: &History| {
            for &(since, until) in spans.iter().chain([&(Time(0), Time::FOR_EVER)]) {
                let mut found = Vec::new();
                let note = |job: Arc<Job>| {
                    found.push(job.id().0);
                    ControlFlow::Continue(())
                };
                history.alive_in(Window { since, until }, note).unwrap();
                found.sort();
                let alive =
                    (0..).zip(&spans).filter(|(_, (from, to))| *from <= until && since <= *to);
                assert_eq!(found, Vec::from_iter(alive.map(|(id, _)| id)), "{since:?} {until:?}");
            }
        };
        check(&unfiled);
        all.file(&*shelf, Position { term: 1, index: 1, ..Position::default() }, None).unwrap();
        check(&History::new(shelf.clone(), all));
        check(&History::new(shelf, Unfiled::default()));
    }

    #[test]
    fn a_period_has_the_last_supply_before_it_and_those_within_it_filed_or_not() {
        let folder = tempfile::tempdir().unwrap();
        let shelf = Arc::new(SledShelf::open(folder.path(), |shelf| shelf).unwrap());
        let at = |times: &[i64]| Unfiled {
            supplies: times
                .iter()
                .map(|&time| {
                    (
                        (Time(time), time as u64),
                        Arc::new(SupplyRecorder::default().record(Supply::default())),
                    )
                })
                .collect(),
            ..Unfiled::default()
        };
        at(&[10, 20, 30, 40])
            .file(&*shelf, Position { term: 1, index: 1, ..Position::default() }, None)
            .unwrap();
        let history = History::new(shelf, at(&[50, 60]));
        let found = |since, until, through| {
            let supplies =
                history.supplies(Period { since: Time(since), until: Time(until) }, through);
            Vec::from_iter(supplies.unwrap().into_iter().map(|(time, _)| time.0))
        };
        assert_eq!(
            (found(25, 35, 99), found(45, 55, 99), found(65, 70, 99), found(0, 5, 99)),
            (vec![20, 30], vec![40, 50], vec![60], vec![])
        );
        assert_eq!((found(15, 70, 35), found(45, 70, 35)), (vec![10, 20, 30], vec![30]));
    }
}
