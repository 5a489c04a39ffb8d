//! Host lists such as `n[1-3,7],gpu[08-11],login`.

use std::fmt::Write;

use super::{number, split_digits};
use crate::cost::{Work, charge};
use crate::limits::{HOSTLIST_BYTES, HOSTLIST_HOSTS};

/// The longest name that DNS allows.
pub const HOST_BYTES: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum HostlistError {
    #[error("the host list is longer than {HOSTLIST_BYTES} bytes")]
    TooLong,
    #[error("the host list names more than {HOSTLIST_HOSTS} hosts")]
    TooMany,
    #[error("a host name is longer than {HOST_BYTES} bytes")]
    NameTooLong,
    #[error("the host list's brackets do not match")]
    Brackets,
    #[error("{0:?} is neither a number nor a rising range of numbers")]
    Range(String),
}

/// Numbers from `low` to `high`, padded with zeros to `width`.
struct NumberRange {
    low: u64,
    high: u64,
    width: usize,
}

impl NumberRange {
    fn parse(text: &str) -> Option<Self> {
        let (low, high) = text.split_once('-').unwrap_or((text, text));
        let run = Self { low: number(low)?, high: number(high)?, width: low.len() };
        (run.low <= run.high).then_some(run)
    }

    fn count(&self) -> u64 {
        (self.high - self.low).saturating_add(1)
    }

    fn digits(&self, value: u64) -> usize {
        self.width.max(value.checked_ilog10().unwrap_or(0) as usize + 1)
    }

    /// Extends the range by `next`, a single number, if that number directly follows. Returns
    /// whether it did.
    fn absorb(&mut self, next: &Self) -> bool {
        let follows =
            self.high.checked_add(1) == Some(next.low) && self.digits(next.low) == next.width;
        if follows {
            self.high = next.low;
        }
        follows
    }
}

/// One entry of a host list: any number of texts that are each followed by brackets, and then a
/// suffix.
#[derive(Default)]
struct HostPattern<'a> {
    parts: Vec<(&'a str, Vec<NumberRange>)>,
    suffix: &'a str,
}

impl<'a> HostPattern<'a> {
    /// Reads the entry that `rest` begins with, and leaves `rest` after it.
    fn take(rest: &mut &'a str) -> Result<Self, HostlistError> {
        let mut pattern = Self::default();
        loop {
            let end = rest.find(|c| is_separator(c) || c == '[' || c == ']').unwrap_or(rest.len());
            let (text, after) = rest.split_at(end);
            let Some(opened) = after.strip_prefix('[') else {
                pattern.suffix = text;
                *rest = after;
                return if after.starts_with(']') {
                    Err(HostlistError::Brackets)
                } else {
                    Ok(pattern)
                };
            };
            let (inside, after) = opened.split_once(']').ok_or(HostlistError::Brackets)?;
            let run = |text: &str| {
                NumberRange::parse(text).ok_or_else(|| HostlistError::Range(text.into()))
            };
            pattern.parts.push((text, inside.split(',').map(run).collect::<Result<_, _>>()?));
            *rest = after;
        }
    }

    fn count(&self) -> u64 {
        let choices =
            |runs: &[NumberRange]| runs.iter().map(NumberRange::count).fold(0, u64::saturating_add);
        self.parts.iter().map(|(_, runs)| choices(runs)).fold(1, u64::saturating_mul)
    }

    fn longest(&self) -> usize {
        let widest =
            |runs: &[NumberRange]| runs.iter().map(|run| run.digits(run.high)).max().unwrap_or(0);
        self.parts.iter().map(|(text, runs)| text.len() + widest(runs)).sum::<usize>()
            + self.suffix.len()
    }

    fn names(&self) -> impl Iterator<Item = String> {
        let stems = self.parts.iter().fold(vec![String::new()], |stems, (text, runs)| {
            let numbers =
                || runs.iter().flat_map(|run| (run.low..=run.high).map(|n| (n, run.width)));
            let grown = stems.iter().flat_map(|stem| {
                numbers().map(move |(number, width)| format!("{stem}{text}{number:0width$}"))
            });
            grown.collect()
        });
        stems.into_iter().map(|stem| stem + self.suffix)
    }
}

fn is_separator(c: char) -> bool {
    c == ',' || c.is_ascii_whitespace()
}

/// Lists the hosts in the order written, repeats included. Limits are checked before an entry is
/// expanded.
pub fn expand(list: &str) -> Result<Vec<String>, HostlistError> {
    if list.len() > HOSTLIST_BYTES {
        return Err(HostlistError::TooLong);
    }
    let mut hosts = Vec::new();
    let mut rest = list.trim_start_matches(is_separator);
    while !rest.is_empty() {
        let pattern = HostPattern::take(&mut rest)?;
        if pattern.count() > (HOSTLIST_HOSTS - hosts.len()) as u64 {
            return Err(HostlistError::TooMany);
        }
        if pattern.longest() > HOST_BYTES {
            return Err(HostlistError::NameTooLong);
        }
        charge(Work::Name, pattern.count() as usize * pattern.parts.len().max(1));
        hosts.extend(pattern.names());
        rest = rest.trim_start_matches(is_separator);
    }
    Ok(hosts)
}

/// Builds a host list by joining adjacent names that differ only in their last number. The order is
/// kept.
pub fn fold(names: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let mut groups: Vec<(String, Vec<NumberRange>)> = Vec::new();
    for name in names {
        let name = name.as_ref();
        let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
        match (NumberRange::parse(&name[stem.len()..]), groups.last_mut()) {
            (None, _) => groups.push((name.into(), Vec::new())),
            (Some(run), Some((last, runs))) if last == stem && !runs.is_empty() => {
                if !runs.last_mut().is_some_and(|last| last.absorb(&run)) {
                    runs.push(run);
                }
            }
            (Some(run), _) => groups.push((stem.into(), vec![run])),
        }
    }
    groups.iter().map(|(stem, runs)| write_group(stem, runs)).collect::<Vec<_>>().join(",")
}

fn write_group(stem: &str, runs: &[NumberRange]) -> String {
    let mut numbers = String::new();
    for &NumberRange { low, high, width } in runs {
        let comma = if numbers.is_empty() { "" } else { "," };
        let _ = write!(numbers, "{comma}{low:0width$}");
        if high > low {
            let _ = write!(numbers, "-{high:0width$}");
        }
    }
    if numbers.contains([',', '-']) {
        format!("{stem}[{numbers}]")
    } else {
        format!("{stem}{numbers}")
    }
}

/// Sorts in Slurm's natural order, in which `n2` comes before `n10`.
pub fn sort(names: &mut [String]) {
    names.sort_by(|a, b| natural_key(a).cmp(natural_key(b)));
}

/// The sort key of a name: its texts and numbers in turn. A number with fewer digits sorts first,
/// which keeps different paddings apart.
pub fn natural_key(mut name: &str) -> impl Iterator<Item = (&str, usize, &str)> {
    std::iter::from_fn(move || {
        let (text, rest) =
            name.split_at(name.find(|c: char| c.is_ascii_digit()).unwrap_or(name.len()));
        let (digits, rest) = split_digits(rest);
        let more = !name.is_empty();
        name = rest;
        more.then_some((text, digits.len(), digits))
    })
}
