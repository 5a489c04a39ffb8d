//! What every unit is watched for: orders, the time limit and memory.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use muster_proto::v1::signal::Scope;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Outcome, SignalOrder};
use rustix::process::Signal;

use super::ending::Ending;
use super::family::Family;
use super::job::Job;
use super::messages::{Control, FRAME_BYTES};
use super::sys::{self, Wait};
use crate::cgroup::Cgroup;

/// A program that has not begun has nothing to clean up. This only lets it open its files.
const UNSTARTED_KILL_WAIT: Duration = Duration::from_secs(2);
/// v1 sounds its alarm before it kills, and also when another unit is the victim. So this unit's count
/// of kills is read this often, for this long.
const MEMORY_CHECK_PAUSE: Duration = Duration::from_millis(1);
const MEMORY_CHECK_SPAN: Duration = Duration::from_secs(2);

pub struct Watch<'a> {
    job: &'a Job,
    pub family: Family,
    control: &'a File,
    memory_alarm: Option<OwnedFd>,
    check_memory_until: Option<Instant>,
    last_signal: u32,
    time_limit: Option<Instant>,
    ending: Option<Ending>,
    kill_at: Option<Instant>,
    must_kill: bool,
}

impl<'a> Watch<'a> {
    pub fn new(job: &'a Job, family: Family, control: &'a File, limit: Option<Duration>) -> Self {
        Self {
            job,
            memory_alarm: family.cgroup.as_ref().and_then(Cgroup::memory_alarm),
            // It may have run out of memory before the alarm was set.
            check_memory_until: Some(Instant::now()),
            family,
            control,
            last_signal: 0,
            time_limit: limit.map(|limit| Instant::now() + limit),
            ending: None,
            kill_at: None,
            must_kill: false,
        }
    }

    pub fn interests<'w>(&'w self, wait: &mut Wait<'w>) {
        wait.readable(self.control);
        wait.readable(&self.family.deaths);
        self.memory_alarm.iter().for_each(|alarm| wait.readable(alarm));
        wait.until(self.check_memory_until.map(|_| Instant::now() + MEMORY_CHECK_PAUSE));
        wait.until(self.time_limit);
        wait.until(self.kill_at);
    }

    /// Deals with whatever has happened. Returns the endings that are called for, to announce and
    /// pass to `end`.
    pub fn attend(&mut self) -> Vec<Ending> {
        self.family.reap();
        let is_due = |deadline: &mut Instant| *deadline <= Instant::now();
        self.must_kill |= self.is_out_of_memory() | self.kill_at.take_if(is_due).is_some();
        let (mut endings, mut frame) = (Vec::new(), [0; FRAME_BYTES]);
        while let Ok(FRAME_BYTES) = self.control.read(&mut frame) {
            match Control::from_frame(&frame) {
                Some(Control::Stop(cause)) => {
                    endings.push(Cause::try_from(cause).unwrap_or_default().into());
                }
                Some(Control::Signal(order)) => self.signal(order),
                Some(Control::Shutdown(())) => endings.push(Ending::Shutdown),
                None => {}
            }
        }
        endings.extend(self.time_limit.take_if(is_due).map(|_| Ending::TimeLimit));
        endings
    }

    /// The first one.
    pub fn ending(&self) -> Option<Ending> {
        self.ending
    }

    /// Whether the processes have had all the time that they get.
    pub fn must_kill(&self) -> bool {
        self.must_kill
    }

    fn is_out_of_memory(&mut self) -> bool {
        if self.memory_alarm.as_ref().is_some_and(|it| rustix::io::read(it, &mut [0; 8]).is_ok()) {
            self.check_memory_until = Some(Instant::now() + MEMORY_CHECK_SPAN);
        }
        let is_out = self.check_memory_until.is_some() && self.family.oom_kills() > 0;
        self.check_memory_until.take_if(|until| *until <= Instant::now());
        is_out
    }

    fn signal(&mut self, order: SignalOrder) {
        if order.serial <= self.last_signal {
            return;
        }
        self.last_signal = order.serial;
        let asked = order.signal.unwrap_or_default();
        let Some(signal) = sys::signal_numbered(asked.number) else { return };
        match (asked.scope(), self.job.step) {
            (Scope::Everything, _) | (Scope::Steps, Some(_)) => self.family.signal_all(&[signal]),
            (Scope::Script, None) => self.family.signal_leaders(signal),
            (Scope::Steps, None) | (Scope::Script, Some(_)) => {}
        }
    }

    pub fn end(&mut self, ending: Ending) {
        self.must_kill |= ending.is_immediate();
        if self.ending.is_some() {
            return;
        }
        self.ending = Some(ending);
        if !self.must_kill {
            self.family.signal_all(&[Signal::CONT, Signal::TERM]);
            let most = if self.family.has_begun() { Duration::MAX } else { UNSTARTED_KILL_WAIT };
            self.kill_at = Some(Instant::now() + self.job.kill_wait.min(most));
        }
    }

    /// Kills what is left, and removes its cgroup. Returns all of the outcome but how programs ended,
    /// and how many processes were killed for want of memory.
    pub fn finish(&mut self) -> (Outcome, u64) {
        self.must_kill = true;
        let is_gone = self.family.kill_all(self.job.unkillable_after);
        let (oom_kills, usage) = (self.family.oom_kills(), self.family.usage());
        (self.memory_alarm, self.check_memory_until) = (None, None);
        if let Some(cgroup) = self.family.cgroup.take() {
            // What cannot go now goes with the job's cgroup, or the agent's.
            let _ = cgroup.members.remove();
        }
        let detail = match self.ending {
            _ if !is_gone => UNKILLABLE,
            Some(Ending::Shutdown) => "the node was shut down",
            _ => "",
        };
        let outcome = Outcome {
            detail: detail.into(),
            out_of_memory: oom_kills > 0,
            timed_out: self.ending == Some(Ending::TimeLimit),
            unkillable: !is_gone,
            usage: Some(usage),
            ..Outcome::default()
        };
        (outcome, oom_kills)
    }
}

pub const UNKILLABLE: &str = "some of the job's processes outlived SIGKILL";

/// Adds how programs ended to what `Watch::finish` gave.
pub fn conclude(finished: Outcome, programs: Outcome) -> Outcome {
    let Outcome { kind, exit_code, signal, detail, .. } = programs;
    let detail = if finished.detail.is_empty() { detail } else { finished.detail };
    Outcome { kind, exit_code, signal, detail, ..finished }
}
