//! A few figures for each node, packed together, that rule out most nodes before a job is tried on
//! them.

use std::sync::Arc;

use muster_proto::v1::NodeConfig;
use muster_slurm::units::Mib;

use super::amounts::ResourceAmounts;
use super::node_position::NodePosition;

/// How many nodes' summaries are copied when one changes after a snapshot.
const CHUNK: usize = 128;

/// What a node has left, or the least that a job needs of a node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct NodeSummary {
    pub cpus: u64,
    pub gpus: u64,
    pub memory: Mib,
    /// Whether these are all the node's CPUs.
    pub is_whole: bool,
}

impl NodeSummary {
    pub(super) fn new(node: &NodeConfig, all: &ResourceAmounts, used: &ResourceAmounts) -> Self {
        let gpus =
            (0..node.gpus.len()).map(|group| all.count(group).saturating_sub(used.count(group)));
        Self {
            cpus: all.cpus.saturating_sub(used.cpus).into(),
            gpus: gpus.sum(),
            memory: Mib(all.memory.0.saturating_sub(used.memory.0)),
            is_whole: used.cpus == 0,
        }
    }

    fn covers(&self, need: &Self) -> bool {
        self.cpus >= need.cpus
            && self.gpus >= need.gpus
            && self.memory >= need.memory
            && self.is_whole >= need.is_whole
    }
}

/// The summary of every node. A clone costs one pointer.
#[derive(Clone, Default, PartialEq)]
pub struct NodeSummaries(Arc<[Arc<[NodeSummary]>]>);

impl NodeSummaries {
    pub(super) fn new(nodes: &[NodeSummary]) -> Self {
        Self(nodes.chunks(CHUNK).map(Arc::from).collect())
    }

    /// False only if a job with this need cannot be placed on the node.
    pub fn might_hold(&self, node: NodePosition, need: &NodeSummary) -> bool {
        self.0[node.0 / CHUNK][node.0 % CHUNK].covers(need)
    }

    pub(super) fn set(&mut self, node: NodePosition, summary: NodeSummary) {
        Arc::make_mut(&mut Arc::make_mut(&mut self.0)[node.0 / CHUNK])[node.0 % CHUNK] = summary;
    }
}
