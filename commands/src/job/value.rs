//! Reads the values of a job's options, and refuses bad ones with Slurm's messages and statuses.

use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use bytes::Bytes;
use muster_client::console::Exit;
use muster_proto::v1::{Counted, GpuRequest, gpu_request, memory};
use muster_slurm::limits::{HOSTLIST_BYTES, LIST_BYTES, NAME_BYTES, PATH_BYTES};
use muster_slurm::refusal;
use muster_slurm::refusal::Code;
use muster_slurm::syntax::gres::Gres;
use muster_slurm::syntax::moment::Direction;
use muster_slurm::syntax::{Expected, duration, gres, hostlist, mail, moment, number, size};
use muster_slurm::units::{Mib, Minutes};

use super::Job;
use crate::options::{Value, put};

/// The status with which Slurm's commands refuse most options.
pub const MISUSE: u8 = 255;
pub const NICEST: i32 = i32::MAX - 2;
const TOP_PRIORITY: u32 = u32::MAX - 2;

pub fn invalid(value: Value, advice: impl Display) -> Exit {
    Exit::error(format_args!("Invalid --{} specification", value.option))
        .and_advice(advice)
        .with_status(MISUSE)
}

pub fn parsed<T>(value: Value, parse: impl Fn(&str) -> Result<T, Expected>) -> Result<T, Exit> {
    parse(&value.text()).map_err(|expected| invalid(value, expected))
}

pub fn name(value: Value) -> Result<String, Exit> {
    text_within(value, NAME_BYTES)
}

/// A list that the controller reads.
pub fn long_list(value: Value) -> Result<String, Exit> {
    text_within(value, LIST_BYTES)
}

fn text_within(value: Value, bytes: usize) -> Result<String, Exit> {
    let too_long = || Exit::error(format_args!("--{} is longer than {bytes} bytes", value.option));
    Some(value.text().into_owned()).filter(|text| text.len() <= bytes).ok_or_else(too_long)
}

pub fn path_bytes(what: impl Display, path: &OsStr) -> Result<Bytes, Exit> {
    if path.len() > PATH_BYTES {
        return Err(Exit::error(format_args!("{what} is longer than {PATH_BYTES} bytes")));
    }
    Ok(Bytes::copy_from_slice(path.as_bytes()))
}

/// Reads one byte past `limit` at most, so that an endless file is refused too.
pub fn read_file(file: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if file.take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
        return Err(io::Error::other(format!("it is larger than {} MiB", limit >> 20)));
    }
    Ok(bytes)
}

pub fn count(value: Value) -> Result<Option<u32>, Exit> {
    let text = value.text();
    match text.trim().parse::<i32>() {
        Ok(count @ 1..) => Ok(Some(count.unsigned_abs())),
        _ => Err(Exit::error(format_args!(
            "Invalid numeric value \"{text}\" for --{}.",
            value.option
        ))),
    }
}

pub fn seconds(value: Value) -> Result<Duration, Exit> {
    let seconds = number::<u32>(&value.text()).ok_or_else(|| invalid(value, "expected seconds"))?;
    Ok(Duration::from_secs(seconds.into()))
}

/// An option that is on if it has no value.
pub fn zero_or_one(value: Value) -> Result<bool, Exit> {
    match value.given.map(OsStr::as_bytes) {
        None | Some(b"1") => Ok(true),
        Some(b"0") => Ok(false),
        Some(_) => Err(invalid(value, "expected 0 or 1")),
    }
}

/// The seconds for tasks in `--acctg-freq`, or 0. The other kinds are for profiling, which nodes do not do.
pub fn sample_interval(value: Value) -> Result<u32, Exit> {
    const KINDS: [&str; 4] = ["task", "energy", "network", "filesystem"];
    let mut interval = 0;
    for entry in value.list() {
        let (kind, seconds) = entry.split_once('=').unwrap_or(("task", &entry));
        let kind = kind.to_ascii_lowercase();
        let seconds = number::<u32>(seconds).filter(|_| KINDS.contains(&kind.as_str()));
        let seconds = seconds.ok_or_else(|| {
            Exit::error(format_args!("Invalid --acctg-freq specification: {entry}"))
                .and_advice("expected task=SECONDS")
                .with_status(MISUSE)
        })?;
        if kind == "task" {
            interval = seconds;
        }
    }
    Ok(interval)
}

