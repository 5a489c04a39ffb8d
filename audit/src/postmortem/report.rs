//! Words the post-mortem of one attempt.

use std::io;

use muster_client::ClusterConnection;
use muster_commands::views::job::seconds_between;
use muster_commands::views::step::SlurmStepId;
use muster_commands::views::target::JobSelector;
use muster_proto::v1::event::Kind;
use muster_proto::v1::query::Subject;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{
    ClusterQuery, GpuError, JobState, JobView, LoggedEvent, Outcome, Share, outcome,
};
use muster_slurm::shrink;
use muster_slurm::syntax::{counted, duration, hostlist, signal, size};
use muster_slurm::units::Mib;
use muster_slurm::xid;

use super::advice::{advice, is_batch};
use super::failure::{FailedStep, Failure};
use crate::describe;
use crate::output::{OutputFile, Stream, last_lines, name_at_launch, script_file, task_file};

/// The most steps, attempts and GPU errors that are named.
const NAMED: usize = 5;
/// How far a file server's clock and its delayed writes may put a file's time outside its job's run.
const FILE_TIME_SLACK_MS: i64 = 60_000;

pub struct PostMortem<'a> {
    job: &'a JobView,
    /// The job itself, or the first component of a heterogeneous job.
    script: &'a JobView,
    timeline: &'a [LoggedEvent],
    /// In the order in which they failed.
    steps: Vec<FailedStep<'a>>,
    gpu_errors: Vec<GpuError>,
}

