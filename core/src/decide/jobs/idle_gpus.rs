//! Warns of a job whose GPUs are all idle, and then cancels it, if its partition asks for that.
//!
//! Only what one leader has seen without a break counts. So the count starts again after a failover,
//! a suspension or a node's silence, and whenever any GPU of the job is busy or cannot be measured.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::v1::event::Kind;
use muster_proto::v1::signal::Scope;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{
    IdleGpus, JobState, MailType, PartitionConfig, Share, Signal, Signalled, Stop,
};
use muster_slurm::limits::MESSAGES_PER_ATTEMPT;
use muster_slurm::syntax::duration::padded;
use muster_slurm::units::{Attempt, Unit};

use super::control::{stop_for, stop_job};
use crate::decide::mail;
use crate::facts::Job;
use crate::state::State;

/// A node reports with each heartbeat, and those are at most five seconds apart.
const READING_LASTS: Duration = Duration::from_secs(12);

#[derive(Clone, Copy, PartialEq)]
struct IdleLimits {
    warn: Duration,
    cancel: Option<Duration>,
}

impl IdleLimits {
    /// A job is always warned first: by default, halfway to its cancellation.
    fn of(partition: &PartitionConfig) -> Option<Self> {
        let given = |seconds: u32| (seconds > 0).then(|| Duration::from_secs(seconds.into()));
        let cancel = given(partition.idle_gpu_cancel_s);
        let warn = given(partition.idle_gpu_warn_s).or(cancel.map(|cancel| cancel / 2))?;
        Some(Self { warn, cancel })
    }

    /// `None` unless the job runs, and its partition has limits.
    fn of_job(state: &State, job: &Job) -> Option<Self> {
        let run =
            job.running().filter(|run| job.state() == JobState::Running && !run.is_leaving())?;
        Self::of(&state.layout().find_partition(&run.allocation.partition)?.config)
    }
}

/// The time for which all of a job's GPUs on one node were idle, by the watch's clock.
#[derive(Clone, Copy)]
struct IdleSpan {
    since: Duration,
    until: Duration,
}

/// The leader's view of idle GPUs, which is kept out of the log. Call [`hear`](Self::hear) for each
/// report. At each tick, call [`tick`](Self::tick), and [`judge`](Self::judge) each attempt that it
/// returns.
#[derive(Default)]
pub struct IdleGpuWatch {
    clock: Duration,
    spans: BTreeMap<Attempt, BTreeMap<String, IdleSpan>>,
    /// When each job that is still idle was warned, and of which limits.
    warned: BTreeMap<Attempt, (Duration, IdleLimits)>,
}

impl IdleGpuWatch {
    pub fn hear(&mut self, state: &State, node: &str, report: &IdleGpus) {
        let now = self.clock;
        let until = now.saturating_sub(Duration::from_millis(report.age_ms));
        for job in state.jobs_on(node).filter(|job| IdleLimits::of_job(state, job).is_some()) {
            let share =
                job.running().and_then(|run| run.allocation.shares.get(run.place_of(node)?));
            let gpus = share.iter().flat_map(|share| &share.gpus);
            // `None` is less than any time, so one GPU that is left out decides.
            let Some(idle_ms) = gpus.map(|gpu| report.idle_ms.get(gpu)).min() else { continue };
            let spans = self.spans.entry(job.attempt).or_default();
            let watched_since = spans.remove(node).map_or(now, |span| span.since);
            spans.extend(idle_ms.map(|idle_ms| {
                let since =
                    until.saturating_sub(Duration::from_millis(*idle_ms)).max(watched_since);
                (node.to_owned(), IdleSpan { since, until })
            }));
        }
    }

    /// Lets `passed` go by. Returns the attempts that have idle GPUs on some node.
    pub fn tick(&mut self, state: &State, passed: Duration) -> Vec<Attempt> {
        self.clock += passed;
        self.spans.retain(|attempt, spans| {
            spans.retain(|_, span| self.clock - span.until <= READING_LASTS);
            let job = state.live((*attempt).into()).map(|live| live.job);
            !spans.is_empty() && job.is_some_and(|job| IdleLimits::of_job(state, job).is_some())
        });
        self.warned.retain(|attempt, _| self.spans.contains_key(attempt));
        self.spans.keys().copied().collect()
    }

