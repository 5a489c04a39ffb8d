//! Chooses the nodes of a reservation, and its part of each.

use std::collections::BTreeMap;

use muster_proto::v1::reserve::{Wanted, Where};
use muster_proto::v1::{Refusal, Reservation, Reserve, ReservedPart};
use muster_slurm::config::threads;
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::syntax::{constraint, hostlist};

use super::conflicts::Conflicts;
use crate::index::{NodePosition, Partition, ResourceAmounts};
use crate::state::State;

/// The nodes of a reservation, each with its part unless it is whole.
pub(super) struct HeldNodes {
    nodes: BTreeMap<NodePosition, Option<ReservedPart>>,
    /// Set if the request chose or named the nodes anew.
    is_chosen: Option<bool>,
}

impl HeldNodes {
    pub fn whole(nodes: impl IntoIterator<Item = NodePosition>, is_chosen: Option<bool>) -> Self {
        Self { nodes: nodes.into_iter().map(|node| (node, None)).collect(), is_chosen }
    }

    pub fn store_in(self, state: &State, new: &mut Reservation) {
        new.nodes = self.nodes.keys().map(|node| state.layout().node(*node).name.clone()).collect();
        new.parts = self.nodes.into_values().flatten().collect();
        new.is_chosen = self.is_chosen.unwrap_or(new.is_chosen);
        if new.partition.is_empty() && new.is_chosen {
            new.partition.extend(default_partition(state).map(|it| &*it.config.name));
        }
    }
}

pub(super) fn choose(
    state: &State,
    conflicts: &Conflicts,
    request: &Reserve,
) -> Result<HeldNodes, Refusal> {
    let layout = state.layout();
    let new = conflicts.new;
    let is_partial = request.cores.is_some() || request.gpus.is_some();
    let (nodes, count) = match &request.r#where {
        None if is_partial && (new.nodes.is_empty() || new.is_chosen) => {
            (candidates(state, conflicts)?, None)
        }
        None if !is_partial => return kept(state, conflicts),
        None => named(new.nodes.iter().filter_map(|name| layout.find_node(name)).collect()),
        Some(Where::Nodes(all)) if all.eq_ignore_ascii_case("ALL") => {
            named(members(state, partition(state, new)?))
        }
        Some(Where::Nodes(list)) => {
            let names = hostlist::expand(list).ok();
            let nodes =
                names.and_then(|all| all.iter().map(|name| layout.find_node(name)).collect());
            named(nodes.ok_or(refuse(Code::InvalidNodeName))?)
        }
        Some(Where::NodeCount(count)) => (candidates(state, conflicts)?, Some(*count as usize)),
    };
    let is_chosen = match &request.r#where {
        Some(asked) => matches!(asked, Where::NodeCount(_)),
        None => count.is_none(),
    };
    if is_partial {
        let nodes =
            parts(state, conflicts, nodes, count, request).ok_or(refuse(Code::NodesBusy))?;
        return Ok(HeldNodes { nodes, is_chosen: Some(is_chosen) });
    }
    if !is_chosen {
        nodes.iter().try_for_each(|node| conflicts.check_whole(*node)).map_err(refuse)?;
    }
    let free = nodes.into_iter().filter(|node| conflicts.check_whole(*node).is_ok());
    let held = HeldNodes::whole(free.take(count.unwrap_or(0)), Some(is_chosen));
    if Some(held.nodes.len()) == count { Ok(held) } else { Err(refuse(Code::NodesBusy)) }
}

fn named(mut nodes: Vec<NodePosition>) -> (Vec<NodePosition>, Option<usize>) {
    nodes.sort_unstable();
    nodes.dedup();
    let count = nodes.len();
    (nodes, Some(count))
}

/// The nodes that the reservation has, if its new times let it keep them.
fn kept(state: &State, conflicts: &Conflicts) -> Result<HeldNodes, Refusal> {
    let new = conflicts.new;
    let mut nodes = BTreeMap::new();
    for (index, name) in new.nodes.iter().enumerate() {
        let Some(node) = state.layout().find_node(name) else { continue };
        let part = new.parts.get(index);
        match part {
            None => conflicts.check_whole(node).map_err(refuse)?,
            Some(part) if conflicts.room(node).covers(&ResourceAmounts::of_part(part)) => {}
            Some(_) => return Err(refuse(Code::NodesBusy)),
        }
        nodes.insert(node, part.cloned());
    }
    Ok(HeldNodes { nodes, is_chosen: None })
}

