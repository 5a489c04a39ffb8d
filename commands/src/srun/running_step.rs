//! What `srun` does about signals, failed tasks and PMI while its step runs.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::time::Duration;

use muster_client::ClusterConnection;
use muster_client::console::Exit;
use muster_proto::v1::{JobState, StepDefaults, StepView, TaskEnd, stop};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::cancel::{CancelMode, CancelOutcome, cancel};
use super::pmi::{MpiType, PmiFailure, ProcessManager};
use crate::host::signals::{CaughtSignals, Signal};
use crate::step_io::{StepConnection, StepEvent, TaskExits};
use crate::views::job::JobExitCode;

/// A second Ctrl-C within this time ends the step.
const DOUBLE_INTERRUPT: Duration = Duration::from_secs(1);
/// Tasks that fail within this time of each other are named together.
const FAILURE_GROUPING: Duration = Duration::from_millis(50);
/// How long output may take to drain once the tasks that the user ended are gone.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);

const KILLED: JobExitCode = JobExitCode { status: 0, signal: Signal::SIGKILL as u32 };

/// How `srun` treats its running step. A field that is `None` was not given, and takes the
/// cluster's default.
#[derive(Clone, Copy, Debug, Default)]
pub struct StepPolicy {
    pub mpi: Option<MpiType>,
    pub kill_on_bad_exit: Option<bool>,
    /// How long the other tasks may run after the first one ends. Zero means no limit.
    pub wait: Option<Duration>,
    pub forward_interrupt: bool,
    pub quit_on_interrupt: bool,
    /// Whether `srun` runs inside an existing job. SIGTERM may then mean that the job is ending, so
    /// the tasks keep their grace period.
    pub within_job: bool,
}

impl StepPolicy {
    /// Fills the unset fields from `MpiDefault`, `KillOnBadExit` and `WaitTime`.
    pub fn or(self, defaults: &StepDefaults) -> Self {
        Self {
            mpi: self.mpi.or(MpiType::parse(&defaults.mpi)),
            kill_on_bad_exit: self.kill_on_bad_exit.or(Some(defaults.kill_on_bad_exit)),
            wait: self.wait.or(Some(Duration::from_secs(defaults.wait_s.into()))),
            ..self
        }
    }
}

pub enum StepEnding {
    Over(JobExitCode),
    /// The terminal is gone, and the step goes on without it.
    Detached,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StepTimer {
    NameFailures,
    StragglersOverdue,
    Leave,
}

/// Supervises a step from the side of `srun`. [`Self::run`] takes the step's events and the
/// process's signals, cancels the step when they call for it, and returns how the step ended.
pub struct StepMonitor {
    step_io: StepConnection,
    connection: ClusterConnection,
    policy: StepPolicy,
    quiet: bool,
    pmi: Option<ProcessManager>,
    exits: TaskExits,
    timers: Vec<(Instant, StepTimer)>,
    last_interrupt: Option<Instant>,
    cancel_mode: Option<CancelMode>,
    cancellations: JoinSet<CancelOutcome>,
    /// Whether a signal or a closed pipe asked for the end.
    user_ended: bool,
    said_aborted: bool,
    /// The lost nodes that have been named.
    said_lost: BTreeSet<String>,
    /// The exit code for the reason that `srun` ended the step. It overrides the tasks' own exit
    /// codes.
    forced_result: Option<JobExitCode>,
}

impl StepMonitor {
    pub fn new(
        step_io: StepConnection,
        connection: &ClusterConnection,
        policy: StepPolicy,
        quiet: bool,
    ) -> Self {
        Self {
            pmi: ProcessManager::new(policy.mpi.unwrap_or_default(), &step_io.layout),
            step_io,
            connection: connection.clone(),
            policy,
            quiet,
            exits: TaskExits::default(),
            timers: Vec::new(),
            last_interrupt: None,
            cancel_mode: None,
            cancellations: JoinSet::new(),
            user_ended: false,
            said_aborted: false,
            said_lost: BTreeSet::new(),
            forced_result: None,
        }
    }

