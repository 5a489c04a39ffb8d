//! `muster why`: a job's wait or end, or a node's outage, in plain words.

use std::ops::ControlFlow;

use clap::Args;
use jiff::tz::TimeZone;
use muster_client::console::Exit;
use muster_client::visible::visible;
use muster_client::{ClusterConnection, console};
use muster_commands::queries::refusals::{granted, refused};
use muster_commands::views::job::seconds_between;
use muster_commands::views::target::JobSelector;
use muster_proto::v1::event::Kind;
use muster_proto::v1::explanation::Jobs;
use muster_proto::v1::query::Subject;
use muster_proto::v1::{ClusterQuery, EventsQuery, Explanation, JobView, LoggedEvent, NodeView};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::shrink;
use muster_slurm::syntax::{counted, duration, hostlist, moment};
use muster_slurm::units::Time;

use super::attempts::{attempts_query, fold_attempts};
use super::describe;
use super::job_id::{events_of_jobs, parse_job_id, short_id};
use super::postmortem::{PostMortem, Survey, earlier_attempts};
use super::source::{LogSource, read_events};

/// The kinds of event in a job's timeline. Steps and mail are left out.
const KINDS: [&str; 16] = [
    "job_submitted",
    "tasks_split",
    "job_held",
    "job_updated",
    "array_throttled",
    "job_started",
    "job_suspended",
    "job_preempted",
    "job_shrunk",
    "job_expedited",
    "expedite_lapsed",
    "gpu_error",
    "signalled",
    "stopping",
    "job_ended",
    "job_revived",
];
/// A long timeline is cut to this many events at each end.
const TIMELINE_ENDS: usize = 20;
/// How long after a job's end a node may still report the GPU error that ended it.
const LATE_ERROR_MS: i64 = 60_000;

#[derive(Args)]
pub struct WhyArgs {
    #[command(flatten)]
    source: LogSource,
    /// A job, such as 12 or 13_4, or a node's name
    #[arg(value_name = "JOB|NODE")]
    subject: String,
}

/// The answer of `muster why`: a few sentences, and the events that they rest on.
pub struct WhyReport {
    connection: ClusterConnection,
    zone: TimeZone,
    pub lines: Vec<String>,
    pub events: Vec<LoggedEvent>,
}

impl WhyArgs {
    pub async fn run(self) -> Result<(), Exit> {
        let mut connection = self.source.connect().await?;
        let WhyReport { zone, mut lines, events, .. } = match parse_job_id(&self.subject) {
            Ok(target) => {
                let query = attempts_query(&target, true);
                let survey = fold_attempts(&mut connection, query, Survey::add).await?;
                WhyReport::of_survey(connection, &target, &survey).await?
            }
            Err(_) => WhyReport::of_node(connection, self.subject).await?,
        };
        let mut timeline = Vec::from_iter(events.iter().map(|event| describe::line(event, &zone)));
        if let Some(left_out @ 2..) = timeline.len().checked_sub(2 * TIMELINE_ENDS) {
            timeline.splice(
                TIMELINE_ENDS..TIMELINE_ENDS + left_out,
                [format!("... and {left_out} more")],
            );
        }
        lines.extend((!timeline.is_empty()).then(String::new).into_iter().chain(timeline));
        console::print(String::from_iter(
            lines.iter().map(|line| format!("{}\n", visible(line.as_bytes()))),
        ))
    }
}

impl WhyReport {
    fn new(connection: ClusterConnection) -> Self {
        Self { connection, zone: TimeZone::system(), lines: Vec::new(), events: Vec::new() }
    }

    /// `attempts` is the cluster's answer to [`attempts_query`] for the same target, with steps.
    /// If the connection is to the present, the end of the job's error file is read with the rights of
    /// this process.
    pub async fn of_job(
        connection: ClusterConnection,
        target: &JobSelector,
        attempts: &[JobView],
    ) -> Result<Self, Exit> {
        let mut survey = Survey::default();
        attempts.iter().for_each(|attempt| survey.add(attempt));
        Self::of_survey(connection, target, &survey).await
    }

    async fn of_survey(
        connection: ClusterConnection,
        target: &JobSelector,
        survey: &Survey,
    ) -> Result<Self, Exit> {
        let mut report = Self::new(connection);
        report.job(target, survey).await.map(|()| report)
    }

