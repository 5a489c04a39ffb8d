//! Dynamic nodes: `scontrol create` and `scontrol delete` for nodes, and how they outlast a new file.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::node_config::DeclaredState;
use muster_proto::v1::{Config, NodeConfig, Refusal};

use crate::config::keys::gres::even_shards;
use crate::config::keys::node::NodeLine;
use crate::config::node_values::feature_in;
use crate::refusal::{Code, refuse_with};

pub(super) fn create(
    config: &mut Config,
    names: Vec<String>,
    line: NodeLine,
) -> Result<(), Refusal> {
    let mut known = BTreeSet::from_iter(config.nodes.iter().map(|node| &node.name));
    if let Some(name) = names.iter().find(|name| !known.insert(name)) {
        return Err(refuse_with(Code::NodeExists, format!("there is a node {name} already")));
    }
    if known.len() > config.max_node_count as usize {
        let detail = format!("MaxNodeCount would have to be {}", known.len());
        return Err(refuse_with(Code::NodeTableFull, detail));
    }
    let nodes = line.finish(names).map_err(|cause| refuse_with(Code::InvalidConfig, cause))?;
    if nodes.iter().any(|it| !matches!(it.state(), DeclaredState::Cloud | DeclaredState::Future)) {
        let detail = "Only State=FUTURE and State=CLOUD allowed for nodes created by scontrol";
        return Err(refuse_with(Code::InvalidNodeState, detail));
    }
    let dynamic = |node| NodeConfig { shards: even_shards(&node), is_dynamic: true, ..node };
    add(config, nodes.into_iter().map(dynamic));
    Ok(())
}

pub(super) fn delete(config: &mut Config, names: &BTreeSet<String>) -> Result<(), Refusal> {
    if let Some(node) = config.nodes.iter().find(|it| names.contains(&it.name) && !it.is_dynamic) {
        let detail = format!("{} is declared in slurm.conf", node.name);
        return Err(refuse_with(Code::InvalidNodeState, detail));
    }
    remove(config, names);
    Ok(())
}

fn remove(config: &mut Config, names: &BTreeSet<String>) {
    config.nodes.retain(|node| !names.contains(&node.name));
    config.partitions.iter_mut().for_each(|it| it.nodes.retain(|name| !names.contains(name)));
}

/// The part of a configuration that files can declare, and the dynamic nodes.
pub(crate) fn split_dynamic(config: &Config) -> (Config, Vec<NodeConfig>) {
    let dynamic = Vec::from_iter(config.nodes.iter().filter(|node| node.is_dynamic).cloned());
    let mut declared = config.clone();
    remove(&mut declared, &dynamic.iter().map(|node| node.name.clone()).collect());
    (declared, dynamic)
}

/// Carries over what a file cannot know: the dynamic nodes that it does not declare, and the
/// addresses that `ResumeProgram` gave to cloud nodes.
pub fn keep_dynamic(old: &Config, new: &mut Config) {
    let mut before = BTreeMap::from_iter(old.nodes.iter().map(|node| (&node.name, node)));
    for node in &mut new.nodes {
        if let Some(running) = before.remove(&node.name)
            && [running.state(), node.state()] == [DeclaredState::Cloud; 2]
            && node.address.is_empty()
            && node.hostname.is_empty()
        {
            node.address.clone_from(&running.address);
            node.hostname.clone_from(&running.hostname);
        }
    }
    let kept = old.nodes.iter().filter(|node| node.is_dynamic && before.contains_key(&node.name));
    add(new, kept.cloned());
}

/// Adds nodes, each to the partitions that are open to it.
fn add(config: &mut Config, nodes: impl Iterator<Item = NodeConfig>) {
    for node in nodes {
        let matches = |term: &String| {
            feature_in(term).is_none_or(|feature| node.features.iter().any(|own| own == feature))
        };
        let open = config.partitions.iter_mut().filter(|it| it.open_to.iter().any(matches));
        open.for_each(|partition| partition.nodes.push(node.name.clone()));
        config.nodes.push(node);
    }
}
