//! Answers a query from one snapshot.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use muster_core::access::{Act, permit};
use muster_core::decide::Recall;
use muster_core::filter::Filter;
use muster_core::state::{Job, State};
use muster_core::view::{self, Outlook, Search, Sight, Steps, Viewer, Window};
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Answer, ClusterQuery, DirectoryQuery, Head, HistoryQuery, JobSpec, Payload, QueueQuery,
    Refusal, Submit, User, WatchQuery,
};
use muster_raft::Position;
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::units::{JobId, StepId, Time, Uid};

use crate::pool::{Claim, Pool};
use crate::recall;
use crate::replica::{History, View};
use crate::selection::{Attempts, Picks, Selection};

pub enum Failure {
    Refused(Refusal),
    Storage(io::Error),
    Unavailable,
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Storage(error)
    }
}

/// Everything that one query may look at. Its methods block.
pub struct Reading {
    pub position: Position,
    pub state: State,
    pub history: History,
    /// `None` for a moment of the past, of which only the log tells.
    pub outlook: Option<Outlook>,
    pub now: Time,
    pub user: User,
    /// What gives the user their rights.
    pub today: State,
    /// What limits its memory, if anything does.
    pub pool: Option<Arc<Pool>>,
}

pub enum Begun {
    Whole(Box<Answer>),
    Paged(Box<Selection>),
}

impl Reading {
    /// As of the past.
    pub fn new(
        View { position, state, history }: View,
        now: Time,
        user: User,
        today: State,
    ) -> Self {
        Self { position, state, history, outlook: None, now, user, today, pool: None }
    }

    /// For the queries that need nothing but the state and the history.
    pub fn begin(&self, subject: Subject) -> Result<Begun, Failure> {
        Ok(Begun::Whole(Box::new(match subject {
            Subject::Queue(query) => return self.queue(query).map(|it| Begun::Paged(it.into())),
            Subject::History(query) => {
                return self.history(query).map(|it| Begun::Paged(it.into()));
            }
            Subject::Watch(query) => return self.watched(query).map(|it| Begun::Paged(it.into())),
            Subject::Cluster(query) => self.cluster(&query),
            Subject::Directory(query) => self.directory(query),
            Subject::Usage(query) => self.usage(query)?,
            Subject::Trial(spec) => self.trial(spec)?,
            Subject::Why(job) => self.why(JobId(job))?,
            Subject::Head(_) => Answer { head: Some(self.head()), ..self.heading() },
            Subject::Payload(_) | Subject::Diagnostics(_) | Subject::Events(_) => {
                return Err(refuse_with(Code::Disabled, "only the present can answer that").into());
            }
        })))
    }

    pub fn heading(&self) -> Answer {
        Answer {
            index: self.position.index,
            now_ms: self.now.0,
            cluster_name: self.state.config().cluster_name.clone(),
            ..Answer::default()
        }
    }

    /// Unsigned.
    pub fn head(&self) -> Head {
        let Answer { index, now_ms: time_ms, cluster_name: cluster, .. } = self.heading();
        let (hash, epoch) = (hex::encode(self.position.hash), self.state.epoch());
        Head { cluster, epoch, index, hash, time_ms, ..Head::default() }
    }

    pub fn outlook(&self) -> Outlook {
        self.outlook.clone().unwrap_or_else(|| Outlook::assumed(&self.state))
    }

    pub fn viewer<'a>(&'a self, outlook: &'a Outlook) -> Viewer<'a> {
        Viewer::new(&self.state, outlook, self.now)
    }

