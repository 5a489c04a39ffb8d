//! The memory that the long lists of each user's live jobs take: dependencies, array indexes and host lists.

use std::sync::Arc;

use imbl::OrdMap;
use muster_slurm::lists;
use muster_slurm::units::Uid;

use crate::facts::Job;

/// The weight of the lists of each user's live jobs. A specification that jobs share counts once.
#[derive(Clone, Default)]
pub(crate) struct ListBytes {
    /// How many jobs have each specification, keyed by the specification's address.
    holders: OrdMap<usize, u32>,
    totals: OrdMap<Uid, usize>,
}

impl ListBytes {
    pub fn of(&self, owner: Uid) -> usize {
        self.totals.get(&owner).copied().unwrap_or(0)
    }

    pub fn add(&mut self, job: &Job) {
        let weight @ 1.. = lists::weight(&job.spec) else { return };
        let holders = self.holders.entry(Arc::as_ptr(&job.spec).addr()).or_default();
        *holders += 1;
        if *holders == 1 {
            *self.totals.entry(job.uid()).or_default() += weight;
        }
    }

    pub fn remove(&mut self, job: &Job) {
        let weight @ 1.. = lists::weight(&job.spec) else { return };
        let address = Arc::as_ptr(&job.spec).addr();
        match self.holders.remove(&address) {
            Some(holders @ 2..) => self.holders.extend([(address, holders - 1)]),
            _ => self.totals[&job.uid()] -= weight,
        }
    }
}
