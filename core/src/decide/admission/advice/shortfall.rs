//! Tells which resource a partition has too little of for a job, and how much the partition has.

use muster_proto::v1::{JobSpec, NodeConfig};
use muster_slurm::syntax::{counted, duration, size};
use muster_slurm::units::{Mib, Minutes, Uid};

use super::{NAMED, shown, unknown};
use crate::index::{
    JobDemand, Partition, PartitionObstacle, ResourceAmounts, SizeLimits, obstacle,
};
use crate::policy::entitlement::bar;
use crate::state::State;

/// How many other partitions are tried. Each try costs a placement.
const OTHERS: usize = 16;

/// One resource that a job needs, with the amount on each node and in total.
struct ResourceNeed<'a> {
    on_a_node: u64,
    in_all: u64,
    has: Box<dyn Fn(&NodeConfig) -> u64 + 'a>,
    words: Box<dyn Fn(u64) -> String + 'a>,
}

impl<'a> ResourceNeed<'a> {
    fn new(
        [on_a_node, in_all]: [u64; 2],
        has: impl Fn(&NodeConfig) -> u64 + 'a,
        words: impl Fn(u64) -> String + 'a,
    ) -> Self {
        Self { on_a_node, in_all, has: Box::new(has), words: Box::new(words) }
    }
}

pub(super) fn advise(state: &State, owner: Uid, spec: &JobSpec, is_timed: bool) -> Vec<String> {
    let nodes = state.layout().nodes().map(|(_, node)| node);
    let models = nodes.flat_map(|node| &node.gpus).map(|it| &*it.model).filter(|it| !it.is_empty());
    let model = spec.resources.iter().flat_map(|it| &it.gpus).map(|it| &it.model);
    if let Some(mistyped) = unknown("GPU type", model.filter(|it| !it.is_empty()), models.collect())
    {
        return vec![mistyped];
    }
    let demand = |partition: &Partition| JobDemand::new(spec, &partition.config, state);
    let asked = spec.partitions.iter().filter_map(|name| state.layout().find_partition(name));
    let mut advice =
        Vec::from_iter(asked.take(NAMED).filter_map(|it| short(state, &demand(it), it)));
    let others = shown(state).filter(|it| !spec.partitions.contains(&it.config.name)).take(OTHERS);
    let is_fit = |partition: &&Partition| {
        let mut demand = demand(partition);
        if !is_timed {
            demand.time_limit = demand.limits.max_time;
        }
        bar(state, owner, spec, partition).is_none()
            && obstacle(&demand, partition, state).is_none()
    };
    let fit = Vec::from_iter(others.filter(is_fit).take(NAMED).map(|it| &*it.config.name));
    if !advice.is_empty() && !fit.is_empty() {
        advice.push(format!("it would fit in the partition {}", fit.join(" or ")));
    }
    advice
}

fn short(state: &State, demand: &JobDemand, partition: &Partition) -> Option<String> {
    let name = &partition.config.name;
    let wide = counted(demand.min_nodes.into(), "node");
    let obstacle = obstacle(demand, partition, state)?;
    if let Err(lack) = narrow(state, demand, partition) {
        return Some(lack);
    }
    match obstacle {
        PartitionObstacle::TimeLimit => {
            let [asked, most] = [demand.time_limit, demand.limits.max_time].map(time);
            Some(format!("it asks for {asked}, and the partition {name} allows {most}"))
        }
        PartitionObstacle::NodeLimit => {
            let SizeLimits { min_nodes: fewest, max_nodes: most, .. } = demand.limits;
            let most = most.min(partition.nodes.len() as u32);
            Some(format!("it asks for {wide}, and the partition {name} allows {fewest} to {most}"))
        }
        PartitionObstacle::Size if demand.min_nodes > demand.max_nodes => {
            Some(format!("it needs {wide}, and may use only {}", demand.max_nodes))
        }
        PartitionObstacle::Size => {
            Some(format!("no set of nodes in the partition {name} has all that it needs together"))
        }
        PartitionObstacle::Licenses => None,
    }
}

