//! A job's processes: the script and all that descends from it.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use muster_proto::v1::Usage;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signalfd::SignalFd;
use nix::sys::time::TimeValLike;
use rustix::process::{Signal, WaitOptions, WaitStatus, wait};

use super::start::Script;
use super::sys::wait_for;
use crate::cgroup::JobCgroup;
use crate::process::{descendants, signal_each};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub struct Family {
    pub script: Script,
    pub cgroup: Option<JobCgroup>,
    /// How the script ended, once it is reaped.
    pub status: Option<WaitStatus>,
    /// Readable after SIGCHLD.
    pub deaths: SignalFd,
}

impl Family {
    pub fn deaths(&self) -> BorrowedFd<'_> {
        self.deaths.as_fd()
    }

    /// Reaps whatever has ended. Returns whether any descendant is left.
    pub fn reap(&mut self) -> bool {
        while let Ok(Some(_)) = self.deaths.read_signal() {}
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.script.process.pid => {
                    self.status.get_or_insert(status);
                }
                Ok(Some(_)) => {}
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    /// The script is first, or a shell could see its child die and carry on.
    pub fn signal_all(&self, signals: &[Signal]) {
        signals.iter().for_each(|&signal| self.script.process.signal(signal));
        let others = || {
            let mut pids = self.cgroup_members().unwrap_or_else(descendants);
            pids.remove(&self.script.process.pid.as_raw_pid());
            pids
        };
        signal_each(others, signals);
    }

    /// Kills until nothing is left. Returns whether that took less than `limit`.
    pub fn kill_all(&mut self, limit: Duration) -> bool {
        let deadline = Instant::now() + limit;
        let mut pause = FIRST_PAUSE;
        while self.reap() || self.cgroup_members().is_some_and(|pids| !pids.is_empty()) {
            if Instant::now() > deadline {
                return false;
            }
            self.script.process.signal(Signal::KILL);
            if let Some(cgroup) = &self.cgroup {
                cgroup.members.kill();
            }
            // Reading all of /proc is slow, but a job that runs as root can leave its cgroup.
            if self.cgroup.is_none() || pause > FIRST_PAUSE {
                signal_each(descendants, &[Signal::KILL]);
            }
            if !wait_for(&[self.deaths()], Some(Instant::now() + pause)) {
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
        }
        true
    }

    fn cgroup_members(&self) -> Option<BTreeSet<i32>> {
        self.cgroup.as_ref().map(|cgroup| cgroup.members.pids())
    }

    pub fn oom_kills(&self) -> u64 {
        self.cgroup.as_ref().map_or(0, JobCgroup::oom_kills)
    }

    pub fn usage(&self) -> Usage {
        let reaped = getrusage(UsageWho::RUSAGE_CHILDREN).map(|rusage| Usage {
            user_us: rusage.user_time().num_microseconds() as u64,
            system_us: rusage.system_time().num_microseconds() as u64,
            peak_memory_bytes: rusage.max_rss() as u64 * 1024,
        });
        let reaped = reaped.unwrap_or_default();
        self.cgroup.as_ref().map_or(reaped, |cgroup| cgroup.usage(reaped))
    }
}
