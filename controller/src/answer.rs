//! Answers a query from one snapshot: picks the jobs, then shows them a page at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use muster_core::access::{Act, permit};
use muster_core::decide::Recall;
use muster_core::filter::Filter;
use muster_core::limits::JOBS_PER_ANSWER;
use muster_core::refusal::{Code, refuse, refuse_with};
use muster_core::state::{Job, State};
use muster_core::units::{Attempt, JobId, StepId, Time};
use muster_core::view::{self, Findings, Outlook, Sight, Steps, Viewer, Window};
use muster_proto::v1::command::Action;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{
    Answer, ClusterQuery, DirectoryQuery, Excerpt, Head, HistoryQuery, JobSpec, Payload,
    QueueQuery, Refusal, StepDefaults, Submit, User, WatchQuery,
};
use muster_raft::Position;
use prost::Message;

use crate::recall;
use crate::replica::{History, View};

const PAGE_BYTES: usize = 128 << 10;

type Jobs = BTreeMap<Attempt, Arc<Job>>;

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
}

pub enum Begun {
    Whole(Box<Answer>),
    Paged(Selection),
}

/// The jobs that answer a query and have not been shown yet.
pub struct Selection {
    jobs: std::collections::btree_map::IntoValues<Attempt, Arc<Job>>,
    steps: Steps,
    priorities: bool,
    why: bool,
    step_defaults: Option<StepDefaults>,
    /// For the first page.
    found: BTreeMap<i32, u64>,
    outlook: Outlook,
    findings: Box<Findings>,
}

impl Selection {
    pub fn is_empty(&self) -> bool {
        self.jobs.len() == 0
    }
}

impl Reading {
    /// As of the past.
    pub fn new(
        View { position, state, history }: View,
        now: Time,
        user: User,
        today: State,
    ) -> Self {
        Self { position, state, history, outlook: None, now, user, today }
    }