    /// Calls `on_success` once every task has succeeded, which is before the log has the step's end.
    pub async fn run(
        mut self,
        signals: &mut CaughtSignals,
        on_success: impl FnOnce(),
    ) -> StepEnding {
        self.serve_pmi(|_| Ok(()));
        loop {
            let (due, timer) = self.timers.iter().min_by_key(|(due, _)| due).copied().unzip();
            tokio::select! {
                event = self.step_io.next() => match event {
                    StepEvent::Drained => break,
                    StepEvent::HungUp => return StepEnding::Detached,
                    StepEvent::Unwritable(_) if self.step_io.has_terminal() => return StepEnding::Detached,
                    event => self.take(event),
                },
                signal = signals.next() => match signal {
                    Signal::SIGHUP if self.step_io.has_terminal() => return StepEnding::Detached,
                    Signal::SIGINT if self.user_ended => {
                        self.inform("job abort in progress");
                        return StepEnding::Over(JobExitCode { status: 0, signal: signal as u32 });
                    }
                    signal => self.signalled(signal),
                },
                Some(Ok(outcome)) = self.cancellations.join_next() => self.cancelled(outcome),
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    self.timers.retain(|(_, other)| Some(*other) != timer);
                    match timer {
                        Some(StepTimer::NameFailures) => self.name_failures(),
                        Some(StepTimer::StragglersOverdue) => self.end_stragglers(),
                        _ => return StepEnding::Over(self.forced_result.unwrap_or(KILLED)),
                    }
                }
            }
        }
        self.name_failures();
        if self.has_succeeded() {
            on_success();
        }
        signals.unless_terminated(self.step_io.wait_until_logged()).await;
        self.name_lost_nodes();
        let StepConnection { step, layout, .. } = &self.step_io;
        let result = self.exits.result(step);
        let abnormal_end = self.exits.abnormal_end(step, layout);
        self.step_io.say(abnormal_end);
        StepEnding::Over(self.forced_result.unwrap_or(result))
    }

    fn has_succeeded(&self) -> bool {
        let step = &self.step_io.step;
        let result = self.forced_result.unwrap_or_else(|| self.exits.result(step));
        self.exits.is_complete(step) && result == JobExitCode::default()
    }

    fn take(&mut self, event: StepEvent) {
        match event {
            StepEvent::Ended(end) => self.task_ended(end),
            StepEvent::Pmi(chunk) => self.serve_pmi(|server| server.receive(&chunk)),
            StepEvent::Step(..) => self.step_changed(&self.step_io.step.clone()),
            StepEvent::Unwritable(error) if error.kind() == ErrorKind::BrokenPipe => {
                self.said_aborted = true;
                self.forced_result
                    .get_or_insert(JobExitCode { status: 0, signal: Signal::SIGPIPE as u32 });
                self.end_for_user(CancelMode::Kill);
            }
            StepEvent::Unwritable(error) => self.fail(Exit::from(error)),
            StepEvent::Failed(cause) => self.fail(Exit::error(cause)),
            StepEvent::Lagged => {
                self.step_io.say(Exit::error("some output was lost while a node was out of reach"))
            }
            StepEvent::HungUp | StepEvent::Drained => {}
        }
    }

    fn task_ended(&mut self, end: TaskEnd) {
        let rank = end.rank;
        let Some(failed) = self.exits.add(end) else { return };
        self.after(FAILURE_GROUPING, StepTimer::NameFailures);
        if let Some(wait) = self.policy.wait.filter(|wait| !wait.is_zero()) {
            self.after(wait, StepTimer::StragglersOverdue);
        }
        if failed && self.policy.kill_on_bad_exit == Some(true) {
            self.terminate(CancelMode::Stop);
        }
        self.serve_pmi(|server| server.end(rank, failed));
    }

    fn step_changed(&mut self, step: &StepView) {
        self.name_lost_nodes();
        let from_outside = step.stop.as_ref().filter(|_| self.cancel_mode.is_none());
        if from_outside.is_some_and(|stop| stop.cause() != stop::Cause::Finished) {
            self.say_aborted();
            self.pmi = None;
            if self.step_io.layout.units().len() > 1 {
                // The other components cannot go on without this one.
                self.cancel(CancelMode::Stop);
            }
        }
        if step.state() != JobState::Running && self.user_ended {
            self.after(DRAIN_TIMEOUT, StepTimer::Leave);
        }
    }

    fn serve_pmi(&mut self, serve: impl FnOnce(&mut ProcessManager) -> Result<(), PmiFailure>) {
        let Some(server) = &mut self.pmi else { return };
        let result = serve(server);
        server.answers().into_iter().for_each(|chunk| self.step_io.answer_pmi(chunk));
        let Err(failure) = result else { return };
        let is_last = self.exits.is_complete(&self.step_io.step);
        self.pmi = None;
        self.name_failures();
        let ended = self.exits.result(&self.step_io.step);
        self.forced_result = match failure {
            PmiFailure::ExitedEarly(_) if is_last => return,
            PmiFailure::ExitedEarly(_) => Some(ended),
            PmiFailure::Aborted { code, .. } => {
                Some(JobExitCode { status: code.into(), signal: 0 })
            }
            _ => Some(JobExitCode::FAILURE),
        };
        self.step_io.say(Exit::error(failure));
        self.terminate(CancelMode::Stop);
    }

