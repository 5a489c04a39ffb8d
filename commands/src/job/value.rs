//! Reads the values that need the clock or a file, and turns the table's errors into exits.

use std::ffi::OsStr;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use muster_client::console::Exit;
use muster_slurm::job_options::{CommandEnvironment, MISUSE, OptionError, OptionInput, parse};
use muster_slurm::limits::{HOSTLIST_BYTES, NODE_CPUS};
use muster_slurm::syntax::moment::Direction;
use muster_slurm::syntax::{ExpectedSyntax, hostlist, moment, number};

use crate::options::OptionValue;

/// The clock, the current directory and the variables of this process.
pub const ENVIRONMENT: CommandEnvironment = CommandEnvironment {
    now: jiff::ZonedDateTime::now,
    absolute: |path| std::path::absolute(path),
    variable: |name| std::env::var(name).unwrap_or_default(),
};

pub fn option_input(value: OptionValue<'_>) -> OptionInput<'_> {
    OptionInput { option: value.option, given: value.given, environment: &ENVIRONMENT }
}

pub fn refuse(error: OptionError) -> Exit {
    let exit = Exit::error(error.message).with_status(error.status);
    error.advice.into_iter().fold(exit, Exit::and_advice)
}

/// Slurm's usual refusal of a bad value.
pub fn invalid(value: OptionValue, advice: impl Display) -> Exit {
    refuse(option_input(value).invalid(advice))
}

/// `what` names the path in the error if the path is too long.
pub fn path_bytes(what: impl Display, path: &OsStr) -> Result<Bytes, Exit> {
    parse::path_bytes(what, path).map_err(refuse)
}

/// Reads one byte past `limit` at most, so that an endless file is refused too.
pub fn read_file(file: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if file.take(limit as u64 + 1).read_to_end(&mut bytes)? > limit {
        return Err(io::Error::other(format!("it is larger than {} MiB", limit >> 20)));
    }
    Ok(bytes)
}

pub fn seconds(value: OptionValue) -> Result<Duration, Exit> {
    let seconds = number::<u32>(&value.text()).ok_or_else(|| invalid(value, "expected seconds"))?;
    Ok(Duration::from_secs(seconds.into()))
}

/// Milliseconds since 1970. A time of day that has passed means tomorrow's.
pub fn future_time(text: &str) -> Result<i64, ExpectedSyntax> {
    Ok(moment::parse(text, &jiff::ZonedDateTime::now(), Direction::Future)?.0)
}

/// A host list. A value with a slash names a file of host lists.
pub fn hosts(value: OptionValue) -> Result<String, Exit> {
    if value.bytes().contains(&b'/') {
        host_file(value).map(each_once)
    } else {
        Ok(value.text().into())
    }
}

pub fn each_once(mut hosts: Vec<String>) -> String {
    hostlist::sort(&mut hosts);
    hosts.dedup();
    hostlist::fold(hosts)
}

pub fn host_file(value: OptionValue) -> Result<Vec<String>, Exit> {
    read_hosts(value.os().as_ref()).map_err(|cause| {
        let exit = Exit::error(format_args!("cannot use {}: {cause}", value.os().display()));
        exit.and_error(format_args!("Invalid --{} node file", value.option)).with_status(MISUSE)
    })
}

/// Reads a file of host lists in its order. `#` begins a comment, and `LIST*N` repeats a list.
pub fn read_hosts(path: &Path) -> Result<Vec<String>, String> {
    let bytes = File::open(path).and_then(|file| read_file(file, HOSTLIST_BYTES));
    let bytes = bytes.map_err(|error| error.to_string())?;
    let text = String::from_utf8_lossy(&bytes);
    let lines =
        text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split('#').next());
    let mut lists = String::new();
    for entry in lines.flat_map(|line| line.split_inclusive(',')) {
        let (list, times) = entry.split_once('*').unwrap_or((entry, "1"));
        let times =
            number::<u32>(times.trim_end_matches(',').trim()).filter(|times| *times <= NODE_CPUS);
        let times = times.ok_or_else(|| format!("{entry:?} has no valid count after its *"))?;
        if lists.len() + (list.len() + 1) * times as usize > 2 * HOSTLIST_BYTES {
            return Err("it names too many nodes".into());
        }
        lists += &format!("{},", list.trim_end_matches(',')).repeat(times as usize);
    }
    let hosts = hostlist::expand(&lists).map_err(|error| error.to_string())?;
    if hosts.is_empty() { Err("it names no node".into()) } else { Ok(hosts) }
}
