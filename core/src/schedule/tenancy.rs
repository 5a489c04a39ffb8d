//! Who may share a node: `ExclusiveUser`, `--exclusive=user` and a partition's `MaxCPUsPerNode`.

use muster_proto::v1::NodeConfig;
use muster_slurm::config;
use muster_slurm::units::Uid;

use crate::state::{Job, Load, NodeIndex, Partition, State};

/// A job in a partition, as the other jobs on its nodes see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tenant {
    owner: Uid,
    pub excludes_others: bool,
    /// Its partition's index and `MaxCPUsPerNode`, if it has one.
    cap: Option<(usize, u32)>,
}

impl Tenant {
    pub fn new(job: &Job, partition: Option<&Partition>) -> Self {
        let by_request = job.spec.resources.as_ref().is_some_and(|asked| asked.exclusive_user);
        Self {
            owner: job.uid(),
            excludes_others: by_request || partition.is_some_and(|it| it.config.exclusive_user),
            cap: partition.and_then(|it| Some((it.index, it.config.max_cpus_per_node?))),
        }
    }

    /// Whether the two may not have one node at once.
    pub fn repels(self, other: Self) -> bool {
        self.owner != other.owner && (self.excludes_others || other.excludes_others)
    }

    /// Whether their CPUs count towards one `MaxCPUsPerNode`.
    pub(super) fn shares_cap(self, other: Self) -> bool {
        self.cap == other.cap
    }

    /// Lowers `room` to what its partition's cap leaves. `taken` is what the partition's jobs have.
    pub(super) fn capped(self, room: Load, node: &NodeConfig, taken: impl FnOnce() -> u32) -> Load {
        let Some((_, cap)) = self.cap else { return room };
        Load { cpus: room.cpus.min(whole_cores(cap.saturating_sub(taken()), node)), ..room }
    }

    /// What it may have of a node now. `None` if that is plainly fewer than so many CPUs.
    pub fn room(self, state: &State, cpus: u64, node: NodeIndex) -> Option<Load> {
        let room = state.room_for(cpus, node)?;
        let alike = || state.usage(node).tenants().filter(|(other, _)| self.shares_cap(*other));
        let taken = || alike().map(|(_, cpus)| cpus).sum();
        (!self.is_kept_off(state, node))
            .then(|| self.capped(room, state.layout().node(node), taken))
    }

    /// Whether another user's job keeps it off a node now.
    pub fn is_kept_off(self, state: &State, node: NodeIndex) -> bool {
        let usage = state.usage(node);
        (self.excludes_others || usage.excludes_others())
            && usage.tenants().any(|(other, _)| self.repels(other))
    }
}

/// Rounds down.
pub(super) fn whole_cores(cpus: u32, node: &NodeConfig) -> u32 {
    cpus - cpus % config::threads(node).max(1)
}
