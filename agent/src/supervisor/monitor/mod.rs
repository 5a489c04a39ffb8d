//! Monitors what jobs and steps have in common: orders, the time limit, suspension, the lease and
//! OOM kills.

mod clock;
mod freezer;
pub mod reboot;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;
use std::time::{Duration, Instant};

use muster_proto::v1::signal::Scope;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Outcome, SignalOrder, Terms, outcome};
use muster_slurm::units::Minutes;
use nix::sys::eventfd::EventFd;

use self::clock::RunClock;
use self::freezer::LeaseFreezer;
use self::reboot::{SHUT_DOWN, ShutdownDetector};
use super::fault::{OrFault, StartFault};
use super::job::LaunchedJob;
use super::process::curves::CurveRecorder;
use super::process::tree::ProcessTree;
use super::protocol::ending::EndReason;
use super::protocol::orders::{FRAME_BYTES, SupervisorOrder};
use super::sys;
use super::sys::PollSet;
use crate::cgroup::Cgroup;
use crate::spool::UnitFolder;

/// Replaces `KillWait` for a program that has not begun. Such a program has nothing to clean up,
/// and only needs time to open its files.
const UNSTARTED_KILL_WAIT: Duration = Duration::from_secs(2);
/// Cgroup v1 fires its OOM alarm before it kills, and also when another unit is the victim. So
/// after an alarm this unit's count of kills is read at this interval, for `MEMORY_CHECK_SPAN`.
const MEMORY_CHECK_PAUSE: Duration = Duration::from_millis(1);
const MEMORY_CHECK_SPAN: Duration = Duration::from_secs(2);
/// A process can be forked just as its parent is stopped, and its owner can send it SIGCONT. So a
/// suspended unit gets SIGSTOP repeatedly, with pauses that grow from the first value to the
/// second.
const STOP_PAUSES: [Duration; 2] = [Duration::from_millis(5), Duration::from_secs(2)];

/// Applies the agent's orders, the time limit and the lease to a unit's processes.
///
/// Call `confine`, start the processes, and call `begin`. Then loop: `register` with a `PollSet`,
/// wait, call `handle_events`, and pass each reason that it returns to `end`. When the programs
/// have ended or `must_kill` is true, `finish` returns the outcome.
pub struct UnitMonitor<'a> {
    job: &'a LaunchedJob,
    pub processes: ProcessTree,
    /// The job that preempts this unit's job.
    pub displaced_by: Option<u64>,
    /// Another node of the job, whose loss ends the job.
    pub lost_node: Option<String>,
    pub limit_reached: Option<Duration>,
    pub reboot: ShutdownDetector<'a>,
    control: &'a File,
    memory_alarm: Option<EventFd>,
    check_memory_until: Option<Instant>,
    last_signal: u32,
    /// Signals that are held until the script or the tasks have been started, after which this is
    /// `None`.
    held_signals: Option<BTreeSet<(u32, Scope)>>,
    /// The lines of `scontrol notify` that are yet to be written.
    pub messages: Vec<String>,
    /// The beginning of the next signal's message.
    message_parts: String,
    last_terms: u32,
    clock: RunClock,
    /// `None` once nothing is left to freeze.
    freezer: Option<LeaseFreezer<'a>>,
    /// Whether the unit's cgroup is frozen. Without a freezer, the processes get SIGSTOP instead.
    is_cgroup_frozen: bool,
    /// While the processes are stopped: when they next get SIGSTOP, and the pause after that.
    next_stop: Option<(Instant, Duration)>,
    ending: Option<EndReason>,
    kill_at: Option<Instant>,
    must_kill: bool,
}

impl<'a> UnitMonitor<'a> {
    pub fn new(
        job: &'a LaunchedJob,
        folder: &'a UnitFolder,
        control: &'a File,
        limit: Option<Duration>,
    ) -> Result<Self, StartFault> {
        let mut processes = ProcessTree::new(None)?;
        processes.recorder = CurveRecorder::new(Instant::now(), job.sample_interval_s());
        Ok(Self {
            job,
            processes,
            displaced_by: None,
            lost_node: None,
            limit_reached: None,
            reboot: ShutdownDetector::new(folder)?,
            control,
            memory_alarm: None,
            check_memory_until: None,
            last_signal: 0,
            held_signals: Some(BTreeSet::new()),
            messages: Vec::new(),
            message_parts: String::new(),
            last_terms: 0,
            clock: RunClock::start(Instant::now(), limit),
            freezer: LeaseFreezer::new(job, folder),
            is_cgroup_frozen: false,
            next_stop: None,
            ending: None,
            kill_at: None,
            must_kill: false,
        })
    }

