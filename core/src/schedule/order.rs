//! The order in which waiting jobs are tried, across all groups and partitions.

use std::cmp::Reverse;

use muster_slurm::units::JobId;

use crate::index::{GroupRank, Partition, QueueGroup};
use crate::policy::preemption::preemption_rank;
use crate::policy::priority::Priorities;
use crate::state::State;

/// A job's position among the jobs of all partitions at one moment. The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SchedulingOrder {
    /// Jobs in a reservation go first, since no other job can use their nodes.
    is_unreserved: bool,
    /// Next come the jobs that were expedited after the loss of a node.
    is_unexpedited: bool,
    precedence: Reverse<(usize, u32, i64)>,
    age: (JobId, JobId),
    /// The partition's position in the job's list of partitions.
    choice: Option<usize>,
    variant: u16,
    pub rank: GroupRank,
}

impl SchedulingOrder {
    /// The job's priority, or 0 if the order was worked out without priorities.
    pub fn score(&self) -> i64 {
        self.precedence.0.2
    }
}

impl GroupRank {
    /// Without `priorities`, jobs go by age alone.
    pub fn turn(
        self,
        state: &State,
        priorities: Option<&Priorities>,
        partition: &Partition,
        group: &QueueGroup,
    ) -> Option<SchedulingOrder> {
        let job = state.job(self.job)?;
        let spec = &*group.variant.spec(&job.spec);
        let score = priorities.map_or(0, |priorities| {
            let since = priorities.accruing_since(state, job, self.since);
            priorities.score(state, spec, &group.demand, partition, since)
        });
        #[cfg(feature = "planted-faults")]
        let score = score + super::planted::favour(job);
        Some(SchedulingOrder {
            is_unreserved: spec.reservation.is_empty(),
            is_unexpedited: group.demand.expedited.is_none(),
            precedence: Reverse((
                preemption_rank(state, spec),
                partition.config.priority_tier,
                score,
            )),
            age: (self.submitted_id, self.job),
            choice: spec.partitions.iter().position(|name| *name == partition.config.name),
            variant: group.variant.position,
            rank: self,
        })
    }
}