    async fn of_node(connection: ClusterConnection, name: String) -> Result<Self, Exit> {
        let mut report = Self::new(connection);
        report.node(name).await.map(|()| report)
    }

    async fn job(&mut self, target: &JobSelector, survey: &Survey) -> Result<(), Exit> {
        let unknown = || refused(refuse(Code::InvalidJobId));
        let (focus, name) = survey.focus().ok_or_else(unknown)?;
        self.lines = survey.lines(target);
        let mut answer = granted(self.connection.read(Subject::Why(focus)).await?)?;
        let mut job = answer.jobs.pop().ok_or_else(unknown)?;
        // The steps of all components count, but those of only one task.
        let query = attempts_query(&JobSelector { component: None, ..name.clone() }, true);
        let mut attempts = granted(self.connection.read(query).await?)?.jobs;
        let own = Vec::from_iter(attempts.iter().filter(|it| it.id == job.id));
        let since_ms = own.iter().map(|it| it.submit_ms).min().unwrap_or(job.submit_ms);
        let earlier = Vec::from_iter(own.into_iter().filter(|it| it.attempt < job.attempt));
        let earlier = earlier_attempts(&earlier);
        let last = attempts.iter_mut().find(|it| (it.id, it.attempt) == (job.id, job.attempt));
        job.steps = last.map(|it| std::mem::take(&mut it.steps)).unwrap_or_default();
        let timeline = self.timeline(&job, since_ms).await?;

        let spec = job.spec.clone().unwrap_or_default();
        let owner = describe::name(job.owner.as_ref());
        // The tasks that were asked for may be only some of a job that waits, or has never started.
        let id =
            short_id(&if job.start_ms.is_none() { name.clone() } else { JobSelector::of(&job) });
        self.lines.push(format!(
            "Job {id} ({:?}, of {owner}) is {}.",
            spec.name,
            describe::state(job.state())
        ));
        if job.imported {
            self.lines.push("Another scheduler ran it, and its record was imported.".into());
        }
        match answer.explanation {
            Some(explanation) => self.pending(&job, explanation, answer.now_ms),
            None => {
                if job.end_ms.is_none() {
                    self.lines.push(self.running(&job, answer.now_ms));
                }
                let others = attempts.iter().filter(|it| !it.requeued && it.id != job.id);
                let parts = Vec::from_iter([&job].into_iter().chain(others));
                let post_mortem = PostMortem::new(&job, &parts, &timeline);
                self.lines.extend(post_mortem.lines(&mut self.connection).await);
            }
        }
        self.lines.extend(earlier);
        self.events = timeline;
        Ok(())
    }

