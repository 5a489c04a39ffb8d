//! Amounts that hold for spans of whole seconds, and the sweeps that read them in the order of time.

use std::collections::BTreeMap;
use std::ops::Range;

/// In seconds since 1970.
pub(super) type Span = Range<i64>;

pub(super) fn length(span: &Span) -> u64 {
    (span.end - span.start).max(0).unsigned_abs()
}

struct Change {
    second: i64,
    by: i32,
    level: u8,
}

/// Several levels, numbered from 0. Spans may be added in any order, and each takes 32 bytes.
#[derive(Default)]
pub(super) struct Timeline(Vec<Change>);

impl Timeline {
    pub fn add(&mut self, level: u8, span: &Span, amount: u64) {
        if amount > 0 && !span.is_empty() {
            // No cluster has this many CPUs, though a job may ask for more.
            let by = amount.try_into().unwrap_or(i32::MAX);
            self.0.push(Change { second: span.start, by, level });
            self.0.push(Change { second: span.end, by: -by, level });
        }
    }

    /// Visits each span in which nothing changes, with the sum of the amounts at each level.
    pub fn sums<const LEVELS: usize>(&mut self, mut visit: impl FnMut(&Span, [u64; LEVELS])) {
        let mut sums = [0_u64; LEVELS];
        for (changes, span) in self.steps() {
            for Change { by, level, .. } in changes {
                let sum = &mut sums[usize::from(*level)];
                *sum = sum.strict_add_signed((*by).into());
            }
            visit(&span, sums);
        }
    }

    /// Visits each span in which nothing changes, with the largest single amount at any level.
    pub fn largest(&mut self, mut visit: impl FnMut(&Span, u64)) {
        let mut counts = BTreeMap::<u32, i32>::new();
        for (changes, span) in self.steps() {
            for Change { by, .. } in changes {
                let count = counts.entry(by.unsigned_abs()).or_default();
                *count += by.signum();
                if *count == 0 {
                    counts.remove(&by.unsigned_abs());
                }
            }
            visit(&span, counts.last_key_value().map_or(0, |(amount, _)| (*amount).into()));
        }
    }

    /// The changes of each second that has any, and the span up to the next such second.
    fn steps(&mut self) -> impl Iterator<Item = (&[Change], Span)> {
        self.0.sort_unstable_by_key(|change| change.second);
        let by_second = || self.0.chunk_by(|one, next| one.second == next.second);
        by_second().zip(by_second().skip(1)).map(|(now, next)| (now, now[0].second..next[0].second))
    }
}
