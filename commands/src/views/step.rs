//! The facts about a step that commands show. A job's batch script counts as a step.

use std::fmt;

use muster_proto::v1::{JobState, Outcome, StepSpec, StepView, Usage};
use muster_slurm::job_options::container::image_name;
use muster_slurm::shape::has_script;
use muster_slurm::shrink::lost_host;
use muster_slurm::syntax::{hostlist, ports};

use super::job::{DisplayedJob, JobExitCode, seconds_between, share_tres};
use super::tres::DisplayedTres;
use crate::table::{CellValue, NULL};

/// The part of a step's id after the dot. The order is Slurm's, with the script after the numbered
/// steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SlurmStepId {
    Numbered(u32),
    Batch,
    /// `extern` or `interactive`, which no job in Muster has.
    Other,
}

impl fmt::Display for SlurmStepId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Numbered(number) => number.fmt(f),
            Self::Batch => f.write_str("batch"),
            Self::Other => f.write_str("extern"),
        }
    }
}

/// One step of a job, with the values that commands print for it. [`Self::all`] lists a job's
/// steps.
#[derive(Clone, Copy)]
pub struct DisplayedStep<'a> {
    pub job: DisplayedJob<'a>,
    /// `None` for the batch script.
    pub view: Option<&'a StepView>,
}

impl<'a> DisplayedStep<'a> {
    /// Lists the job's steps, starting with the batch script once that has a node.
    pub fn all(job: DisplayedJob<'a>) -> impl Iterator<Item = Self> {
        let has_its_script = has_script(job.spec) && !job.view.is_later_record;
        let script = (has_its_script && job.batch_host().is_some()).then_some(None);
        let views = script.into_iter().chain(job.view.steps.iter().map(Some));
        views.map(move |view| Self { job, view })
    }

    pub fn running(job: DisplayedJob<'a>) -> impl Iterator<Item = Self> {
        Self::all(job).filter(|step| step.state() == JobState::Running)
    }

    pub fn id(&self) -> SlurmStepId {
        self.view.map_or(SlurmStepId::Batch, |view| SlurmStepId::Numbered(view.id))
    }

