//! The nodes that a job's host list names. One list is asked after for each task, partition and pass,
//! so the last few are remembered.

use std::sync::{Arc, Mutex, PoisonError};

use muster_slurm::lists::LONG_BYTES;
use muster_slurm::syntax::hostlist;
use muster_slurm::syntax::hostlist::HostlistError;

use super::{Layout, NodeIndex};
use crate::recent::Recent;

const REMEMBERED: usize = 8;

#[derive(Debug, Default)]
pub struct Named {
    /// Those that exist, ascending and each once.
    pub nodes: Vec<NodeIndex>,
    /// The first that does not.
    pub unknown: Option<String>,
    has_repeats: bool,
}

impl Named {
    /// The first node that both lists name.
    pub fn first_shared(&self, other: &Self) -> Option<NodeIndex> {
        self.nodes.iter().copied().find(|node| other.nodes.binary_search(node).is_ok())
    }
}

type Resolved = Result<Arc<Named>, HostlistError>;

#[derive(Debug, Default)]
pub(super) struct RecentLists(Mutex<Recent<(String, Resolved), REMEMBERED>>);

impl Layout {
    pub fn resolve(&self, list: &str) -> Resolved {
        if !list.contains(['[', ',']) {
            return self.resolve_afresh(list);
        }
        let recent = || self.recent_lists.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, known)) = recent().find(|(text, _)| text == list) {
            return known.clone();
        }
        let resolved = self.resolve_afresh(list);
        recent().insert((list.to_owned(), resolved.clone()));
        resolved
    }

    fn resolve_afresh(&self, list: &str) -> Resolved {
        let mut named = Named::default();
        for name in hostlist::expand(list)? {
            match self.find_node(&name) {
                Some(node) => named.nodes.push(node),
                None => _ = named.unknown.get_or_insert(name),
            }
        }
        let typed = named.nodes.len();
        named.nodes.sort();
        named.nodes.dedup();
        named.has_repeats = named.nodes.len() < typed;
        Ok(Arc::new(named))
    }

    /// Folds a list of existing nodes that is long or repeats itself. Names that end in a letter do not fold,
    /// so a list that would grow long is kept.
    pub fn normalise(&self, list: &mut String) {
        let is_wordy = |named: &Named| named.has_repeats || list.len() > LONG_BYTES;
        if let Some(named) =
            self.resolve(list).ok().filter(|it| it.unknown.is_none() && is_wordy(it))
        {
            let folded = hostlist::fold(named.nodes.iter().map(|node| &self.node(*node).name));
            if folded.len() <= list.len().max(LONG_BYTES) {
                *list = folded;
            }
        }
    }
}
