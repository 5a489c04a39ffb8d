//! Turns lists of nodes, node sets, features and `ALL` into indexes of nodes.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::NodeConfig;

use crate::config::bounds::MEMBERSHIPS;
use crate::config::keys::node::NodeSet;
use crate::config::node_values::feature_in;
use crate::syntax::hostlist;

/// Resolves the `Nodes` values of partitions, node sets and `DownNodes` lines.
pub struct NodeListResolver<'a> {
    nodes: &'a [NodeConfig],
    indexes: &'a BTreeMap<String, usize>,
    sets: BTreeMap<&'a str, BTreeSet<usize>>,
    /// For each set that has them, the terms that also match nodes which do not exist yet.
    open_sets: BTreeMap<&'a str, Vec<String>>,
    by_feature: BTreeMap<&'a str, Vec<usize>>,
    /// How many of [`MEMBERSHIPS`] are left.
    left: usize,
}

impl<'a> NodeListResolver<'a> {
    /// `indexes` maps each node's name to its index in `nodes`.
    pub fn new(nodes: &'a [NodeConfig], indexes: &'a BTreeMap<String, usize>) -> Self {
        let mut by_feature = BTreeMap::<_, Vec<_>>::new();
        for (index, node) in nodes.iter().enumerate() {
            node.features
                .iter()
                .for_each(|feature| by_feature.entry(&**feature).or_default().push(index));
        }
        let (sets, open_sets) = Default::default();
        Self { nodes, indexes, sets, open_sets, by_feature, left: MEMBERSHIPS }
    }

    /// Declares a node set. An invalid set is still declared by name, so that lines which use the
    /// set report no further errors.
    pub fn declare(&mut self, name: &'a str, set: &NodeSet) -> Result<(), String> {
        if self.indexes.contains_key(name) || self.sets.insert(name, BTreeSet::new()).is_some() {
            return Err(format!("a node or another node set is already named {name:?}"));
        }
        let mut members = self.of(&set.nodes)?;
        let mut open_terms = self.open_terms(&set.nodes);
        if let Some(feature) = &set.feature {
            members.extend(self.having(feature)?);
            open_terms.push(format!("feature{{{feature}}}"));
        }
        self.open_sets.insert(name, open_terms);
        self.sets.insert(name, members);
        Ok(())
    }

    /// The terms of a list by which dynamic nodes join it: `ALL` and `feature{NAME}`.
    pub fn open_terms(&self, list: &str) -> Vec<String> {
        let terms = list.split(',').flat_map(|part| match feature_in(part) {
            Some(feature) => vec![format!("feature{{{feature}}}")],
            None if part.eq_ignore_ascii_case("ALL") => vec!["ALL".into()],
            None => self.open_sets.get(part).cloned().unwrap_or_default(),
        });
        BTreeSet::from_iter(terms).into_iter().collect()
    }

    pub fn of(&mut self, list: &str) -> Result<BTreeSet<usize>, String> {
        let mut members = BTreeSet::new();
        let mut hosts = Vec::new();
        for part in list.split(',') {
            match feature_in(part) {
                Some(feature) => members.extend(self.having(feature)?),
                None => hosts.push(part),
            }
        }
        let names = hostlist::expand(&hosts.join(","));
        for name in names.map_err(|error| format!("Nodes: {error}"))? {
            let found: Vec<_> = match (self.indexes.get(&name), self.sets.get(name.as_str())) {
                (Some(&index), _) => vec![index],
                (_, Some(set)) => set.iter().copied().collect(),
                _ if name.eq_ignore_ascii_case("ALL") => (0..self.nodes.len()).collect(),
                _ => return Err(format!("no NodeName or NodeSet line declares {name:?}")),
            };
            self.spend(found.len().max(1))?;
            members.extend(found);
        }
        Ok(members)
    }

    fn having(&mut self, feature: &str) -> Result<Vec<usize>, String> {
        let found = self.by_feature.get(feature).cloned().unwrap_or_default();
        self.spend(found.len()).and(Ok(found))
    }

    fn spend(&mut self, count: usize) -> Result<(), String> {
        let left = self.left.checked_sub(count);
        self.left = left.ok_or_else(|| {
            format!("partitions and node sets list more than {MEMBERSHIPS} nodes in all")
        })?;
        Ok(())
    }
}
