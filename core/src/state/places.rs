//! Finds a node among those of a job or a step, without reading them all.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// So many are read one by one.
const FEW: usize = 16;

/// The nodes' places, in the order of their names. `None` for a few.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Places(Option<Arc<[u32]>>);

impl Places {
    pub fn new<'a>(nodes: impl ExactSizeIterator<Item = &'a str>) -> Self {
        Self((nodes.len() > FEW).then(|| {
            let mut numbered = Vec::from_iter(nodes.zip(0..));
            numbered.sort();
            numbered.into_iter().map(|(_, place)| place).collect()
        }))
    }

    /// `shares` are those whose nodes this was made from.
    pub fn find<T>(&self, shares: &[T], node_of: fn(&T) -> &str, node: &str) -> Option<usize> {
        let Some(places) = &self.0 else { return shares.iter().position(|it| node_of(it) == node) };
        let found = places.binary_search_by_key(&node, |place| node_of(&shares[*place as usize]));
        Some(places[found.ok()?] as usize)
    }
}
