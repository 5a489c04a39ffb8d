//! A partition's waiting jobs, by their group.

use std::ops::Bound;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use muster_slurm::cost::{Work, charge};

use super::group::{GroupRank, QueueGroup};
use crate::index::fit::size_limits::SizeLimits;
use crate::index::resources::IndexedFacts;

type Groups = OrdMap<Arc<QueueGroup>, OrdSet<GroupRank>>;

/// The public methods see only the groups that could start in the partition.
#[derive(Clone, Default, PartialEq)]
pub struct PartitionQueue {
    open: Groups,
    /// The groups with an [obstacle](QueueGroup::has_obstacle), which a change of limits may remove.
    barred: Groups,
}

impl PartitionQueue {
    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn groups(&self) -> impl Iterator<Item = (&Arc<QueueGroup>, &OrdSet<GroupRank>)> {
        self.open.iter()
    }

    pub fn groups_after(
        &self,
        last: Option<Arc<QueueGroup>>,
    ) -> impl Iterator<Item = (&Arc<QueueGroup>, &OrdSet<GroupRank>)> {
        self.open.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
    }

    pub fn first_of(&self, group: &QueueGroup) -> Option<GroupRank> {
        self.open.get(group)?.get_min().copied()
    }

    pub fn ranks_of(&self, group: &QueueGroup) -> Option<&OrdSet<GroupRank>> {
        self.open.get(group)
    }

    /// Adds jobs to a group, and returns the queue's own copy of the group.
    pub(super) fn insert(
        &mut self,
        state: &IndexedFacts,
        group: QueueGroup,
        ranks: impl IntoIterator<Item = GroupRank>,
    ) -> Arc<QueueGroup> {
        for groups in [&mut self.open, &mut self.barred] {
            if let Some((known, own)) = groups.get_key_value_mut(&group) {
                own.extend(ranks);
                return known.clone();
            }
        }
        let group = Arc::new(group);
        self.side(group.has_obstacle(state)).insert(group.clone(), ranks.into_iter().collect());
        group
    }

    pub(super) fn remove(&mut self, group: &QueueGroup, rank: GroupRank) {
        for groups in [&mut self.open, &mut self.barred] {
            if let Some(ranks) = groups.get_mut(group) {
                if ranks.remove(&rank).is_some() && ranks.is_empty() {
                    groups.remove(group);
                }
                return;
            }
        }
    }

    /// Puts each group under the partition's new size limits. No two groups merge and none splits,
    /// so the cost does not depend on how many jobs they have.
    pub(super) fn follow_limits(&mut self, state: &IndexedFacts) {
        let Self { open, barred } = std::mem::take(self);
        let nodes = |limits: SizeLimits| (limits.min_nodes, limits.max_nodes);
        for (groups, was_open) in [(open, true), (barred, false)] {
            for (old, ranks) in &groups {
                charge(Work::Entry, 1);
                let group = Arc::new(old.renewed(state).into_owned());
                let new = &group.demand;
                let is_barred = match was_open && nodes(old.demand.limits) == nodes(new.limits) {
                    true => new.time_limit > new.limits.max_time,
                    false => group.has_obstacle(state),
                };
                self.side(is_barred).insert(group, ranks.clone());
            }
        }
    }

    fn side(&mut self, is_barred: bool) -> &mut Groups {
        if is_barred { &mut self.barred } else { &mut self.open }
    }
}