pub fn open_mode(job: &mut Job, value: Value) -> Result<(), Exit> {
    job.spec.append = match value.bytes() {
        [b'a' | b'A', ..] => Some(true),
        [b't' | b'T', ..] => Some(false),
        _ => return Err(invalid(value, "expected append or truncate")),
    };
    Ok(())
}

pub fn time(job: &mut Job, value: Value) -> Result<(), Exit> {
    let limit = parsed(value, duration::parse_limit)?;
    job.spec.time_limit_minutes = Some(if limit.0 == 0 { Minutes::UNLIMITED.0 } else { limit.0 });
    Ok(())
}

pub fn moment(value: Value) -> Result<i64, Exit> {
    parsed(value, future)
}

/// A time of day that has passed means tomorrow's.
pub fn future(text: &str) -> Result<i64, Expected> {
    Ok(moment::parse(text, &jiff::ZonedDateTime::now(), Direction::Future)?.0)
}

/// A priority of 0 is a hold.
pub fn priority(job: &mut Job, value: Value) -> Result<(), Exit> {
    let text = value.text();
    let priority =
        if text.eq_ignore_ascii_case("TOP") { Some(TOP_PRIORITY) } else { number(&text) };
    let priority = priority.filter(|&priority| priority <= TOP_PRIORITY);
    let priority = priority.ok_or_else(|| invalid(value, "expected a whole number, or TOP"))?;
    job.spec.hold |= priority == 0;
    put(&mut job.spec.priority, Ok((priority > 0).then_some(priority)))
}

pub fn licenses(list: &str) -> Result<Vec<Counted>, Exit> {
    gres::parse_licenses(list).map_err(|expected| {
        Exit::error(refusal::message(Code::InvalidLicense)).and_advice(expected)
    })
}

pub fn nice(job: &mut Job, value: Value) -> Result<(), Exit> {
    let nice = if value.given.is_some() { value.text().parse().ok() } else { Some(100) };
    let out_of_range =
        || Exit::error(format_args!("Invalid --nice value, out of range (+/- {NICEST})"));
    let nice = nice.filter(|nice| (-NICEST..=NICEST).contains(nice));
    put(&mut job.spec.nice, nice.ok_or_else(|| out_of_range().with_status(MISUSE)))
}

pub fn nodes(job: &mut Job, value: Value) -> Result<(), Exit> {
    let misuse = |message: String| Exit::error(message).with_status(MISUSE);
    let count = |text: &str| {
        let (digits, unit) =
            text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
        let count = number::<u32>(digits)
            .and_then(|count| count.checked_mul(unit))
            .filter(|&count| count > 0);
        count.ok_or_else(|| misuse(format!("\"{text}\" is not a valid node count")))
    };
    let text = value.text();
    let (min, max) = text.split_once('-').unwrap_or((&text, &text));
    let (min, max) = (count(min)?, count(max)?);
    if max < min {
        return Err(misuse(format!(
            "Maximum node count {max} is less than minimum node count {min}"
        )));
    }
    (job.resources.min_nodes, job.resources.max_nodes) = (Some(min), Some(max));
    Ok(())
}

pub fn memory(job: &mut Job, value: Value, per: memory::Per) -> Result<(), Exit> {
    job.memory.insert(per, (whole_size(value)?, job.source));
    Ok(())
}

pub fn whole_size(value: Value) -> Result<Mib, Exit> {
    size::parse(&value.text()).map_err(|expected| match without_fraction(&value.text()) {
        Some(mib) => {
            invalid(value, format_args!("sizes are whole numbers; write --{}={mib}M", value.option))
        }
        None => invalid(value, expected),
    })
}

/// The mebibytes that a size such as `1.5G` means.
fn without_fraction(text: &str) -> Option<u64> {
    let amount = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit = size::parse(&format!("1024{}", &text[amount.len()..])).ok()?.0 as f64 / 1024.0;
    // A comma before three digits may part thousands.
    let is_decimal = amount.split_once(',').is_none_or(|(_, digits)| digits.len() < 3);
    let amount = Some(amount.replace(',', ".")).filter(|_| is_decimal)?;
    let mib = (amount.parse::<f64>().ok()? * unit).ceil() as u64;
    (1..=size::MOST.0).contains(&mib).then_some(mib)
}

