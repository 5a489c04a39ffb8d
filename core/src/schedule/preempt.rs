//! Finds the smallest set of jobs that must be preempted for a job to start now.

use std::collections::BTreeSet;

use muster_slurm::units::JobId;

use super::calendar::{BackfillCalendar, BookedSlot};
use crate::facts::Job;
use crate::index::{JobDemand, NodeSharing, Partition};
use crate::policy::preemption::cpus;
use crate::state::State;

/// How many jobs are tried as the only victim.
const LONE_VICTIMS: usize = 64;

pub(super) struct PreemptingSlot<'a> {
    pub slot: BookedSlot,
    pub victims: Vec<&'a Job>,
}

/// `preemptees` are the candidates, in the order in which to take them. The jobs in `leaving` are
/// ending anyway.
///
/// Every victim in the result is needed. If a single job with no more CPUs would do, that job is
/// taken instead.
pub(super) fn choose_victims<'a>(
    calendar: &mut BackfillCalendar,
    state: &State,
    (demand, sharing, partition): (&JobDemand, NodeSharing, &Partition),
    preemptees: &[&'a Job],
    leaving: &BTreeSet<JobId>,
) -> Option<PreemptingSlot<'a>> {
    let mut without = |victims: &[&'a Job]| {
        calendar.absent =
            leaving.iter().copied().chain(victims.iter().map(|job| job.id())).collect();
        let slot = calendar.try_at(demand, sharing, partition, state.now());
        calendar.absent.clear();
        slot.map(|slot| PreemptingSlot { slot, victims: victims.to_vec() })
    };
    let preemptees =
        Vec::from_iter(preemptees.iter().copied().filter(|job| !leaving.contains(&job.id())));
    without(&preemptees)?;
    let lengths = Vec::from_iter(0..preemptees.len());
    let enough = lengths.partition_point(|length| without(&preemptees[..*length]).is_none());
    let mut best = without(&preemptees[..enough])?;

    let nodes = BTreeSet::from_iter(
        best.slot.portions.iter().map(|it| &*state.layout().node(it.node).name),
    );
    let is_in_the_way = |job: &Job| {
        !job.spec.licenses.is_empty()
            || job.running().is_some_and(|run| run.nodes().any(|node| nodes.contains(node)))
    };
    best.victims.retain(|job| is_in_the_way(job));
    for index in (0..best.victims.len()).rev() {
        let spared = without(&[&best.victims[..index], &best.victims[index + 1..]].concat());
        best = spared.unwrap_or(best);
    }
    let cost: usize = best.victims.iter().map(|job| cpus(job)).sum();
    let lone =
        preemptees[enough..].iter().filter(|job| best.victims.len() > 1 && cpus(job) <= cost);
    lone.take(LONE_VICTIMS).find_map(|job| without(&[job])).or(Some(best))
}
