//! A node's `NodeHostname` and `NodeAddr`, with their defaults.

use muster_proto::v1::NodeConfig;

pub fn node_hostname(node: &NodeConfig) -> &str {
    if node.hostname.is_empty() { &node.name } else { &node.hostname }
}

pub fn node_addr(node: &NodeConfig) -> &str {
    if node.address.is_empty() { node_hostname(node) } else { &node.address }
}
