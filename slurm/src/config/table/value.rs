//! Parsers and formatters for the kinds of value that configuration keys take.

use muster_proto::v1::Memory;
use muster_proto::v1::memory::Per;

use crate::limits::{NAME_BYTES, PATH_BYTES};
use crate::syntax::{ExpectedSyntax, array, look_up, number, size};
use crate::tasks::TaskSet;

/// Why a key's value was not accepted in full.
pub enum ValueError {
    Invalid(String),
    /// These comma-separated options have no effect. The rest of the value was accepted.
    Unsupported(String),
}

impl From<ExpectedSyntax> for ValueError {
    fn from(expected: ExpectedSyntax) -> Self {
        Self::Invalid(expected.to_string())
    }
}

pub const YES_OR_NO: [(&str, bool); 8] = [
    ("YES", true),
    ("TRUE", true),
    ("UP", true),
    ("1", true),
    ("NO", false),
    ("FALSE", false),
    ("DOWN", false),
    ("0", false),
];

pub fn boolean(text: &str) -> Result<bool, ExpectedSyntax> {
    look_up(&YES_OR_NO, text).ok_or(ExpectedSyntax("YES or NO"))
}

/// As in Slurm, the suffix `k` multiplies by 1024.
pub fn whole(text: &str) -> Result<u32, ExpectedSyntax> {
    let (digits, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
    number::<u32>(digits)
        .and_then(|count| count.checked_mul(unit))
        .ok_or(ExpectedSyntax("a whole number below 4294967296"))
}

pub fn positive(text: &str) -> Result<u32, ExpectedSyntax> {
    whole(text)
        .ok()
        .filter(|&count| count > 0)
        .ok_or(ExpectedSyntax("a whole number from 1 to 4294967295"))
}

/// Parses a count. Returns `None` for `UNLIMITED`.
pub fn limit(text: &str) -> Result<Option<u32>, ExpectedSyntax> {
    if is_unlimited(text) { Ok(None) } else { whole(text).map(Some) }
}

pub fn is_unlimited(text: &str) -> bool {
    is_any(text, &["UNLIMITED", "INFINITE", "-1"])
}

pub fn is_any(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(text))
}

pub fn mebibytes(text: &str) -> Result<u64, ExpectedSyntax> {
    Ok(size::parse(text)?.0)
}

pub fn storage(text: &str) -> Result<u64, ExpectedSyntax> {
    mebibytes(text).ok().filter(|mib| *mib > 0).ok_or(ExpectedSyntax("a size such as 500M or 20G"))
}

pub fn short_text(text: &str) -> Result<String, ExpectedSyntax> {
    if text.len() > NAME_BYTES {
        Err(ExpectedSyntax("at most 1024 bytes"))
    } else {
        Ok(text.into())
    }
}

pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|entry| !entry.is_empty())
}

/// Parses `DefMemPerCPU` and similar keys. The per-CPU and per-node keys share `field`, so a value
/// of 0 or `UNLIMITED` clears the field only if the field is of the kind `per`.
pub fn memory(field: &mut Option<Memory>, per: Per, text: &str) -> Result<(), ValueError> {
    match if is_unlimited(text) { 0 } else { mebibytes(text)? } {
        0 => drop(field.take_if(|memory| memory.per() == per)),
        mib => *field = Some(Memory { mib, per: per.into() }),
    }
    Ok(())
}

/// If neither limit is set, Slurm shows the per-node key as `UNLIMITED`.
pub fn show_memory(field: Option<Memory>, per: Per) -> Option<String> {
    match field {
        Some(memory) => (memory.per() == per).then(|| memory.mib.to_string()),
        None => (per == Per::Node).then(|| "UNLIMITED".into()),
    }
}

/// Parses a list such as `1,4-7` of numbers below `limit`. The result ascends and has no repeats.
pub fn numbers(text: &str, limit: u32) -> Result<Vec<u32>, ExpectedSyntax> {
    let listed = if text.is_empty() { Ok(TaskSet::default()) } else { array::parse_indexes(text) };
    let listed = listed.ok().filter(|listed| listed.last() < Some(limit));
    Ok(listed
        .ok_or(ExpectedSyntax("a list such as 1,4-7, of numbers that are in range"))?
        .iter()
        .collect())
}

/// Accepts an absolute path or an empty text.
pub fn program(text: &str) -> Result<String, ExpectedSyntax> {
    let is_sound = text.is_empty() || text.starts_with('/') && text.len() <= PATH_BYTES;
    is_sound.then(|| text.into()).ok_or(ExpectedSyntax("an absolute path"))
}

pub fn either(condition: bool, yes: &str, no: &str) -> Option<String> {
    Some(if condition { yes } else { no }.into())
}

/// Joins words as `scontrol show config` does: with commas, or as `(null)` if there are none.
pub fn joined(words: impl IntoIterator<Item = String>) -> Option<String> {
    let text = Vec::from_iter(words).join(",");
    either(text.is_empty(), "(null)", &text)
}
