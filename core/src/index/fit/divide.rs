//! Divides a job's tasks and GPUs among the nodes that were chosen for it, in Slurm's proportions.

use muster_slurm::cost::{Work, charge};

use super::deal::{Hand, deal};
use super::demand::{GpuDemand, JobDemand};
use super::offer::{NodeOffer, NodePortion};
use crate::index::resources::IndexedFacts;

/// The portions in the nodes' order. The offers must be enough for the job.
pub(super) fn divide(
    demand: &JobDemand,
    mut chosen: Vec<NodeOffer>,
    state: &IndexedFacts,
) -> Vec<NodePortion> {
    charge(Work::Name, chosen.len());
    if let [only] = &chosen[..] {
        let tasks = demand.tasks.unwrap_or(only.least_tasks);
        return vec![only.take(demand, state, tasks, demand.job_gpus())];
    }
    chosen.sort_by_key(|offer| offer.node);
    let gpus = deal_gpus(demand, &chosen);
    let tasks = plan_tasks(demand, &chosen, &gpus);
    let parts = chosen.iter().zip(tasks).zip(gpus);
    let mut portions =
        Vec::from_iter(parts.map(|((offer, tasks), gpus)| offer.take(demand, state, tasks, gpus)));
    let follow_gpus = matches!(demand.gpus, GpuDemand::ForEachTask(_) | GpuDemand::SharedBy(_));
    if let Some(tasks) = demand.tasks.filter(|_| !follow_gpus && !demand.overcommit) {
        level(tasks, &chosen, &mut portions);
    }
    portions
}

/// Each node in turn gets all of `--gpus` that it can, but at first no more than it has tasks for.
fn deal_gpus(demand: &JobDemand, chosen: &[NodeOffer]) -> Vec<u32> {
    let hand = |least, most| Hand { least, most, stride: u32::MAX };
    let served = chosen.iter().map(|offer| {
        let for_tasks = demand.tasks_by_gpu.and_then(|each| offer.tasks.checked_div(each));
        hand(1, offer.job_gpus.min(for_tasks.unwrap_or(u32::MAX)))
    });
    let served = deal(demand.job_gpus(), &Vec::from_iter(served));
    let all = chosen.iter().zip(served).map(|(offer, least)| hand(least, offer.job_gpus));
    deal(demand.job_gpus(), &Vec::from_iter(all))
}

/// The tasks that each node's CPUs are counted for. They are dealt a core's worth at a time, within
/// the nodes' allotments as far as those reach.
fn plan_tasks(demand: &JobDemand, chosen: &[NodeOffer], gpus: &[u32]) -> Vec<u32> {
    let Some(tasks) = demand.tasks else {
        return chosen.iter().map(|offer| offer.least_tasks).collect();
    };
    let hand = |offer: &NodeOffer| {
        let stride = match demand.gpus {
            GpuDemand::SharedBy(tasks) => tasks,
            _ if demand.whole_nodes || demand.overcommit => 1,
            _ => demand.plane.unwrap_or(offer.cores.threads.div_ceil(demand.cpus_per_task)),
        };
        Hand { least: offer.least_tasks, most: offer.tasks, stride }
    };
    let mut hands = Vec::from_iter(chosen.iter().map(hand));
    let is_even = demand.whole_nodes
        || demand.overcommit
        || demand.limits_tasks_per_node
        || matches!(demand.gpus, GpuDemand::SharedBy(_));
    if !is_even {
        let allotted = hands.iter().zip(allot(demand, tasks, chosen, gpus));
        let allotted = Vec::from_iter(allotted.map(|(hand, most)| Hand { most, ..*hand }));
        hands.iter_mut().zip(deal(tasks, &allotted)).for_each(|(hand, got)| hand.least = got);
    }
    deal(tasks, &hands)
}

/// Each node in turn is allotted all the CPUs that the job still needs, except a core for each node
/// that it must still have, and no more than its GPUs serve. Gives the tasks that fit in each
/// allotment.
fn allot(
    demand: &JobDemand,
    tasks: u32,
    chosen: &[NodeOffer],
    gpus: &[u32],
) -> impl Iterator<Item = u32> {
    let each = u64::from(demand.cpus_per_task);
    let mut left = u64::from(tasks) * each;
    chosen.iter().zip(gpus).zip(1..).map(move |((offer, dealt), nodes)| {
        let gpus = if let GpuDemand::OnEachNode(gpus) = demand.gpus { gpus } else { *dealt };
        let served = demand.tasks_by_gpu.map_or(offer.tasks, |each| each.saturating_mul(gpus));
        let most = u64::from(served.min(offer.tasks));
        let to_come = u64::from(demand.min_nodes.saturating_sub(nodes));
        let room = u64::from(offer.usable_cpus()).min((most + 1) * each - 1);
        let cpus = left.saturating_sub(to_come * u64::from(offer.cores.usable)).min(room).max(each);
        left = left.saturating_sub(cpus);
        (cpus / each) as u32
    })
}

/// Spreads the tasks as evenly as the portions' CPUs allow, which is how `srun` lays them out.
fn level(tasks: u32, chosen: &[NodeOffer], portions: &mut [NodePortion]) {
    let hands = chosen.iter().zip(&*portions).map(|(offer, portion)| {
        let fitting = offer.cores.tasks_within(portion.load.cpus).min(offer.tasks);
        Hand { least: offer.least_tasks, most: fitting.max(portion.tasks), stride: 1 }
    });
    let levelled = deal(tasks, &Vec::from_iter(hands));
    portions.iter_mut().zip(levelled).for_each(|(portion, tasks)| portion.tasks = tasks);
}