    /// Takes the cgroup that the script or the tasks are to be started in.
    pub fn confine(&mut self, cgroup: Option<Cgroup>) -> Result<(), StartFault> {
        self.processes.cgroup = cgroup;
        if let Some(cgroup) = self.processes.cgroup.as_ref().filter(|_| self.job.oom_kills_step()) {
            cgroup.enable_oom_group().or_fault(StartFault::node, "cannot set up OOMKillStep")?;
            self.memory_alarm = cgroup.memory_alarm();
        }
        Ok(())
    }

    /// Call this once the script or the tasks have been started. It delivers the signals and the
    /// suspension that were ordered earlier.
    pub fn begin(&mut self) {
        self.processes.begin_sampling(self.job.sample_interval_s());
        for (number, scope) in self.held_signals.take().unwrap_or_default() {
            self.deliver(number, scope);
        }
        self.follow_clock();
    }

    /// Keeps later signals and terms from reaching the Epilog. Call this once the job's processes
    /// are gone.
    pub fn ignore_orders(&mut self) {
        self.must_kill = true;
        self.held_signals = Some(BTreeSet::new());
    }

    /// Restarts the clock with a step's limit, which is known only once the step has joined its
    /// job.
    pub fn limit_time(&mut self, limit: Option<Duration>) {
        self.clock.restart(Instant::now(), limit);
    }

    /// Returns when the unit started or last resumed, or `None` while it is suspended or frozen.
    pub fn running_since(&self) -> Option<Instant> {
        self.clock.running_since()
    }

    /// A frozen unit may have a successor on another node, so nothing may be written to its files.
    pub fn is_frozen(&self) -> bool {
        self.clock.is_frozen()
    }

    pub fn ran_for(&self) -> Duration {
        self.clock.spent(Instant::now())
    }

