//! What the kernel says about this machine.

pub mod process;
pub mod topology;

use std::io::Read;
use std::sync::LazyLock;
use std::time::Duration;
use std::{fs, io};

use muster_proto::v1::Vitals;
use muster_slurm::units::Time;
use nix::time::{ClockId, clock_gettime};

use self::topology::parse_cpus;

pub fn now() -> Time {
    Time(jiff::Timestamp::now().as_millisecond())
}

/// Reads `CLOCK_BOOTTIME`. Unlike an `Instant`, the value can be shared between processes, and
/// advances while the machine sleeps.
pub fn uptime() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has CLOCK_BOOTTIME").into()
}

/// Returns a random duration from zero to `span`.
pub fn random_part_of(span: Duration) -> Duration {
    span.mul_f64(f64::from(getrandom::u32().unwrap_or(0)) / f64::from(u32::MAX))
}

/// Returns 16 hexadecimal digits that nobody can guess, for a name.
pub fn random_tag() -> io::Result<String> {
    let random = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    Ok(format!("{random:016x}"))
}

pub fn boot_id() -> io::Result<Vec<u8>> {
    Ok(fs::read("/proc/sys/kernel/random/boot_id")?.trim_ascii().to_vec())
}

pub fn boot_time() -> Time {
    Time(counter("/proc/stat", "btime").unwrap_or_default() as i64 * 1000)
}

pub fn has_swap() -> bool {
    counter("/proc/meminfo", "SwapTotal:").is_some_and(|kib| kib > 0)
}

pub fn memory_mib() -> u64 {
    counter("/proc/meminfo", "MemTotal:").unwrap_or_default() >> 10
}

/// The CPUs that this process may run on.
pub fn allowed_cpus() -> Vec<u32> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let allowed = list.and_then(|list| parse_cpus(list.trim())).unwrap_or_default();
    // The list may name CPUs that are yet to be plugged in.
    let online = fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or_default();
    let online = parse_cpus(online.trim());
    allowed
        .into_iter()
        .filter(|cpu| online.as_ref().is_none_or(|online| online.contains(cpu)))
        .collect()
}

pub fn vitals() -> Vitals {
    // An agent first asks for its vitals as it starts.
    static STARTED: LazyLock<Time> = LazyLock::new(now);
    let loads = fs::read_to_string("/proc/loadavg").unwrap_or_default();
    let load = loads.split(' ').next().and_then(|load| load.parse::<f64>().ok());
    Vitals {
        load: (load.unwrap_or_default() * 100.0).round() as u32,
        free_memory_mib: counter("/proc/meminfo", "MemFree:").unwrap_or_default() >> 10,
        agent_start_ms: STARTED.0,
        uptime_ms: uptime().as_millis() as u64,
        ..Vitals::default()
    }
}

/// Reads a file that the kernel makes up as it is read. Such a file has no size, for which
/// `fs::read` would ask before it began with reads of 32 bytes.
pub fn read_generated(path: impl AsRef<std::path::Path>) -> io::Result<String> {
    let mut bytes = Vec::with_capacity(2048);
    fs::File::open(path)?.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// The number after `key` in one of the kernel's files of `KEY NUMBER` lines.
pub fn counter(path: impl AsRef<std::path::Path>, key: &str) -> Option<u64> {
    counter_in(&read_generated(path).ok()?, key)
}

pub fn counter_in(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}
