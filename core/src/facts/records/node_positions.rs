//! Finds a node among the shares of a job or a step without reading all of them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Up to this many shares are searched one by one.
const FEW: usize = 16;

/// The positions of the shares, sorted by node name. `None` if there are at most [`FEW`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(in crate::facts) struct NodePositions(Option<Arc<[u32]>>);

impl NodePositions {
    pub fn new<'a>(nodes: impl ExactSizeIterator<Item = &'a str>) -> Self {
        Self((nodes.len() > FEW).then(|| {
            let mut numbered = Vec::from_iter(nodes.zip(0..));
            numbered.sort();
            numbered.into_iter().map(|(_, position)| position).collect()
        }))
    }

    /// `shares` must be the shares that this was built from.
    pub fn find<T>(&self, shares: &[T], node_of: fn(&T) -> &str, node: &str) -> Option<usize> {
        let Some(positions) = &self.0 else {
            return shares.iter().position(|it| node_of(it) == node);
        };
        let found =
            positions.binary_search_by_key(&node, |position| node_of(&shares[*position as usize]));
        Some(positions[found.ok()?] as usize)
    }
}
