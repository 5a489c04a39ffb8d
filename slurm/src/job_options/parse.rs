//! Parsers for the arguments of job options. They refuse bad values with Slurm's messages and statuses.

use std::ffi::OsStr;
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;

use bytes::Bytes;
use muster_proto::v1::{Counted, GpuRequest, JobSpec, Resources, gpu_request, job_change};

use super::value::{OptionError, OptionInput};
use crate::limits::{LIST_BYTES, NAME_BYTES, NODE_COUNTS, PATH_BYTES};
use crate::refusal::{self, Code};
use crate::syntax::gres::Gres;
use crate::syntax::moment::Direction;
use crate::syntax::{ExpectedSyntax, duration, gres, mail, moment, number, size};
use crate::units::Minutes;

const MAX_NICE: i32 = i32::MAX - 2;
const TOP_PRIORITY: u32 = u32::MAX - 2;

/// Stores a parsed value, in a plain field or an optional one.
pub(super) fn put<T>(
    field: &mut impl From<T>,
    parsed: Result<T, OptionError>,
) -> Result<(), OptionError> {
    *field = From::from(parsed?);
    Ok(())
}

/// Reads the value with one of the parsers in [`crate::syntax`].
pub(super) fn with<T>(
    value: OptionInput,
    parse: impl Fn(&str) -> Result<T, ExpectedSyntax>,
) -> Result<T, OptionError> {
    parse(&value.text()).map_err(|expected| value.invalid(expected))
}

/// A name or other short text.
pub fn name(value: OptionInput) -> Result<String, OptionError> {
    text_within(value, NAME_BYTES)
}

/// A list that the controller parses.
pub(super) fn long_list(value: OptionInput) -> Result<String, OptionError> {
    text_within(value, LIST_BYTES)
}

fn text_within(value: OptionInput, bytes: usize) -> Result<String, OptionError> {
    let text = value.text();
    if text.len() > bytes {
        return Err(OptionError::new(format!("--{} is longer than {bytes} bytes", value.option)));
    }
    Ok(text.into_owned())
}

/// The entries between commas, without empty ones.
pub fn comma_list(text: &str) -> Vec<String> {
    text.split(',').filter(|entry| !entry.is_empty()).map(String::from).collect()
}

/// `what` names the path in the error if the path is too long.
pub fn path_bytes(what: impl Display, path: &OsStr) -> Result<Bytes, OptionError> {
    if path.len() > PATH_BYTES {
        return Err(OptionError::new(format!("{what} is longer than {PATH_BYTES} bytes")));
    }
    Ok(Bytes::copy_from_slice(path.as_bytes()))
}

/// A file name pattern, or `none`.
pub(super) fn file_pattern(value: OptionInput) -> Result<Bytes, OptionError> {
    let is_none = value.os().eq_ignore_ascii_case("none");
    let path = if is_none { "/dev/null".as_ref() } else { value.os() };
    path_bytes(format_args!("--{}", value.option), path)
}

/// A number that is at least 1.
pub(super) fn count(value: OptionInput) -> Result<u32, OptionError> {
    let text = value.text();
    match text.trim().parse::<i32>() {
        Ok(count @ 1..) => Ok(count.unsigned_abs()),
        _ => Err(OptionError::new(format!(
            "Invalid numeric value \"{text}\" for --{}.",
            value.option
        ))),
    }
}

/// The option is on if it has no argument.
pub(super) fn zero_or_one(value: OptionInput) -> Result<bool, OptionError> {
    match value.given.map(OsStr::as_bytes) {
        None | Some(b"1") => Ok(true),
        Some(b"0") => Ok(false),
        Some(_) => Err(value.invalid("expected 0 or 1")),
    }
}

pub(super) fn no_kill(value: OptionInput) -> Result<bool, OptionError> {
    match &*value.text().to_ascii_lowercase() {
        "" | "set" => Ok(true),
        "off" | "no" => Ok(false),
        _ => Err(value.invalid("give it no value, or off")),
    }
}

pub(super) fn yes_or_no(value: OptionInput) -> Result<bool, OptionError> {
    match value.text().to_ascii_lowercase().as_str() {
        "yes" => Ok(true),
        "no" => Ok(false),
        _ => Err(value.invalid("expected yes or no")),
    }
}

