//! `muster why`: a job's wait or end, or a node's outage, in plain words.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use clap::Args;
use jiff::tz::TimeZone;
use muster_client::console::Exit;
use muster_client::visible::visible;
use muster_client::{ClusterConnection, console};
use muster_commands::queries::refusals::{granted, refused};
use muster_commands::views::job::seconds_between;
use muster_commands::views::target;
use muster_commands::views::target::JobSelector;
use muster_proto::v1::event::Kind;
use muster_proto::v1::explanation::Jobs;
use muster_proto::v1::query::Subject;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{
    ClusterQuery, EventsQuery, Explanation, HistoryQuery, JobState, JobView, LoggedEvent, NodeView,
    outcome,
};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::syntax::{counted, duration, hostlist, moment, signal, size};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{Mib, Time};

use super::describe;
use super::job_id::{events_of_jobs, parse_job_id};
use super::source::{LogSource, read_events};

/// The kinds of event in a job's timeline. Steps and mail are left out.
const KINDS: [&str; 13] = [
    "job_submitted",
    "tasks_split",
    "job_held",
    "job_updated",
    "array_throttled",
    "job_started",
    "job_suspended",
    "job_preempted",
    "gpu_error",
    "signalled",
    "stopping",
    "job_ended",
    "job_revived",
];
/// A long timeline is cut to this many events at each end.
const TIMELINE_ENDS: usize = 20;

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
                let attempts =
                    granted(connection.read(attempts_query(&target, false)).await?)?.jobs;
                WhyReport::of_job(connection, &target, &attempts).await?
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

/// Makes the history query for every attempt of a job or an array.
pub fn attempts_query(target: &JobSelector, steps: bool) -> Subject {
    let filter = Some(target::filter([target]));
    Subject::History(HistoryQuery { filter, every_attempt: true, steps, ..<_>::default() })
}

impl WhyReport {
    fn new(connection: ClusterConnection) -> Self {
        Self { connection, zone: TimeZone::system(), lines: Vec::new(), events: Vec::new() }
    }

    /// `attempts` is the cluster's answer to [`attempts_query`] for the same target.
    pub async fn of_job(
        connection: ClusterConnection,
        target: &JobSelector,
        attempts: &[JobView],
    ) -> Result<Self, Exit> {
        let mut report = Self::new(connection);
        report.job(target, attempts).await.map(|()| report)
    }

    async fn of_node(connection: ClusterConnection, name: String) -> Result<Self, Exit> {
        let mut report = Self::new(connection);
        report.node(name).await.map(|()| report)
    }

    async fn job(&mut self, target: &JobSelector, attempts: &[JobView]) -> Result<(), Exit> {
        let parts = Vec::from_iter(attempts.iter().filter(|job| !job.requeued));
        let parts = BTreeMap::from_iter(parts.into_iter().map(|job| (job.id, job)));
        let representative = parts.values().min_by_key(|job| match job.state() {
            JobState::Pending | JobState::SpecialExit => 0,
            JobState::Completed => 3,
            _ if job.end_ms.is_some() => 1,
            _ => 2,
        });
        let representative = *representative.ok_or_else(|| refused(refuse(Code::InvalidJobId)))?;
        if parts.len() > 1 {
            self.lines.push(summary(target, parts.values().copied()));
        }
        let mut answer = granted(self.connection.read(Subject::Why(representative.id)).await?)?;
        let job = answer.jobs.pop().ok_or_else(|| refused(refuse(Code::InvalidJobId)))?;
        let first = attempts.iter().filter(|it| it.id == job.id).map(|it| it.submit_ms).min();
        let timeline = self.timeline(&job, first.unwrap_or(job.submit_ms)).await?;

        let spec = job.spec.clone().unwrap_or_default();
        let owner = describe::name(job.owner.as_ref());
        let id = JobSelector::of(if job.state() == representative.state() {
            representative
        } else {
            &job
        });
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
            None if job.end_ms.is_some() => self.lines.push(ending(&job, &timeline)),
            None => self.lines.push(self.running(&job, answer.now_ms)),
        }
        self.events = timeline;
        Ok(())
    }

    async fn timeline(&self, job: &JobView, since_ms: i64) -> Result<Vec<LoggedEvent>, Exit> {
        let kinds = KINDS.map(String::from).into();
        // A task's timeline has what was done to the array while the task was part of it.
        let first_task =
            job.tasks.as_ref().and_then(|all| Some((all.array, all.ranges.first()?.first)));
        let id = first_task.map_or(job.id.to_string(), |(array, task)| format!("{array}_{task}"));
        let query = EventsQuery { since_ms: Some(since_ms), kinds, ..events_of_jobs(&id)? };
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
        let shares = job.allocation.iter().flat_map(|allocation| &allocation.shares);
        let nodes = hostlist::fold(shares.map(|it| &it.node));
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

fn summary<'a>(array: &JobSelector, parts: impl Iterator<Item = &'a JobView>) -> String {
    let mut counts = BTreeMap::<_, u64>::new();
    for part in parts {
        let tasks = part.tasks.as_ref().and_then(|tasks| TaskSet::from_ranges(&tasks.ranges));
        *counts.entry(part.state()).or_default() += u64::from(tasks.map_or(1, |tasks| tasks.len()));
    }
    let each =
        counts.into_iter().map(|(state, count)| format!("{count} {}", describe::state(state)));
    format!("Array {array} has {}.", Vec::from_iter(each).join(", "))
}

