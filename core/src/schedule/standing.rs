//! What the last plan booked. Where plans are costly and so far apart, passes backfill around those
//! bookings in between.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use muster_proto::v1::Config;
use muster_slurm::cost::{Work, charge};
use muster_slurm::units::Time;

use super::calendar::BookedSlot;
use crate::index::{
    GroupRank, LimitScope, NodePosition, Partition, QueueGroup, ScopeTres, candidates,
};
use crate::state::State;

pub struct StandingPlan {
    /// The configuration that the plan was made under.
    config: Arc<Config>,
    /// By the partition's index and the group.
    groups: BTreeMap<(usize, Arc<QueueGroup>), GroupBookings>,
}

#[derive(Default)]
struct GroupBookings {
    jobs: Vec<BookedJob>,
    /// Whether the plan reached the group's last job.
    is_whole: bool,
    /// The nodes that the group's jobs could use.
    candidates: OnceLock<Vec<NodePosition>>,
}

/// One booking of a job, or of an array's task.
pub(super) struct BookedJob {
    rank: GroupRank,
    pub start: Time,
    pub nodes: Vec<NodePosition>,
    pub against_limits: Option<Arc<BookedTres>>,
}

/// What a booked job will count for once it runs, and in which scopes.
pub(super) struct BookedTres {
    pub scopes: Vec<LimitScope>,
    pub held: ScopeTres,
}

/// What a planner has booked for each group, in the order of the bookings.
#[derive(Default)]
pub(super) struct BookingNotes<'a> {
    jobs: Vec<(GroupKey<'a>, BookedJob)>,
    /// Each group whose jobs are all booked.
    whole_groups: Vec<GroupKey<'a>>,
}

type GroupKey<'a> = (usize, &'a Arc<QueueGroup>);

impl<'a> BookingNotes<'a> {
    pub fn add(
        &mut self,
        partition: &Partition,
        group: &'a Arc<QueueGroup>,
        rank: GroupRank,
        slot: &BookedSlot,
        against_limits: Option<Arc<BookedTres>>,
    ) {
        let nodes = slot.portions.iter().map(|portion| portion.node).collect();
        let booked = BookedJob { rank, start: slot.span.start, nodes, against_limits };
        self.jobs.push(((partition.index, group), booked));
    }

    pub fn complete(&mut self, partition: &Partition, group: &'a Arc<QueueGroup>) {
        self.whole_groups.push((partition.index, group));
    }
}

impl StandingPlan {
    pub(super) fn new(state: &State, notes: BookingNotes) -> Self {
        let mut groups = BTreeMap::<_, GroupBookings>::new();
        for ((partition, group), job) in notes.jobs {
            groups.entry((partition, group.clone())).or_default().jobs.push(job);
        }
        for (partition, group) in notes.whole_groups {
            groups.entry((partition, group.clone())).or_default().is_whole = true;
        }
        Self { config: state.shared_config(), groups }
    }

    /// What the group's waiting jobs need, or `None` if none of them has a booking.
    pub(super) fn claim(
        &self,
        state: &State,
        partition: &Partition,
        group: &Arc<QueueGroup>,
    ) -> Option<GroupClaim<'_>> {
        let bookings = self.groups.get(&(partition.index, group.clone()));
        let bookings = bookings.filter(|_| std::ptr::eq(state.config(), &*self.config))?;
        charge(Work::Name, bookings.jobs.len());
        let waiting = state.queue(partition).ranks_of(group)?;
        let booked = Vec::from_iter(bookings.jobs.iter().filter(|it| waiting.contains(&it.rank)));
        let last_start = booked.iter().map(|it| it.start).max()?;
        let booked_jobs = booked.chunk_by(|one, next| one.rank == next.rank).count();
        let for_the_rest = (!bookings.is_whole || booked_jobs < waiting.len()).then(|| {
            let find = || candidates(&group.demand, partition, state);
            (&bookings.candidates.get_or_init(find)[..], last_start)
        });
        Some(GroupClaim { booked, for_the_rest })
    }
}

pub(super) struct GroupClaim<'a> {
    pub booked: Vec<&'a BookedJob>,
    /// If some jobs have no booking: all the nodes that they could use, and the last booking's start.
    pub for_the_rest: Option<(&'a [NodePosition], Time)>,
}
