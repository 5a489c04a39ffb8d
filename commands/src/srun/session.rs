//! `srun` while its step runs: what it does about signals, failed tasks and PMI.

use std::io::ErrorKind;
use std::time::Duration;

use muster_client::Connection;
use muster_client::console::Exit;
use muster_proto::v1::{Chunk, JobState, StepDefaults, StepView, TaskEnd, stop};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::cancel::{Force, Verdict, cancel};
use super::pmi::{self, Failure};
use crate::attach::{Attachment, Event, Tally};
use crate::signals::{Signal, Signals};
use crate::views::job::ExitCode;

/// A second Ctrl-C within this time ends the step.
const DOUBLE_INTERRUPT: Duration = Duration::from_secs(1);
/// Tasks that fail within this time of each other are named together.
const GATHERING: Duration = Duration::from_millis(50);
/// How long output may take to drain once the tasks that the user ended are gone.
const DRAINING: Duration = Duration::from_secs(3);

const KILLED: ExitCode = ExitCode { status: 0, signal: Signal::SIGKILL as u32 };

/// What is `None` was not given, and is the cluster's to say.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    pub pmi: Option<bool>,
    pub kill_on_bad_exit: Option<bool>,
    /// Zero is for ever.
    pub wait: Option<Duration>,
    pub forward_interrupt: bool,
    pub quit_on_interrupt: bool,
    /// There SIGTERM may be the start of the job's own end, and the tasks keep their time to finish.
    pub within_job: bool,
}

impl Policy {
    /// Takes what is still open from `MpiDefault`, `KillOnBadExit` and `WaitTime`.
    pub fn or(self, defaults: &StepDefaults) -> Self {
        Self {
            pmi: self.pmi.or(Some(defaults.mpi == "pmi2")),
            kill_on_bad_exit: self.kill_on_bad_exit.or(Some(defaults.kill_on_bad_exit)),
            wait: self.wait.or(Some(Duration::from_secs(defaults.wait_s.into()))),
            ..self
        }
    }
}

pub enum Ending {
    Over(ExitCode),
    /// The terminal is gone, and the step goes on without it.
    Detached,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Timer {
    NameFailures,
    StragglersOverdue,
    Leave,
}

pub struct Session {
    attachment: Attachment,
    connection: Connection,
    policy: Policy,
    quiet: bool,
    pmi: Option<pmi::Server>,
    tally: Tally,
    timers: Vec<(Instant, Timer)>,
    last_interrupt: Option<Instant>,
    force: Option<Force>,
    cancellations: JoinSet<Verdict>,
    /// Whether a signal or a closed pipe asked for the end.
    user_ended: bool,
    said_aborted: bool,
    /// Why `srun` ended the step, which counts for more than how that ended the tasks.
    verdict: Option<ExitCode>,
}

impl Session {
    pub fn new(
        attachment: Attachment,
        connection: &Connection,
        policy: Policy,
        quiet: bool,
    ) -> Self {
        let layout = &attachment.layout;
        Self {
            pmi: (policy.pmi == Some(true)).then(|| pmi::Server::new(layout.id(), layout.places())),
            attachment,
            connection: connection.clone(),
            policy,
            quiet,
            tally: Tally::default(),
            timers: Vec::new(),
            last_interrupt: None,
            force: None,
            cancellations: JoinSet::new(),
            user_ended: false,
            said_aborted: false,
            verdict: None,
        }
    }

    pub async fn run(mut self, signals: &mut Signals) -> Ending {
        loop {
            let (due, timer) = self.timers.iter().min_by_key(|(due, _)| due).copied().unzip();
            tokio::select! {
                event = self.attachment.next() => match event {
                    Event::Drained => break,
                    Event::HungUp => return Ending::Detached,
                    Event::Unwritable(_) if self.attachment.has_terminal() => return Ending::Detached,
                    event => self.take(event),
                },
                signal = signals.next() => match signal {
                    Signal::SIGHUP if self.attachment.has_terminal() => return Ending::Detached,
                    Signal::SIGINT if self.user_ended => {
                        self.inform("job abort in progress");
                        return Ending::Over(ExitCode { status: 0, signal: signal as u32 });
                    }
                    signal => self.signalled(signal),
                },
                Some(Ok(verdict)) = self.cancellations.join_next() => self.cancelled(verdict),
                () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {
                    self.timers.retain(|(_, other)| Some(*other) != timer);
                    match timer {
                        Some(Timer::NameFailures) => self.name_failures(),
                        Some(Timer::StragglersOverdue) => self.end_stragglers(),
                        _ => return Ending::Over(self.verdict.unwrap_or(KILLED)),
                    }
                }
            }
        }
        self.name_failures();
        signals.unless_ended(self.attachment.recorded()).await;
        let Attachment { step, layout, .. } = &self.attachment;
        let (result, mishap) = (self.tally.result(step), self.tally.mishap(step, layout));
        self.attachment.say(mishap);
        Ending::Over(self.verdict.unwrap_or(result))
    }

    fn take(&mut self, event: Event) {
        match event {
            Event::Ended(end) => self.task_ended(end),
            Event::Pmi(chunk) => self.serve_pmi(|server| server.receive(chunk.rank, &chunk.data)),
            Event::Step(step) => self.step_changed(&step),
            Event::Unwritable(error) if error.kind() == ErrorKind::BrokenPipe => {
                self.said_aborted = true;
                self.verdict.get_or_insert(ExitCode { status: 0, signal: Signal::SIGPIPE as u32 });
                self.end_for_user(Force::Kill);
            }
            Event::Unwritable(error) => self.fail(Exit::from(error)),
            Event::Failed(cause) => self.fail(Exit::error(cause)),
            Event::Lagged => self
                .attachment
                .say(Exit::error("some output was lost while a node was out of reach")),
            Event::HungUp | Event::Drained => {}
        }
    }