    /// For the queries that need nothing but the state and the history.
    pub fn begin(&self, subject: Subject) -> Result<Begun, Failure> {
        Ok(Begun::Whole(Box::new(match subject {
            Subject::Queue(query) => return self.queue(query).map(Begun::Paged),
            Subject::History(query) => return self.history(query).map(Begun::Paged),
            Subject::Watch(query) => return self.watched(query).map(Begun::Paged),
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
        let filter = Filter::new(query.filter)?;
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
        };
        let recent = query.recently_ended.then_some(Window { since, until: Time::FOR_EVER });
        let jobs = self.select(&filter, recent, Attempts::Last, wanted)?;
        let steps = if query.steps { Steps::Running } else { Steps::None };
        let selection = self.selection(jobs, query.excerpt, steps, outlook)?;
        Ok(Selection { priorities: query.priorities, ..selection })
    }

    fn history(&self, query: HistoryQuery) -> Result<Selection, Failure> {
        let (filter, window) =
            (Filter::new(query.filter)?, Window::new(query.since_ms, query.until_ms));
        let wanted = |job: &Job| window.holds(job, &filter);
        let attempts = if query.every_attempt { Attempts::Every } else { Attempts::Last };
        let jobs = self.select(&filter, Some(window), attempts, wanted)?;
        let steps = if query.steps { Steps::All } else { Steps::None };
        self.selection(jobs, query.excerpt, steps, self.outlook())
    }

    fn watched(&self, query: WatchQuery) -> Result<Selection, Failure> {
        let job = self.last_attempt(JobId(query.job))?.filter(|job| self.sight().sees_job(job));
        let steps = query.step.map_or(Steps::None, |step| Steps::One(StepId(step)));
        let jobs = Jobs::from_iter(job.map(|job| (job.attempt, job)));
        let selection = self.selection(jobs, None, steps, self.outlook())?;
        Ok(Selection { step_defaults: self.state.config().step_defaults.clone(), ..selection })
    }

    fn selection(
        &self,
        mut jobs: Jobs,
        excerpt: Option<Excerpt>,
        steps: Steps,
        outlook: Outlook,
    ) -> Result<Selection, Failure> {
        let found = excerpt
            .as_ref()
            .map(|it| view::excerpt(&mut jobs, it))
            .transpose()?
            .unwrap_or_default();
        let why = excerpt.is_some_and(|excerpt| excerpt.why);
        let (jobs, findings) = (jobs.into_values(), Findings::new(self.now).into());
        Ok(Selection {
            jobs,
            steps,
            priorities: false,
            why,
            step_defaults: None,
            found,
            outlook,
            findings,
        })
    }

    fn last_attempt(&self, id: JobId) -> io::Result<Option<Arc<Job>>> {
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

    /// Shows as many of the jobs as make a page.
    pub fn page(&self, selection: &mut Selection) -> Answer {
        let (mut page, mut bytes) = (self.heading(), 0);
        page.priorities = self.state.config().priorities.filter(|_| selection.priorities);
        page.step_defaults = selection.step_defaults.take();
        page.found = std::mem::take(&mut selection.found);
        let mut viewer = self.viewer(&selection.outlook);
        viewer.swap_findings(&mut selection.findings);
        while let Some(job) = (bytes < PAGE_BYTES).then(|| selection.jobs.next()).flatten() {
            let mut view = viewer.job(&job, selection.steps);
            if selection.priorities {
                view.priorities = viewer.priorities(&job);
            }
            if selection.why && job.is_pending() {
                view.why = viewer.explain_briefly(&job, &self.sight());
            }
            bytes += view.encoded_len();
            page.jobs.push(view);
        }
        viewer.swap_findings(&mut selection.findings);
        page
    }

    /// The live jobs that are `wanted`, and with a `window` the ended ones too. Those that the filter
    /// names are looked up by id, however long ago they ended.
    fn select(
        &self,
        filter: &Filter,
        window: Option<Window>,
        attempts: Attempts,
        wanted: impl Fn(&Job) -> bool,
    ) -> Result<Jobs, Failure> {
        let (mut found, mut latest, sight) = (BTreeMap::new(), BTreeMap::new(), self.sight());
        let mut offer = |job: Arc<Job>| {
            let is_known = self.state.has_seen(&job);
            if is_known && job.attempt.number > 0 {
                let latest = latest.entry(job.id()).or_insert(job.attempt);
                *latest = job.attempt.max(*latest);
            }
            if is_known && wanted(&job) && sight.sees_job(&job) {
                let narrowed = filter.some_tasks(&job).map(|tasks| job.offshoot(job.id(), tasks));
                found.insert(job.attempt, narrowed.map_or(job, Arc::new));
            }
            if found.len() > JOBS_PER_ANSWER {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        let _ = filter.candidates(&self.state, JobId(0)).cloned().try_for_each(&mut offer);
        match window {
            None => {}
            Some(window) if !filter.is_named() => self.history.alive_in(window, &mut offer)?,
            Some(_) => {
                let may_have_ended = |id: &&JobId| {
                    self.state
                        .job(**id)
                        .is_none_or(|job| job.attempt.number > 0 || job.part.is_some())
                };
                for id in filter.ids.iter().filter(may_have_ended) {
                    let attempts = self.history.attempts(*id)?;
                    let is_plain =
                        attempts.iter().any(|job| job.part.is_none() || job.family() != *id);
                    let _ = attempts.into_iter().try_for_each(&mut offer);
                    if !is_plain {
                        self.history.parts(*id, None, &mut offer)?;
                    }
                }
                for (array, tasks) in &filter.tasks {
                    // A later attempt of a job that held several may have lost these.
                    let mut shared = BTreeSet::new();
                    self.history.parts(*array, Some(tasks), |job| {
                        shared.extend((job.task_count() > 1).then(|| job.id()));
                        offer(job)
                    })?;
                    for id in shared {
                        let _ = self.history.attempts(id)?.into_iter().try_for_each(&mut offer);
                    }
                }
            }
        }
        if found.len() > JOBS_PER_ANSWER {
            return Err(refuse_with(
                Code::TooLarge,
                format!("more than {JOBS_PER_ANSWER} jobs match; narrow the query"),
            )
            .into());
        }
        if let Attempts::Last = attempts {
            if !filter.is_named() && window.is_some_and(|window| window.until < self.state.now()) {
                // A job may have been revived after the window.
                for attempt in found.keys() {
                    latest.extend(self.last_attempt(attempt.job)?.map(|it| (it.id(), it.attempt)));
                }
            }
            // Slurm gives an id to several jobs. As there, the last of those that match stands for it.
            let mut imported = Vec::from_iter(found.values().filter(|job| job.is_imported()));
            imported.sort_by_key(|job| job.sequence());
            latest.extend(imported.into_iter().map(|job| (job.id(), job.attempt)));
            let is_last =
                |attempt: &Attempt| latest.get(&attempt.job).is_none_or(|it| it == attempt);
            found.retain(|attempt, job| {
                is_last(attempt) && !job.end().is_some_and(|end| end.requeued)
            });
        }
        Ok(found)
    }
}

enum Attempts {
    Last,
    Every,
}
