//! A unit's processes: the script or the tasks, and all that descends from them.

mod resident;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use muster_proto::v1::{LiveUsage, Usage, outcome};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::Signal::SIGCHLD;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::time::TimeValLike;
use rustix::process::Signal;

use self::resident::{Pace, Peaks};
use super::job::{Blame, Fault, Job};
use super::start::{Leader, Start};
use super::sys::{self, wait_for};
use super::task_hook::EPILOG_LIMIT;
use crate::cgroup::Cgroup;
use crate::process::{catches, cpu_time, descendants, footprint, signal_each};

const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub struct Family {
    pub leaders: Vec<Leader>,
    pub cgroup: Option<Cgroup>,
    /// Readable after SIGCHLD.
    pub deaths: SignalFd,
    peaks: Peaks,
    /// `None` unless a script or tasks run.
    pace: Option<Pace>,
}

impl Family {
    pub fn new(cgroup: Option<Cgroup>) -> Result<Self, Fault> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let deaths = SignalFd::with_flags(&SIGCHLD.into(), flags)
            .blame(Fault::node, "cannot watch for SIGCHLD")?;
        Ok(Self { leaders: Vec::new(), cgroup, deaths, peaks: Peaks::default(), pace: None })
    }

    pub fn start(
        &mut self,
        job: &Job,
        keep: &[RawFd],
        body: impl FnOnce(&Start) -> Result<Infallible, Fault>,
    ) -> Result<(), Fault> {
        let leader = Leader::start(job, self.cgroup.as_ref(), keep, body);
        // A step may ask for any number, and is born into a cgroup that its job may have filled.
        let fault = if job.step.is_some() { Fault::job } else { Fault::node };
        self.leaders.push(leader.blame(fault, "cannot start a process")?);
        Ok(())
    }

    /// Whether any leader has got as far as its program, or has failed to.
    pub fn has_begun(&mut self) -> bool {
        self.leaders.iter_mut().any(|leader| leader.progress().is_some())
    }

    /// Reaps whatever has ended. Returns whether any descendant is left.
    pub fn reap(&mut self) -> bool {
        while let Ok(Some(_)) = self.deaths.read_signal() {}
        loop {
            let pid = match sys::next_ended() {
                Ok(Some(pid)) => pid,
                Ok(None) => return true,
                Err(_) => return false,
            };
            let mut leader =
                self.leaders.iter_mut().find(|it| it.process.pid == pid && it.status.is_none());
            if let Some(leader) = &mut leader {
                leader.caught_sigterm = catches(pid.as_raw_pid(), Signal::TERM);
            }
            let Ok((status, high_water_bytes)) = sys::reap(pid) else { return true };
            self.peaks.reaped(pid.as_raw_pid(), high_water_bytes);
            if let Some(leader) = leader {
                leader.status = Some(status);
            }
        }
    }

    pub fn signal_leaders(&self, signal: Signal) {
        self.leaders.iter().for_each(|leader| leader.process.signal(signal));
    }

    /// The leaders are first, or a shell could see its child die and carry on. The others are listed
    /// before that, or the signal would kill the program that a handler starts to save its work.
    pub fn signal_all(&self, signals: &[Signal]) {
        let listed = self.others();
        signals.iter().for_each(|&signal| self.signal_leaders(signal));
        if !listed.is_empty() {
            signal_each(|| &listed & &self.others(), signals);
        }
    }

    /// The leaders are last, or a shell could see that its child is stopped and take the terminal.
    pub fn resume(&self) {
        self.signal_others(Signal::CONT);
        self.signal_leaders(Signal::CONT);
    }

    pub fn signal_others(&self, signal: Signal) {
        signal_each(|| self.others(), &[signal]);
    }

    fn others(&self) -> BTreeSet<i32> {
        let mut pids = self.members();
        for leader in self.leaders.iter().filter(|leader| leader.status.is_none()) {
            pids.remove(&leader.process.pid.as_raw_pid());
        }
        pids
    }

    /// Kills until nothing is left. Returns whether that took less than `limit`.
    pub fn kill_all(&mut self, limit: Duration) -> bool {
        let deadline = Instant::now() + limit;
        let mut pause = FIRST_PAUSE;
        while self.reap() || self.cgroup_members().is_some_and(|pids| !pids.is_empty()) {
            if Instant::now() > deadline {
                return false;
            }
            self.signal_leaders(Signal::KILL);
            if let Some(cgroup) = &self.cgroup {
                cgroup.members.kill();
            }
            // Reading all of /proc is slow, but a job that runs as root can leave its cgroup.
            if self.cgroup.is_none() || pause > FIRST_PAUSE {
                signal_each(descendants, &[Signal::KILL]);
            }
            if !wait_for(&[&self.deaths], Some(Instant::now() + pause)) {
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
        }
        true
    }

    /// Runs `epilog` once for each leader that had begun, with its index and pid, and waits for them all.
    pub fn follow_leaders(
        &mut self,
        job: &Job,
        epilog: impl Fn(&Start, usize, u32) -> Result<Infallible, Fault>,
    ) {
        self.cgroup.iter_mut().for_each(Cgroup::close_birthplace);
        let mut followers = Vec::new();
        for (index, leader) in self.leaders.iter_mut().enumerate() {
            let pid = leader.process.pid.as_raw_pid() as u32;
            if leader.progress().is_some_and(|it| it.kind() == outcome::Kind::Ran) {
                let body = |start: &Start| epilog(start, index, pid);
                followers.extend(Leader::start(job, self.cgroup.as_ref(), &[], body));
            }
        }
        let deadline = Instant::now() + EPILOG_LIMIT;
        for follower in followers {
            wait_for(&[&follower.process.pidfd], Some(deadline));
        }
    }

    fn members(&self) -> BTreeSet<i32> {
        match self.leaders.is_empty() {
            true => BTreeSet::new(),
            false => self.cgroup_members().unwrap_or_else(descendants),
        }
    }

    fn cgroup_members(&self) -> Option<BTreeSet<i32>> {
        self.cgroup.as_ref().map(|cgroup| cgroup.members.pids())
    }

    pub fn oom_kills(&self) -> u64 {
        self.cgroup.as_ref().map_or(0, Cgroup::oom_kills)
    }

    /// The leaders have all been started, and their memory is sampled from now on.
    pub fn begin_sampling(&mut self, interval_s: u32) {
        self.peaks = Peaks::new(self.leaders.iter().map(|it| it.process.pid.as_raw_pid()));
        self.pace = (!self.leaders.is_empty()).then(|| Pace::start(Instant::now(), interval_s));
    }

    pub fn next_sample(&self) -> Option<Instant> {
        self.pace.as_ref().map(|pace| pace.due)
    }

    pub fn sample_if_due(&mut self) {
        let now = Instant::now();
        let Some(mut pace) = self.pace.take_if(|pace| pace.due <= now) else { return };
        let spent = || {
            let (user_us, system_us) = rusage(UsageWho::RUSAGE_SELF);
            Duration::from_micros(user_us + system_us)
        };
        let before = spent();
        self.sample(&self.members());
        pace.advance(now, spent().saturating_sub(before));
        self.pace = Some(pace);
    }

    /// Takes the last sample, which comes before what is left is killed.
    pub fn end_sampling(&mut self) {
        if self.pace.take().is_some() {
            let left = if self.reap() { self.members() } else { BTreeSet::new() };
            self.sample(&left);
        }
    }

    fn sample(&mut self, pids: &BTreeSet<i32>) {
        let processes = pids.iter().filter_map(|&pid| Some((pid, footprint(pid)?))).collect();
        self.peaks.sample(&processes, self.cgroup.as_ref().and_then(Cgroup::charge));
    }

    /// `Resident.max_rank` is a leader's index.
    pub fn usage(&self) -> Usage {
        self.usage_with(&BTreeSet::new())
    }

    pub fn live_usage(&mut self) -> LiveUsage {
        let running = self.members();
        self.sample(&running);
        LiveUsage {
            usage: Some(self.usage_with(&running)),
            memory_bytes: self.peaks.now_bytes,
            tasks: self.leaders.len() as u32,
            in_prolog: false,
        }
    }

    fn usage_with(&self, running: &BTreeSet<i32>) -> Usage {
        let counted = || {
            let (ended, running) = (rusage(UsageWho::RUSAGE_CHILDREN), cpu_time(running));
            (ended.0 + running.0, ended.1 + running.1)
        };
        let (user_us, system_us) =
            self.cgroup.as_ref().and_then(Cgroup::cpu_time).unwrap_or_else(counted);
        Usage {
            user_us,
            system_us,
            peak_memory_bytes: self.peaks.whole_bytes(),
            resident: self.peaks.resident(),
            gpus: None,
        }
    }
}

/// User and system time, in microseconds.
fn rusage(who: UsageWho) -> (u64, u64) {
    getrusage(who).map_or((0, 0), |usage| {
        (usage.user_time().num_microseconds() as u64, usage.system_time().num_microseconds() as u64)
    })
}