fn list(Jobs { ids, more }: Jobs) -> String {
    match (ids.len(), more) {
        (0, _) => counted(more, "job"),
        (1, 0) => format!("job {}", ids[0]),
        (_, 0) => format!("jobs {}", ids.join(", ")),
        _ => format!("jobs {} and {more} more", ids.join(", ")),
    }
}

/// Says who or what ended the job.
fn ending(job: &JobView, timeline: &[LoggedEvent]) -> String {
    let spec = job.spec.clone().unwrap_or_default();
    let outcome = job.outcome.clone().unwrap_or_default();
    let stop = job.stop.clone().filter(|stop| stop.cause() != Cause::Finished);
    let after = match job.start_ms.zip(job.end_ms) {
        Some((start, end)) => format!("after {}", duration::compact(seconds_between(start, end))),
        None => "before it started".into(),
    };
    let is_order = |event: &&LoggedEvent| {
        event.caller.is_some() && matches!(kind(event), Some(Kind::Stopping(_) | Kind::JobEnded(_)))
    };
    let detail =
        if outcome.detail.is_empty() { String::new() } else { format!(": {}", outcome.detail) };
    match (job.state(), stop) {
        (_, Some(stop))
            if stop.cause() == Cause::Cancelled
                && let Some(order) = timeline.iter().rfind(is_order) =>
        {
            format!("{} cancelled it {after}.", describe::who(order))
        }
        (_, Some(stop)) => {
            format!("It was ended {after}, since {}{detail}.", describe::cause(&stop))
        }
        (JobState::Timeout, _) => {
            format!("It reached its time limit of {}.", describe::limit(spec.time_limit_minutes()))
        }
        (JobState::OutOfMemory, _) => {
            let shares = job.allocation.iter().flat_map(|allocation| &allocation.shares);
            let most = size::format(Mib(shares.map(|share| share.memory_mib).max().unwrap_or(0)));
            format!(
                "The kernel killed it {after}, since it needed more than its {most} of memory on a node."
            )
        }
        (JobState::NodeFail, _) => format!("A node failed it {after}{detail}."),
        _ if outcome.kind() != outcome::Kind::Ran => format!("It could not start{detail}."),
        _ if outcome.signal > 0 => {
            let is_fatal_signal = |event: &&LoggedEvent| matches!(kind(event), Some(Kind::Signalled(signalled)) if signalled.signal.is_some_and(|sent| sent.number == outcome.signal));
            let from = timeline
                .iter()
                .rfind(is_fatal_signal)
                .map(|it| format!(" from {}", describe::who(it)));
            format!(
                "{}{} ended it {after}.",
                signal::format(outcome.signal),
                from.unwrap_or_default()
            )
        }
        _ => format!("It exited by itself {after}, with code {}.", outcome.exit_code),
    }
}
