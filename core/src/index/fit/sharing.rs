//! Works out what a job may have of a node, given the jobs that it would share the node with.

use muster_proto::v1::NodeConfig;
use muster_slurm::config;

use crate::index::resources::IndexedFacts;
use crate::index::resources::amounts::ResourceAmounts;
use crate::index::resources::node_position::NodePosition;
use crate::index::resources::node_sharing::NodeSharing;

impl NodeSharing {
    /// Lowers `room` to what `MaxCPUsPerNode` leaves. `taken` gives the CPUs that the partition's
    /// jobs hold on the node.
    pub(crate) fn capped(
        self,
        room: ResourceAmounts,
        node: &NodeConfig,
        taken: impl FnOnce() -> u32,
    ) -> ResourceAmounts {
        let Some((_, cap)) = self.cap else { return room };
        ResourceAmounts {
            cpus: room.cpus.min(whole_cores(cap.saturating_sub(taken()), node)),
            ..room
        }
    }

    /// What the job may have of a node now. `None` if the node has fewer than `cpus` CPUs free, or
    /// another user's job keeps this one off.
    pub fn room(
        self,
        state: &IndexedFacts,
        cpus: u64,
        node: NodePosition,
    ) -> Option<ResourceAmounts> {
        let room = state.room_for(cpus, node)?;
        let alike =
            || state.usage(node).job_sharings().filter(|(other, _)| self.shares_cap(*other));
        let taken = || alike().map(|(_, cpus)| cpus).sum();
        (!self.is_kept_off(state, node))
            .then(|| self.capped(room, state.layout().node(node), taken))
    }

    /// Whether another user's job keeps this job off the node now.
    pub fn is_kept_off(self, state: &IndexedFacts, node: NodePosition) -> bool {
        let usage = state.usage(node);
        (self.excludes_others || usage.excludes_others())
            && usage.job_sharings().any(|(other, _)| self.conflicts_with(other))
    }
}

/// Rounds CPUs down to whole cores.
pub(super) fn whole_cores(cpus: u32, node: &NodeConfig) -> u32 {
    cpus - cpus % config::threads(node).max(1)
}
