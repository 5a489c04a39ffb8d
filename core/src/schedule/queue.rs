//! A partition's waiting jobs, in groups that stand or fall together: if the first of a group does not
//! fit or is over a limit, so is the rest. Within a group only age differs, so its order never changes.

use std::cmp::Reverse;
use std::ops::Bound;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use muster_slurm::units::{JobId, Time};

use super::{Demand, Tenant};
use crate::policy::preemption::clout;
use crate::policy::priority::{Priorities, age_per_point};
use crate::state::{Job, Partition, State};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    pub demand: Demand,
    pub tenant: Tenant,
    association: u32,
    account: String,
    qos: String,
    nice: i32,
    priority: Option<u32>,
    is_from_submit_host: bool,
}

impl Group {
    pub fn new(job: &Job, partition: &Partition, demand: Demand) -> Self {
        let spec = &job.spec;
        let (account, qos) = (spec.account.clone(), spec.qos.clone());
        Self {
            demand,
            tenant: Tenant::new(job, Some(partition)),
            association: spec.association,
            account,
            qos,
            nice: spec.nice,
            priority: spec.priority,
            is_from_submit_host: partition.takes_from(&spec.submit_host),
        }
    }
}

/// A place in a group. The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// When it began to wait, in points of priority.
    cohort: u128,
    family: JobId,
    pub job: JobId,
    pub since: Time,
}

/// A place among the jobs of every partition, at one moment. The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    /// Jobs in a reservation go first, since nobody else can have its nodes.
    is_unreserved: bool,
    precedence: Reverse<(usize, u32, i64)>,
    age: (JobId, JobId),
    /// Of the job's partitions.
    choice: Option<usize>,
    pub rank: Rank,
}

impl Turn {
    /// The job's priority, if the turn was worked out with priorities.
    pub fn score(&self) -> i64 {
        self.precedence.0.2
    }
}

impl Rank {
    pub fn new(state: &State, job: &Job, since: Time) -> Self {
        let per_point = age_per_point(state.config()).map(|age| age.as_millis().max(1));
        let cohort = per_point.map_or(0, |per_point| since.since(Time(0)).as_millis() / per_point);
        Self { cohort, family: job.family(), job: job.id(), since }
    }

    /// Without `priorities`, jobs go by age alone.
    pub fn turn(
        self,
        state: &State,
        priorities: Option<&Priorities>,
        partition: &Partition,
        group: &Group,
    ) -> Option<Turn> {
        let spec = &state.job(self.job)?.spec;
        let score =
            priorities.map_or(0, |it| it.score(state, spec, &group.demand, partition, self.since));
        Some(Turn {
            is_unreserved: spec.reservation.is_empty(),
            precedence: Reverse((clout(state, spec), partition.config.priority_tier, score)),
            age: (self.family, self.job),
            choice: spec.partitions.iter().position(|name| *name == partition.config.name),
            rank: self,
        })
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Queue(OrdMap<Arc<Group>, OrdSet<Rank>>);

impl Queue {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn groups(&self) -> impl Iterator<Item = (&Arc<Group>, &OrdSet<Rank>)> {
        self.0.iter()
    }

    pub fn groups_after(
        &self,
        last: Option<Arc<Group>>,
    ) -> impl Iterator<Item = (&Arc<Group>, &OrdSet<Rank>)> {
        self.0.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
    }

    pub fn first_of(&self, group: &Group) -> Option<Rank> {
        self.0.get(group)?.get_min().copied()
    }

    /// The copy of a group that the queue already has.
    pub fn find(&self, group: &Group) -> Option<Arc<Group>> {
        self.0.get_key_value(group).map(|(group, _)| group.clone())
    }

    pub fn insert(&mut self, group: Arc<Group>, rank: Rank) {
        self.0.entry(group).or_default().insert(rank);
    }

    pub fn remove(&mut self, group: &Group, rank: Rank) {
        if self
            .0
            .get_mut(group)
            .is_some_and(|ranks| ranks.remove(&rank).is_some() && ranks.is_empty())
        {
            self.0.remove(group);
        }
    }
}
