//! Gathers nodes into rows: those that look alike in the chosen fields share one.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{Answer, PartitionConfig};
use muster_slurm::syntax::hostlist;

use super::fields::Get;
use super::options::Settings;
use crate::table::{Layout, Value};
use crate::views::node::Node;

pub struct Row<'a> {
    /// The first partition with a node in this row, and its place in the configuration.
    pub partition: &'a PartitionConfig,
    pub position: usize,
    pub nodes: Vec<Node<'a>>,
}

impl<'a> Row<'a> {
    pub fn value(&self, get: &Get) -> Value<'a> {
        get.value(self.partition, &self.nodes)
    }
}

pub fn gather<'a>(settings: &Settings, layout: &Layout<Get>, answer: &'a Answer) -> Vec<Row<'a>> {
    let shown = Node::all(answer).into_iter().filter(|node| settings.shows_node(node));
    let nodes: BTreeMap<_, _> = shown.map(|node| (&node.config.name, node)).collect();
    let splitting: Vec<_> = layout.getters().filter(|get| get.splits(settings.exact)).collect();
    let names_partitions = layout.columns.iter().any(|c| matches!(c.field.letter, Some('P' | 'R')));

    let mut rows = Vec::new();
    let mut row_of = BTreeMap::new();
    let mut placed = BTreeSet::new();
    let partitions = answer.config.iter().flat_map(|config| &config.partitions).enumerate();
    for (position, partition) in partitions.filter(|(_, p)| settings.shows_partition(p)) {
        let row = |nodes| Row { partition, position, nodes };
        let members: Vec<_> = partition.nodes.iter().filter_map(|name| nodes.get(name)).collect();
        if settings.by_node {
            rows.extend(members.into_iter().map(|&node| row(vec![node])));
            continue;
        }
        if members.is_empty() && names_partitions {
            rows.push(row(Vec::new()));
        }
        for &node in members {
            let look: Vec<_> = splitting.iter().map(|get| get.value(partition, &[node])).collect();
            let index = *row_of.entry(look).or_insert_with(|| {
                rows.push(row(Vec::new()));
                rows.len() - 1
            });
            if placed.insert((index, &node.config.name)) {
                rows[index].nodes.push(node);
            }
        }
    }
    for row in &mut rows {
        let key = |node: &Node<'a>| hostlist::natural_key(&node.config.name);
        row.nodes.sort_by(|a, b| key(a).cmp(key(b)));
    }
    rows
}
