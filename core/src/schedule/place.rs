//! Fits one job onto nodes: the first that will do, each filled before the next is begun.

use std::cmp::Reverse;

use muster_proto::v1::{NodeConfig, Share};

use super::demand::{Demand, Gpus, Memory, Need};
use crate::state::{Layout, NodeIndex, Partition, Usage};

/// How much of a node a placement may use.
#[derive(Clone, Copy)]
pub enum Room<'a> {
    /// All of it, as if nothing ran there.
    Whole,
    Left(&'a Usage),
}

/// The most that one node could take of a job.
#[derive(Clone, Copy)]
struct Offer<'a> {
    node: &'a NodeConfig,
    usage: &'a Usage,
    tasks: u32,
    job_gpus: u32,
}

/// The shares that would meet `demand`, on nodes for which `room` is some.
pub fn place<'a>(
    demand: &Demand,
    partition: &Partition,
    layout: &Layout,
    room: impl Fn(NodeIndex) -> Option<Room<'a>>,
) -> Option<Vec<Share>> {
    let min_nodes = demand.min_nodes.max(partition.config.min_nodes) as usize;
    let max_nodes = demand.max_nodes.min(partition.config.max_nodes.unwrap_or(u32::MAX)) as usize;
    let idle = Usage::default();
    let offer = |node| match room(node)? {
        Room::Whole => offer(demand, layout.node(node), &idle),
        Room::Left(usage) => offer(demand, layout.node(node), usage),
    };
    let is_required = |node: &&NodeIndex| demand.required.binary_search(node).is_ok();
    let is_excluded = |node: &&NodeIndex| demand.excluded.binary_search(node).is_ok();

    let required = partition.nodes.iter().filter(is_required).take(demand.required.len());
    let required: Vec<_> = required.filter_map(|node| offer(*node)).collect();
    if required.len() < demand.required.len() || demand.requires_unknown || min_nodes > max_nodes {
        return None;
    }
    let others = || partition.nodes.iter().filter(|node| !is_required(node) && !is_excluded(node));
    let choose = |others: &mut dyn Iterator<Item = _>| {
        choose(demand, min_nodes, max_nodes, &required, others)
    };
    let chosen = choose(&mut others().filter_map(|node| offer(*node))).or_else(|| {
        // Too few nodes are allowed for the first ones to do, but the roomiest may.
        let mut roomiest: Vec<_> = others().filter_map(|node| offer(*node)).collect();
        roomiest.sort_by_key(|offer| Reverse((offer.job_gpus, offer.tasks)));
        choose(&mut roomiest.into_iter())
    })?;
    Some(divide(demand, chosen, layout))
}

/// The nodes that the job might be placed on, once they have room.
pub fn candidates(demand: &Demand, partition: &Partition, layout: &Layout) -> Vec<NodeIndex> {
    let shares = place(demand, partition, layout, |_| Some(Room::Whole));
    if shares.is_some_and(|shares| shares.len() == demand.required.len()) {
        return demand.required.clone();
    }
    let allowed =
        partition.nodes.iter().filter(|node| demand.excluded.binary_search(node).is_err());
    allowed.filter(|node| could_hold(demand, layout.node(**node))).copied().collect()
}

/// Whether the node, idle, could take a part of the job.
pub fn could_hold(demand: &Demand, node: &NodeConfig) -> bool {
    offer(demand, node, &Usage::default()).is_some()
}