impl<'a> PostMortem<'a> {
    /// `parts` are the attempt with its steps, or those of all components. `timeline` has its events.
    pub fn new(job: &'a JobView, parts: &[&'a JobView], timeline: &'a [LoggedEvent]) -> Self {
        let mut steps = Vec::from_iter(parts.iter().flat_map(|part| FailedStep::all(part)));
        // A node that ends the job ends its steps too, which tells nothing more.
        let has_lost_node = Failure::of_job(job) == Some(Failure::LostNode);
        steps.retain(|step| !(has_lost_node && step.failure == Failure::LostNode));
        steps.sort_by_key(FailedStep::time_ms);
        let is_own = |error: &GpuError| {
            let attempt = error.attempt.map(|id| (id.job, id.attempt));
            parts.iter().any(|part| attempt == Some((part.id, part.attempt)))
        };
        let gpu_errors = timeline.iter().filter_map(|event| match kind(event)? {
            Kind::GpuError(error) if is_own(error) => Some(error.clone()),
            _ => None,
        });
        let script = parts.iter().copied().min_by_key(|part| part.id).unwrap_or(job);
        Self { job, script, timeline, steps, gpu_errors: gpu_errors.collect() }
    }

    /// For an attempt that still runs, this tells only of failed steps and of GPU errors. Files are
    /// read only for the present, since they say nothing of a past moment or of a copied log.
    pub async fn lines(&self, connection: &mut ClusterConnection) -> Vec<String> {
        let has_ended = self.job.end_ms.is_some();
        let mut lines = Vec::from_iter(has_ended.then(|| self.ending()));
        lines.extend(self.outlived_nodes());
        lines.extend(self.failed_steps());
        let cancelled_step = self.cancelled_step();
        let is_on_purpose = cancelled_step.is_some();
        lines.extend(cancelled_step);
        lines.extend(self.gpu_errors.iter().take(NAMED).map(gpu_error));
        let has_failed = Failure::of_job(self.job).is_some() || !self.steps.is_empty();
        if has_ended && has_failed {
            lines.extend(self.memory());
            if connection.historical_source().is_none() && !self.job.imported {
                lines.extend(self.error_output(connection).await);
            }
            let max_minutes = self.max_minutes(connection).await;
            let advice =
                advice(self.job, self.steps.first().copied(), &self.gpu_errors, max_minutes);
            let advice = advice.filter(|_| !is_on_purpose);
            lines.extend(advice.map(|advice| format!("What to change: {advice}.")));
        }
        lines
    }

    /// The `MaxTime` of the job's partition. It is read only for a job that ran out of time.
    async fn max_minutes(&self, connection: &mut ClusterConnection) -> Option<u32> {
        Failure::of_job(self.job).filter(|it| *it == Failure::TimeLimit)?;
        let name = &self.job.allocation.as_ref()?.partition;
        let answer = connection.read(Subject::Cluster(ClusterQuery::default())).await.ok()?;
        let config = answer.config?;
        config.partitions.iter().find(|it| it.name == *name).map(|it| it.max_time_minutes)
    }

    /// Says who or what ended the job.
    fn ending(&self) -> String {
        let job = self.job;
        let outcome = job.outcome.clone().unwrap_or_default();
        let stop = job.stop.clone().unwrap_or_default();
        let after = match job.start_ms.zip(job.end_ms) {
            Some((start, end)) => format!("after {}", elapsed(start, end)),
            None => "before it started".into(),
        };
        let detail = detail(&outcome);
        let on = shares(job).first().map(|it| format!(" on {}", it.node)).unwrap_or_default();
        let is_order = |event: &&LoggedEvent| {
            event.caller.is_some()
                && matches!(kind(event), Some(Kind::Stopping(_) | Kind::JobEnded(_)))
        };
        match Failure::of_job(job) {
            Some(Failure::Stopped(Cause::Cancelled))
                if let Some(order) = self.timeline.iter().rfind(is_order) =>
            {
                format!("{} cancelled it {after}.", describe::who(order))
            }
            Some(Failure::Stopped(cause)) => {
                let cause =
                    describe::cause(&muster_proto::v1::Stop { cause: cause.into(), ..stop });
                format!("It was ended {after}, since {cause}{detail}.")
            }
            Some(Failure::TimeLimit) => {
                let minutes = job.spec.as_ref().map_or(0, |spec| spec.time_limit_minutes());
                format!("It reached its time limit of {}.", describe::limit(minutes))
            }
            Some(Failure::OutOfMemory) => {
                format!("It ran out of memory{on}, and ended {after}: the kernel sent SIGKILL.")
            }
            Some(Failure::LostNode) => match lost_node(job) {
                Some(node) => format!("Its node {node} failed {after}{detail}."),
                None => format!("One of its nodes, {}, failed {after}{detail}.", nodes(job)),
            },
            Some(Failure::Launch) => format!("It could not start{on}{detail}."),
            Some(Failure::Signal(number)) => {
                format!("{}{} ended it {after}{on}.", signal::format(number), self.sender(number))
            }
            exit => {
                let signal = exit.and_then(Failure::signal).map(signal::format);
                let meaning = signal.map(|name| format!(" That is how a shell reports {name}."));
                let (code, meaning) = (outcome.exit_code, meaning.unwrap_or_default());
                format!("It exited by itself {after}, with code {code}.{meaning}")
            }
        }
    }

    /// Such as ` from alice@login`, if a user sent this signal with `scancel`.
    fn sender(&self, number: u32) -> String {
        let is_it = |event: &&LoggedEvent| match kind(event) {
            Some(Kind::Signalled(it)) => it.signal.is_some_and(|sent| sent.number == number),
            _ => false,
        };
        let event = self.timeline.iter().rfind(is_it);
        event.map(|event| format!(" from {}", describe::who(event))).unwrap_or_default()
    }

    /// The nodes that a job with `--no-kill` has lost.
    fn outlived_nodes(&self) -> Option<String> {
        let after = elapsed(self.job.start_ms?, self.job.losses.first()?.at_ms);
        let lost = hostlist::fold(shrink::lost_nodes(&self.job.losses));
        let host = shrink::lost_host(&self.job.losses);
        let script = host.map(|(_, share)| format!(" Its script was lost with {}.", share.node));
        let script = script.filter(|_| is_batch(self.job)).unwrap_or_default();
        Some(format!("It lost a node after {after}, and ran on without {lost}.{script}"))
    }

    fn failed_steps(&self) -> Vec<String> {
        let Some((first, later)) = self.steps.split_first() else { return Vec::new() };
        let mut lines = vec![first_failure(first)];
        if !later.is_empty() {
            let named = later.iter().take(NAMED).map(|it| format!("{} ({})", id(it), it.failure));
            let more = if later.len() > NAMED { ", ..." } else { "" };
            let (count, named) = (later.len() as u64, Vec::from_iter(named).join(", "));
            lines.push(format!("{} failed later: {named}{more}.", counted(count, "other step")));
        }
        if self.job.state() == JobState::Completed {
            lines.push("The job is COMPLETED all the same, since its own exit code was 0.".into());
        }
        lines
    }

    /// Says who cancelled the last step, if no step failed and the script only passed on that signal.
    fn cancelled_step(&self) -> Option<String> {
        let exit = Failure::of_job(self.job).filter(|it| matches!(it, Failure::Exit(_)))?;
        if !self.steps.is_empty() || ![signal::TERM, signal::KILL].contains(&exit.signal()?) {
            return None;
        }
        let last = self.job.steps.iter().max_by_key(|step| step.end_ms)?;
        let uid = last.stop.as_ref().filter(|stop| stop.cause() == Cause::Cancelled)?.by_uid?;
        let owner = self.job.owner.as_ref().filter(|owner| owner.uid == uid);
        let who = owner.map_or(format!("uid {uid}"), |owner| owner.name.clone());
        let step = Some(SlurmStepId::Numbered(last.id));
        let id = JobSelector { step, ..JobSelector::of(self.job) };
        Some(format!("Its last step, {id}, was cancelled by {who}."))
    }

    /// The peak of the step that failed first, or else of the script or the largest step.
    fn memory(&self) -> Option<String> {
        let peak = |outcome: &Option<Outcome>| Some(outcome.as_ref()?.usage?.peak_memory_bytes);
        let failed = self.steps.first().filter(|_| self.job.state() != JobState::OutOfMemory);
        let job = failed.map_or(self.job, |it| it.job);
        let of_job = shares(job).iter().map(|share| share.memory_mib).max()?;
        let (what, bytes, limit) = match failed {
            Some(FailedStep { step, .. }) => {
                let asked = step.spec.as_ref().and_then(|spec| spec.resources.as_ref()?.memory);
                let all = step.allocated.filter(|all| asked.is_some() && all.memory_mib > 0);
                let own = all.map(|all| all.memory_mib.div_ceil(all.nodes.max(1).into()));
                ("The step's", peak(&step.outcome)?, own.unwrap_or(of_job))
            }
            None => {
                let outcomes = job.steps.iter().map(|step| &step.outcome).chain([&job.outcome]);
                ("Its", outcomes.filter_map(peak).max()?, of_job)
            }
        };
        let failure = failed.map(|it| it.failure).or(Failure::of_job(job));
        let is_killed = failure.filter(|it| *it != Failure::Launch)? == Failure::OutOfMemory;
        let used = Some(bytes.div_ceil(1 << 20)).filter(|mib| *mib > 0 || is_killed)?;
        let against = match limit {
            0 => "with no limit".into(),
            mib => format!("against a limit of {}", size::format(Mib(mib))),
        };
        let unseen =
            if is_killed && used < limit { " It grew further than was measured." } else { "" };
        Some(format!(
            "{what} peak memory on a node was {}, {against}.{unseen}",
            size::format(Mib(used))
        ))
    }

    /// The end of the file that has the failed task's errors, or else the script's.
    async fn error_output(&self, connection: &mut ClusterConnection) -> Vec<String> {
        let of_step = self.steps.first().and_then(|failed| {
            let (rank, node) =
                failed.first_task().map_or((0, ""), |it| (it.rank, it.node.as_str()));
            task_file(failed.job, failed.step, Stream::Errors, rank, node)
        });
        let is_of_script = of_step.as_ref().is_none_or(OutputFile::is_device);
        let file = if is_of_script { script_file(self.script, Stream::Errors) } else { of_step };
        let Some(mut file) = file.filter(|file| !file.is_device()) else { return Vec::new() };
        let mut tail = last_lines(&file).await;
        if is_of_script && tail.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::NotFound) {
            let mut renamed = self.script.clone();
            if name_at_launch(connection, &mut renamed).await.is_some() {
                file = script_file(&renamed, Stream::Errors).unwrap_or(file);
                tail = last_lines(&file).await;
            }
        }
        let path = file.path.display();
        let start = self.job.start_ms.unwrap_or_default() - FILE_TIME_SLACK_MS;
        let end = self.job.end_ms.unwrap_or_default() + FILE_TIME_SLACK_MS;
        let never_ran = Failure::of_job(self.job) == Some(Failure::Launch);
        let (heading, lines) = match tail {
            Err(_) if never_ran => return Vec::new(),
            Err(error) => (format!("This host cannot read {}.", file.explain(&error)), Vec::new()),
            Ok(tail) if tail.lines.is_empty() => (format!("{path} is empty."), Vec::new()),
            Ok(tail) if (start..end).contains(&tail.modified_ms) => {
                (format!("The last lines of {path}:"), tail.lines)
            }
            Ok(tail) => {
                let doubt = "which was last written at another time, perhaps by another job";
                (format!("The last lines of {path}, {doubt}:"), tail.lines)
            }
        };
        [heading].into_iter().chain(lines.iter().map(|line| format!("  | {line}"))).collect()
    }
}

