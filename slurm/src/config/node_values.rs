//! Values that follow from a node's configuration, with their defaults.

use muster_proto::v1::NodeConfig;

/// `NodeHostname`, which defaults to the node's name.
pub fn node_hostname(node: &NodeConfig) -> &str {
    if node.hostname.is_empty() { &node.name } else { &node.hostname }
}

/// `NodeAddr`, which defaults to `NodeHostname`.
pub fn node_addr(node: &NodeConfig) -> &str {
    if node.address.is_empty() { node_hostname(node) } else { &node.address }
}

/// How many of the node's declared CPUs share a core. The result is 1 unless the node declares a
/// CPU for each thread.
pub fn threads(node: &NodeConfig) -> u32 {
    let cores = node.sockets.saturating_mul(node.cores_per_socket);
    if cores.checked_mul(node.threads_per_core) == Some(node.cpus) {
        node.threads_per_core
    } else {
        1
    }
}

/// All features of the node, active or not.
pub fn available_features(node: &NodeConfig) -> &[String] {
    if node.available_features.is_empty() { &node.features } else { &node.available_features }
}

/// The feature in the term `feature{NAME}` of a list of nodes.
pub(super) fn feature_in(term: &str) -> Option<&str> {
    crate::syntax::without_prefix(term, "feature{")?.strip_suffix('}')
}