    /// A heterogeneous job is judged as a whole, by the limits of its first component with GPUs.
    /// `is_ready` says whether a node's agent is heard from.
    pub fn judge(
        &mut self,
        state: &State,
        attempt: Attempt,
        is_ready: impl Fn(&str) -> bool,
    ) -> Vec<Kind> {
        let Some(job) = state.live(attempt.into()).map(|live| live.job) else { return Vec::new() };
        let parts: Vec<&Job> = match job.first_component() {
            Some(_) => job.component_ids().filter_map(|id| Some(&**state.job(id)?)).collect(),
            None => vec![job],
        };
        let with_gpus =
            Vec::from_iter(parts.iter().copied().filter(|part| gpu_nodes(part).next().is_some()));
        let is_first = with_gpus.first().is_some_and(|first| first.attempt == attempt);
        let Some(limits) = IdleLimits::of_job(state, job).filter(|_| is_first) else {
            return Vec::new();
        };
        // The GPUs may be waiting for a part that cannot run, and nothing measures shards.
        let is_excused = |part: &&Job| {
            part.state() != JobState::Running
                || shares(part).any(|share| share.shared_gpu.is_some() || !is_ready(&share.node))
        };
        if parts.iter().any(is_excused) {
            self.spans.remove(&attempt);
        }
        let idle = self.idle_span(&with_gpus).filter(|span| span.until >= span.since + limits.warn);
        let Some(IdleSpan { since, until }) = idle else {
            self.warned.remove(&attempt);
            return Vec::new();
        };
        let warned = self.warned.get(&attempt).filter(|(at, of)| *at >= since && *of == limits);
        let Some(&(warned, _)) = warned else {
            self.warned.insert(attempt, (until, limits));
            return warn(state, parts[0], until - since, limits);
        };
        // The owner has the whole time from the warning, even if that came late.
        match limits.cancel.filter(|cancel| until >= warned + cancel.saturating_sub(limits.warn)) {
            Some(cancel) => {
                let stop = Stop { idle_s: cancel.as_secs() as u32, ..stop_for(Cause::IdleGpus) };
                parts.iter().map(|part| stop_job(state, part, stop.clone())).collect()
            }
            None => Vec::new(),
        }
    }

    /// The time for which every GPU of these jobs was idle.
    fn idle_span(&self, jobs: &[&Job]) -> Option<IdleSpan> {
        let mut common = IdleSpan { since: Duration::ZERO, until: self.clock };
        for job in jobs {
            let spans = self.spans.get(&job.attempt)?;
            for node in gpu_nodes(job) {
                let span = spans.get(node)?;
                common.since = common.since.max(span.since);
                common.until = common.until.min(span.until);
            }
        }
        Some(common)
    }
}

fn shares(job: &Job) -> impl Iterator<Item = &Share> {
    job.running().into_iter().flat_map(|run| &run.allocation.shares)
}

fn gpu_nodes(job: &Job) -> impl Iterator<Item = &String> {
    shares(job).filter(|share| !share.gpus.is_empty()).map(|share| &share.node)
}

/// A line for the job's output or terminal, and one mail for each attempt.
fn warn(state: &State, job: &Job, idle: Duration, limits: IdleLimits) -> Vec<Kind> {
    let threat = limits.cancel.map_or(String::new(), |cancel| {
        let left = padded(cancel.saturating_sub(limits.warn).as_secs());
        format!(" It will be cancelled unless it uses one within {left}.")
    });
    let line = Kind::Signalled(Signalled {
        unit: Some(Unit::from(job.attempt).into()),
        signal: Some(Signal { number: 0, scope: Scope::Script.into() }),
        message: format!(
            "The GPUs of job {} have been idle for {}.{threat}",
            job.id(),
            padded(idle.as_secs())
        ),
    });
    let has_room =
        job.running().is_some_and(|run| run.progress.messages.len() < MESSAGES_PER_ATTEMPT);
    let is_mail_due = job.wants_mail(MailType::IdleGpus)
        && !state.outbox().has_passed(job.id(), MailType::IdleGpus);
    let mail = is_mail_due.then(|| mail::pass(job, MailType::IdleGpus));
    has_room.then_some(line).into_iter().chain(mail).collect()
}