    async fn timeline(&self, job: &JobView, since_ms: i64) -> Result<Vec<LoggedEvent>, Exit> {
        let kinds = KINDS.map(String::from).into();
        // A task's timeline has what was done to the array while the task was part of it.
        let first_task =
            job.tasks.as_ref().and_then(|all| Some((all.array, all.ranges.first()?.first)));
        let id = first_task.map_or(job.id.to_string(), |(array, task)| format!("{array}_{task}"));
        let mut query = EventsQuery { since_ms: Some(since_ms), kinds, ..events_of_jobs(&id)? };
        let whole = job.spec.as_ref().and_then(|spec| spec.component);
        if let Some(whole) = whole {
            query.jobs = (whole.first..).take(whole.count as usize).collect();
        }
        let has_gpus =
            job.allocation.iter().flat_map(|it| &it.shares).any(|it| !it.gpus.is_empty());
        let until_ms =
            job.end_ms.filter(|_| has_gpus || whole.is_some()).map(|end| end + LATE_ERROR_MS);
        let late_errors =
            EventsQuery { kinds: vec!["gpu_error".into()], until_ms, ..query.clone() };
        let is_last = |event: &LoggedEvent| matches!(kind(event), Some(Kind::JobEnded(ended)) if ended.attempt.is_some_and(|id| (id.job, id.attempt) == (job.id, job.attempt)));
        let mut timeline = Vec::new();
        let take = |events: Vec<LoggedEvent>| {
            timeline.extend(events);
            if timeline.last().is_some_and(is_last) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        read_events(&self.connection, query, u64::MAX, take).await?;
        if let Some(last) = timeline.last().filter(|_| until_ms.is_some()) {
            let query = EventsQuery { from_index: last.index + 1, ..late_errors };
            let take = |events| {
                timeline.extend(events);
                ControlFlow::Continue(())
            };
            read_events(&self.connection, query, u64::MAX, take).await?;
        }
        Ok(timeline)
    }

    fn pending(&mut self, job: &JobView, explanation: Explanation, now_ms: i64) {
        let Explanation { causes, ahead, in_the_way, alternatives, is_barred } = explanation;
        self.lines.extend(causes);
        self.lines.extend(in_the_way.map(|jobs| format!("In its way: {}.", list(jobs))));
        self.lines.extend(ahead.map(|jobs| format!("Ahead of it: {}.", list(jobs))));
        self.lines.push(match job.forecast.as_ref().filter(|_| !is_barred) {
            Some(forecast) if forecast.nodes.is_empty() => {
                format!("It can start from {}.", self.time(forecast.start_ms))
            }
            Some(forecast) => format!(
                "If every job runs to its limit, it starts in {}, at {}, on {}.",
                duration::compact(seconds_between(now_ms, forecast.start_ms)),
                self.time(forecast.start_ms),
                forecast.nodes
            ),
            None => "No start can be forecast until that changes.".into(),
        });
        if !alternatives.is_empty() {
            self.lines
                .push(format!("It would start now with {}.", alternatives.join(", or with ")));
        }
    }

    fn running(&self, job: &JobView, now_ms: i64) -> String {
        let mut first = job.allocation.clone().unwrap_or_default();
        job.losses.iter().rev().for_each(|loss| shrink::restore(&mut first, loss));
        let nodes = hostlist::fold(first.shares.iter().map(|it| &it.node));
        let start = job.start_ms.unwrap_or(now_ms);
        let waited = duration::compact(seconds_between(job.submit_ms, start));
        let stop = job
            .stop
            .as_ref()
            .map(|stop| format!(" It is stopping, since {}.", describe::cause(stop)));
        format!(
            "It started on {nodes} at {}, after a wait of {waited}.{}",
            self.time(start),
            stop.unwrap_or_default()
        )
    }

    async fn node(&mut self, name: String) -> Result<(), Exit> {
        let query = Subject::Cluster(ClusterQuery { node: name.clone() });
        let node = granted(self.connection.read(query).await?)?
            .nodes
            .into_iter()
            .find(|it| it.name == name);
        let NodeView { outage, registered, responding, .. } = node.ok_or_else(|| {
            Exit::error(format_args!("{name:?} is neither a job's id nor a node's name"))
        })?;
        self.lines.push(format!("Node {name} is {}.", describe::outage(outage.as_ref())));
        match (registered, responding) {
            (false, _) => self.lines.push("Its agent has never spoken.".into()),
            (true, false) => self.lines.push("Its agent is not responding.".into()),
            (true, true) => {}
        }
        let Some(outage) = outage else { return Ok(()) };
        let kinds = vec!["node_changed".into()];
        let query = EventsQuery {
            nodes: name.clone(),
            since_ms: Some(outage.since_ms),
            kinds,
            ..<_>::default()
        };
        let mut changes = Vec::new();
        let take = |events| {
            changes.extend(events);
            ControlFlow::Continue(())
        };
        read_events(&self.connection, query, u64::MAX, take).await?;
        let by = match changes.first() {
            Some(first) if first.caller.is_some() => describe::who(first),
            Some(first) if !first.reporter.is_empty() => "Muster, on the node's own report,".into(),
            _ => "Muster".into(),
        };
        self.lines.push(format!("{by} took it out of service at {}.", self.time(outage.since_ms)));
        self.lines.push(format!("`scontrol update NodeName={name} State=RESUME` puts it back."));
        self.events = changes;
        Ok(())
    }

    fn time(&self, time_ms: i64) -> String {
        moment::format(Time(time_ms), &self.zone)
    }
}

fn kind(logged: &LoggedEvent) -> Option<&Kind> {
    logged.event.as_ref()?.kind.as_ref()
}

fn list(Jobs { ids, more }: Jobs) -> String {
    match (ids.len(), more) {
        (0, _) => counted(more, "job"),
        (1, 0) => format!("job {}", ids[0]),
        (_, 0) => format!("jobs {}", ids.join(", ")),
        _ => format!("jobs {} and {more} more", ids.join(", ")),
    }
}
