//! A set of array task indexes. The set is a persistent bitmap, so a million tasks take a quarter
//! of a megabyte in any pattern, and a clone copies a pointer.

use imbl::OrdMap;
use muster_proto::v1::TaskRange;
use serde::{Deserialize, Serialize};

use crate::cost::{Work, charge};
use crate::limits::ARRAY_SIZE;

const WORD: u32 = u64::BITS;
/// Above this many indexes, `from_ranges` first marks them in a plain bitmap.
const SPARSE: u32 = 256;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskSet {
    /// The bitmap's words, keyed by task index divided by [`WORD`]. No stored word is 0.
    words: OrdMap<u32, u64>,
    len: u32,
}

impl TaskSet {
    pub fn of(index: u32) -> Self {
        Self::from_iter([index])
    }

    /// Returns `None` if [`count`](Self::count) does.
    pub fn from_ranges(ranges: &[TaskRange]) -> Option<Self> {
        let count = Self::count(ranges)?;
        let indexes = |range: &TaskRange| (range.first..=range.last).step_by(range.step as usize);
        if count <= SPARSE {
            return Some(ranges.iter().flat_map(indexes).collect());
        }
        let mut words = vec![0; (ranges.iter().map(|range| range.last).max()? / WORD + 1) as usize];
        for range in ranges {
            indexes(range).for_each(|index| words[(index / WORD) as usize] |= 1 << (index % WORD));
        }
        charge(Work::Item, count as usize / 4 + words.len() / 8);
        let mut set = Self::default();
        let filled = (0..).zip(words).filter(|(_, word)| *word != 0);
        filled.for_each(|(at, word)| set.set_word(at, word));
        Some(set)
    }

    /// Counts the indexes in the ranges, repeats included. Returns `None` if a range is backwards,
    /// has a step of 0 or reaches [`ARRAY_SIZE`], or if the count exceeds that size.
    pub fn count(ranges: &[TaskRange]) -> Option<u32> {
        let size = |range: &TaskRange| {
            let is_sound = range.first <= range.last && range.last < ARRAY_SIZE && range.step > 0;
            is_sound.then(|| (range.last - range.first) / range.step + 1)
        };
        let add = |sum: u32, range| Some(sum + size(range)?).filter(|sum| *sum <= ARRAY_SIZE);
        ranges.iter().try_fold(0, add)
    }

    /// Folds the set into ranges, greedily from the lowest index.
    pub fn ranges(&self) -> Vec<TaskRange> {
        let mut ranges: Vec<TaskRange> = Vec::new();
        for (&at, &word) in &self.words {
            let adjoins = |range: &&mut TaskRange| (range.last + 1, range.step) == (at * WORD, 1);
            if let Some(range) = ranges.last_mut().filter(adjoins).filter(|_| word == u64::MAX) {
                range.last += WORD;
                continue;
            }
            charge(Work::Item, word.count_ones().div_ceil(2) as usize);
            for index in indexes(at, word) {
                match ranges.last_mut() {
                    Some(range)
                        if range.first == range.last || index - range.last == range.step =>
                    {
                        range.step = index - range.last;
                        range.last = index;
                    }
                    _ => ranges.push(TaskRange { first: index, last: index, step: 1 }),
                }
            }
        }
        ranges
    }

    pub fn len(&self) -> u32 {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn contains(&self, index: u32) -> bool {
        self.word(index / WORD) >> (index % WORD) & 1 == 1
    }

    pub fn first(&self) -> Option<u32> {
        self.words.get_min().map(|(at, word)| at * WORD + word.trailing_zeros())
    }

    pub fn last(&self) -> Option<u32> {
        self.words.get_max().map(|(at, word)| at * WORD + word.ilog2())
    }

    /// The set's index, if the set has exactly one.
    pub fn only(&self) -> Option<u32> {
        self.first().filter(|_| self.len == 1)
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.words.iter().flat_map(|(at, word)| indexes(*at, *word))
    }

    /// The indexes that are in both sets, ascending.
    pub fn common<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = u32> {
        let (few, many) =
            if self.words.len() <= other.words.len() { (self, other) } else { (other, self) };
        few.words.iter().flat_map(|(at, word)| indexes(*at, word & many.word(*at)))
    }

    pub fn add(&mut self, other: &Self) {
        other.words.iter().for_each(|(at, word)| self.set_word(*at, self.word(*at) | word));
    }

    pub fn remove(&mut self, other: &Self) {
        other.words.iter().for_each(|(at, word)| self.set_word(*at, self.word(*at) & !word));
    }

    /// The lowest index that is also in another set. `mask` returns that set's [word](Self::word)
    /// at a position.
    pub fn first_in(&self, mask: impl Fn(u32) -> u64) -> Option<u32> {
        self.words.iter().find_map(|(at, word)| indexes(*at, word & mask(*at)).next())
    }

    /// How many 64-index words of the bitmap are in use.
    pub fn words(&self) -> usize {
        self.words.len()
    }

    /// One bit for each of the 64 indexes from `at * 64` on.
    pub fn word(&self, at: u32) -> u64 {
        charge(Work::Glance, 1);
        self.words.get(&at).copied().unwrap_or(0)
    }

    fn set_word(&mut self, at: u32, word: u64) {
        charge(Work::Glance, 2);
        let old = if word == 0 { self.words.remove(&at) } else { self.words.insert(at, word) };
        self.len = self.len + word.count_ones() - old.unwrap_or(0).count_ones();
    }
}

fn indexes(at: u32, word: u64) -> impl Iterator<Item = u32> {
    let rests = std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)));
    rests.take_while(|rest| *rest != 0).map(move |rest| at * WORD + rest.trailing_zeros())
}

impl FromIterator<u32> for TaskSet {
    fn from_iter<I: IntoIterator<Item = u32>>(indexes: I) -> Self {
        let mut set = Self::default();
        let mut indexes = indexes.into_iter().peekable();
        while let Some(at) = indexes.peek().map(|index| index / WORD) {
            let run = std::iter::from_fn(|| indexes.next_if(|index| index / WORD == at));
            set.set_word(at, run.fold(set.word(at), |word, index| word | 1 << (index % WORD)));
        }
        set
    }
}