/// Says how the last few attempts ended that were followed by another.
pub fn earlier_attempts(attempts: &[&JobView]) -> Vec<String> {
    let ran = Vec::from_iter(attempts.iter().filter(|job| job.start_ms.is_some()));
    let lines = ran[ran.len().saturating_sub(NAMED)..].iter().filter_map(|job| {
        let cause = match (Failure::of_job(job)?, &job.stop) {
            (Failure::LostNode, _) if let Some(node) = lost_node(job) => {
                format!("its node {node} failed")
            }
            (Failure::Stopped(_), Some(stop)) => describe::cause(stop),
            (failure, _) => failure.to_string(),
        };
        let (nodes, span) = (nodes(job), elapsed(job.start_ms?, job.end_ms?));
        let detail = job.outcome.as_ref().map(detail).unwrap_or_default();
        Some(format!("An earlier attempt on {nodes} ended after {span}: {cause}{detail}."))
    });
    lines.collect()
}

fn first_failure(failed: &FailedStep) -> String {
    let FailedStep { job, step, failure } = *failed;
    let name = step.spec.as_ref().map_or("", |spec| &spec.name);
    let task = failed.first_task();
    let who = match task {
        Some(task) => format!("rank {} on {}", task.rank, task.node),
        None => format!("on {}, it", step.nodes),
    };
    let detail = step.outcome.as_ref().map(detail).unwrap_or_default();
    let how = match (failure, task) {
        (Failure::OutOfMemory, _) => "ran out of memory, and the kernel sent SIGKILL".into(),
        (Failure::Launch, Some(task)) if task.not_executed => {
            let error = io::Error::from_raw_os_error(task.exit_code as i32);
            format!("could not execute its program: {error}")
        }
        (Failure::Launch, _) => format!("could not start{detail}"),
        (Failure::TimeLimit, _) => {
            let minutes = step.spec.as_ref().map_or(0, |spec| spec.time_limit_minutes());
            format!("reached its own time limit of {}", describe::limit(minutes))
        }
        (Failure::Signal(number), _) => format!("was killed by {}", signal::format(number)),
        (Failure::Exit(_), _) => format!("ended with {failure}"),
        (Failure::LostNode | Failure::Stopped(_), _) => {
            let stopping = step.stop.as_ref().map(|stop| &stop.node);
            let node = step.lost_nodes.first().or(stopping).map_or("", String::as_str);
            if node.is_empty() { format!("lost a node{detail}") } else { format!("lost {node}") }
        }
    };
    let after = elapsed(job.start_ms.unwrap_or(step.start_ms), failed.time_ms());
    format!("Step {} ({name:?}) failed first, {after} into the job: {who} {how}.", id(failed))
}