fn offer<'a>(demand: &Demand, node: &'a NodeConfig, usage: &'a Usage) -> Option<Offer<'a>> {
    let free_cpus = u64::from(node.cpus - usage.cpu_count());
    let free_memory = node.memory_mib - usage.memory().0;
    let memory_limit = memory_limit(demand, node);
    let shut_out = demand.whole_nodes && !usage.is_idle()
        || demand.memory == Memory::All && free_memory < memory_limit;
    if free_cpus == 0 || shut_out {
        return None;
    }
    let free_gpus = usage.free_gpus(node, &demand.gpu_model).count() as u32;
    let fits = |need: Need| {
        need.cpus <= free_cpus
            && need.gpus <= free_gpus.into()
            && need.memory.0 <= free_memory.min(memory_limit)
    };
    // Tasks and GPUs never compete: a share's CPUs are the greater of their needs, not the sum.
    let (least, most) = demand.tasks_per_node;
    let tasks = (least..=most).take_while(|tasks| fits(demand.need(*tasks, 1))).last()?;
    let job_gpus = match demand.gpus {
        Gpus::InAll(count) => {
            (1..=count).take_while(|gpus| fits(demand.need(least, *gpus))).last()?
        }
        Gpus::OnEachNode(_) | Gpus::ForEachTask(_) => 0,
    };
    Some(Offer { node, usage, tasks, job_gpus })
}

fn memory_limit(demand: &Demand, node: &NodeConfig) -> u64 {
    demand.max_memory_per_node.map_or(node.memory_mib, |max| max.0.min(node.memory_mib))
}

fn job_gpus(demand: &Demand) -> u32 {
    if let Gpus::InAll(count) = demand.gpus { count } else { 0 }
}

fn choose<'a>(
    demand: &Demand,
    min_nodes: usize,
    max_nodes: usize,
    required: &[Offer<'a>],
    others: &mut dyn Iterator<Item = Offer<'a>>,
) -> Option<Vec<Offer<'a>>> {
    let (mut tasks, mut gpus) = (demand.tasks.unwrap_or(0), job_gpus(demand));
    let mut chosen = Vec::new();
    for offer in required.iter().copied().chain(others).take(max_nodes) {
        (tasks, gpus) = (tasks.saturating_sub(offer.tasks), gpus.saturating_sub(offer.job_gpus));
        chosen.push(offer);
        if chosen.len() >= min_nodes && (tasks, gpus) == (0, 0) && !demand.spreads {
            break;
        }
    }
    (chosen.len() >= min_nodes && (tasks, gpus) == (0, 0)).then_some(chosen)
}

/// Gives each node its least, and the rest to the first nodes that have room for it.
fn divide(demand: &Demand, mut chosen: Vec<Offer>, layout: &Layout) -> Vec<Share> {
    chosen.sort_by_cached_key(|offer| layout.find_node(&offer.node.name));
    let nodes = chosen.len() as u32;
    let mut spare_tasks = demand.tasks.map_or(0, |tasks| tasks - nodes);
    let mut spare_gpus = job_gpus(demand).saturating_sub(nodes);
    let draw = |spare: &mut u32, least: u32, most: u32| {
        let extra = most.saturating_sub(least).min(*spare);
        *spare -= extra;
        least + extra
    };
    let shares = chosen.iter().map(|offer| {
        let tasks = draw(&mut spare_tasks, demand.tasks_per_node.0, offer.tasks);
        share(demand, offer, tasks, draw(&mut spare_gpus, 1, offer.job_gpus))
    });
    shares.collect()
}

fn share(demand: &Demand, &Offer { node, usage, .. }: &Offer, tasks: u32, job_gpus: u32) -> Share {
    let need = demand.need(tasks, job_gpus);
    let (cpus, gpus): (Vec<_>, Vec<_>) = if demand.whole_nodes {
        (usage.free_cpus(node).collect(), usage.free_gpus(node, "").collect())
    } else {
        let gpus = usage.free_gpus(node, &demand.gpu_model).take(need.gpus as usize);
        (usage.free_cpus(node).take(need.cpus as usize).collect(), gpus.collect())
    };
    let memory = match demand.memory {
        Memory::All => u64::MAX,
        _ => demand.memory_for(1, cpus.len() as u64, gpus.len() as u64).0,
    };
    Share {
        node: node.name.clone(),
        cpus,
        gpus,
        memory_mib: memory.min(memory_limit(demand, node)),
        tasks,
    }
}
