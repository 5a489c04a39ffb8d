//! What is derived from the facts to make decisions cheap. None of it is stored, so it can be dropped and
//! rebuilt, and can change between releases.
//!
//! The fold reports a [`FactsChange`](crate::facts::FactsChange) for each event. [`IndexedFacts`] follows those
//! changes for the nodes' resources, and `SchedulerIndex` follows them for dependencies, queues and limits.
//! `fit` works out whether a job fits on nodes, since a queue holds only jobs that could fit.

mod dependency;
mod fit;
pub mod focus;
mod list_bytes;
mod lru_cache;
mod queue;
mod resources;
mod scheduler;
mod sorted_set;
mod timers;
mod tres_in_use;

pub use dependency::status::Eligibility;
pub(crate) use dependency::status::{
    describe_dependency, is_by_task, is_never_satisfied, unmet_conditions,
};
pub use fit::arrange::Arrangement;
pub use fit::avoid::avoided_nodes;
pub(crate) use fit::cores::{CoreRules, CoreUse, socket_size};
pub(crate) use fit::deal::{Hand, deal, largest};
pub use fit::demand::{Deadline, GpuDemand, JobDemand, MemoryDemand, NodeNeed};
pub use fit::kept::kept_until;
pub use fit::obstacle::{PartitionObstacle, obstacle};
pub(crate) use fit::offer::NodeOffer;
pub use fit::offer::NodePortion;
pub use fit::place::{candidates, could_hold, fits_idle, place, place_now};
pub use fit::reach::within_reach;
pub use fit::reserved::{admits, barrier, is_maintenance, is_open, is_within, overlaps};
pub use fit::size_limits::SizeLimits;
pub(crate) use fit::topology::NodeTopology;
pub use fit::{reserved, sizing};
pub use lru_cache::LruCache;
pub use queue::alarm::JobAlarm;
pub(crate) use queue::alarm::alarm;
pub use queue::group::{GroupRank, QueueGroup, priority_flags, priority_weights};
pub use queue::partition_queue::PartitionQueue;
pub use queue::variant::JobVariant;
pub use queue::wait::Ineligibility;
pub(crate) use queue::wait::{switch_wait, throttle_room, wait};
pub use resources::IndexedFacts;
pub use resources::amounts::{ResourceAmounts, gpu_groups};
pub use resources::host_list::ResolvedHostList;
pub use resources::invariants::InvariantViolation;
pub use resources::layout::{ClusterLayout, Partition};
pub use resources::node_position::NodePosition;
pub use resources::node_sharing::NodeSharing;
pub use resources::power::PowerIndex;
pub(crate) use resources::shards;
pub use resources::summary::{NodeSummaries, NodeSummary};
pub use resources::usage::NodeUsage;
pub(crate) use scheduler::SchedulerIndex;
pub(crate) use timers::JobTimers;
pub use tres_in_use::{LimitScope, ScopeTres, TresInUse};
