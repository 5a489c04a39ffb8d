//! Timers, and a process's memory, CPU time and open files.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

pub fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let began = Instant::now();
    work().map(|_| began.elapsed())
}

pub fn median(times: Vec<Duration>) -> Duration {
    percentile(times, 50)
}

pub fn percentile(mut times: Vec<Duration>, percent: usize) -> Duration {
    times.sort();
    times[(times.len() * percent / 100).min(times.len() - 1)]
}

pub fn until(what: &str, mut holds: impl FnMut() -> bool) -> Result<()> {
    let began = Instant::now();
    while !holds() {
        ensure!(began.elapsed() < Duration::from_mins(20), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

/// Reads a line of a process's `status`, such as `VmRSS` or `RssAnon`, in bytes.
pub fn memory(pid: &str, kind: &str) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kib = status.lines().find_map(|line| line.strip_prefix(kind)?.split_whitespace().nth(1));
    Ok(kib.context("the kernel does not say")?.parse::<u64>()? << 10)
}

/// Measures how far a process's resident memory peaks above its size at the call of `watch`.
pub struct PeakMemoryMeter {
    pid: String,
    before: u64,
}

impl PeakMemoryMeter {
    pub fn watch(pid: String) -> Result<Self> {
        fs::write(format!("/proc/{pid}/clear_refs"), "5")?;
        Ok(Self { before: memory(&pid, "VmRSS")?, pid })
    }

    pub fn added(&self) -> Result<u64> {
        Ok(memory(&self.pid, "VmHWM")?.saturating_sub(self.before))
    }
}

/// Returns a process's CPU time, including that of threads which have ended.
pub fn cpu_time(pid: &str) -> Result<Duration> {
    Ok(clock_getcpuclockid(Pid::from_raw(pid.parse()?))?.now()?.into())
}

pub fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

/// Lets this process and its children open as many files as the host allows.
pub fn raise_file_limit() -> Result<()> {
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?)
}