    /// The id as `JOB.STEP`.
    pub fn full_id(&self) -> CellValue<'a> {
        let step = self.view.map_or(u32::MAX, |view| view.id);
        CellValue::Id(self.job.rank(), Some(step), format!("{}.{}", self.job.name(), self.id()))
    }

    fn spec(&self) -> Option<&'a StepSpec> {
        self.view?.spec.as_ref()
    }

    pub fn name(&self) -> CellValue<'a> {
        self.spec().map_or("batch".into(), |spec| (&spec.name).into())
    }

    /// The container image that was asked for, until the step has ended.
    pub fn image_name(&self) -> Option<&'a str> {
        match self.view {
            Some(step) => image_name(&step.spec.as_ref()?.tasks.as_ref()?.container),
            None => self.job.image_name(),
        }
    }

    pub fn ports(&self) -> CellValue<'a> {
        let reserved = self.spec().map(|spec| &spec.ports).filter(|ranges| !ranges.is_empty());
        reserved.map_or(NULL, |ranges| ports::format(ranges).into())
    }

    pub fn nodes(&self) -> CellValue<'a> {
        match self.view {
            Some(view) => CellValue::host_list(view.nodes.clone()),
            None => CellValue::hosts(self.job.batch_host()),
        }
    }

    pub(crate) fn sole_node(&self) -> Option<&'a str> {
        match self.view {
            Some(view) => (view.allocated?.nodes == 1).then_some(&view.nodes),
            None => self.job.batch_host(),
        }
    }

    /// The name of the step's node at `index` in its host list.
    pub fn node(&self, index: u32) -> Option<String> {
        match self.view {
            Some(view) => hostlist::expand(&view.nodes).ok()?.into_iter().nth(index as usize),
            None => self.job.batch_host().map(String::from),
        }
    }

    /// The nodes that a numbered step has not lost, each with its index in the step's host list.
    pub(crate) fn nodes_left(self) -> impl Iterator<Item = (&'a str, u32)> {
        self.view.into_iter().flat_map(|view| {
            let nodes = view.shares.iter().filter_map(|part| Some(&part.share.as_ref()?.node));
            let left = nodes.zip(0..).filter(move |(node, _)| !view.lost_nodes.contains(node));
            left.map(|(node, index)| (node.as_str(), index))
        })
    }

    pub fn tasks(&self) -> u32 {
        self.view.map_or(1, |view| view.allocated.unwrap_or_default().tasks)
    }

    /// How many of the tasks are on nodes that the step has not lost.
    pub(crate) fn tasks_left(&self) -> u32 {
        let Some(view) = self.view else { return self.tasks() };
        let lost = view.shares.iter().filter(|part| {
            part.share.as_ref().is_some_and(|share| view.lost_nodes.contains(&share.node))
        });
        self.tasks().saturating_sub(lost.map(|part| part.ranks.len() as u32).sum())
    }

    pub fn tres(&self) -> DisplayedTres {
        match self.view {
            Some(view) => view.allocated.unwrap_or_default().into(),
            None => self.job.batch_share().into_iter().map(share_tres).sum(),
        }
    }

    /// How the step's ranks are distributed over its nodes.
    pub fn layout(&self) -> &'static str {
        match self.spec().map(|spec| spec.resources.as_ref().map_or(0, |asked| asked.plane)) {
            None => "Unknown",
            Some(0) => "Block",
            Some(1) => "Cyclic",
            Some(_) => "Plane",
        }
    }

    /// The step's own time limit, or `None` if only the job's limit applies.
    pub fn limit_s(&self) -> Option<u64> {
        super::job::limit_s(self.spec()?.time_limit_minutes?)
    }

    pub fn start_ms(&self) -> Option<i64> {
        self.view.map_or(self.job.view.start_ms, |view| Some(view.start_ms))
    }

    pub fn end_ms(&self) -> Option<i64> {
        self.view.map_or(self.script_lost_ms().or(self.job.view.end_ms), |view| view.end_ms)
    }

    /// When the script was lost with its node, if this is the script and the job ran on.
    fn script_lost_ms(&self) -> Option<i64> {
        let (loss, _) = lost_host(&self.job.view.losses).filter(|_| self.view.is_none())?;
        Some(loss.at_ms)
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
            _ if self.script_lost_ms().is_some() => JobState::Cancelled,
            _ if job.state() == JobState::Resizing => JobState::Resizing,
            _ if !job.has_ended() => JobState::Running,
            _ if job.state() == JobState::OutOfMemory => JobState::OutOfMemory,
            (_, None | Some(JobExitCode { signal: 1.., .. })) => JobState::Cancelled,
            (_, Some(JobExitCode { status: 1.., .. })) => JobState::Failed,
            _ if job.state() == JobState::Completed => JobState::Completed,
            _ => JobState::Cancelled,
        }
    }

    /// The state to print. A running step of a suspended job shows as suspended.
    pub fn shown_state(&self) -> JobState {
        match (self.state(), self.job.state()) {
            (JobState::Running, JobState::Suspended) => JobState::Suspended,
            (own, _) => own,
        }
    }

    fn outcome(&self) -> Option<&'a Outcome> {
        let outcome = self.view.map_or(&self.job.view.outcome, |view| &view.outcome);
        outcome.as_ref().filter(|_| self.script_lost_ms().is_none())
    }

    /// Gives `None` if the step was lost.
    pub fn exit_code(&self) -> Option<JobExitCode> {
        match self.state() {
            JobState::Running => Some(JobExitCode::default()),
            state => JobExitCode::of(self.outcome()?, state),
        }
    }

    /// The usage, which is known once the step has ended.
    pub fn usage(&self) -> Option<Usage> {
        self.outcome()?.usage
    }
}