/// Drops the nodes that lack each resource in turn. The error names the resource that leaves too
/// few nodes.
fn narrow(state: &State, demand: &JobDemand, partition: &Partition) -> Result<(), String> {
    let layout = state.layout();
    let name = &partition.config.name;
    let is_named = demand.required.len() >= demand.max_nodes as usize;
    if let Some(stray) = demand.required.iter().find(|node| !partition.nodes.contains(node)) {
        return Err(format!(
            "the node {} is not in the partition {name}",
            layout.node(*stray).name
        ));
    }
    let allowed = partition.nodes.iter().filter(|node| {
        demand.excluded.binary_search(node).is_err()
            && (!is_named || demand.required.binary_search(node).is_ok())
    });
    let mut nodes = Vec::from_iter(allowed.map(|node| layout.node(*node)));
    if let Some(test) = &demand.constraint.each {
        nodes.retain(|node| test.passes(&node.features));
        if nodes.is_empty() {
            return Err(format!(
                "no node that it may use in the partition {name} has those features"
            ));
        }
    }
    let among = |nodes: &[&NodeConfig]| match nodes.len() == partition.nodes.len() {
        true => format!("in the partition {name}"),
        false => format!("among the nodes of {name} that suit it otherwise"),
    };
    let needs = needs(demand);
    for ResourceNeed { on_a_node, has, words, .. } in &needs {
        let most = nodes.iter().map(|node| has(node)).max().filter(|most| most < on_a_node);
        if let Some(most) = most {
            let [needed, most] = [*on_a_node, most].map(words);
            return Err(format!(
                "it needs {needed} on a node, and the most {} is {most}",
                among(&nodes)
            ));
        }
        nodes.retain(|node| has(node) >= *on_a_node);
    }
    if nodes.len() < demand.min_nodes as usize {
        let wide = counted(demand.min_nodes.into(), "node");
        return Err(format!(
            "it needs {wide}, and the partition {name} has {} that could take a part",
            nodes.len()
        ));
    }
    let width = nodes.len().min(demand.max_nodes as usize);
    for ResourceNeed { in_all, has, words, .. } in &needs {
        let mut amounts = Vec::from_iter(nodes.iter().map(|node| has(node)));
        amounts.sort_unstable();
        let most = amounts.into_iter().rev().take(width).fold(0, u64::saturating_add);
        if most < *in_all {
            let [needed, most] = [*in_all, most].map(words);
            let wide = counted(width as u64, "node");
            return Err(format!(
                "it needs {needed}, and the most on {wide} {} is {most}",
                among(&nodes)
            ));
        }
    }
    Ok(())
}

fn needs(demand: &JobDemand) -> Vec<ResourceNeed<'_>> {
    let least = demand.least();
    let totals = demand.totals();
    let model = &demand.gpu_model;
    let gpus = move |node: &NodeConfig| {
        let groups = node.gpus.iter().filter(|it| model.is_empty() || it.model == *model);
        groups.map(|it| u64::from(it.count)).sum()
    };
    let bytes = |what| move |mib| format!("{} of {what}", size::format(Mib(mib)));
    let mut needs = vec![
        ResourceNeed::new([least.gpus, totals.gpus.into()], gpus, move |count| {
            counted(count, format!("{model} GPU").trim_start())
        }),
        ResourceNeed::new(
            [least.cpus, totals.cpus.into()],
            |node| {
                ResourceAmounts::capacity(node)
                    .cpus
                    .min(demand.max_cpus_per_node.unwrap_or(u32::MAX))
                    .into()
            },
            |count| counted(count, "CPU"),
        ),
        ResourceNeed::new(
            [least.memory.0, totals.memory_mib],
            |node| ResourceAmounts::capacity(node).memory.0,
            bytes("memory"),
        ),
        ResourceNeed::new(
            [demand.tmp_disk.0, 0],
            |node| node.tmp_disk_mib,
            bytes("temporary disk"),
        ),
    ];
    needs.extend(demand.counted.iter().map(|(name, model, count)| {
        let has = move |node: &NodeConfig| {
            let all = node.resources.iter().flat_map(|it| &it.has);
            let alike = all.filter(|resource| {
                resource.name == *name && (model.is_empty() || resource.model == *model)
            });
            alike.map(|it| it.count).fold(0, u64::saturating_add)
        };
        ResourceNeed::new([*count, 0], has, move |count| {
            format!("{count} of {name}:{model}").trim_end_matches(':').into()
        })
    }));
    needs
}

fn time(limit: Minutes) -> String {
    limit.duration().map_or("unlimited time".into(), |it| duration::padded(it.as_secs()))
}