    pub fn register<'w>(&'w self, wait: &mut PollSet<'w>) {
        wait.readable(self.control);
        wait.readable(&self.processes.child_exits);
        self.memory_alarm.iter().for_each(|alarm| wait.readable(alarm));
        wait.until(self.check_memory_until.map(|_| Instant::now() + MEMORY_CHECK_PAUSE));
        wait.until(self.clock.deadline(Instant::now()));
        wait.until(self.next_stop.map(|(at, _)| at));
        wait.until(self.kill_at);
        wait.until(self.freezer.as_ref().map(|freezer| freezer.next_check));
        wait.until(self.processes.next_sample());
        self.reboot.register(wait);
    }

    /// Reaps processes, reads orders and checks deadlines. Returns the reasons to end the unit that
    /// have arisen, which the caller announces and passes to `end`.
    pub fn handle_events(&mut self) -> Vec<EndReason> {
        if self.freezer.as_ref().is_some_and(|freezer| freezer.next_check <= Instant::now()) {
            self.follow_lease();
        }
        self.processes.reap();
        self.processes.sample_if_due();
        let is_due = |deadline: &mut Instant| *deadline <= Instant::now();
        self.must_kill |= self.is_out_of_memory() | self.kill_at.take_if(is_due).is_some();
        let mut endings = Vec::new();
        let mut frame = [0; FRAME_BYTES];
        endings.extend(self.reboot.take_signal().then_some(EndReason::Reboot));
        while let Ok(FRAME_BYTES) = self.control.read(&mut frame) {
            match SupervisorOrder::from_frame(&frame) {
                Some(SupervisorOrder::Stop(cause)) => {
                    let ending = EndReason::from(Cause::try_from(cause).unwrap_or_default());
                    endings.push(if self.job.step.is_some() { ending.for_steps() } else { ending });
                }
                Some(SupervisorOrder::Displaced(by)) => self.displaced_by = Some(by),
                Some(SupervisorOrder::Lost(node)) => self.lost_node = Some(node),
                Some(SupervisorOrder::Signal(order)) => self.signal(order),
                Some(SupervisorOrder::Shutdown(())) => endings.push(EndReason::Shutdown),
                Some(SupervisorOrder::Reboot(())) => {
                    self.reboot.begin();
                    endings.push(EndReason::Reboot);
                }
                Some(SupervisorOrder::Terms(terms)) => self.accept(terms),
                Some(SupervisorOrder::GpuSample(sample)) => {
                    self.processes.recorder.note_gpus(Instant::now(), sample);
                }
                Some(SupervisorOrder::MessagePart(part)) => self.message_parts += &part,
                None => {}
            }
        }
        if self.clock.deadline(Instant::now()).take_if(is_due).is_some() {
            self.limit_reached = self.clock.limit.take();
            endings.push(EndReason::TimeLimit);
        }
        if let Some((_, pause)) = self.next_stop.take_if(|(at, _)| is_due(at)) {
            self.stop_all(pause);
        }
        endings
    }

    /// Applies new terms. A step ignores their time limit, because the job's supervisor ends the
    /// step at the job's limit.
    fn accept(&mut self, terms: Terms) {
        if terms.serial <= self.last_terms || self.ending.is_some() || self.must_kill {
            return;
        }
        self.last_terms = terms.serial;
        if self.job.step.is_none() {
            self.clock.limit = self.job.hard_limit(Minutes(terms.time_limit_minutes));
            self.clock.frozen_anywhere = Duration::from_millis(terms.frozen_ms);
        }
        self.clock.set_suspended(Instant::now(), terms.suspended);
        self.follow_clock();
    }

    /// Freezes or thaws the unit according to the lease. A unit that is about to be killed is never
    /// thawed.
    pub fn follow_lease(&mut self) {
        self.freezer.take_if(|_| self.must_kill);
        let Some(freezer) = &mut self.freezer else { return };
        let is_frozen = freezer.must_freeze();
        let now = Instant::now();
        if is_frozen != self.clock.is_frozen() {
            self.clock.set_frozen(now, is_frozen);
            if !is_frozen {
                freezer.report(self.clock.frozen_for(now));
            }
            self.follow_clock();
        }
    }

    /// Stops or resumes the processes to match the clock's state. A Prolog is not affected.
    fn follow_clock(&mut self) {
        let has_begun = self.held_signals.is_none();
        let is_frozen = self.is_frozen();
        if has_begun && is_frozen != self.is_cgroup_frozen {
            let members = self.processes.cgroup.as_ref().map(|cgroup| &cgroup.members);
            self.is_cgroup_frozen =
                members.is_some_and(|members| members.set_frozen(is_frozen)) && is_frozen;
        }
        if has_begun && (self.clock.is_suspended() || is_frozen && !self.is_cgroup_frozen) {
            self.stop_all(STOP_PAUSES[0]);
        } else if self.next_stop.take().is_some() {
            self.processes.resume();
        }
    }

    fn stop_all(&mut self, pause: Duration) {
        self.processes.signal_all(&[libc::SIGSTOP]);
        self.next_stop = Some((Instant::now() + pause, (pause * 2).min(STOP_PAUSES[1])));
    }

    /// Returns the first reason for which the unit was told to end.
    pub fn ending(&self) -> Option<EndReason> {
        self.ending
    }

    /// Whether the processes must be killed now, with no further grace period.
    pub fn must_kill(&self) -> bool {
        self.must_kill
    }

    fn is_out_of_memory(&mut self) -> bool {
        if self.memory_alarm.as_ref().is_some_and(|alarm| alarm.read().is_ok()) {
            self.check_memory_until = Some(Instant::now() + MEMORY_CHECK_SPAN);
        }
        let is_out = self.check_memory_until.is_some() && self.processes.oom_kills() > 0;
        self.check_memory_until.take_if(|until| *until <= Instant::now());
        is_out
    }

    fn signal(&mut self, order: SignalOrder) {
        let message = std::mem::take(&mut self.message_parts) + &order.message;
        if order.serial <= self.last_signal {
            return;
        }
        self.last_signal = order.serial;
        if !message.is_empty() {
            return self.messages.push(message);
        }
        let asked = order.signal.unwrap_or_default();
        match &mut self.held_signals {
            Some(held) => drop(held.insert((asked.number, asked.scope()))),
            None => self.deliver(asked.number, asked.scope()),
        }
    }

    fn deliver(&self, number: u32, scope: Scope) {
        let Some(signal) = sys::signal_numbered(number) else { return };
        match (scope, self.job.step) {
            (Scope::Everything, _) | (Scope::Steps, Some(_)) => {
                self.processes.signal_all(&[signal])
            }
            (Scope::Script, None) => self.processes.signal_tasks(signal),
            (Scope::Steps, None) | (Scope::Script, Some(_)) => {}
        }
    }

    pub fn end(&mut self, ending: EndReason) {
        self.must_kill |= ending.is_immediate();
        // The order may have come with a new lease. A unit that is still frozen gets no time to
        // clean up.
        self.follow_lease();
        self.must_kill |= self.is_frozen();
        if ending == EndReason::Reboot {
            self.reboot.begin();
        }
        if self.ending.is_some() {
            return;
        }
        self.ending = Some(ending);
        if !self.must_kill {
            self.clock.set_suspended(Instant::now(), false);
            self.follow_clock();
            self.processes.signal_all(&[libc::SIGCONT, libc::SIGTERM]);
            // Signals are still held while the process tree runs a Prolog.
            let has_begun = self.held_signals.is_none() && self.processes.has_begun();
            let most = if has_begun { Duration::MAX } else { UNSTARTED_KILL_WAIT };
            self.kill_at = Some(Instant::now() + self.job.kill_wait.min(most));
        }
    }

    /// Returns the outcome `Lost` if the machine's shutdown may be why the unit's programs ended.
    pub fn lost_to_reboot(&mut self) -> Option<Outcome> {
        match self.ending {
            None => {
                let script = self.processes.tasks.first().filter(|_| self.job.step.is_none());
                self.reboot.await_signal(script);
                self.reboot.outcome()
            }
            Some(EndReason::Reboot) => self.reboot.outcome(),
            Some(_) => None,
        }
    }

    /// Kills the remaining processes, runs `epilog`, and removes the cgroup. Returns the outcome
    /// without the programs' exit status, and the number of OOM kills.
    pub fn finish(&mut self, epilog: Option<impl FnOnce(&mut ProcessTree)>) -> (Outcome, u64) {
        self.must_kill = true;
        self.next_stop = None;
        self.freezer = None;
        if self.is_frozen() && !self.is_cgroup_frozen {
            // The descendants are killed first, because the kernel sends SIGCONT to a stopped
            // process group whose parent has died.
            self.processes.signal_others(libc::SIGKILL);
        }
        self.clock.set_suspended(Instant::now(), false);
        self.processes.end_sampling();
        let mut is_gone = self.processes.kill_all(self.job.unkillable_after);
        let lost = self.lost_to_reboot();
        let oom_kills = self.processes.oom_kills();
        let (usage, curves) = self.processes.final_usage();
        let is_abrupt = self.is_frozen() || self.ending.is_some_and(EndReason::is_immediate);
        if let Some(epilog) = epilog.filter(|_| !is_abrupt) {
            epilog(&mut self.processes);
            is_gone = self.processes.kill_all(self.job.unkillable_after);
        }
        self.processes.close_session();
        self.memory_alarm = None;
        self.check_memory_until = None;
        if let Some(cgroup) = self.processes.cgroup.take() {
            // A cgroup that cannot be removed now is removed with the job's cgroup or the agent's.
            let _ = cgroup.members.remove();
        }
        let mut outcome = lost.unwrap_or_else(|| Outcome {
            out_of_memory: oom_kills > 0,
            timed_out: self.ending == Some(EndReason::TimeLimit),
            ..Outcome::default()
        });
        if !is_gone {
            outcome.detail = UNKILLABLE.into();
        } else if self.ending == Some(EndReason::Shutdown) {
            outcome.detail = SHUT_DOWN.into();
        }
        outcome.unkillable = !is_gone;
        outcome.usage = Some(usage);
        outcome.curves = curves.map(Box::new);
        (outcome, oom_kills)
    }
}

pub const UNKILLABLE: &str = "some of the job's processes outlived SIGKILL";

/// Adds the programs' exit status to the outcome from `UnitMonitor::finish`.
pub fn merge_outcomes(finished: Outcome, programs: Outcome) -> Outcome {
    if finished.kind() == outcome::Kind::Lost {
        return finished;
    }
    let Outcome { kind, exit_code, signal, detail, .. } = programs;
    let detail = if finished.detail.is_empty() { detail } else { finished.detail };
    Outcome { kind, exit_code, signal, detail, ..finished }
}
