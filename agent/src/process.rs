//! Other processes: what `/proc` says of them, and signals that cannot reach the wrong one.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use muster_proto::v1::{LiveUsage, Usage};
use nix::unistd::{SysconfVar, sysconf};
use rustix::process::{Pid, PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal};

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

/// What some processes use, by the kernel's word on each, with the children that they have reaped.
pub fn measure(pids: &BTreeSet<i32>) -> LiveUsage {
    let sum = |fields: &[usize]| -> u64 {
        pids.iter().flat_map(|&pid| fields.iter().filter_map(move |&it| stat_field(pid, it))).sum()
    };
    let constant = |name| sysconf(name).ok().flatten().unwrap_or(1) as u64;
    let tick_us = 1_000_000 / constant(SysconfVar::CLK_TCK);
    let memory_bytes = sum(&[24]) * constant(SysconfVar::PAGE_SIZE);
    let usage = Usage {
        user_us: sum(&[14, 16]) * tick_us,
        system_us: sum(&[15, 17]) * tick_us,
        peak_memory_bytes: memory_bytes,
        gpus: None,
        ..Default::default()
    };
    LiveUsage { usage: Some(usage), memory_bytes, tasks: 0 }
}

/// A number in `/proc/PID/stat`, by its place in proc(5).
fn stat_field(pid: i32, field: usize) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The process chooses its name, the second field, which ends at the last parenthesis.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(field - 3)?.parse().ok()
}
