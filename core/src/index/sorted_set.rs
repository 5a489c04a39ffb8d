//! Builds a large set several times faster than insertions in any order would.

use imbl::OrdSet;

pub(super) fn sorted_set<T: Ord + Clone>(items: impl Iterator<Item = T>) -> OrdSet<T> {
    let mut items = Vec::from_iter(items);
    items.sort_unstable();
    items.into_iter().collect()
}