/// Takes the place of an earlier `--gres`, and of `--gpus-per-node` only if it has GPUs.
pub fn generic_resources(job: &mut Job, value: Value) -> Result<(), Exit> {
    let (gpus, counted) = per_node(&value.text())?;
    job.resources.counted = counted;
    // As in Slurm, a step that lists its resources gets only those.
    job.declines_gpus = gpus.is_none();
    if gpus.is_some() || job.gres_has_gpus {
        job.gres_has_gpus = gpus.is_some();
        job.set_gpus(gpu_request::Per::Node, gpus);
    }
    Ok(())
}

/// The GPUs of a list such as `gpu:2,fpga:1`, and the rest.
pub fn per_node(list: &str) -> Result<(Option<GpuRequest>, Vec<Counted>), Exit> {
    let list = gres::parse(list).map_err(invalid_gres)?;
    let (gpus, others): (Vec<_>, Vec<_>) = list.into_iter().partition(|it| it.name == gres::GPU);
    let others = others.into_iter().filter(|it| it.count > 0).map(Counted::from);
    Ok((gpu_request(gpus, gpu_request::Per::Node)?, others.collect()))
}

pub fn gpus(job: &mut Job, value: Value, per: gpu_request::Per) -> Result<(), Exit> {
    let request = gpu_request(gres::parse_gpus(&value.text()).map_err(invalid_gres)?, per)?;
    job.declines_gpus = request.is_none();
    job.set_gpus(per, request);
    job.gres_has_gpus &= per != gpu_request::Per::Node;
    Ok(())
}

fn gpu_request(mut list: Vec<Gres>, per: gpu_request::Per) -> Result<Option<GpuRequest>, Exit> {
    list.retain(|entry| entry.count > 0);
    match list[..] {
        [] => Ok(None),
        [Gres { model, count, .. }] => {
            let count = count.try_into().map_err(|_| invalid_gres("the count is too large"))?;
            Ok(Some(GpuRequest { count, per: per.into(), model: model.into() }))
        }
        _ => Err(Exit::error("asking for GPUs of several types is not supported yet")),
    }
}

fn invalid_gres(advice: impl Display) -> Exit {
    Exit::error(refusal::message(Code::InvalidGres)).and_advice(advice)
}

pub fn exclusive(job: &mut Job, value: Value) -> Result<(), Exit> {
    let asked = &mut job.resources;
    (asked.exclusive, asked.exclusive_user) = match value.text().to_ascii_lowercase().as_str() {
        "" | "exclusive" => (true, false),
        "user" => (false, true),
        "oversubscribe" => (false, false),
        who @ ("mcs" | "topo") => {
            return Err(Exit::error(format_args!("--exclusive={who} is not supported yet")));
        }
        _ => return Err(invalid(value, "expected user, or no value")),
    };
    Ok(())
}

pub fn hosts(value: Value) -> Result<String, Exit> {
    if value.bytes().contains(&b'/') { host_file(value) } else { Ok(value.text().into()) }
}

/// A file of host lists, in which `#` begins a comment.
pub fn host_file(value: Value) -> Result<String, Exit> {
    let unusable = |cause: &dyn Display| {
        let exit = Exit::error(format_args!("cannot use {}: {cause}", value.os().display()));
        exit.and_error(format_args!("Invalid --{} node file", value.option)).with_status(MISUSE)
    };
    let bytes = File::open(value.os()).and_then(|file| read_file(file, HOSTLIST_BYTES));
    let bytes = bytes.map_err(|error| unusable(&error))?;
    let text = String::from_utf8_lossy(&bytes);
    let lists =
        text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split('#').next());
    let mut hosts =
        hostlist::expand(&lists.collect::<Vec<_>>().join(",")).map_err(|error| unusable(&error))?;
    hostlist::sort(&mut hosts);
    hosts.dedup();
    if hosts.is_empty() { Err(unusable(&"it names no node")) } else { Ok(hostlist::fold(hosts)) }
}

/// Unlike other options, this one adds to what it said before, until `NONE`.
pub fn mail_types(job: &mut Job, value: Value) -> Result<(), Exit> {
    let named = parsed(value, mail::parse)?;
    let types = &mut job.spec.mail_types;
    if named.is_empty() {
        types.clear();
    }
    types.extend(named.into_iter().map(i32::from));
    types.sort_unstable();
    types.dedup();
    Ok(())
}
