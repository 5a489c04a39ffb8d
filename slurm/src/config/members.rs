//! Turns lists of nodes, node sets, features and `ALL` into indexes of nodes.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::NodeConfig;

use super::MEMBERSHIPS;
use super::node::NodeSet;
use crate::syntax::{hostlist, without_prefix};

pub struct Members<'a> {
    nodes: &'a [NodeConfig],
    indexes: &'a BTreeMap<String, usize>,
    sets: BTreeMap<&'a str, BTreeSet<usize>>,
    by_feature: BTreeMap<&'a str, Vec<usize>>,
    /// Of [`MEMBERSHIPS`].
    left: usize,
}

impl<'a> Members<'a> {
    /// `indexes` finds `nodes` by name.
    pub fn new(nodes: &'a [NodeConfig], indexes: &'a BTreeMap<String, usize>) -> Self {
        let mut by_feature = BTreeMap::<_, Vec<_>>::new();
        for (index, node) in nodes.iter().enumerate() {
            node.features.iter().for_each(|it| by_feature.entry(&**it).or_default().push(index));
        }
        Self { nodes, indexes, sets: BTreeMap::new(), by_feature, left: MEMBERSHIPS }
    }

    /// A set that is wrong still gets its name, so that its users are not wrong too.
    pub fn declare(&mut self, name: &'a str, set: &NodeSet) -> Result<(), String> {
        if self.indexes.contains_key(name) || self.sets.insert(name, BTreeSet::new()).is_some() {
            return Err(format!("a node or another node set is already named {name:?}"));
        }
        let mut members = self.of(&set.nodes)?;
        if let Some(feature) = &set.feature {
            members.extend(self.having(feature)?);
        }
        self.sets.insert(name, members);
        Ok(())
    }

    pub fn of(&mut self, list: &str) -> Result<BTreeSet<usize>, String> {
        let (mut members, mut hosts) = (BTreeSet::new(), Vec::new());
        for part in list.split(',') {
            match without_prefix(part, "feature{").and_then(|rest| rest.strip_suffix('}')) {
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
