//! A job's steps, of which its batch script is one.

use std::fmt;

use muster_proto::v1::{JobState, Outcome, StepSpec, StepView, Usage};
use muster_slurm::syntax::hostlist;

use super::job::{ExitCode, Job, seconds_between, share_tres};
use super::tres::Tres;
use crate::table::Value;

/// Sorts as Slurm's ids do, with the script last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StepKey {
    Numbered(u32),
    Batch,
    /// `extern` or `interactive`, which no job has.
    Other,
}

impl fmt::Display for StepKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Numbered(number) => number.fmt(f),
            Self::Batch => f.write_str("batch"),
            Self::Other => f.write_str("extern"),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub job: Job<'a>,
    /// `None` for the batch script.
    pub view: Option<&'a StepView>,
}

impl<'a> Step<'a> {
    /// The script first, once it has a node.
    pub fn all(job: Job<'a>) -> impl Iterator<Item = Self> {
        let script = (job.is_batch() && job.batch_host().is_some()).then_some(None);
        let views = script.into_iter().chain(job.view.steps.iter().map(Some));
        views.map(move |view| Self { job, view })
    }

    pub fn running(job: Job<'a>) -> impl Iterator<Item = Self> {
        Self::all(job).filter(|step| step.state() == JobState::Running)
    }

    pub fn id(&self) -> StepKey {
        self.view.map_or(StepKey::Batch, |view| StepKey::Numbered(view.id))
    }

    /// `JOB.STEP`.
    pub fn full_id(&self) -> Value<'a> {
        let step = self.view.map_or(u32::MAX, |view| view.id);
        Value::Id(self.job.rank(), Some(step), format!("{}.{}", self.job.name(), self.id()))
    }

    fn spec(&self) -> Option<&'a StepSpec> {
        self.view?.spec.as_ref()
    }

    pub fn name(&self) -> Value<'a> {
        self.spec().map_or("batch".into(), |spec| (&spec.name).into())
    }

    pub fn nodes(&self) -> Value<'a> {
        match self.view {
            Some(view) => Value::host_list(view.nodes.clone()),
            None => Value::hosts(self.job.batch_host()),
        }
    }

    pub fn sole_node(&self) -> Option<&'a str> {
        match self.view {
            Some(view) => (view.allocated?.nodes == 1).then_some(&view.nodes),
            None => self.job.batch_host(),
        }
    }

    /// The name of one of its nodes, by the order in which they are listed.
    pub fn node(&self, index: u32) -> Option<String> {
        match self.view {
            Some(view) => hostlist::expand(&view.nodes).ok()?.into_iter().nth(index as usize),
            None => self.job.batch_host().map(String::from),
        }
    }

    pub fn tasks(&self) -> u32 {
        self.view.map_or(1, |view| view.allocated.unwrap_or_default().tasks)
    }

    pub fn tres(&self) -> Tres {
        match self.view {
            Some(view) => view.allocated.unwrap_or_default().into(),
            None => self.job.shares().iter().take(1).map(share_tres).sum(),
        }
    }

    /// How its ranks are dealt to its nodes.
    pub fn layout(&self) -> &'static str {
        match self.spec().map(|spec| spec.resources.as_ref().map_or(0, |asked| asked.plane)) {
            None => "Unknown",
            Some(0) => "Block",
            Some(1) => "Cyclic",
            Some(_) => "Plane",
        }
    }

    /// `None` for no limit but its job's.
    pub fn limit_s(&self) -> Option<u64> {
        super::job::limit_s(self.spec()?.time_limit_minutes?)
    }

    pub fn start_ms(&self) -> Option<i64> {
        self.view.map_or(self.job.view.start_ms, |view| Some(view.start_ms))
    }

    pub fn end_ms(&self) -> Option<i64> {
        self.view.map_or(self.job.view.end_ms, |view| view.end_ms)
    }

    pub fn suspended_ms(&self) -> i64 {
        let Some(view) = self.view else { return self.job.suspended_ms() };
        let since = self.job.view.suspend_ms.filter(|_| self.shown_state() == JobState::Suspended);
        let ongoing = since.map_or(0, |since| self.job.now_ms - since);
        ongoing.saturating_add_unsigned(view.suspended_ms)
    }

    pub fn elapsed_s(&self) -> u64 {
        let end = self.end_ms().unwrap_or(self.job.now_ms) - self.suspended_ms();
        self.start_ms().map_or(0, |start| seconds_between(start, end))
    }

    pub fn state(&self) -> JobState {
        let job = &self.job;
        match (self.view, job.exit_code()) {
            (Some(view), _) => view.state(),
            _ if !job.has_ended() => JobState::Running,
            _ if job.state() == JobState::OutOfMemory => JobState::OutOfMemory,
            (_, None | Some(ExitCode { signal: 1.., .. })) => JobState::Cancelled,
            (_, Some(ExitCode { status: 1.., .. })) => JobState::Failed,
            _ if job.state() == JobState::Completed => JobState::Completed,
            _ => JobState::Cancelled,
        }
    }

    /// The steps of a suspended job are so too.
    pub fn shown_state(&self) -> JobState {
        match (self.state(), self.job.state()) {
            (JobState::Running, JobState::Suspended) => JobState::Suspended,
            (own, _) => own,
        }
    }

    fn outcome(&self) -> Option<&'a Outcome> {
        self.view.map_or(&self.job.view.outcome, |view| &view.outcome).as_ref()
    }

    /// `None` if it was lost.
    pub fn exit_code(&self) -> Option<ExitCode> {
        match self.state() {
            JobState::Running => Some(ExitCode::default()),
            state => ExitCode::of(self.outcome()?, state),
        }
    }

    /// Known once it has ended.
    pub fn usage(&self) -> Option<Usage> {
        self.outcome()?.usage
    }
}
