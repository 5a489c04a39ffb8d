//! A partition's waiting jobs, grouped by what they ask for: if the first of a group does not fit,
//! none of it does, so the scheduler looks only at the head of each.

use std::ops::Bound;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

use super::Demand;
use crate::state::Job;
use crate::units::JobId;

/// A place in line. The least goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    nice: i32,
    pub job: JobId,
}

impl Rank {
    pub fn of(job: &Job) -> Self {
        Self { nice: job.spec.nice, job: job.id() }
    }

    /// As users see it: higher goes first, and never 0, which means held.
    pub fn priority(self) -> u32 {
        (1_u32 << 31).saturating_add_signed(self.nice.saturating_neg())
    }
}

#[derive(Clone, Default)]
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