/// Returns whether output is appended.
pub(super) fn open_mode(value: OptionInput) -> Result<bool, OptionError> {
    match value.bytes() {
        [b'a' | b'A', ..] => Ok(true),
        [b't' | b'T', ..] => Ok(false),
        _ => Err(value.invalid("expected append or truncate")),
    }
}

/// The seconds for tasks in `--acctg-freq`, or 0. The other kinds are for profiling, which nodes do not do.
pub(super) fn sample_interval(value: OptionInput) -> Result<u32, OptionError> {
    const KINDS: [&str; 4] = ["task", "energy", "network", "filesystem"];
    let mut interval = 0;
    for entry in comma_list(&value.text()) {
        let (kind, seconds) = entry.split_once('=').unwrap_or(("task", &entry));
        let kind = kind.to_ascii_lowercase();
        let seconds = number::<u32>(seconds).filter(|_| KINDS.contains(&kind.as_str()));
        let seconds = seconds.ok_or_else(|| {
            OptionError::misuse(format_args!("Invalid --acctg-freq specification: {entry}"))
                .advise("expected task=SECONDS")
        })?;
        if kind == "task" {
            interval = seconds;
        }
    }
    Ok(interval)
}

/// A time limit in minutes. A limit of 0 means no limit.
pub(super) fn time_limit(value: OptionInput) -> Result<u32, OptionError> {
    let limit = with(value, duration::parse_limit)?;
    Ok(if limit.0 == 0 { Minutes::UNLIMITED.0 } else { limit.0 })
}

/// Milliseconds since 1970. A time of day that has passed means tomorrow's.
pub(super) fn future_time(value: OptionInput) -> Result<i64, OptionError> {
    let now = (value.environment.now)();
    Ok(with(value, |text| moment::parse(text, &now, Direction::Future))?.0)
}

/// A priority of 0 holds the job.
pub(super) fn priority(spec: &mut JobSpec, value: OptionInput) -> Result<(), OptionError> {
    let text = value.text();
    let priority =
        if text.eq_ignore_ascii_case("TOP") { Some(TOP_PRIORITY) } else { number(&text) };
    let priority = priority.filter(|&priority| priority <= TOP_PRIORITY);
    let priority = priority.ok_or_else(|| value.invalid("expected a whole number, or TOP"))?;
    spec.hold |= priority == 0;
    spec.priority = (priority > 0).then_some(priority);
    Ok(())
}

pub(super) fn licenses(value: OptionInput) -> Result<Vec<Counted>, OptionError> {
    gres::parse_licenses(&value.text()).map_err(|expected| {
        OptionError::new(refusal::message(Code::InvalidLicense)).advise(expected)
    })
}

pub(super) fn nice(value: OptionInput) -> Result<i32, OptionError> {
    let nice = if value.given.is_some() { value.text().parse().ok() } else { Some(100) };
    nice.filter(|nice| (-MAX_NICE..=MAX_NICE).contains(nice)).ok_or_else(|| {
        OptionError::misuse(format_args!("Invalid --nice value, out of range (+/- {MAX_NICE})"))
    })
}

pub(super) fn nodes(resources: &mut Resources, value: OptionInput) -> Result<(), OptionError> {
    let text = value.text();
    let is_list = text.contains([',', ':']);
    let mut counts = Vec::new();
    for entry in text.split(',') {
        let (range, step) = entry.split_once(':').unwrap_or((entry, "1"));
        let (min, max) = range.split_once('-').unwrap_or((range, range));
        let (min, max, step) = (node_count(min)?, node_count(max)?, node_count(step)?);
        if max < min {
            return Err(OptionError::misuse(format_args!(
                "Maximum node count {max} is less than minimum node count {min}"
            )));
        }
        match is_list {
            true => counts.extend((min..=max).step_by(step as usize).take(NODE_COUNTS + 1)),
            false => counts.extend([min, max]),
        }
        if counts.len() > NODE_COUNTS {
            return Err(value.invalid(format_args!("a list may have {NODE_COUNTS} node counts")));
        }
    }
    counts.sort_unstable();
    counts.dedup();
    resources.min_nodes = counts.first().copied();
    resources.max_nodes = counts.last().copied();
    resources.node_counts = if is_list { counts } else { Vec::new() };
    Ok(())
}

