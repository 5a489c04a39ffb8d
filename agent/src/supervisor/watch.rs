//! Watches over a job from its start to its outcome: orders, the time limit and memory.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use muster_proto::v1::signal::Scope;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Outcome, SignalOrder, outcome};
use rustix::process::Signal;

use super::family::Family;
use super::job::{Fault, Job};
use super::messages::{Control, FRAME_BYTES};
use super::{notice, sys};
use crate::cgroup::JobCgroup;

/// A script that has not begun has nothing to clean up. This only lets it open its files.
const UNSTARTED_KILL_WAIT: Duration = Duration::from_secs(2);
/// v1 sounds its alarm before it kills, and also when another job is the victim. So the job's count
/// of kills is read this often, for this long.
const MEMORY_CHECK_PAUSE: Duration = Duration::from_millis(1);
const MEMORY_CHECK_SPAN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    TimeLimit,
    Ordered(Cause),
    Shutdown,
}

impl Ending {
    fn reason(self) -> &'static str {
        match self {
            Self::TimeLimit => " DUE TO TIME LIMIT",
            Self::Ordered(Cause::Cancelled | Cause::Unspecified) => "",
            Self::Ordered(Cause::NodeLost | Cause::Superseded) => " DUE TO NODE FAILURE",
            Self::Shutdown => " DUE TO NODE SHUTDOWN",
        }
    }

    /// A superseded attempt may be running beside its successor, so it gets no time to clean up.
    fn is_immediate(self) -> bool {
        matches!(self, Self::Shutdown | Self::Ordered(Cause::Superseded))
    }
}

pub struct Watch<'a> {
    job: &'a Job,
    family: Family,
    control: &'a File,
    memory_alarm: Option<OwnedFd>,
    check_memory_until: Option<Instant>,
    last_signal: u32,
    ending: Option<Ending>,
    /// The time limit, and once the job is ending, the time for SIGKILL.
    deadline: Option<Instant>,
    /// A line that waits for the job to open its standard error.
    unwritten: Option<String>,
}

impl<'a> Watch<'a> {
    pub fn new(job: &'a Job, family: Family, control: &'a File) -> Self {
        let memory_alarm = family.cgroup.as_ref().and_then(JobCgroup::memory_alarm);
        Self {
            job,
            // The job may have run out of memory before the alarm was set.
            check_memory_until: Some(Instant::now()),
            family,
            control,
            memory_alarm,
            last_signal: 0,
            ending: None,
            deadline: job.time_limit().map(|limit| Instant::now() + limit),
            unwritten: None,
        }
    }

    pub fn run(mut self) -> Outcome {
        while self.attend() {
            let mut fds = vec![self.control.as_fd(), self.family.deaths()];
            fds.extend(self.memory_alarm.as_ref().map(AsFd::as_fd));
            let check = self.check_memory_until.map(|_| Instant::now() + MEMORY_CHECK_PAUSE);
            sys::wait_for(&fds, [self.deadline, check].into_iter().flatten().min());
        }
        self.finish()
    }

    /// Deals with whatever has happened. Returns whether the job goes on.
    fn attend(&mut self) -> bool {
        self.family.reap();
        if self.family.status.is_some() || self.is_out_of_memory() {
            return false;
        }
        let mut frame = [0; FRAME_BYTES];
        while let Ok(FRAME_BYTES) = self.control.read(&mut frame) {
            match Control::from_frame(&frame) {
                Some(Control::Stop(cause)) => {
                    self.end(Ending::Ordered(cause.try_into().unwrap_or_default()));
                }
                Some(Control::Signal(order)) => self.signal(order),
                Some(Control::Shutdown(())) => self.end(Ending::Shutdown),
                None => {}
            }
        }
        if self.ending.is_none() && self.is_due() {
            self.end(Ending::TimeLimit);
        }
        self.ending.is_none() || !self.is_due()
    }

    fn is_due(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= Instant::now())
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
        match (sys::signal_numbered(asked.number), asked.scope()) {
            (Some(signal), Scope::Script) => self.family.script.process.signal(signal),
            (Some(signal), Scope::Everything) => self.family.signal_all(&[signal]),
            // A batch script alone has no steps.
            (_, Scope::Steps) | (None, _) => {}
        }
    }

    fn end(&mut self, ending: Ending) {
        if self.ending.is_none() {
            self.ending = Some(ending);
            self.unwritten = Some(notice::cancelled(self.job, ending.reason()));
            let mut kill_wait = self.job.kill_wait;
            if !self.write_notice() {
                kill_wait = kill_wait.min(UNSTARTED_KILL_WAIT);
            }
            if !ending.is_immediate() {
                self.family.signal_all(&[Signal::CONT, Signal::TERM]);
            }
            self.deadline = Some(Instant::now() + kill_wait);
        }
        if ending.is_immediate() {
            self.deadline = Some(Instant::now());
        }
    }

    /// Returns whether the job has got as far as its script.
    fn write_notice(&mut self) -> bool {
        let has_begun = self.family.script.progress().is_some();
        if let Some(text) = self.unwritten.take_if(|_| has_begun) {
            notice::append(self.job, &text);
        }
        has_begun
    }

    fn finish(mut self) -> Outcome {
        let is_gone = self.family.kill_all(self.job.unkillable_after);
        let (oom_kills, usage) = (self.family.oom_kills(), self.family.usage());
        if self.write_notice() && oom_kills > 0 {
            notice::append(self.job, &notice::out_of_memory(self.job, oom_kills));
        }
        self.family.reap();
        if let Some(cgroup) = &self.family.cgroup {
            // What cannot go now goes with the agent's whole tree.
            let _ = cgroup.members.remove();
        }
        let mut outcome = self.script_outcome(oom_kills > 0);
        if !is_gone {
            outcome.detail = "some of the job's processes outlived SIGKILL".into();
        } else if self.ending == Some(Ending::Shutdown) {
            outcome.detail = "the node was shut down".into();
        }
        Outcome {
            out_of_memory: oom_kills > 0,
            timed_out: self.ending == Some(Ending::TimeLimit),
            unkillable: !is_gone,
            usage: Some(usage),
            ..outcome
        }
    }

    fn script_outcome(&mut self, out_of_memory: bool) -> Outcome {
        let status = self.family.status;
        let exit_code = status.and_then(|status| status.exit_status()).unwrap_or(0) as u32;
        let signal = status.map_or(Some(libc::SIGKILL), |status| status.terminating_signal());
        let signal = signal.unwrap_or(0) as u32;
        let unstarted = |why| Fault::job(format!("{why} before its script could start")).0;
        match (self.family.script.progress(), self.ending) {
            (Some(ran), _) if ran.kind() == outcome::Kind::Ran => {
                Outcome { exit_code, signal, ..ran.clone() }
            }
            (Some(fault), _) => fault.clone(),
            (None, Some(Ending::TimeLimit)) => unstarted("the job ran out of time"),
            (None, Some(_)) => {
                Outcome { kind: outcome::Kind::NotStarted.into(), ..Outcome::default() }
            }
            (None, None) if out_of_memory => unstarted("the job ran out of memory"),
            (None, None) => Outcome { signal, ..unstarted("the job was killed") },
        }
    }
}
