//! Reduces the end of an attempt or a step to its cause.

use std::fmt;

use muster_proto::v1::stop::Cause;
use muster_proto::v1::{FailedTask, JobState, JobView, StepView, Stop, outcome};
use muster_slurm::syntax::signal;

use crate::describe;

/// What a shell adds to the number of a signal that ended its command.
const SHELL_SIGNAL_BASE: u32 = 128;
const SIGINT: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    OutOfMemory,
    TimeLimit,
    LostNode,
    Launch,
    Signal(u32),
    Exit(u32),
    /// Somebody or something ended it, for a cause that no other variant has.
    Stopped(Cause),
}

impl Failure {
    /// `None` if the attempt has completed, or has not ended.
    pub fn of_job(job: &JobView) -> Option<Self> {
        job.end_ms?;
        let stop = job.stop.as_ref().map(Stop::cause).filter(|cause| *cause != Cause::Finished);
        Some(match (job.state(), stop) {
            (JobState::Completed, _) => return None,
            (JobState::OutOfMemory, _) => Self::OutOfMemory,
            (JobState::NodeFail, _) => Self::LostNode,
            (_, Some(cause)) => Self::Stopped(cause),
            (JobState::Timeout, _) => Self::TimeLimit,
            // An imported job has only its state.
            (JobState::Cancelled, _) => Self::Stopped(Cause::Cancelled),
            (JobState::Preempted, _) => Self::Stopped(Cause::Preempted),
            (JobState::Deadline, _) => Self::Stopped(Cause::Deadline),
            _ => match job.outcome.as_ref().filter(|it| it.kind() == outcome::Kind::Ran) {
                Some(ran) => Self::of_exit(ran.exit_code, ran.signal)?,
                None => Self::Launch,
            },
        })
    }

    /// `None` unless the step failed by itself, and not because it or its job was told to end.
    pub fn of_step(job: &JobView, step: &StepView) -> Option<Self> {
        let outcome = step.outcome.as_ref()?;
        Some(match (step.state(), &outcome.first_failure) {
            _ if outcome.kind() == outcome::Kind::JobFault => Self::Launch,
            (_, Some(task)) if task.out_of_memory => Self::OutOfMemory,
            (_, Some(task)) if task.not_executed => Self::Launch,
            (JobState::NodeFail, _) => Self::LostNode,
            (_, Some(task)) => Self::of_exit(task.exit_code, task.signal)?,
            (JobState::OutOfMemory, _) => Self::OutOfMemory,
            (JobState::Timeout, _) => Self::TimeLimit,
            // Format 1 and other schedulers record no first failure.
            _ if step.stop.is_some() || was_told_to_end(job, step) => return None,
            _ if [SIGINT, signal::KILL, signal::TERM].contains(&outcome.signal) => return None,
            _ => Self::of_exit(outcome.exit_code, outcome.signal)?,
        })
    }

    fn of_exit(exit_code: u32, signal: u32) -> Option<Self> {
        match (exit_code, signal) {
            (0, 0) => None,
            (code, 0) => Some(Self::Exit(code)),
            (_, signal) => Some(Self::Signal(signal)),
        }
    }

    /// The fatal signal, also where a shell has made an exit code of it.
    pub fn signal(self) -> Option<u32> {
        match self {
            Self::Signal(number) => Some(number),
            Self::Exit(code) => {
                code.checked_sub(SHELL_SIGNAL_BASE).filter(|it| (1..32).contains(it))
            }
            _ => None,
        }
    }
}

/// Whether the step was still running when its job was stopped.
fn was_told_to_end(job: &JobView, step: &StepView) -> bool {
    const SLACK_MS: i64 = 1000;
    let is_stopped = matches!(Failure::of_job(job), Some(Failure::TimeLimit | Failure::Stopped(_)));
    is_stopped && job.end_ms.zip(step.end_ms).is_some_and(|(job, step)| job - step < SLACK_MS)
}

/// A few words, for a list of causes.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (*self, self.signal().map(signal::format)) {
            (Self::OutOfMemory, _) => f.write_str("out of memory"),
            (Self::TimeLimit, _) => f.write_str("time limit"),
            (Self::LostNode, _) => f.write_str("node failure"),
            (Self::Launch, _) => f.write_str("could not start"),
            (Self::Signal(number), _) => f.write_str(&signal::format(number)),
            (Self::Exit(code), None) => write!(f, "exit code {code}"),
            (Self::Exit(code), Some(signal)) => write!(f, "exit code {code} ({signal})"),
            (Self::Stopped(Cause::Cancelled), _) => f.write_str("cancelled"),
            (Self::Stopped(Cause::Preempted), _) => f.write_str("preempted"),
            (Self::Stopped(Cause::Requeued), _) => f.write_str("requeued"),
            (Self::Stopped(Cause::IdleGpus), _) => f.write_str("idle GPUs"),
            (Self::Stopped(Cause::NodeLost), _) => f.write_str("node failure"),
            (Self::Stopped(cause), _) => {
                f.write_str(&describe::cause(&Stop { cause: cause.into(), ..Stop::default() }))
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct FailedStep<'a> {
    /// The job or the component that has the step.
    pub job: &'a JobView,
    pub step: &'a StepView,
    pub failure: Failure,
}

impl<'a> FailedStep<'a> {
    pub fn all(job: &'a JobView) -> impl Iterator<Item = Self> {
        let failed = move |step| Some(Self { job, step, failure: Failure::of_step(job, step)? });
        job.steps.iter().filter_map(failed)
    }

    pub fn first_task(&self) -> Option<&'a FailedTask> {
        let task = self.step.outcome.as_ref()?.first_failure.as_deref();
        // What other nodes saw of a lost node's step followed from the loss.
        task.filter(|_| self.failure != Failure::LostNode)
    }

    pub fn time_ms(&self) -> i64 {
        self.first_task().map(|task| task.time_ms).or(self.step.end_ms).unwrap_or(i64::MAX)
    }
}