fn node_count(text: &str) -> Result<u32, OptionError> {
    let (digits, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
    number::<u32>(digits)
        .and_then(|count| count.checked_mul(unit))
        .filter(|&count| count > 0)
        .ok_or_else(|| OptionError::misuse(format_args!("\"{text}\" is not a valid node count")))
}

/// A size in mebibytes. For a size with a fraction, the advice gives the whole number to write.
pub fn mebibytes(value: OptionInput) -> Result<u64, OptionError> {
    let text = value.text();
    let size = size::parse(&text).map_err(|expected| match without_fraction(&text) {
        Some(mib) => {
            value.invalid(format_args!("sizes are whole numbers; write --{}={mib}M", value.option))
        }
        None => value.invalid(expected),
    })?;
    Ok(size.0)
}

/// The mebibytes that a size such as `1.5G` means.
fn without_fraction(text: &str) -> Option<u64> {
    let amount = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = size::parse(&format!("1024{}", &text[amount.len()..])).ok()?.0 as f64 / 1024.0;
    // A comma before three digits may be a thousands separator.
    let is_decimal = amount.split_once(',').is_none_or(|(_, digits)| digits.len() < 3);
    let amount = Some(amount.replace(',', ".")).filter(|_| is_decimal)?;
    let mib = (amount.parse::<f64>().ok()? * unit).ceil() as u64;
    (1..=size::MOST.0).contains(&mib).then_some(mib)
}

/// Splits a list such as `gpu:2,fpga:1` into the GPUs on each node and the other resources.
pub fn gres(value: OptionInput) -> Result<job_change::Gres, OptionError> {
    let text = value.text();
    let list = gres::parse(&text).map_err(invalid_gres)?;
    let (gpus, others): (Vec<_>, Vec<_>) =
        list.into_iter().partition(|entry| entry.name == gres::GPU);
    let counted = others.into_iter().filter(|entry| entry.count > 0).map(Counted::from).collect();
    Ok(job_change::Gres { gpus: one_gpu_type(gpus, gpu_request::Per::Node)?, counted })
}

/// Reads `[TYPE:]N`. A count of 0 gives `None`.
pub fn gpus(value: OptionInput, per: gpu_request::Per) -> Result<Option<GpuRequest>, OptionError> {
    one_gpu_type(gres::parse_gpus(&value.text()).map_err(invalid_gres)?, per)
}

fn one_gpu_type(
    mut list: Vec<Gres>,
    per: gpu_request::Per,
) -> Result<Option<GpuRequest>, OptionError> {
    list.retain(|entry| entry.count > 0);
    match list[..] {
        [] => Ok(None),
        [Gres { model, count, .. }] => {
            let count = count.try_into().map_err(|_| invalid_gres("the count is too large"))?;
            Ok(Some(GpuRequest { count, per: per.into(), model: model.into() }))
        }
        _ => Err(OptionError::new("asking for GPUs of several types is not supported yet")),
    }
}

fn invalid_gres(advice: impl Display) -> OptionError {
    OptionError::new(refusal::message(Code::InvalidGres)).advise(advice)
}

pub(super) fn exclusive(resources: &mut Resources, value: OptionInput) -> Result<(), OptionError> {
    let text = value.text().to_ascii_lowercase();
    (resources.exclusive, resources.exclusive_user) = match text.as_str() {
        "" | "exclusive" => (true, false),
        "user" => (false, true),
        "oversubscribe" => (false, false),
        "mcs" | "topo" => {
            return Err(OptionError::new(format!("--exclusive={text} is not supported yet")));
        }
        _ => return Err(value.invalid("expected user, or no value")),
    };
    Ok(())
}

/// Unlike other options, a repeated `--mail-type` adds to the earlier ones. `NONE` clears them.
pub(super) fn mail_types(spec: &mut JobSpec, value: OptionInput) -> Result<(), OptionError> {
    let named = with(value, mail::parse)?;
    let types = &mut spec.mail_types;
    if named.is_empty() {
        types.clear();
    }
    types.extend(named.into_iter().map(i32::from));
    types.sort_unstable();
    types.dedup();
    Ok(())
}