    fn task_ended(&mut self, end: TaskEnd) {
        let rank = end.rank;
        let Some(failed) = self.tally.add(end) else { return };
        self.after(GATHERING, Timer::NameFailures);
        if let Some(wait) = self.policy.wait.filter(|wait| !wait.is_zero()) {
            self.after(wait, Timer::StragglersOverdue);
        }
        if failed && self.policy.kill_on_bad_exit == Some(true) {
            self.terminate(Force::Stop);
        }
        self.serve_pmi(|server| server.end(rank, failed));
    }

    fn step_changed(&mut self, step: &StepView) {
        let from_outside = step.stop.as_ref().filter(|_| self.force.is_none());
        if from_outside.is_some_and(|stop| stop.cause() != stop::Cause::Finished) {
            self.say_aborted();
            self.pmi = None;
        }
        if step.state() != JobState::Running && self.user_ended {
            self.after(DRAINING, Timer::Leave);
        }
    }

    fn serve_pmi(&mut self, serve: impl FnOnce(&mut pmi::Server) -> Result<(), Failure>) {
        let Some(server) = &mut self.pmi else { return };
        let result = serve(server);
        for (rank, data) in server.answers() {
            self.attachment.answer_pmi(Chunk { rank, data: data.into() });
        }
        let Err(failure) = result else { return };
        let is_last = self.tally.is_complete(&self.attachment.step);
        self.pmi = None;
        self.name_failures();
        let ended = self.tally.result(&self.attachment.step);
        self.verdict = match failure {
            Failure::Deserted(_) if is_last => return,
            Failure::Deserted(_) => Some(ended),
            Failure::Aborted { code, .. } => Some(ExitCode { status: code.into(), signal: 0 }),
            _ => Some(ExitCode::FAILURE),
        };
        self.attachment.say(Exit::error(failure));
        self.terminate(Force::Stop);
    }

    fn signalled(&mut self, signal: Signal) {
        match signal {
            Signal::SIGWINCH | Signal::SIGCONT => self.attachment.refresh_terminal(),
            Signal::SIGINT => self.interrupted(),
            Signal::SIGTERM if self.policy.within_job && !self.user_ended => {
                self.force_termination(Force::Stop)
            }
            Signal::SIGHUP | Signal::SIGQUIT | Signal::SIGTERM => {
                self.force_termination(Force::Kill)
            }
            other => self.attachment.signal(other),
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
        self.inform(format_args!("sending Ctrl-C to StepId={}", self.attachment.layout.id()));
        self.attachment.signal(Signal::SIGINT);
        if ends {
            self.verdict.get_or_insert(ExitCode { status: 0, signal: Signal::SIGINT as u32 });
            self.force_termination(Force::Stop);
        }
    }

    fn force_termination(&mut self, force: Force) {
        if !self.user_ended {
            self.inform("forcing job termination");
            self.say_aborted();
        }
        self.end_for_user(force);
    }

    fn end_for_user(&mut self, force: Force) {
        self.user_ended = true;
        self.cancel(force);
        self.step_changed(&self.attachment.step.clone());
    }

    fn cancelled(&mut self, verdict: Verdict) {
        let kills = self.force == Some(Force::Kill);
        if verdict == Verdict::Unanswered {
            self.attachment.signal(if kills { Signal::SIGKILL } else { Signal::SIGTERM });
        }
        if verdict != Verdict::Refused && kills && self.user_ended {
            self.after(DRAINING, Timer::Leave);
        }
    }

    fn end_stragglers(&mut self) {
        if let Some(wait) =
            self.policy.wait.take().filter(|_| !self.tally.is_complete(&self.attachment.step))
        {
            self.inform(format_args!("First task exited {}s ago", wait.as_secs()));
            self.say_states();
            self.terminate(Force::Kill);
        }
    }

    fn fail(&mut self, lines: Exit) {
        self.attachment.say(lines);
        self.verdict.get_or_insert(ExitCode::FAILURE);
        self.terminate(Force::Kill);
    }

    fn terminate(&mut self, force: Force) {
        if self.force.is_none() && !self.tally.is_complete(&self.attachment.step) {
            self.name_failures();
            self.inform(format_args!("Terminating StepId={}", self.attachment.layout.id()));
        }
        self.cancel(force);
    }

    fn cancel(&mut self, force: Force) {
        if self.force < Some(force) && !self.tally.is_complete(&self.attachment.step) {
            (self.force, self.pmi) = (Some(force), None);
            self.cancellations.spawn_local(cancel(
                self.connection.clone(),
                self.attachment.layout.unit,
                force,
            ));
        }
    }

    /// Tasks that `srun` ended for its own reason are not blamed.
    fn name_failures(&mut self) {
        let failures = self.tally.failures(&self.attachment.layout);
        if self.verdict.is_none() {
            self.attachment.say(failures);
        }
    }

    fn say_states(&mut self) {
        if !self.quiet {
            self.attachment.say(self.tally.states(&self.attachment.layout));
        }
    }

    fn say_aborted(&mut self) {
        if !std::mem::replace(&mut self.said_aborted, true) {
            self.inform("Job step aborted: Waiting for job step to finish.");
        }
    }

    fn inform(&mut self, message: impl std::fmt::Display) {
        if !self.quiet {
            self.attachment.say(Exit::default().and_named(message));
        }
    }

    /// A timer that is running is not put off.
    fn after(&mut self, wait: Duration, timer: Timer) {
        if self.timers.iter().all(|(_, running)| *running != timer) {
            self.timers.push((Instant::now() + wait, timer));
        }
    }
}
