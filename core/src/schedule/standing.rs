//! What the last plan booked. Where plans are costly and so far apart, passes backfill around those
//! bookings in between.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use muster_proto::v1::Config;
use muster_slurm::cost::{Work, charge};
use muster_slurm::units::{JobId, Time};

use super::calendar::BookedSlot;
use crate::index::{GroupRank, NodePosition, Partition, QueueGroup, candidates};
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
    /// The group's last job, if the plan reached it.
    last: Option<GroupRank>,
    /// The nodes that the group's jobs could use.
    candidates: OnceLock<Vec<NodePosition>>,
}

struct BookedJob {
    job: JobId,
    start: Time,
    nodes: Vec<NodePosition>,
}

/// What a planner has booked for each group, in the order of the bookings.
#[derive(Default)]
pub(super) struct BookingNotes<'a> {
    jobs: Vec<(GroupKey<'a>, BookedJob)>,
    /// Each group whose jobs are all booked, with its last job.
    whole_groups: Vec<(GroupKey<'a>, GroupRank)>,
}

type GroupKey<'a> = (usize, &'a Arc<QueueGroup>);

impl<'a> BookingNotes<'a> {
    pub fn add(
        &mut self,
        partition: &Partition,
        group: &'a Arc<QueueGroup>,
        job: JobId,
        slot: &BookedSlot,
    ) {
        let nodes = slot.portions.iter().map(|portion| portion.node).collect();
        self.jobs
            .push(((partition.index, group), BookedJob { job, start: slot.span.start, nodes }));
    }

    pub fn complete(&mut self, partition: &Partition, group: &'a Arc<QueueGroup>, last: GroupRank) {
        self.whole_groups.push(((partition.index, group), last));
    }
}

impl StandingPlan {
    pub(super) fn new(state: &State, notes: BookingNotes) -> Self {
        let mut groups = BTreeMap::<_, GroupBookings>::new();
        for ((partition, group), job) in notes.jobs {
            groups.entry((partition, group.clone())).or_default().jobs.push(job);
        }
        for ((partition, group), last) in notes.whole_groups {
            groups.entry((partition, group.clone())).or_default().last = Some(last);
        }
        Self { config: state.shared_config(), groups }
    }

    /// Tells `keep` from when the group's waiting jobs need which nodes. Jobs without a booking need
    /// all that they could use, from the last booking on. Returns false if no waiting job has one.
    pub(super) fn claim(
        &self,
        state: &State,
        partition: &Partition,
        group: &Arc<QueueGroup>,
        mut keep: impl FnMut(&[NodePosition], Time),
    ) -> bool {
        let bookings = self.groups.get(&(partition.index, group.clone()));
        let Some(bookings) = bookings.filter(|_| std::ptr::eq(state.config(), &*self.config))
        else {
            return false;
        };
        charge(Work::Name, bookings.jobs.len());
        let is_waiting = |id| state.job(id).is_some_and(|job| job.is_pending());
        let mut last_start = None;
        for BookedJob { start, nodes, .. } in bookings.jobs.iter().filter(|it| is_waiting(it.job)) {
            keep(nodes, *start);
            last_start = last_start.max(Some(*start));
        }
        let Some(last_start) = last_start else { return false };
        if state.queue(partition).last_of(group) != bookings.last {
            let find = || candidates(&group.demand, partition, state);
            keep(bookings.candidates.get_or_init(find), last_start);
        }
        true
    }
}