    fn signalled(&mut self, signal: Signal) {
        match signal {
            Signal::SIGWINCH | Signal::SIGCONT => self.step_io.refresh_terminal(),
            Signal::SIGINT => self.interrupted(),
            Signal::SIGTERM if self.policy.within_job && !self.user_ended => {
                self.force_termination(CancelMode::Stop)
            }
            Signal::SIGHUP | Signal::SIGQUIT | Signal::SIGTERM => {
                self.force_termination(CancelMode::Kill)
            }
            other => self.step_io.signal(other),
        }
    }

    fn interrupted(&mut self) {
        let again = self
            .last_interrupt
            .replace(Instant::now())
            .is_some_and(|last| last.elapsed() < DOUBLE_INTERRUPT);
        let ends = again || self.policy.quit_on_interrupt;
        if !ends && !self.policy.forward_interrupt {
            self.inform("interrupt (one more within 1 sec to abort)");
            return self.say_states();
        }
        self.inform(format_args!("sending Ctrl-C to StepId={}", self.step_io.layout.id()));
        self.step_io.signal(Signal::SIGINT);
        if ends {
            self.forced_result
                .get_or_insert(JobExitCode { status: 0, signal: Signal::SIGINT as u32 });
            self.force_termination(CancelMode::Stop);
        }
    }

    fn force_termination(&mut self, cancel_mode: CancelMode) {
        if !self.user_ended {
            self.inform("forcing job termination");
            self.say_aborted();
        }
        self.end_for_user(cancel_mode);
    }

    fn end_for_user(&mut self, cancel_mode: CancelMode) {
        self.user_ended = true;
        self.cancel(cancel_mode);
        self.step_changed(&self.step_io.step.clone());
    }

    fn cancelled(&mut self, outcome: CancelOutcome) {
        let kills = self.cancel_mode == Some(CancelMode::Kill);
        if outcome == CancelOutcome::Unanswered {
            self.step_io.signal(if kills { Signal::SIGKILL } else { Signal::SIGTERM });
        }
        if outcome != CancelOutcome::Refused && kills && self.user_ended {
            self.after(DRAIN_TIMEOUT, StepTimer::Leave);
        }
    }

    fn end_stragglers(&mut self) {
        if let Some(wait) =
            self.policy.wait.take().filter(|_| !self.exits.is_complete(&self.step_io.step))
        {
            self.inform(format_args!("First task exited {}s ago", wait.as_secs()));
            self.say_states();
            self.terminate(CancelMode::Kill);
        }
    }

    fn fail(&mut self, lines: Exit) {
        self.step_io.say(lines);
        self.forced_result.get_or_insert(JobExitCode::FAILURE);
        self.terminate(CancelMode::Kill);
    }

    fn terminate(&mut self, cancel_mode: CancelMode) {
        if self.cancel_mode.is_none() && !self.exits.is_complete(&self.step_io.step) {
            self.name_failures();
            self.inform(format_args!("Terminating StepId={}", self.step_io.layout.id()));
        }
        self.cancel(cancel_mode);
    }

    fn cancel(&mut self, cancel_mode: CancelMode) {
        if self.cancel_mode < Some(cancel_mode) && !self.exits.is_complete(&self.step_io.step) {
            self.cancel_mode = Some(cancel_mode);
            self.pmi = None;
            self.cancellations.spawn_local(cancel(
                self.connection.clone(),
                self.step_io.layout.units(),
                cancel_mode,
            ));
        }
    }

    /// Reports the tasks that have failed, unless `srun` itself ended them.
    fn name_failures(&mut self) {
        let failures = self.exits.failures(&self.step_io.layout);
        if self.forced_result.is_none() {
            self.step_io.say(failures);
        }
    }

    fn name_lost_nodes(&mut self) {
        for node in self.step_io.step.lost_nodes.clone() {
            if self.said_lost.insert(node.clone()) {
                self.step_io.say(Exit::error(format_args!("Node failure on {node}")));
            }
        }
    }

    fn say_states(&mut self) {
        if !self.quiet {
            self.step_io.say(self.exits.states(&self.step_io.layout));
        }
    }

    fn say_aborted(&mut self) {
        if !std::mem::replace(&mut self.said_aborted, true) {
            self.inform("Job step aborted: Waiting for job step to finish.");
        }
    }

    fn inform(&mut self, message: impl std::fmt::Display) {
        if !self.quiet {
            self.step_io.say(Exit::default().and_named(message));
        }
    }

    /// Starts a timer, unless it is already running.
    fn after(&mut self, wait: Duration, timer: StepTimer) {
        if self.timers.iter().all(|(_, running)| *running != timer) {
            self.timers.push((Instant::now() + wait, timer));
        }
    }
}
