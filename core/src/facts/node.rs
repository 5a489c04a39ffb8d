//! What the log has recorded of a node.

use muster_proto::v1::{Hardware, NodePower, Outage, Software};
use muster_slurm::units::Time;
use serde::{Deserialize, Serialize};

/// What the log knows of a node, beyond its configuration.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct NodeRecord {
    pub incarnation: Option<Vec<u8>>,
    pub booted: Option<Time>,
    pub address: String,
    /// The name in the node's certificate. Empty if that is the node's own name.
    pub host: String,
    pub hardware: Option<Hardware>,
    pub software: Option<Software>,
    pub outage: Option<Outage>,
    pub comment: String,
    pub extra: String,
    pub instance_id: String,
    pub instance_type: String,
    pub power: NodePower,
    /// When the node last came back from repair.
    pub repaired: Option<Time>,
    pub gpu_errors: super::RecentGpuErrors,
}

impl NodeRecord {
    /// Whether the history has forked since the node last registered.
    pub fn is_in_doubt(&self) -> bool {
        self.incarnation.as_ref().is_some_and(Vec::is_empty)
    }
}