fn default_partition(state: &State) -> Option<&Partition> {
    state.layout().partitions().iter().find(|it| it.config.is_default)
}

fn partition<'a>(state: &'a State, new: &Reservation) -> Result<Option<&'a Partition>, Refusal> {
    let named = (!new.partition.is_empty()).then(|| state.layout().find_partition(&new.partition));
    named.map(|found| found.ok_or(refuse(Code::InvalidPartition))).transpose()
}

fn members(state: &State, partition: Option<&Partition>) -> Vec<NodePosition> {
    match partition {
        Some(partition) => partition.nodes.clone(),
        None => state.layout().nodes().map(|(node, _)| node).collect(),
    }
}

/// The nodes to choose from: those that the reservation has, then idle nodes, and then the others.
pub(super) fn candidates(
    state: &State,
    conflicts: &Conflicts,
) -> Result<Vec<NodePosition>, Refusal> {
    let wanted = constraint::parse(&conflicts.new.features).unwrap_or_default();
    let mut nodes = members(state, partition(state, conflicts.new)?.or(default_partition(state)));
    nodes.retain(|node| {
        let config = state.layout().node(*node);
        wanted.each.as_ref().is_none_or(|test| test.passes(&config.features))
            && (conflicts.has(*node) || state.outage(&config.name).is_none())
    });
    nodes.sort_by_key(|node| {
        let has = conflicts.has(*node);
        (!has, has == state.usage(*node).jobs().next().is_none())
    });
    Ok(nodes)
}

/// Takes the cores and GPUs from `count` of the nodes, or from as few as will do. As in Slurm, each
/// node gives at least a core and the first give the rest. Without a count of cores, a node gives all.
fn parts(
    state: &State,
    conflicts: &Conflicts,
    nodes: Vec<NodePosition>,
    count: Option<usize>,
    request: &Reserve,
) -> Option<BTreeMap<NodePosition, Option<ReservedPart>>> {
    let [cores, gpus] = [&request.cores, &request.gpus].map(Option::as_ref);
    let on_each = |wanted: Option<&Wanted>| wanted.filter(|it| it.is_per_node).map(|it| it.count);
    let in_all =
        |wanted: Option<&Wanted>| wanted.filter(|it| !it.is_per_node).map_or(0, |it| it.count);
    let (mut cores_left, mut gpus_left) = (in_all(cores), in_all(gpus));
    let mut held = BTreeMap::new();
    for node in nodes {
        let is_enough = !held.is_empty() && (cores_left, gpus_left) == (0, 0);
        if count.map_or(is_enough, |count| held.len() == count) {
            break;
        }
        let config = state.layout().node(node);
        let room = conflicts.room(node);
        let core_size = threads(config).max(1);
        let free_cores = room.cpus / core_size;
        let later_nodes = count.map_or(0, |count| (count - held.len() - 1) as u32);
        let mut wanted_gpus = on_each(gpus).unwrap_or(gpus_left);
        let taken_gpus = Vec::from_iter(gpus.into_iter().flat_map(|asked| {
            config.gpus.iter().enumerate().map(|(kind, group)| {
                let suits =
                    asked.model.is_empty() || group.model.eq_ignore_ascii_case(&asked.model);
                u32::from(suits) * room.count(kind) as u32
            })
        }));
        let take = |free: u32| {
            let taken = free.min(wanted_gpus);
            wanted_gpus -= taken;
            taken
        };
        let taken_gpus = Vec::from_iter(taken_gpus.into_iter().map(take));
        let gpu_count: u32 = taken_gpus.iter().sum();
        let taken_cores = match cores {
            None => free_cores,
            // A node that is taken later for its GPUs needs a core too.
            Some(_) => on_each(cores).unwrap_or_else(|| {
                let for_later = later_nodes.max((gpu_count < gpus_left).into());
                cores_left.saturating_sub(for_later).min(free_cores).max(1)
            }),
        };
        let lacks_gpus = gpu_count < on_each(gpus).unwrap_or(gpus_left.min(1));
        if lacks_gpus || !(1..=free_cores).contains(&taken_cores) {
            continue;
        }
        cores_left = cores_left.saturating_sub(taken_cores);
        gpus_left = gpus_left.saturating_sub(gpu_count);
        held.insert(node, Some(ReservedPart { cpus: taken_cores * core_size, gpus: taken_gpus }));
    }
    let has_count = count.map_or(!held.is_empty(), |count| held.len() == count);
    (has_count && (cores_left, gpus_left) == (0, 0)).then_some(held)
}
