//! Answers each kind of query from a [`QueryContext`].

use std::sync::Arc;
use std::time::Duration;

use muster_core::decide::{HistoryLookup, JobMatcher};
use muster_core::facts::Job;
use muster_core::policy::access::{Permission, permit};
use muster_core::view;
use muster_core::view::{JobSearch, StepSelection, TimeWindow};
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Answer, ClusterQuery, DirectoryQuery, HistoryQuery, JobSpec, Payload, QueueQuery, Submit,
    WatchQuery,
};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::units::{JobId, StepId, Time};

use super::context::QueryContext;
use super::recall;
use super::selection::{JobPageCursor, PickedJobs, WhichAttempts};
use crate::error::RequestError;

/// A complete answer, or the jobs that are to be sent in pages.
pub enum StartedAnswer {
    Whole(Box<Answer>),
    Paged(Box<JobPageCursor>),
}

impl QueryContext {
    /// Starts to answer a query. Queries that need more than the state and the history are refused.
    pub fn begin(&self, subject: Subject) -> Result<StartedAnswer, RequestError> {
        Ok(StartedAnswer::Whole(Box::new(match subject {
            Subject::Queue(query) => {
                return self.queue(query).map(|it| StartedAnswer::Paged(it.into()));
            }
            Subject::History(query) => {
                return self.history(query).map(|it| StartedAnswer::Paged(it.into()));
            }
            Subject::Watch(query) => {
                return self.watched(query).map(|it| StartedAnswer::Paged(it.into()));
            }
            Subject::Cluster(query) => self.cluster(&query),
            Subject::Directory(query) => self.directory(query),
            Subject::Usage(query) => self.usage(query)?,
            Subject::Goodput(query) => self.goodput(query)?,
            Subject::Statement(query) => self.statement(query)?,
            Subject::Periods(_) => self.closed_periods()?,
            Subject::Suspects(query) => {
                Answer { suspects: Some(self.suspects(query)?), ..self.heading() }
            }
            Subject::Trial(spec) => self.trial(spec)?,
            Subject::Why(job) => self.why(JobId(job))?,
            Subject::Head(_) => Answer { head: Some(self.head()), ..self.heading() },
            Subject::Payload(_)
            | Subject::StepCommands(_)
            | Subject::Crontab(_)
            | Subject::IssueToken(_)
            | Subject::CheckToken(_)
            | Subject::Checkpoint(_)
            | Subject::Receipt(_)
            | Subject::Rehearsal(_)
            | Subject::Hosts(_)
            | Subject::Diagnostics(_)
            | Subject::Undo(_)
            | Subject::Events(_) => {
                return Err(refuse_with(Code::Disabled, "only the present can answer that").into());
            }
        })))
    }

    fn why(&self, id: JobId) -> Result<Answer, RequestError> {
        let privacy = self.privacy();
        let job = self.last_attempt(id)?.filter(|job| privacy.sees_job(job));
        let job = job.ok_or_else(|| refuse(Code::InvalidJobId))?;
        let soft_state = match job.is_pending() {
            true => self.soft_state().replanned(&self.state, self.now, Some(id)),
            false => self.soft_state(),
        };
        let mut viewer = self.viewer(&soft_state);
        let jobs = vec![viewer.job(&job, StepSelection::None)];
        let explanation = job.is_pending().then(|| viewer.explain(&job, &privacy));
        Ok(Answer { jobs, explanation, ..self.heading() })
    }

    fn directory(&self, query: DirectoryQuery) -> Answer {
        let privacy = self.privacy();
        let directory =
            if query.deleted { privacy.directory_with_deleted() } else { privacy.directory() };
        Answer {
            directory: Some(directory),
            shares: if query.shares { privacy.shares(self.now) } else { Vec::new() },
            priorities: self.state.config().priorities,
            limit_usage: if query.limit_usage { privacy.limit_usage(self.now) } else { Vec::new() },
            ..self.heading()
        }
    }

    fn trial(&self, spec: JobSpec) -> Result<Answer, RequestError> {
        let submit =
            Submit { spec: Some(spec), payload: Some(Payload::default()), ..Submit::default() };
        let action = Action::Submit(submit);
        let past =
            recall::read(&self.state, &self.history, HistoryLookup::new(&self.state, &action))?;
        let job =
            view::trial(&self.state, &past, &self.soft_state(), self.now, &self.user, action)?;
        Ok(Answer { jobs: vec![job], ..self.heading() })
    }

