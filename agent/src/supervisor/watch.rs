//! What every unit is watched for: orders, the time limit, suspension, the lease and memory.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use muster_proto::v1::signal::Scope;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{GpuUsage, Outcome, SignalOrder, Terms, Usage, outcome};
use muster_slurm::units::Minutes;
use rustix::process::Signal;

use super::clock::Clock;
use super::ending::Ending;
use super::family::Family;
use super::freezer::Freezer;
use super::job::{Blame, Fault, Job};
use super::messages::{Control, FRAME_BYTES};
use super::reboot::{Reboot, SHUT_DOWN};
use super::sys::{self, Wait};
use crate::cgroup::Cgroup;
use crate::gpu;
use crate::spool::Folder;

/// A program that has not begun has nothing to clean up. This only lets it open its files.
const UNSTARTED_KILL_WAIT: Duration = Duration::from_secs(2);
/// v1 sounds its alarm before it kills, and also when another unit is the victim. So this unit's count
/// of kills is read this often, for this long.
const MEMORY_CHECK_PAUSE: Duration = Duration::from_millis(1);
const MEMORY_CHECK_SPAN: Duration = Duration::from_secs(2);
/// A process can be born just as its parent is stopped, and its owner can send it SIGCONT. So a suspended
/// unit is stopped again and again, with pauses that grow from the first of these to the second.
const STOP_PAUSES: [Duration; 2] = [Duration::from_millis(5), Duration::from_secs(2)];

pub struct Watch<'a> {
    job: &'a Job,
    pub family: Family,
    /// The job that this one makes way for.
    pub displaced_by: Option<u64>,
    /// Another of its nodes, whose loss ends it.
    pub lost_node: Option<String>,
    pub limit_reached: Option<Duration>,
    pub reboot: Reboot<'a>,
    control: &'a File,
    memory_alarm: Option<OwnedFd>,
    check_memory_until: Option<Instant>,
    last_signal: u32,
    /// Signals that wait for the script or the tasks to be started. `None` once they are.
    held_signals: Option<BTreeSet<(u32, Scope)>>,
    last_terms: u32,
    clock: Clock,
    /// `None` once nothing is left to freeze.
    freezer: Option<Freezer<'a>>,
    /// Whether its cgroup is frozen. Where it cannot be, the processes are stopped.
    is_cgroup_frozen: bool,
    /// While it is suspended: when it is next stopped, and the pause after that.
    next_stop: Option<(Instant, Duration)>,
    gpu_usage: Option<GpuUsage>,
    ending: Option<Ending>,
    kill_at: Option<Instant>,
    must_kill: bool,
}

impl<'a> Watch<'a> {
    pub fn new(
        job: &'a Job,
        folder: &'a Folder,
        control: &'a File,
        limit: Option<Duration>,
    ) -> Result<Self, Fault> {
        Ok(Self {
            job,
            family: Family::new(None)?,
            displaced_by: None,
            lost_node: None,
            limit_reached: None,
            reboot: Reboot::watch(folder)?,
            control,
            memory_alarm: None,
            check_memory_until: None,
            last_signal: 0,
            held_signals: Some(BTreeSet::new()),
            last_terms: 0,
            clock: Clock::start(Instant::now(), limit),
            freezer: Freezer::new(job, folder),
            is_cgroup_frozen: false,
            next_stop: None,
            gpu_usage: None,
            ending: None,
            kill_at: None,
            must_kill: false,
        })
    }

    /// Takes the cgroup that the script or the tasks are to be started in.
    pub fn confine(&mut self, cgroup: Option<Cgroup>) -> Result<(), Fault> {
        self.family.cgroup = cgroup;
        if let Some(cgroup) = self.family.cgroup.as_ref().filter(|_| self.job.oom_kills_step()) {
            cgroup.die_together().blame(Fault::node, "cannot set up OOMKillStep")?;
            self.memory_alarm = cgroup.memory_alarm();
        }
        Ok(())
    }

    /// The script or the tasks have been started, and what was ordered before now reaches them.
    pub fn begin(&mut self) {
        self.family.begin_sampling(self.job.sample_interval_s());
        for (number, scope) in self.held_signals.take().unwrap_or_default() {
            self.deliver(number, scope);
        }
        self.follow_clock();
    }

    /// Nothing of the job is left, so no order is to reach the processes that come after.
    pub fn retire(&mut self) {
        (self.must_kill, self.held_signals) = (true, Some(BTreeSet::new()));
    }

    /// For a step, whose limit is known only once it has joined its job.
    pub fn limit_time(&mut self, limit: Option<Duration>) {
        self.clock.restart(Instant::now(), limit);
    }

    /// When it was started or last went on. `None` while it is suspended or frozen.
    pub fn running_since(&self) -> Option<Instant> {
        self.clock.running_since()
    }

