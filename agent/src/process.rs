//! Signals that cannot reach the wrong process, however soon its pid is used again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use rustix::process::{Pid, PidfdFlags, Signal, getpid, pidfd_open, pidfd_send_signal};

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
    let mut children = BTreeMap::<i32, Vec<i32>>::new();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    for pid in entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
        if let Some(parent) = parent(pid) {
            children.entry(parent).or_default().push(pid);
        }
    }
    let mut found = BTreeSet::new();
    let mut parents = vec![getpid().as_raw_pid()];
    while let Some(parent) = parents.pop() {
        let children = children.remove(&parent).unwrap_or_default();
        found.extend(&children);
        parents.extend(children);
    }
    found
}

fn parent(pid: i32) -> Option<i32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The process chooses its name, which ends at the last parenthesis.
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?.parse().ok()
}
