//! The ways Slurm writes values, on command lines, in `slurm.conf` and in what commands print.

pub mod array;
pub mod binding;
pub mod constraint;
pub mod cron;
pub mod dependency;
pub mod distribution;
pub mod duration;
pub mod filename;
pub mod gres;
pub mod hostlist;
pub mod image;
pub mod mail;
pub mod moment;
pub mod multi_prog;
pub mod ports;
pub mod rlimit;
pub mod signal;
pub mod size;
#[cfg(test)]
pub(crate) mod tests;
pub mod weights;

use std::str::FromStr;

/// The error for a value with the wrong syntax. The text describes the syntax that was expected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected {0}")]
pub struct ExpectedSyntax(pub &'static str);

/// Parses a number that has only digits. `str::parse` would also accept a sign.
pub fn number<T: FromStr>(text: &str) -> Option<T> {
    text.bytes().all(|byte| byte.is_ascii_digit()).then(|| text.parse().ok())?
}

/// Splits off the digits that `text` begins with.
fn split_digits(text: &str) -> (&str, &str) {
    text.split_at(text.bytes().take_while(u8::is_ascii_digit).count())
}

/// The value that `table` gives `name`, in any letter case.
pub fn look_up<T: Copy>(table: &[(&str, T)], name: &str) -> Option<T> {
    table.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|&(_, value)| value)
}

/// `text` without `prefix`, in any letter case.
pub fn without_prefix<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (head, rest) = text.split_at_checked(prefix.len())?;
    head.eq_ignore_ascii_case(prefix).then_some(rest)
}

/// Formats a count with its noun, such as `1 node` or `2 nodes`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Writes a count for each node, as in `16(x2),4`.
pub fn runs(counts: impl IntoIterator<Item = u32>) -> String {
    let counts = Vec::from_iter(counts);
    let runs = counts.chunk_by(u32::eq).map(|run| match run.len() {
        1 => run[0].to_string(),
        length => format!("{}(x{length})", run[0]),
    });
    Vec::from_iter(runs).join(",")
}
