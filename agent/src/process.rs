//! Other processes: what `/proc` says of them, and signals that cannot reach the wrong one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use nix::unistd::{SysconfVar, sysconf};
use rustix::process::{Pid, PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal};

use crate::machine::counter_in;

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// How many pidfds are open at once.
const BATCH: usize = 512;

/// Signals the processes that `members` lists.
///
/// A pid may change hands before its pidfd is open, so it counts only if it is still listed after.
pub fn signal_each(members: impl Fn() -> BTreeSet<i32>, signals: &[Signal]) {
    for batch in Vec::from_iter(members()).chunks(BATCH) {
        let open = |&pid| Some((pid, pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?));
        let pidfds: Vec<_> = batch.iter().filter_map(open).collect();
        let still = members();
        for (_, pidfd) in pidfds.iter().filter(|(pid, _)| still.contains(pid)) {
            for &signal in signals {
                // It fails if the process has ended, or has become another user's through sudo.
                let _ = pidfd_send_signal(pidfd, signal);
            }
        }
    }
}

/// The descendants of this process. For a subreaper, these include every daemon that they became.
pub fn descendants() -> BTreeSet<i32> {
    descendants_of(getpid().as_raw_pid())
}

pub fn descendants_of(ancestor: i32) -> BTreeSet<i32> {
    let mut children = BTreeMap::<i32, Vec<i32>>::new();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        if let Some(parent) = parent(pid) {
            children.entry(parent).or_default().push(pid);
        }
    }
    let mut found = BTreeSet::new();
    let mut parents = vec![ancestor];
    while let Some(parent) = parents.pop() {
        let children = children.remove(&parent).unwrap_or_default();
        found.extend(&children);
        parents.extend(children);
    }
    found
}

pub fn parent(pid: i32) -> Option<i32> {
    stat_field(pid, 4)?.try_into().ok()
}

/// The user and system time of some processes and the children that they have reaped, in microseconds.
pub fn cpu_time(pids: &BTreeSet<i32>) -> (u64, u64) {
    let sum = |fields: &[usize]| -> u64 {
        pids.iter().flat_map(|&pid| fields.iter().filter_map(move |&it| stat_field(pid, it))).sum()
    };
    let tick_us = 1_000_000 / sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(1) as u64;
    (sum(&[14, 16]) * tick_us, sum(&[15, 17]) * tick_us)
}

/// A process's memory, and what ties it to a task.
#[derive(Clone, Copy, Default)]
pub struct Footprint {
    pub parent: i32,
    pub session: i32,
    /// Anonymous and shared memory.
    pub resident_bytes: u64,
    /// The page cache that it has mapped.
    pub file_bytes: u64,
    /// The most that it has had of those two together.
    pub high_water_bytes: u64,
}

/// `None` once the process has ended.
pub fn footprint(pid: i32) -> Option<Footprint> {
    let status = status(pid)?;
    let number = |key| counter_in(&status, key);
    Some(Footprint {
        parent: number("PPid:")? as i32,
        session: number("NSsid:").unwrap_or(0) as i32,
        resident_bytes: (number("RssAnon:")? + number("RssShmem:")?) << 10,
        file_bytes: number("RssFile:")? << 10,
        high_water_bytes: number("VmHWM:")? << 10,
    })
}

/// Whether the process has a handler for the signal. It can be asked until the process is reaped.
pub fn catches(pid: i32, signal: Signal) -> bool {
    let status = status(pid).unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal.as_raw() - 1) & 1 == 1)
}

/// Unlike `smaps`, this file is read without the lock that a process may hold while it hangs.
fn status(pid: i32) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/status")).ok()?).into())
}

/// A number in `/proc/PID/stat`, by its place in proc(5).
fn stat_field(pid: i32, field: usize) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The process chooses its name, the second field, which ends at the last parenthesis.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(field - 3)?.parse().ok()
}
