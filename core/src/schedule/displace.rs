//! Finds the least that a job has to displace to start now.

use std::collections::BTreeSet;

use muster_slurm::units::JobId;

use super::calendar::{Calendar, Slot};
use super::{Demand, Tenant};
use crate::policy::preemption::cpus;
use crate::state::{Job, Partition, State};

/// How many jobs are tried as the only victim.
const LONE_VICTIMS: usize = 64;

pub(super) struct Displacement<'a> {
    pub slot: Slot,
    pub victims: Vec<&'a Job>,
}

/// `prey` is in the order in which it is to be taken. The jobs in `leaving` go anyway.
///
/// No victim could be spared, and if one job alone will do for no more CPUs, it is taken instead.
pub(super) fn displace<'a>(
    calendar: &mut Calendar,
    state: &State,
    (demand, tenant, partition): (&Demand, Tenant, &Partition),
    prey: &[&'a Job],
    leaving: &BTreeSet<JobId>,
) -> Option<Displacement<'a>> {
    let mut without = |victims: &[&'a Job]| {
        calendar.absent =
            leaving.iter().copied().chain(victims.iter().map(|job| job.id())).collect();
        let slot = calendar.try_at(demand, tenant, partition, state.now());
        calendar.absent.clear();
        slot.map(|slot| Displacement { slot, victims: victims.to_vec() })
    };
    let prey = Vec::from_iter(prey.iter().copied().filter(|job| !leaving.contains(&job.id())));
    without(&prey)?;
    let lengths = Vec::from_iter(0..prey.len());
    let enough = lengths.partition_point(|length| without(&prey[..*length]).is_none());
    let mut best = without(&prey[..enough])?;

    let nodes = BTreeSet::from_iter(
        best.slot.portions.iter().map(|it| &*state.layout().node(it.node).name),
    );
    let is_in_the_way = |job: &Job| {
        !job.spec.licenses.is_empty()
            || job.running().is_some_and(|run| run.nodes().any(|it| nodes.contains(it)))
    };
    best.victims.retain(|job| is_in_the_way(job));
    for index in (0..best.victims.len()).rev() {
        let spared = without(&[&best.victims[..index], &best.victims[index + 1..]].concat());
        best = spared.unwrap_or(best);
    }
    let cost: usize = best.victims.iter().map(|job| cpus(job)).sum();
    let lone = prey[enough..].iter().filter(|job| best.victims.len() > 1 && cpus(job) <= cost);
    lone.take(LONE_VICTIMS).find_map(|job| without(&[job])).or(Some(best))
}
