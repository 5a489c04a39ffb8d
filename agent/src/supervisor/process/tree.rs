//! A unit's process tree: the script or the tasks, and all their descendants.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::ffi::c_int;
use std::io;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use muster_proto::v1::{LiveUsage, Usage, UseCurves, outcome};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::Signal::SIGCHLD;
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::time::TimeValLike;

use super::curves::CurveRecorder;
use super::pam::PamSession;
use super::resident::{MemoryPeaks, SampleSchedule};
use super::start::{TaskProcess, TaskSetup};
use crate::cgroup::Cgroup;
use crate::machine::process::{catches, cpu_time, descendants, memory_of, signal_each};
use crate::supervisor::fault::{OrFault, StartFault};
use crate::supervisor::job::LaunchedJob;
use crate::supervisor::sys;
use crate::supervisor::sys::wait_for;

/// How long all the `TaskEpilog`s of a unit may take together.
pub const TASK_EPILOG_LIMIT: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Starts, signals, reaps and measures a unit's processes. `tasks` are the supervisor's direct
/// children: the script, a step's tasks, or a hook.
///
/// Call `start` for each, `reap` whenever `child_exits` is readable, and `kill_all` at the end.
pub struct ProcessTree {
    pub tasks: Vec<TaskProcess>,
    pub cgroup: Option<Cgroup>,
    /// Becomes readable after SIGCHLD.
    pub child_exits: SignalFd,
    /// Under `UsePAM`, the session that new processes join.
    session: Option<PamSession>,
    peaks: MemoryPeaks,
    pub recorder: CurveRecorder,
    /// This is `None` except while a script or tasks run.
    schedule: Option<SampleSchedule>,
}

impl ProcessTree {
    pub fn new(cgroup: Option<Cgroup>) -> Result<Self, StartFault> {
        let flags = SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK;
        let child_exits = SignalFd::with_flags(&SIGCHLD.into(), flags)
            .or_fault(StartFault::node, "cannot watch for SIGCHLD")?;
        Ok(Self {
            tasks: Vec::new(),
            cgroup,
            child_exits,
            session: None,
            peaks: MemoryPeaks::default(),
            recorder: CurveRecorder::new(Instant::now(), 0),
            schedule: None,
        })
    }

    /// Starts afresh for a hook. The unit's curves go on.
    pub fn renew(&mut self, cgroup: Option<Cgroup>) -> Result<(), StartFault> {
        self.recorder = std::mem::replace(self, Self::new(cgroup)?).recorder;
        Ok(())
    }

    /// Under `UsePAM`, all that is started from now until `close_session` runs in one PAM session.
    pub fn open_session(&mut self, job: &LaunchedJob) -> Result<(), StartFault> {
        let session = job.site.uses_pam.then(|| PamSession::open(job)).transpose();
        self.session = session.or_fault(fault_of_start(job), "cannot start a PAM session")?;
        Ok(())
    }

    pub fn close_session(&mut self) {
        self.session = None;
    }

    /// Starts a process in the cgroup and the PAM session, which does not count as a task.
    pub fn spawn(
        &self,
        job: &LaunchedJob,
        keep: &[RawFd],
        body: impl FnOnce(&TaskSetup) -> Result<Infallible, StartFault>,
    ) -> io::Result<TaskProcess> {
        let session = self.session.as_ref();
        let keep = [keep, session.map(PamSession::descriptor).as_slice()].concat();
        TaskProcess::start(job, self.cgroup.as_ref(), &keep, |setup| {
            session.map_or(Ok(()), |session| session.join(job))?;
            body(setup)
        })
    }

    pub fn start(
        &mut self,
        job: &LaunchedJob,
        keep: &[RawFd],
        body: impl FnOnce(&TaskSetup) -> Result<Infallible, StartFault>,
    ) -> Result<(), StartFault> {
        let task = self.spawn(job, keep, body);
        self.tasks.push(task.or_fault(fault_of_start(job), "cannot start a process")?);
        Ok(())
    }

    /// Whether any task has finished its setup, successfully or not.
    pub fn has_begun(&mut self) -> bool {
        self.tasks.iter_mut().any(|task| task.progress().is_some())
    }