    /// A frozen unit may have a successor, so nothing is to be written to its files.
    pub fn is_frozen(&self) -> bool {
        self.clock.is_frozen()
    }

    pub fn ran_for(&self) -> Duration {
        self.clock.spent(Instant::now())
    }

    pub fn interests<'w>(&'w self, wait: &mut Wait<'w>) {
        wait.readable(self.control);
        wait.readable(&self.family.deaths);
        self.memory_alarm.iter().for_each(|alarm| wait.readable(alarm));
        wait.until(self.check_memory_until.map(|_| Instant::now() + MEMORY_CHECK_PAUSE));
        wait.until(self.clock.deadline(Instant::now()));
        wait.until(self.next_stop.map(|(at, _)| at));
        wait.until(self.kill_at);
        wait.until(self.freezer.as_ref().map(|freezer| freezer.next_look));
        wait.until(self.family.next_sample());
        self.reboot.interests(wait);
    }

    /// Deals with whatever has happened. Returns the endings that are called for, to announce and
    /// pass to `end`.
    pub fn attend(&mut self) -> Vec<Ending> {
        if self.freezer.as_ref().is_some_and(|freezer| freezer.next_look <= Instant::now()) {
            self.follow_lease();
        }
        self.family.reap();
        self.family.sample_if_due();
        let is_due = |deadline: &mut Instant| *deadline <= Instant::now();
        self.must_kill |= self.is_out_of_memory() | self.kill_at.take_if(is_due).is_some();
        let (mut endings, mut frame) = (Vec::new(), [0; FRAME_BYTES]);
        endings.extend(self.reboot.take_signal().then_some(Ending::Reboot));
        while let Ok(FRAME_BYTES) = self.control.read(&mut frame) {
            match Control::from_frame(&frame) {
                Some(Control::Stop(cause)) => {
                    let ending = Ending::from(Cause::try_from(cause).unwrap_or_default());
                    endings.push(if self.job.step.is_some() { ending.for_steps() } else { ending });
                }
                Some(Control::Displaced(by)) => self.displaced_by = Some(by),
                Some(Control::Lost(node)) => self.lost_node = Some(node),
                Some(Control::Signal(order)) => self.signal(order),
                Some(Control::Shutdown(())) => endings.push(Ending::Shutdown),
                Some(Control::Reboot(())) => {
                    self.reboot.begin();
                    endings.push(Ending::Reboot);
                }
                Some(Control::Terms(terms)) => self.accept(terms),
                Some(Control::GpuUsage(more)) => {
                    self.gpu_usage = Some(gpu::add(self.gpu_usage.unwrap_or_default(), more));
                }
                None => {}
            }
        }
        if self.clock.deadline(Instant::now()).take_if(is_due).is_some() {
            self.limit_reached = self.clock.limit.take();
            endings.push(Ending::TimeLimit);
        }
        if let Some((_, pause)) = self.next_stop.take_if(|(at, _)| is_due(at)) {
            self.stop_all(pause);
        }
        endings
    }

    /// A step keeps its own limit. Its job's supervisor ends it at the job's.
    fn accept(&mut self, terms: Terms) {
        if terms.serial <= self.last_terms || self.ending.is_some() || self.must_kill {
            return;
        }
        self.last_terms = terms.serial;
        if self.job.step.is_none() {
            self.clock.limit = Minutes(terms.time_limit_minutes).duration();
            self.clock.frozen_anywhere = Duration::from_millis(terms.frozen_ms);
        }
        self.clock.set_suspended(Instant::now(), terms.suspended);
        self.follow_clock();
    }

    /// Freezes or thaws the unit, as the lease says. One that is about to be killed never thaws.
    pub fn follow_lease(&mut self) {
        self.freezer.take_if(|_| self.must_kill);
        let Some(freezer) = &mut self.freezer else { return };
        let (is_frozen, now) = (freezer.look(), Instant::now());
        if is_frozen != self.clock.is_frozen() {
            self.clock.set_frozen(now, is_frozen);
            if !is_frozen {
                freezer.report(self.clock.frozen_for(now));
            }
            self.follow_clock();
        }
    }

    /// Stops or resumes the processes, as the clock says. A Prolog is left alone.
    fn follow_clock(&mut self) {
        let (has_begun, is_frozen) = (self.held_signals.is_none(), self.is_frozen());
        if has_begun && is_frozen != self.is_cgroup_frozen {
            let members = self.family.cgroup.as_ref().map(|cgroup| &cgroup.members);
            self.is_cgroup_frozen = members.is_some_and(|it| it.set_frozen(is_frozen)) && is_frozen;
        }
        if has_begun && (self.clock.is_suspended() || is_frozen && !self.is_cgroup_frozen) {
            self.stop_all(STOP_PAUSES[0]);
        } else if self.next_stop.take().is_some() {
            self.family.resume();
        }
    }

    fn stop_all(&mut self, pause: Duration) {
        self.family.signal_all(&[Signal::STOP]);
        self.next_stop = Some((Instant::now() + pause, (pause * 2).min(STOP_PAUSES[1])));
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
        match &mut self.held_signals {
            Some(held) => drop(held.insert((asked.number, asked.scope()))),
            None => self.deliver(asked.number, asked.scope()),
        }
    }

    fn deliver(&self, number: u32, scope: Scope) {
        let Some(signal) = sys::signal_numbered(number) else { return };
        match (scope, self.job.step) {
            (Scope::Everything, _) | (Scope::Steps, Some(_)) => self.family.signal_all(&[signal]),
            (Scope::Script, None) => self.family.signal_leaders(signal),
            (Scope::Steps, None) | (Scope::Script, Some(_)) => {}
        }
    }

    pub fn end(&mut self, ending: Ending) {
        self.must_kill |= ending.is_immediate();
        // The order may have come with a new lease. Without one, the unit gets no time to clean up.
        self.follow_lease();
        self.must_kill |= self.is_frozen();
        if ending == Ending::Reboot {
            self.reboot.begin();
        }
        if self.ending.is_some() {
            return;
        }
        self.ending = Some(ending);
        if !self.must_kill {
            self.clock.set_suspended(Instant::now(), false);
            self.follow_clock();
            self.family.signal_all(&[Signal::CONT, Signal::TERM]);
            // Signals are held while the family is a Prolog.
            let has_begun = self.held_signals.is_none() && self.family.has_begun();
            let most = if has_begun { Duration::MAX } else { UNSTARTED_KILL_WAIT };
            self.kill_at = Some(Instant::now() + self.job.kill_wait.min(most));
        }
    }

    /// The outcome of a unit whose programs have ended, if the machine's shutdown may be why.
    pub fn lost_to_reboot(&mut self) -> Option<Outcome> {
        match self.ending {
            None => {
                let script = self.family.leaders.first().filter(|_| self.job.step.is_none());
                self.reboot.await_signal(script);
                self.reboot.outcome()
            }
            Some(Ending::Reboot) => self.reboot.outcome(),
            Some(_) => None,
        }
    }

    /// Kills what is left, lets `epilog` follow it, and removes its cgroup. Returns all of the outcome but
    /// how programs ended, and how many processes were killed for want of memory.
    pub fn finish(&mut self, epilog: Option<impl FnOnce(&mut Family)>) -> (Outcome, u64) {
        (self.must_kill, self.next_stop, self.freezer) = (true, None, None);
        if self.is_frozen() && !self.is_cgroup_frozen {
            // The kernel sends SIGCONT to a group of stopped processes whose parent has died.
            self.family.signal_others(Signal::KILL);
        }
        self.clock.set_suspended(Instant::now(), false);
        self.family.end_sampling();
        let mut is_gone = self.family.kill_all(self.job.unkillable_after);
        let lost = self.lost_to_reboot();
        let oom_kills = self.family.oom_kills();
        let usage = Usage { gpus: self.gpu_usage, ..self.family.usage() };
        let is_abrupt = self.is_frozen() || self.ending.is_some_and(Ending::is_immediate);
        if let Some(epilog) = epilog.filter(|_| !is_abrupt) {
            epilog(&mut self.family);
            is_gone = self.family.kill_all(self.job.unkillable_after);
        }
        (self.memory_alarm, self.check_memory_until) = (None, None);
        if let Some(cgroup) = self.family.cgroup.take() {
            // What cannot go now goes with the job's cgroup, or the agent's.
            let _ = cgroup.members.remove();
        }
        let mut outcome = lost.unwrap_or_else(|| Outcome {
            out_of_memory: oom_kills > 0,
            timed_out: self.ending == Some(Ending::TimeLimit),
            ..Outcome::default()
        });
        if !is_gone {
            outcome.detail = UNKILLABLE.into();
        } else if self.ending == Some(Ending::Shutdown) {
            outcome.detail = SHUT_DOWN.into();
        }
        outcome.unkillable = !is_gone;
        outcome.usage = Some(usage);
        (outcome, oom_kills)
    }
}

pub const UNKILLABLE: &str = "some of the job's processes outlived SIGKILL";

/// Adds how programs ended to what `Watch::finish` gave.
pub fn conclude(finished: Outcome, programs: Outcome) -> Outcome {
    if finished.kind() == outcome::Kind::Lost {
        return finished;
    }
    let Outcome { kind, exit_code, signal, detail, .. } = programs;
    let detail = if finished.detail.is_empty() { detail } else { finished.detail };
    Outcome { kind, exit_code, signal, detail, ..finished }
}
