//! The order of the queue. It is stated here a second time, so that a fault in the scheduler's own
//! statement of it shows.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::sync::Arc;

use muster_proto::v1::partition_config::State as PartitionState;
use muster_slurm::units::{JobId, Time};

use crate::facts::Job;
use crate::index::{
    GroupRank, JobVariant, NodePosition, Partition, QueueGroup, could_hold, is_within, switch_wait,
};
use crate::policy::preemption::preemption_rank;
use crate::policy::priority::Priorities;
use crate::schedule::{PolicyVeto, StartPermit};
use crate::state::State;

/// The lowest goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    is_unreserved: bool,
    is_expedited: Reverse<bool>,
    preempts: Reverse<usize>,
    tier: Reverse<u32>,
    pub score: Reverse<i64>,
    age: (JobId, JobId),
    /// The positions of the partition and of the variant among the job's own.
    choice: (Option<usize>, u16),
}

/// A job in the queue of one partition, as one of its variants.
#[derive(Clone)]
pub struct Waiting {
    pub turn: Turn,
    /// Has the variant's QOS and reservation.
    pub job: Arc<Job>,
    pub partition: usize,
    pub group: Arc<QueueGroup>,
    pub rank: GroupRank,
}

impl Waiting {
    fn new(
        (state, priorities): (&State, &Priorities),
        queued: &Arc<Job>,
        partition: &Partition,
        group: Arc<QueueGroup>,
        rank: GroupRank,
    ) -> Self {
        let job = match group.variant.job(queued) {
            Cow::Borrowed(_) => queued.clone(),
            Cow::Owned(variant) => Arc::new(variant),
        };
        let spec = &job.spec;
        let since = priorities.accruing_since(state, queued, rank.since);
        let listed = spec.partitions.iter().position(|name| *name == partition.config.name);
        let turn = Turn {
            is_unreserved: spec.reservation.is_empty(),
            is_expedited: Reverse(state.expedited().get(job.id()).is_some()),
            preempts: Reverse(preemption_rank(state, spec)),
            tier: Reverse(partition.config.priority_tier),
            score: Reverse(priorities.score(state, spec, &group.demand, partition, since)),
            age: (job.submitted_id(), job.id()),
            choice: (listed, group.variant.position),
        };
        Self { turn, job, partition: partition.index, group, rank }
    }

    /// Each way in which a job waits, if it has been eligible `since` then.
    pub fn ways_since(
        state: &State,
        priorities: &Priorities,
        job: &Arc<Job>,
        since: Time,
    ) -> Vec<Self> {
        let rank = GroupRank::new(state, job, since);
        let leaves = switch_wait(state, job, since).map(|(leaves, _)| leaves);
        let mut ways = Vec::new();
        for variant in JobVariant::all(state, job) {
            for partition in partitions(state, job) {
                let mut group = QueueGroup::new(state, job, partition, variant.clone());
                group.demand.arrangement.leaves = leaves;
                ways.push(Self::new((state, priorities), job, partition, group.into(), rank));
            }
        }
        ways
    }

    /// Each way in which a job waits only for its turn and its limits.
    pub fn ways(state: &State, priorities: &Priorities, id: JobId) -> Vec<Self> {
        let job = state.job(id).filter(|job| job.is_pending());
        let Some((job, ready)) = job.and_then(|it| Some((it, state.eligibility(it).ok()?))) else {
            return Vec::new();
        };
        let mut ways = Self::ways_since(state, priorities, job, ready.since);
        ways.retain(|way| {
            let partition = way.partition(state);
            let ranks = state.queue(partition).ranks_of(&way.group);
            starts_jobs(partition) && ranks.is_some_and(|ranks| ranks.contains(&way.rank))
        });
        ways
    }

    /// The first job of each group, in order.
    pub fn fronts(state: &State, priorities: &Priorities) -> Vec<Self> {
        let mut fronts = Vec::new();
        for partition in state.layout().partitions().iter().filter(|it| starts_jobs(it)) {
            fronts.extend(state.queue(partition).groups().filter_map(|(group, ranks)| {
                let rank = *ranks.get_min()?;
                let job = state.job(rank.job)?;
                Some(Self::new((state, priorities), job, partition, group.clone(), rank))
            }));
        }
        fronts.sort_by_key(|front| front.turn);
        fronts
    }

    /// The first job of this job's group, in a state with the same configuration.
    pub fn front(&self, state: &State, priorities: &Priorities) -> Option<Self> {
        let rank = state.queue(self.partition(state)).first_of(&self.group)?;
        self.sibling(state, priorities, rank)
    }

    /// The next job of this job's group.
    pub fn next(&self, state: &State, priorities: &Priorities) -> Option<Self> {
        let ranks = state.queue(self.partition(state)).ranks_of(&self.group)?;
        self.sibling(state, priorities, *ranks.range(self.rank..).nth(1)?)
    }

    fn sibling(&self, state: &State, priorities: &Priorities, rank: GroupRank) -> Option<Self> {
        let job = state.job(rank.job)?;
        Some(Self::new((state, priorities), job, self.partition(state), self.group.clone(), rank))
    }

    /// Within a group, jobs go by their time in the queue.
    pub fn is_ahead_of(&self, other: &Self) -> bool {
        if self.group == other.group { self.rank < other.rank } else { self.turn < other.turn }
    }

    pub fn partition<'a>(&self, state: &'a State) -> &'a Partition {
        &state.layout().partitions()[self.partition]
    }

    pub fn permit<'a>(&'a self, state: &'a State) -> Result<StartPermit<'a>, PolicyVeto<'a>> {
        let partition = self.partition(state);
        StartPermit::new(state, &self.job, &self.group.demand, partition, state.tres_in_use())
    }

    /// Whether the job could run on the node, or keep it from the jobs behind.
    pub fn contends_for(&self, state: &State, node: NodePosition) -> bool {
        if self.job.spec.component.is_some() {
            let components = self.job.component_ids().filter_map(|id| state.job(id));
            return components
                .flat_map(|component| partitions(state, component))
                .any(|partition| has_node(state, partition, node));
        }
        let demand = &self.group.demand;
        let blocks_its_partition =
            !state.config().backfill && demand.required.is_empty() && demand.reservation.is_empty();
        let could_add_it = || {
            demand.max_nodes as usize > demand.required.len()
                && demand.excluded.binary_search(&node).is_err()
                && is_within(state, demand, node)
                && could_hold(demand, state.layout(), node)
        };
        has_node(state, self.partition(state), node)
            && (blocks_its_partition
                || demand.required.binary_search(&node).is_ok()
                || could_add_it())
    }
}

fn partitions<'a>(state: &'a State, job: &'a Job) -> impl Iterator<Item = &'a Partition> {
    job.partitions().iter().filter_map(|name| state.layout().find_partition(name))
}

pub fn starts_jobs(partition: &Partition) -> bool {
    matches!(partition.config.state(), PartitionState::Up | PartitionState::Drain)
}

pub fn has_node(state: &State, partition: &Partition, node: NodePosition) -> bool {
    let order = |node: &NodePosition| (state.layout().node(*node).weight, *node);
    partition.nodes.binary_search_by_key(&order(&node), order).is_ok()
}

/// How many groups wait in all partitions together.
pub fn group_count(state: &State) -> usize {
    state.layout().partitions().iter().map(|partition| state.queue(partition).len()).sum()
}
