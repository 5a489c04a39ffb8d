//! A partition's waiting jobs, grouped by what they ask for: if the first of a group does not fit,
//! none of it does, so the scheduler looks only at the head of each.

use std::cmp::Reverse;
use std::ops::Bound;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

use super::Demand;
use crate::state::{Job, Partition, State};
use crate::units::JobId;

/// A place in line. The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// Jobs in a reservation go first, since nobody else can have its nodes.
    is_unreserved: bool,
    priority: Reverse<u32>,
    family: JobId,
    pub job: JobId,
}

impl Rank {
    pub fn of(job: &Job) -> Self {
        let by_nice = (1_u32 << 31).saturating_add_signed(job.spec.nice.saturating_neg());
        Self {
            is_unreserved: job.spec.reservation.is_empty(),
            priority: Reverse(job.spec.priority.unwrap_or(by_nice)),
            family: job.family(),
            job: job.id(),
        }
    }

    /// As users see it: higher goes first, and never 0, which means held.
    pub fn priority(self) -> u32 {
        self.priority.0
    }

    /// Its place among the jobs of every partition, when it waits in this one.
    pub(super) fn turn(self, partition: &Partition, state: &State) -> Turn {
        let asked = state.job(self.job).map_or(&[][..], |job| job.partitions());
        Turn {
            is_unreserved: self.is_unreserved,
            tier: Reverse(partition.config.priority_tier),
            rank: self,
            choice: asked.iter().position(|name| *name == partition.config.name),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Turn {
    is_unreserved: bool,
    tier: Reverse<u32>,
    pub rank: Rank,
    /// Of the job's partitions.
    choice: Option<usize>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Queue {
    groups: OrdMap<Arc<Demand>, OrdSet<Rank>>,
    heads: OrdMap<Rank, Arc<Demand>>,
}

impl Queue {
    /// The first job of each group, in order, from `after` on.
    pub fn heads(&self, after: Option<Rank>) -> impl Iterator<Item = (Rank, &Demand)> {
        let from = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.heads.range((from, Bound::Unbounded)).map(|(rank, demand)| (*rank, &**demand))
    }

    pub fn groups(&self) -> impl Iterator<Item = (&Demand, &OrdSet<Rank>)> {
        self.groups.iter().map(|(demand, ranks)| (&**demand, ranks))
    }

    pub fn has(&self, demand: &Demand) -> bool {
        self.groups.contains_key(demand)
    }

    pub fn insert(&mut self, demand: Demand, rank: Rank) {
        let (demand, mut group) =
            self.take(&demand).unwrap_or_else(|| (Arc::new(demand), OrdSet::new()));
        group.insert(rank);
        self.put(demand, group);
    }

    pub fn remove(&mut self, demand: &Demand, rank: Rank) {
        if let Some((demand, mut group)) = self.take(demand) {
            group.remove(&rank);
            self.put(demand, group);
        }
    }

    fn take(&mut self, demand: &Demand) -> Option<(Arc<Demand>, OrdSet<Rank>)> {
        let (demand, group) = self.groups.remove_with_key(demand)?;
        self.heads.remove(group.get_min()?);
        Some((demand, group))
    }

    fn put(&mut self, demand: Arc<Demand>, group: OrdSet<Rank>) {
        if let Some(&head) = group.get_min() {
            self.heads.insert(head, demand.clone());
            self.groups.insert(demand, group);
        }
    }
}
