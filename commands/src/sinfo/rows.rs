//! Groups nodes into rows. Nodes with the same values in the chosen fields share a row.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{Answer, PartitionConfig};
use muster_slurm::syntax::hostlist;

use super::fields::SinfoGetter;
use super::options::SinfoSettings;
use crate::table::{CellValue, TableLayout};
use crate::views::node::DisplayedNode;

pub struct SinfoRow<'a> {
    /// The first partition with a node in this row, and its place in the configuration.
    pub partition: &'a PartitionConfig,
    pub position: usize,
    pub nodes: Vec<DisplayedNode<'a>>,
}

impl<'a> SinfoRow<'a> {
    pub fn value(&self, get: &SinfoGetter) -> CellValue<'a> {
        get.value(self.partition, &self.nodes)
    }
}

pub fn gather<'a>(
    settings: &SinfoSettings,
    layout: &TableLayout<SinfoGetter>,
    answer: &'a Answer,
) -> Vec<SinfoRow<'a>> {
    let shown = DisplayedNode::all(answer).into_iter().filter(|node| settings.shows_node(node));
    let nodes: BTreeMap<_, _> = shown.map(|node| (&node.config.name, node)).collect();
    let splitting: Vec<_> = layout.getters().filter(|get| get.splits(settings.exact)).collect();
    let names_partitions = layout.columns.iter().any(|c| matches!(c.field.letter, Some('P' | 'R')));

    let mut rows = Vec::new();
    let mut row_of = BTreeMap::new();
    let mut placed = BTreeSet::new();
    let partitions = answer.config.iter().flat_map(|config| &config.partitions).enumerate();
    for (position, partition) in partitions.filter(|(_, p)| settings.shows_partition(p)) {
        let row = |nodes| SinfoRow { partition, position, nodes };
        let members: Vec<_> = partition.nodes.iter().filter_map(|name| nodes.get(name)).collect();
        if settings.by_node {
            rows.extend(members.into_iter().map(|&node| row(vec![node])));
            continue;
        }
        if members.is_empty() && names_partitions {
            rows.push(row(Vec::new()));
        }
        for &node in members {
            let values: Vec<_> =
                splitting.iter().map(|get| get.value(partition, &[node])).collect();
            let index = *row_of.entry(values).or_insert_with(|| {
                rows.push(row(Vec::new()));
                rows.len() - 1
            });
            if placed.insert((index, &node.config.name)) {
                rows[index].nodes.push(node);
            }
        }
    }
    for row in &mut rows {
        let key = |node: &DisplayedNode<'a>| hostlist::natural_key(&node.config.name);
        row.nodes.sort_by(|a, b| key(a).cmp(key(b)));
    }
    rows
}