    /// Reaps whatever has ended. Returns whether any descendant is left.
    pub fn reap(&mut self) -> bool {
        while let Ok(Some(_)) = self.child_exits.read_signal() {}
        loop {
            let pid = match sys::next_ended() {
                Ok(Some(pid)) => pid,
                Ok(None) => return true,
                Err(_) => return false,
            };
            let mut task =
                self.tasks.iter_mut().find(|task| task.process.pid == pid && task.status.is_none());
            if let Some(task) = &mut task {
                task.caught_sigterm = catches(pid.as_raw(), libc::SIGTERM);
            }
            let traffic = crate::machine::process::traffic_of(pid.as_raw());
            let Ok((status, high_water_bytes)) = sys::reap(pid) else { return true };
            self.peaks.reaped(pid.as_raw(), high_water_bytes, traffic);
            if let Some(task) = task {
                task.status = Some(status);
            }
        }
    }

    pub fn signal_tasks(&self, signal: c_int) {
        self.tasks.iter().for_each(|task| task.signal(signal));
    }

    /// Signals the tasks first, or a shell could see its child die and carry on. The other
    /// processes are listed before that, so that the signal spares a program that a handler starts
    /// to save its work.
    pub fn signal_all(&self, signals: &[c_int]) {
        let listed = self.others();
        signals.iter().for_each(|&signal| self.signal_tasks(signal));
        if !listed.is_empty() {
            signal_each(|| &listed & &self.others(), signals);
        }
    }

    /// Resumes the tasks last, or a shell could see that its child is stopped and take the
    /// terminal.
    pub fn resume(&self) {
        self.signal_others(libc::SIGCONT);
        self.signal_tasks(libc::SIGCONT);
    }

    pub fn signal_others(&self, signal: c_int) {
        signal_each(|| self.others(), &[signal]);
    }

    fn others(&self) -> BTreeSet<i32> {
        let mut pids = self.members();
        for task in self.tasks.iter().filter(|task| task.status.is_none()) {
            pids.remove(&task.process.pid.as_raw());
        }
        pids
    }