    pub fn sight(&self) -> Sight<'_> {
        Sight::new(&self.state, &self.today, &self.user)
    }

    fn why(&self, id: JobId) -> Result<Answer, Failure> {
        let sight = self.sight();
        let job = self.last_attempt(id)?.filter(|job| sight.sees_job(job));
        let job = job.ok_or_else(|| refuse(Code::InvalidJobId))?;
        let outlook = match job.is_pending() {
            true => self.outlook().replanned(&self.state, self.now, Some(id)),
            false => self.outlook(),
        };
        let mut viewer = self.viewer(&outlook);
        let jobs = vec![viewer.job(&job, Steps::None)];
        let explanation = job.is_pending().then(|| viewer.explain(&job, &sight));
        Ok(Answer { jobs, explanation, ..self.heading() })
    }

    fn directory(&self, query: DirectoryQuery) -> Answer {
        let sight = self.sight();
        let directory =
            if query.deleted { sight.directory_with_deleted() } else { sight.directory() };
        Answer {
            directory: Some(directory),
            shares: if query.shares { sight.shares(self.now) } else { Vec::new() },
            priorities: self.state.config().priorities,
            ..self.heading()
        }
    }

    fn trial(&self, spec: JobSpec) -> Result<Answer, Failure> {
        let submit =
            Submit { spec: Some(spec), payload: Some(Payload::default()), ..Submit::default() };
        let action = Action::Submit(submit);
        let past = recall::read(&self.state, &self.history, Recall::new(&self.state, &action))?;
        let job = view::trial(&self.state, &past, &self.outlook(), self.now, &self.user, action)?;
        Ok(Answer { jobs: vec![job], ..self.heading() })
    }

    fn cluster(&self, query: &ClusterQuery) -> Answer {
        let outlook = self.outlook();
        let (viewer, layout) = (self.viewer(&outlook), self.state.layout());
        if query.node.is_empty() {
            let nodes = layout.nodes().map(|(node, _)| viewer.node(node)).collect();
            Answer {
                config: Some(self.state.config().clone()),
                nodes,
                reservations: self.sight().reservations(),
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

    fn queue(&self, query: QueueQuery) -> Result<Selection, Failure> {
        let (filter, search) =
            (Filter::new(query.filter)?, query.excerpt.map(Search::new).transpose()?);
        let since = self.now - Duration::from_secs(self.state.config().min_job_age_s.into());
        let is_hidden = |name: &String| {
            self.state.layout().find_partition(name).is_some_and(|found| found.config.hidden)
        };
        let mut outlook = self.outlook();
        if self.outlook.is_none() && self.state.has_queue() {
            outlook = outlook.replanned(&self.state, self.now, None);
        }
        let wanted = |job: &Job| {
            (!query.planned || job.is_pending() && outlook.forecasts.contains_key(&job.id()))
                && filter.matches(job)
                && !(query.skip_hidden && job.partitions().iter().all(is_hidden))
                && search.as_ref().is_none_or(|search| search.finds(job))
        };
        let recent = query.recently_ended.then_some(Window { since, until: Time::FOR_EVER });
        let jobs = self.select(&filter, recent, Attempts::Last, wanted)?;
        let steps = if query.steps { Steps::Running } else { Steps::None };
        let mut selection = jobs.into_selection(search, steps, outlook, self.now);
        selection.priorities = query.priorities;
        Ok(selection)
    }

    fn history(&self, query: HistoryQuery) -> Result<Selection, Failure> {
        let (filter, window) =
            (Filter::new(query.filter)?, Window::new(query.since_ms, query.until_ms));
        let search = query.excerpt.map(Search::new).transpose()?;
        let wanted = |job: &Job| {
            window.holds(job, &filter) && search.as_ref().is_none_or(|search| search.finds(job))
        };
        let attempts = if query.every_attempt { Attempts::Every } else { Attempts::Last };
        let jobs = self.select(&filter, Some(window), attempts, wanted)?;
        let steps = if query.steps { Steps::All } else { Steps::None };
        Ok(jobs.into_selection(search, steps, self.outlook(), self.now))
    }

    fn watched(&self, query: WatchQuery) -> Result<Selection, Failure> {
        let job = self.last_attempt(JobId(query.job))?.filter(|job| self.sight().sees_job(job));
        let steps = query.step.map_or(Steps::None, |step| Steps::One(StepId(step)));
        let mut jobs = Picks::new(self.claim());
        job.into_iter().try_for_each(|job| jobs.add(job, true))?;
        let mut selection = jobs.into_selection(None, steps, self.outlook(), self.now);
        selection.step_defaults = self.state.config().step_defaults.clone();
        Ok(selection)
    }

    pub fn claim(&self) -> Claim {
        self.pool.as_ref().map(|pool| pool.claim(Uid(self.user.uid))).unwrap_or_default()
    }

    pub fn last_attempt(&self, id: JobId) -> io::Result<Option<Arc<Job>>> {
        match self.state.job(id) {
            Some(job) => Ok(Some(job.clone())),
            None => self.history.last_attempt(id, &self.state),
        }
    }

    /// The job whose payload is asked for, and which parts of that it has lost.
    pub fn payload(&self, id: JobId) -> Result<(Arc<Job>, [bool; 3]), Failure> {
        let job = self.last_attempt(id)?.ok_or_else(|| refuse(Code::InvalidJobId))?;
        permit(&self.state, &self.user, Act::ReadPayload, Some(&job))?;
        let lost = recall::lost_parts(&self.history, &job)?;
        Ok((job, lost))
    }
}
