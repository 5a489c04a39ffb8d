//! The audit's record of one job, with its attempts and steps.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;
use muster_proto::v1::{
    Allocation, Dependency, Hold, JobEnded, JobExpedited, JobRemarks, JobSetup, JobSpec, JobState,
    Outcome, PayloadNames, Share, Signal, StepEnded, StepSpec, Stop, TaskRange, User, job_spec,
};

pub(super) const LIVE: &[JobState] =
    &[JobState::Pending, JobState::Running, JobState::Suspended, JobState::Completing];

/// All that the log says of one job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoggedJob {
    pub request: Bytes,
    pub owner: User,
    pub submitted_ms: i64,
    pub spec: JobSpec,
    pub earlier_specs: Vec<JobSpec>,
    /// Each change by `sacctmgr modify job`, in order.
    pub remarks: Vec<JobRemarks>,
    /// The id that the job was submitted under.
    pub family: u64,
    /// The array tasks that the job has now.
    pub tasks: BTreeSet<u32>,
    pub dependency: Option<Dependency>,
    /// The attachment names of the job's script, environment and invocation.
    pub attachments: [Bytes; 3],
    /// Which of those three have been erased.
    pub lost: [bool; 3],
    /// Indexed by attempt number. There is at least one attempt, and all but the last have ended.
    pub attempts: Vec<LoggedAttempt>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoggedAttempt {
    pub hold: Hold,
    /// Set once the attempt has started. It is what `losses` have left.
    pub allocation: Option<Allocation>,
    pub losses: Vec<LoggedLoss>,
    /// Set once the attempt is expedited. Its nodes are cleared when they are released before its start.
    pub expedited: Option<JobExpedited>,
    pub started_ms: i64,
    /// Set once the attempt is preempted.
    pub grace_end_ms: Option<i64>,
    pub was_backfilled: bool,
    /// Set while the attempt waits for its launch.
    pub setup: Option<JobSetup>,
    /// The times of the suspensions and resumptions, alternately.
    pub suspensions_ms: Vec<i64>,
    pub frozen_ms: i64,
    pub is_credited: bool,
    /// Whether the job had ended before this attempt, or was split from a job that had started or ended.
    pub is_revived: bool,
    /// Whether the attempt was cancelled while it waited, and that was undone.
    pub was_undone: bool,
    pub signals: Vec<Signal>,
    /// When the attempt got its first message, such as the warning of idle GPUs.
    pub told_ms: Option<i64>,
    pub stop: Option<Stop>,
    /// When the attempt was first told to stop.
    pub stopped_ms: Option<i64>,
    /// The outcome on each node whose part ended before the whole attempt did.
    pub parts: BTreeMap<String, Outcome>,
    /// By step id.
    pub steps: BTreeMap<u32, LoggedStep>,
    pub end: Option<JobEnded>,
}

/// A loss of nodes that an attempt has outlived.
#[derive(Clone, Debug, PartialEq)]
pub struct LoggedLoss {
    pub at_ms: i64,
    /// The attempt's total up to then.
    pub paused_ms: i64,
    pub before: Allocation,
}

/// A time for which an attempt had one allocation.
pub struct LoggedSize<'a> {
    pub allocation: &'a Allocation,
    pub lasted_ms: Range<i64>,
    pub paused_ms: i64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct LoggedStep {
    pub spec: StepSpec,
    pub shares: Vec<Share>,
    pub attachments: [Bytes; 3],
    /// The outcome on each node whose part ended before the whole step did.
    pub parts: BTreeMap<String, Outcome>,
    pub end: Option<StepEnded>,
}

impl LoggedJob {
    pub fn name(&self) -> &str {
        &self.spec.name
    }

    pub fn last(&self) -> &LoggedAttempt {
        self.attempts.last().expect("a job has an attempt")
    }

    pub fn state(&self) -> JobState {
        self.last().state()
    }

    /// Whether the job has ever started or ended.
    pub fn has_begun(&self) -> bool {
        let first = self.attempts.iter().find(|attempt| !attempt.was_undone);
        self.attempts[0].is_revived || first.is_some_and(|it| it.state() != JobState::Pending)
    }

    /// The name under which the checker keeps the job's payload, which is its request id.
    pub fn submission(&self) -> String {
        format!("{:x}", self.request)
    }