    fn cluster(&self, query: &ClusterQuery) -> Answer {
        let soft_state = self.soft_state();
        let viewer = self.viewer(&soft_state);
        let layout = self.state.layout();
        if query.node.is_empty() {
            let nodes = layout.nodes().map(|(node, _)| viewer.node(node)).collect();
            Answer {
                config: Some(self.state.config().clone()),
                nodes,
                reservations: self.privacy().reservations(),
                licenses_used: viewer.licenses_used(),
                ..self.heading()
            }
        } else {
            Answer {
                nodes: Vec::from_iter(layout.find_node(&query.node).map(|node| viewer.node(node))),
                ..self.heading()
            }
        }
    }

    fn queue(&self, query: QueueQuery) -> Result<JobPageCursor, RequestError> {
        let filter = JobMatcher::new(query.filter)?;
        let search = query.excerpt.map(JobSearch::new).transpose()?;
        let since = self.now - Duration::from_secs(self.state.config().min_job_age_s.into());
        let is_hidden = |name: &String| {
            self.state.layout().find_partition(name).is_some_and(|found| found.config.hidden)
        };
        let mut soft_state = self.soft_state();
        if self.soft_state.is_none() && self.state.has_queue() {
            soft_state = soft_state.replanned(&self.state, self.now, None);
        }
        let wanted = |job: &Job| {
            (!query.planned || job.is_pending() && soft_state.forecasts.contains_key(&job.id()))
                && filter.matches(job)
                && !(query.skip_hidden && job.partitions().iter().all(is_hidden))
                && search.as_ref().is_none_or(|search| search.finds(job))
        };
        let recent = query.recently_ended.then_some(TimeWindow { since, until: Time::FOR_EVER });
        let jobs = self.select(&filter, recent, WhichAttempts::Last, wanted)?;
        let steps = if query.steps { StepSelection::Running } else { StepSelection::None };
        let mut selection = jobs.into_selection(search, steps, soft_state, self.now);
        selection.priorities = query.priorities;
        selection.is_brief = query.brief;
        selection.hopeless = query.never_starts.then(Default::default);
        Ok(selection)
    }

    fn history(&self, query: HistoryQuery) -> Result<JobPageCursor, RequestError> {
        let filter = JobMatcher::new(query.filter)?;
        let window = TimeWindow::new(query.since_ms, query.until_ms);
        let search = query.excerpt.map(JobSearch::new).transpose()?;
        let wanted = |job: &Job| {
            window.holds(job, &filter) && search.as_ref().is_none_or(|search| search.finds(job))
        };
        let attempts = if query.every_attempt { WhichAttempts::Every } else { WhichAttempts::Last };
        let jobs = self.select(&filter, Some(window), attempts, wanted)?;
        let steps = if query.steps { StepSelection::All } else { StepSelection::None };
        let mut selection = jobs.into_selection(search, steps, self.soft_state(), self.now);
        selection.without_curves = query.without_curves;
        Ok(selection)
    }

    fn watched(&self, query: WatchQuery) -> Result<JobPageCursor, RequestError> {
        let job = self.last_attempt(JobId(query.job))?.filter(|job| self.privacy().sees_job(job));
        let steps = query.step.map_or(StepSelection::None, |step| StepSelection::One(StepId(step)));
        let mut jobs = PickedJobs::new(self.claim());
        job.into_iter().try_for_each(|job| jobs.add(job, true))?;
        let mut selection = jobs.into_selection(None, steps, self.soft_state(), self.now);
        selection.step_defaults = self.state.config().step_defaults.clone();
        Ok(selection)
    }

    /// Checks that the user may read a job's payload. Returns the job, and whether each part of its
    /// payload is lost.
    pub fn payload(&self, id: JobId) -> Result<(Arc<Job>, [bool; 3]), RequestError> {
        let job = self.last_attempt(id)?.ok_or_else(|| refuse(Code::InvalidJobId))?;
        permit(&self.state, &self.user, Permission::ReadPayload, Some(&job))?;
        let lost = recall::lost_parts(&self.history, &job)?;
        Ok((job, lost))
    }
}
