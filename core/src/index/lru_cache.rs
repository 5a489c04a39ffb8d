//! A small cache of the values that were used last.

use std::collections::VecDeque;

/// Holds at most `N` values, and forgets the one that has gone unused for longest.
#[derive(Debug)]
pub struct LruCache<T, const N: usize>(VecDeque<T>);

impl<T, const N: usize> Default for LruCache<T, N> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<T, const N: usize> LruCache<T, N> {
    /// A value that is found counts as used.
    pub fn find(&mut self, is_wanted: impl Fn(&T) -> bool) -> Option<&T> {
        let found = self.0.remove(self.0.iter().position(is_wanted)?)?;
        Some(self.insert(found))
    }

    pub fn insert(&mut self, value: T) -> &T {
        self.0.truncate(N - 1);
        self.0.push_front(value);
        &self.0[0]
    }

    pub fn find_or_insert(
        &mut self,
        is_wanted: impl Fn(&T) -> bool,
        make: impl FnOnce() -> T,
    ) -> &T {
        let found = self.0.iter().position(is_wanted).and_then(|place| self.0.remove(place));
        self.insert(found.unwrap_or_else(make))
    }
}

#[cfg(test)]
mod tests {
    use super::LruCache;

    #[test]
    fn the_value_that_was_unused_for_longest_is_forgotten() {
        let mut recent = LruCache::<u8, 2>::default();
        recent.insert(1);
        recent.insert(2);
        assert_eq!(recent.find_or_insert(|value| *value == 1, || unreachable!()), &1);
        recent.insert(3);
        let kept = [1, 2, 3].map(|wanted| recent.find(|value| *value == wanted).is_some());
        assert_eq!(kept, [true, false, true]);
    }
}
