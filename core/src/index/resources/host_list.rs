//! The nodes that a job's host list names. The same list is resolved for each task, partition and
//! pass, so the last few results are cached.

use std::sync::{Arc, Mutex};

use muster_slurm::syntax::hostlist::HostlistError;

use super::node_position::NodePosition;
use crate::index::lru_cache::LruCache;

const REMEMBERED: usize = 8;

#[derive(Debug, Default)]
pub struct ResolvedHostList {
    /// The named nodes that exist, in ascending order and without repeats.
    pub nodes: Vec<NodePosition>,
    /// The first name that is not a node.
    pub unknown: Option<String>,
    pub(super) has_repeats: bool,
}

impl ResolvedHostList {
    /// The first node that both lists name.
    pub fn first_shared(&self, other: &Self) -> Option<NodePosition> {
        self.nodes.iter().copied().find(|node| other.nodes.binary_search(node).is_ok())
    }
}

pub(super) type Resolved = Result<Arc<ResolvedHostList>, HostlistError>;

#[derive(Debug, Default)]
pub(super) struct ResolvedHostListCache(pub Mutex<LruCache<(String, Resolved), REMEMBERED>>);