    pub fn runs_script(&self) -> bool {
        self.spec.kind() == job_spec::Kind::Batch && !self.is_later_component()
    }

    pub fn has_ended(&self) -> bool {
        self.last().end.is_some()
    }

    /// The exit code of the last attempt, if a node reported one.
    pub fn exit_code(&self) -> Option<u32> {
        self.last().outcome().map(|outcome| outcome.exit_code)
    }
}

impl LoggedAttempt {
    pub fn state(&self) -> JobState {
        match (&self.end, &self.allocation, &self.stop) {
            (Some(end), ..) => end.state(),
            (None, None, _) => JobState::Pending,
            (None, Some(_), None) if self.suspensions_ms.len() % 2 == 1 => JobState::Suspended,
            (None, Some(_), None) => JobState::Running,
            (None, Some(_), Some(_)) => JobState::Completing,
        }
    }

    pub fn was_suspended(&self) -> bool {
        !self.suspensions_ms.is_empty() || self.frozen_ms > 0
    }

    /// The sum of CPUs times `Elapsed` over the attempt's records in `sacct`, or 0 if it has not ended.
    pub fn cpu_seconds(&self) -> u64 {
        let sizes = self.end.iter().flat_map(|end| self.sizes(end.end_ms));
        let used = sizes.map(|LoggedSize { allocation, lasted_ms, paused_ms }| {
            let seconds = (lasted_ms.end - paused_ms) / 1000 - lasted_ms.start / 1000;
            let cpus: u64 = allocation.shares.iter().map(|share| share.cpus.len() as u64).sum();
            cpus * seconds.max(0) as u64
        });
        used.sum()
    }

    /// The attempt's sizes in order, if it ends at `end_ms`.
    pub fn sizes(&self, end_ms: i64) -> Vec<LoggedSize<'_>> {
        let earlier = self.losses.iter().map(|loss| (&loss.before, loss.at_ms, loss.paused_ms));
        let last = self.allocation.as_ref().map(|last| (last, end_ms, self.paused_ms(end_ms)));
        let mut since = (self.started_ms, 0);
        let sizes = earlier.chain(last).map(|(allocation, end_ms, paused_ms)| {
            let (start_ms, paused_before_ms) = std::mem::replace(&mut since, (end_ms, paused_ms));
            let paused_ms = (paused_ms - paused_before_ms).max(0);
            LoggedSize { allocation, lasted_ms: start_ms..end_ms, paused_ms }
        });
        sizes.collect()
    }

    /// Every allocation that the attempt has had, in order.
    pub fn allocations(&self) -> impl Iterator<Item = &Allocation> {
        self.losses.iter().map(|loss| &loss.before).chain(&self.allocation)
    }

    /// The node that the script was launched on.
    pub fn host(&self) -> Option<&str> {
        Some(&self.allocations().next()?.shares.first()?.node)
    }

    /// Whether the attempt has outlived this node.
    pub fn has_lost(&self, node: &str) -> bool {
        self.parts.contains_key(node) && self.nodes().all(|own| own != node)
    }

    /// How long the attempt was suspended or frozen, if it ends at `end_ms`.
    pub(super) fn paused_ms(&self, end_ms: i64) -> i64 {
        let pauses = self.suspensions_ms.chunks(2);
        pauses.map(|it| (it.get(1).unwrap_or(&end_ms) - it[0]).max(0)).sum::<i64>() + self.frozen_ms
    }

    /// The nodes that the attempt still has.
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.shares().map(|share| share.node.as_str())
    }

    pub fn shares(&self) -> impl Iterator<Item = &Share> {
        self.allocation.iter().flat_map(|allocation| &allocation.shares)
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.end.as_ref()?.outcome.as_ref()
    }
}

pub(super) fn attachment_names(payload: Option<&PayloadNames>) -> [Bytes; 3] {
    let PayloadNames { script, environment, invocation } = payload.cloned().unwrap_or_default();
    [script, environment, invocation]
}

pub fn indexes(ranges: &[TaskRange]) -> BTreeSet<u32> {
    ranges
        .iter()
        .flat_map(|range| (range.first..=range.last).step_by(range.step.max(1) as usize))
        .collect()
}