    /// Sends SIGKILL until no process is left. Returns whether that took less than `limit`.
    pub fn kill_all(&mut self, limit: Duration) -> bool {
        let deadline = Instant::now() + limit;
        let mut pause = FIRST_PAUSE;
        while self.reap() || self.cgroup_members().is_some_and(|pids| !pids.is_empty()) {
            if Instant::now() > deadline {
                return false;
            }
            self.signal_tasks(libc::SIGKILL);
            if let Some(cgroup) = &self.cgroup {
                cgroup.members.kill();
            }
            // Reading all of /proc is slow, so it is a fallback. It is needed because a job that
            // runs as root can leave its cgroup.
            if self.cgroup.is_none() || pause > FIRST_PAUSE {
                signal_each(descendants, &[libc::SIGKILL]);
            }
            if !wait_for(&[&self.child_exits], Some(Instant::now() + pause)) {
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
        }
        true
    }

    /// Runs `epilog` for each task that had begun, with the task's index and pid, and waits for all
    /// of these runs.
    pub fn run_task_epilogs(
        &mut self,
        job: &LaunchedJob,
        epilog: impl Fn(&TaskSetup, usize, u32) -> Result<Infallible, StartFault>,
    ) {
        self.cgroup.iter_mut().for_each(Cgroup::stop_cloning_into);
        let mut epilogs = Vec::new();
        for index in 0..self.tasks.len() {
            let task = &mut self.tasks[index];
            let pid = task.process.pid.as_raw() as u32;
            if task.progress().is_some_and(|progress| progress.kind() == outcome::Kind::Ran) {
                let body = |setup: &TaskSetup| epilog(setup, index, pid);
                epilogs.extend(self.spawn(job, &[], body));
            }
        }
        let deadline = Instant::now() + TASK_EPILOG_LIMIT;
        for run in epilogs {
            run.process.pidfd.wait(deadline.saturating_duration_since(Instant::now()));
        }
    }

    fn members(&self) -> BTreeSet<i32> {
        match self.tasks.is_empty() {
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

    /// Starts sampling. Call this once all tasks have been started.
    pub fn begin_sampling(&mut self, interval_s: u32) {
        self.recorder.begin(Instant::now());
        self.peaks = MemoryPeaks::new(self.tasks.iter().map(|task| task.process.pid.as_raw()));
        self.schedule =
            (!self.tasks.is_empty()).then(|| SampleSchedule::start(Instant::now(), interval_s));
    }

    pub fn next_sample(&self) -> Option<Instant> {
        self.schedule.as_ref().map(|schedule| schedule.due)
    }

    pub fn sample_if_due(&mut self) {
        let now = Instant::now();
        let Some(mut schedule) = self.schedule.take_if(|schedule| schedule.due <= now) else {
            return;
        };
        let spent = || {
            let (user_us, system_us) = rusage(UsageWho::RUSAGE_SELF);
            Duration::from_micros(user_us + system_us)
        };
        let before = spent();
        self.sample_running();
        schedule.advance(now, spent().saturating_sub(before));
        self.schedule = Some(schedule);
    }

    /// Takes the last sample. Call this before the remaining processes are killed.
    pub fn end_sampling(&mut self) {
        if self.schedule.take().is_some() {
            let left = if self.reap() { self.members() } else { BTreeSet::new() };
            self.sample(&left);
        }
    }

    /// Takes a sample that the curves may use too. Returns the processes.
    fn sample_running(&mut self) -> BTreeSet<i32> {
        let running = self.members();
        self.sample(&running);
        let now = Instant::now();
        if self.recorder.is_due(now) {
            let (user_us, system_us) = self.cpu_time(&running);
            self.recorder.note(now, user_us + system_us, Some(self.peaks.now_bytes));
        }
        running
    }

    fn sample(&mut self, pids: &BTreeSet<i32>) {
        let processes = pids.iter().filter_map(|&pid| Some((pid, memory_of(pid)?))).collect();
        self.peaks.sample(&processes, self.cgroup.as_ref().and_then(Cgroup::charge));
    }

    /// Call this once the processes are gone. `Resident.max_rank` is a task's index on this node.
    pub fn final_usage(&mut self) -> (Usage, Option<UseCurves>) {
        let usage = self.usage_with(&BTreeSet::new());
        let now = Instant::now();
        if !self.tasks.is_empty() {
            self.recorder.note(now, usage.user_us + usage.system_us, None);
        }
        (usage, self.recorder.curves(now))
    }

    /// For a node that holds a job and does not run its script.
    pub fn live_gpu_usage(&mut self) -> LiveUsage {
        LiveUsage {
            usage: self.recorder.gpus.map(|gpus| Usage { gpus: Some(gpus), ..Usage::default() }),
            curves: self.recorder.curves(Instant::now()),
            ..LiveUsage::default()
        }
    }

    pub fn live_usage(&mut self) -> LiveUsage {
        let running = self.sample_running();
        LiveUsage {
            curves: self.recorder.curves(Instant::now()),
            usage: Some(self.usage_with(&running)),
            memory_bytes: self.peaks.now_bytes,
            tasks: self.tasks.len() as u32,
            in_prolog: false,
            task_pids: Vec::from_iter(
                self.tasks.iter().map(|task| task.status.map_or(task.process.pid.as_raw(), |_| 0)),
            ),
            pids: running.into_iter().collect(),
        }
    }

    /// User and system time, in microseconds.
    fn cpu_time(&self, running: &BTreeSet<i32>) -> (u64, u64) {
        let counted = || {
            let ended = rusage(UsageWho::RUSAGE_CHILDREN);
            let running = cpu_time(running);
            (ended.0 + running.0, ended.1 + running.1)
        };
        self.cgroup.as_ref().and_then(Cgroup::cpu_time).unwrap_or_else(counted)
    }

    fn usage_with(&self, running: &BTreeSet<i32>) -> Usage {
        let (user_us, system_us) = self.cpu_time(running);
        let [virtual_size, read, written] = self.peaks.size_and_traffic();
        Usage {
            user_us,
            system_us,
            peak_memory_bytes: self.peaks.whole_bytes(),
            resident: self.peaks.resident(),
            virtual_size,
            read,
            written,
            gpus: self.recorder.gpus,
        }
    }
}

/// A step's failure is the job's fault, because a step may ask for any number of processes, in a
/// cgroup that its job may have filled.
fn fault_of_start(job: &LaunchedJob) -> fn(String) -> StartFault {
    if job.step.is_some() { StartFault::job } else { StartFault::node }
}

/// User and system time, in microseconds.
fn rusage(who: UsageWho) -> (u64, u64) {
    getrusage(who).map_or((0, 0), |usage| {
        (usage.user_time().num_microseconds() as u64, usage.system_time().num_microseconds() as u64)
    })
}
