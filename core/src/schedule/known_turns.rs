//! Keeps the order of a long queue from one pass to the next.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use muster_slurm::cost::{Work, charge};
use muster_slurm::units::{JobId, Time};

use super::order::SchedulingOrder;
use crate::index::{GroupRank, Partition, QueueGroup};
use crate::policy::priority::Priorities;
use crate::state::State;

/// With more groups than this, passes share their priorities for [`LIFETIME`].
const FEW_GROUPS: usize = 256;
const LIFETIME: Duration = Duration::from_secs(1);

/// The priorities of one moment, and the turns that have been worked out from them. Drop it when the
/// configuration or the accounts change.
#[derive(Default)]
pub struct KnownTurns {
    /// `None` while there is only one group, and so nothing to compare.
    priorities: Option<Priorities>,
    /// `None` if the turns serve only one pass.
    expiry: Option<Time>,
    /// By the partition's index, the job and its variant.
    turns: HashMap<(usize, JobId, u16), (Arc<QueueGroup>, SchedulingOrder)>,
}

impl KnownTurns {
    /// Prepares for a new pass.
    pub(super) fn renewed(self, state: &State) -> Self {
        let partitions = state.layout().partitions().iter();
        let groups: usize = partitions.map(|partition| state.queue(partition).len()).sum();
        let is_long = groups > FEW_GROUPS;
        if is_long && self.expiry > Some(state.now()) {
            return self;
        }
        Self {
            priorities: (groups > 1).then(|| Priorities::new(state.now())),
            expiry: is_long.then(|| state.now() + LIFETIME),
            turns: HashMap::new(),
        }
    }

    /// Whether the turns have scores.
    pub(super) fn has_priorities(&self) -> bool {
        self.priorities.is_some()
    }

    pub(super) fn turn(
        &mut self,
        state: &State,
        partition: &Partition,
        group: &Arc<QueueGroup>,
        rank: GroupRank,
    ) -> Option<SchedulingOrder> {
        let key = (partition.index, rank.job, group.variant.position);
        if let Some((known, turn)) = self.turns.get(&key)
            && (known, turn.rank) == (group, rank)
        {
            charge(Work::Glance, 2);
            return Some(*turn);
        }
        charge(Work::Entry, 2);
        let turn = rank.turn(state, self.priorities.as_ref(), partition, group)?;
        self.turns.extend(self.expiry.map(|_| (key, (group.clone(), turn))));
        Some(turn)
    }
}
