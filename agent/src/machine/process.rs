//! Reads other processes' state from `/proc`, and signals them through pidfds.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::fs;

use muster_os::Pidfd;
use nix::unistd::{Pid, SysconfVar, getpid, sysconf};

use super::{counter_in, read_generated};

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// How many pidfds are open at once.
const BATCH: usize = 512;

/// Sends each of `signals` to the processes that `members` lists.
///
/// A pid may be reused before its pidfd is open, so a process is signalled only if `members` still
/// lists it afterwards.
pub fn signal_each(members: impl Fn() -> BTreeSet<i32>, signals: &[c_int]) {
    for batch in Vec::from_iter(members()).chunks(BATCH) {
        let open = |&pid| Some((pid, Pidfd::open(Pid::from_raw(pid)).ok()?));
        let pidfds: Vec<_> = batch.iter().filter_map(open).collect();
        let still = members();
        for (_, pidfd) in pidfds.iter().filter(|(pid, _)| still.contains(pid)) {
            for &signal in signals {
                // This fails if the process has ended, or now belongs to another user through sudo.
                let _ = pidfd.signal_number(signal);
            }
        }
    }
}

/// Lists every process, by ascending pid.
pub fn pids() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Lists the descendants of this process. For a subreaper, that includes those that have
/// daemonised.
pub fn descendants() -> BTreeSet<i32> {
    descendants_of(getpid().as_raw())
}

pub fn descendants_of(ancestor: i32) -> BTreeSet<i32> {
    let mut children = BTreeMap::<i32, Vec<i32>>::new();
    for pid in pids() {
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
        pids.iter()
            .flat_map(|&pid| fields.iter().filter_map(move |&field| stat_field(pid, field)))
            .sum()
    };
    let tick_us = 1_000_000 / sysconf(SysconfVar::CLK_TCK).ok().flatten().unwrap_or(1) as u64;
    (sum(&[14, 16]) * tick_us, sum(&[15, 17]) * tick_us)
}

/// A process's memory, with the parent and session that tie it to a task.
#[derive(Clone, Copy, Default)]
pub struct ProcessMemory {
    pub parent: i32,
    pub session: i32,
    /// Anonymous and shared memory.
    pub resident_bytes: u64,
    /// The page cache that the process has mapped.
    pub file_bytes: u64,
    /// The peak of `resident_bytes` and `file_bytes` together.
    pub high_water_bytes: u64,
    pub virtual_bytes: u64,
    pub traffic: Traffic,
}

/// The bytes that a process and the children that it has reaped have read, and written.
pub type Traffic = [u64; 2];

/// This works until the process is reaped. It gives zeros if the kernel does not say.
pub fn traffic_of(pid: i32) -> Traffic {
    let counters = read_generated(format!("/proc/{pid}/io")).unwrap_or_default();
    ["rchar:", "wchar:"].map(|key| counter_in(&counters, key).unwrap_or(0))
}

/// Returns `None` once the process has ended.
pub fn memory_of(pid: i32) -> Option<ProcessMemory> {
    let status = status(pid)?;
    let number = |key| counter_in(&status, key);
    Some(ProcessMemory {
        parent: number("PPid:")? as i32,
        session: number("NSsid:").unwrap_or(0) as i32,
        resident_bytes: (number("RssAnon:")? + number("RssShmem:")?) << 10,
        file_bytes: number("RssFile:")? << 10,
        high_water_bytes: number("VmHWM:")? << 10,
        virtual_bytes: number("VmSize:")? << 10,
        traffic: traffic_of(pid),
    })
}

/// Whether the process has a handler for the signal. This works until the process is reaped.
pub fn catches(pid: i32, signal: c_int) -> bool {
    let status = status(pid).unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// Unlike `smaps`, this file is read without the lock that a process may hold while it hangs.
fn status(pid: i32) -> Option<String> {
    read_generated(format!("/proc/{pid}/status")).ok()
}

/// Reads a field of `/proc/PID/stat`, numbered as in proc(5).
fn stat_field(pid: i32, field: usize) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The second field is the process's name, which may hold any character, so it ends at the last
    // parenthesis.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(field - 3)?.parse().ok()
}
