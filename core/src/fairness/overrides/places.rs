//! Compares the places of the waiting jobs in two states.
//!
//! Partitions that share nodes form a pool, and each pool has one queue. A job that is held or over a limit
//! has no place in it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use muster_slurm::units::JobId;

use crate::facts::Job;
use crate::fairness::queue::Waiting;
use crate::policy::priority::Priorities;
use crate::state::State;

/// How many jobs at the head of each pool's queue are compared.
pub const PLACES_COMPARED: usize = 500;

/// The pool of each partition, by the partition's name.
pub struct Pools(BTreeMap<String, usize>);

impl Pools {
    pub fn new(state: &State) -> Self {
        let layout = state.layout();
        Self(
            layout
                .partitions()
                .iter()
                .map(|it| it.config.name.clone())
                .zip(layout.pools())
                .collect(),
        )
    }

    /// The names of the partitions that are in a pool with any of these.
    pub fn around<'a>(&self, names: impl Iterator<Item = &'a String>) -> BTreeSet<String> {
        let pools = BTreeSet::from_iter(names.filter_map(|name| self.0.get(name)));
        self.0.iter().filter(|(_, pool)| pools.contains(pool)).map(|it| it.0.clone()).collect()
    }
}

/// A job's place in one pool, from 1, in each of the two states.
pub struct Shift {
    pub job: Arc<Job>,
    pub before: Option<usize>,
    pub after: Option<usize>,
    /// How the job waits in the later state.
    pub way: Option<Waiting>,
}

/// The places of the jobs that are near the head of a queue in either state, and of the jobs in `also`.
pub fn compare(pools: &Pools, states: [&State; 2], also: BTreeSet<JobId>) -> Vec<Shift> {
    let mut queues = states.map(|state| PoolQueues::heads(pools, state));
    let mut all = also;
    all.extend(queues.iter().flat_map(|queues| queues.ways.keys().map(|(_, job)| *job)));
    queues.iter_mut().for_each(|queues| queues.include(&all));
    let [before, after] = queues.map(PoolQueues::into_places);
    let keys = BTreeSet::from_iter(before.keys().chain(after.keys()));
    let shifts = keys.into_iter().filter_map(|key| {
        let (before, after) = (before.get(key), after.get(key));
        Some(Shift {
            job: after.or(before)?.1.job.clone(),
            before: before.map(|(place, _)| *place),
            after: after.map(|(place, _)| *place),
            way: after.map(|(_, way)| way.clone()),
        })
    });
    shifts.collect()
}

struct PoolQueues<'a> {
    pools: &'a Pools,
    state: &'a State,
    priorities: Priorities,
    /// The best way in which each job waits, by the pool and the job.
    ways: BTreeMap<(usize, JobId), Waiting>,
}

impl<'a> PoolQueues<'a> {
    fn heads(pools: &'a Pools, state: &'a State) -> Self {
        let priorities = Priorities::new(state.now());
        let mut queues = Self { pools, state, priorities, ways: BTreeMap::new() };
        let fronts = Waiting::fronts(state, &queues.priorities).into_iter();
        let mut next = BTreeMap::from_iter(
            fronts.filter(|it| it.permit(state).is_ok()).map(|it| (it.turn, it)),
        );
        let mut lengths = BTreeMap::<usize, usize>::new();
        while let Some((_, way)) = next.pop_first() {
            let Some(pool) = queues.pool_of(&way) else { continue };
            let length = lengths.entry(pool).or_default();
            if *length < PLACES_COMPARED {
                next.extend(way.next(state, &queues.priorities).map(|it| (it.turn, it)));
                *length += usize::from(!queues.ways.contains_key(&(pool, way.job.id())));
                queues.add(way);
            }
        }
        queues
    }

    fn pool_of(&self, way: &Waiting) -> Option<usize> {
        self.pools.0.get(&way.partition(self.state).config.name).copied()
    }

    fn add(&mut self, way: Waiting) {
        let Some(key) = self.pool_of(&way).map(|pool| (pool, way.job.id())) else { return };
        if self.ways.get(&key).is_none_or(|known| way.turn < known.turn) {
            self.ways.insert(key, way);
        }
    }

    fn include(&mut self, jobs: &BTreeSet<JobId>) {
        let state = self.state;
        let known = BTreeSet::from_iter(self.ways.keys().map(|(_, job)| *job));
        let waits_once = |id: &JobId| state.job(*id).is_some_and(|it| it.partitions().len() == 1);
        for id in jobs.iter().filter(|id| !(known.contains(id) && waits_once(id))) {
            let ways = Waiting::ways(state, &self.priorities, *id).into_iter();
            ways.filter(|way| way.permit(state).is_ok()).for_each(|way| self.add(way));
        }
    }

    fn into_places(self) -> BTreeMap<(usize, JobId), (usize, Waiting)> {
        let mut ways = Vec::from_iter(self.ways);
        ways.sort_by_key(|(_, way)| way.turn);
        let mut lengths = BTreeMap::<usize, usize>::new();
        let places = ways.into_iter().map(|(key, way)| {
            let length = lengths.entry(key.0).or_default();
            *length += 1;
            (key, (*length, way))
        });
        places.collect()
    }
}
