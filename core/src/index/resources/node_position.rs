//! The number by which the indexes and the scheduler know a node.

/// A node's position in the configuration. It is never stored, since a new configuration changes
/// it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodePosition(pub(crate) usize);
