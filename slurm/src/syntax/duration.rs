//! Lengths of time: limits as they are typed, and spans as they are printed.

use super::{ExpectedSyntax, number};
use crate::units::Minutes;

const FORMS: ExpectedSyntax = ExpectedSyntax(
    "MINUTES, MINUTES:SECONDS, HOURS:MINUTES:SECONDS, DAYS-HOURS[:MINUTES[:SECONDS]] or UNLIMITED",
);
const MINUTE: u64 = 60;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

/// Parses a time limit, rounding seconds up to a minute. Zero stays zero, although `--time` treats
/// zero as no limit.
pub fn parse_limit(text: &str) -> Result<Minutes, ExpectedSyntax> {
    if ["-1", "INFINITE", "UNLIMITED"].iter().any(|word| word.eq_ignore_ascii_case(text)) {
        return Ok(Minutes::UNLIMITED);
    }
    let minutes = seconds(text).and_then(|seconds| seconds.div_ceil(MINUTE).try_into().ok());
    minutes.map(Minutes).filter(|&limit| limit != Minutes::UNLIMITED).ok_or(FORMS)
}

pub fn parse_seconds(text: &str) -> Result<u64, ExpectedSyntax> {
    seconds(text).ok_or(FORMS)
}

fn seconds(text: &str) -> Option<u64> {
    let (days, clock) =
        text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let units: &[u64] = match (days, clock.split(':').count()) {
        (_, 4..) => return None,
        (Some(_), _) => &[DAY, HOUR, MINUTE, 1],
        (None, 3) => &[HOUR, MINUTE, 1],
        (None, _) => &[MINUTE, 1],
    };
    let fields = days.into_iter().chain(clock.split(':'));
    fields.zip(units).map(|(field, unit)| Some(u64::from(number::<u32>(field)?) * unit)).sum()
}

fn split(seconds: u64) -> [u64; 4] {
    [seconds / DAY, seconds % DAY / HOUR, seconds % HOUR / MINUTE, seconds % MINUTE]
}

/// Formats as `squeue` and `sinfo` do: `5:00`, `1:30:00`, `1-02:03:00`.
pub fn compact(seconds: u64) -> String {
    match split(seconds) {
        [0, 0, minutes, seconds] => format!("{minutes}:{seconds:02}"),
        [0, hours, minutes, seconds] => format!("{hours}:{minutes:02}:{seconds:02}"),
        _ => padded(seconds),
    }
}

/// Formats as `scontrol` and `sacct` do: `00:05:00`, `1-02:03:00`.
pub fn padded(seconds: u64) -> String {
    match split(seconds) {
        [0, hours, minutes, seconds] => format!("{hours:02}:{minutes:02}:{seconds:02}"),
        [days, hours, minutes, seconds] => format!("{days}-{hours:02}:{minutes:02}:{seconds:02}"),
    }
}