fn id(failed: &FailedStep) -> JobSelector {
    let step = Some(SlurmStepId::Numbered(failed.step.id));
    JobSelector { step, ..JobSelector::of(failed.job) }
}

fn gpu_error(error: &GpuError) -> String {
    let gpu = error.gpu.map_or("a GPU".into(), |index| format!("GPU {index}"));
    format!("While it ran, {gpu} of {} had {}.", error.node, xid::explain(error.xid))
}

fn lost_node(job: &JobView) -> Option<&str> {
    match (job.stop.as_ref().filter(|stop| stop.cause() == Cause::NodeLost), shares(job)) {
        (Some(stop), _) => Some(&stop.node),
        (None, [only]) => Some(&only.node),
        (None, _) => None,
    }
}

fn shares(job: &JobView) -> &[Share] {
    job.allocation.as_ref().map_or(&[], |allocation| &allocation.shares)
}

fn nodes(job: &JobView) -> String {
    hostlist::fold(shares(job).iter().map(|share| &share.node))
}

fn detail(outcome: &Outcome) -> String {
    match &*outcome.detail {
        "" if outcome.kind() == outcome::Kind::PrologFailed => ": its Prolog failed".into(),
        "" => String::new(),
        detail => format!(": {detail}"),
    }
}

fn elapsed(from_ms: i64, to_ms: i64) -> String {
    duration::compact(seconds_between(from_ms, to_ms))
}

fn kind(logged: &LoggedEvent) -> Option<&Kind> {
    logged.event.as_ref()?.kind.as_ref()
}
