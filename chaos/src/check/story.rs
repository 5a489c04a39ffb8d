//! What the audit of the log knows of each job.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use muster_proto::v1::{
    Allocation, Dependency, Hold, JobEnded, JobSpec, JobState, Outcome, Signal, Stop, User,
};

use super::steps::Step;

/// All that the log says of one job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Story {
    pub request: Bytes,
    pub owner: User,
    pub spec: JobSpec,
    pub earlier_specs: Vec<JobSpec>,
    /// The id that it was submitted under, and for a part of an array the tasks that it has now.
    pub family: u64,
    pub tasks: BTreeSet<u32>,
    pub dependency: Option<Dependency>,
    /// The names of its script, environment and invocation, and which have been erased.
    pub secrets: [Bytes; 3],
    pub lost: [bool; 3],
    /// By attempt number. There is at least one, and all but the last have ended.
    pub attempts: Vec<Attempt>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Attempt {
    pub hold: Hold,
    /// Set once it has started.
    pub allocation: Option<Allocation>,
    pub started_ms: i64,
    /// Set once it is to make way for another job.
    pub grace_end_ms: Option<i64>,
    pub was_backfilled: bool,
    /// When it was suspended and resumed, in turn.
    pub suspensions_ms: Vec<i64>,
    pub frozen_ms: i64,
    /// Whether its job, or the one that it was split from, had ended before it.
    pub is_revived: bool,
    pub signals: Vec<Signal>,
    pub stop: Option<Stop>,
    /// By node, the parts that ended before the whole did.
    pub parts: BTreeMap<String, Outcome>,
    /// By id.
    pub steps: Vec<Step>,
    pub end: Option<JobEnded>,
}

impl Story {
    pub fn name(&self) -> &str {
        &self.spec.name
    }

    pub fn last(&self) -> &Attempt {
        self.attempts.last().expect("a job has an attempt")
    }

    pub fn state(&self) -> JobState {
        self.last().state()
    }

    /// Whether it has ever started or ended.
    pub fn has_begun(&self) -> bool {
        let first = &self.attempts[0];
        first.is_revived || first.state() != JobState::Pending
    }

    /// The name under which its script was handed in.
    pub fn submission(&self) -> String {
        format!("{:x}", self.request)
    }

    pub fn has_ended(&self) -> bool {
        self.last().end.is_some()
    }

    /// That of its last attempt, if a node reported one.
    pub fn exit_code(&self) -> Option<u32> {
        self.last().outcome().map(|outcome| outcome.exit_code)
    }
}

impl Attempt {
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

    /// Its CPUs times the `Elapsed` of its row in `sacct`, if it has ended.
    pub fn cpu_seconds(&self) -> u64 {
        let Some((allocation, end)) = self.allocation.as_ref().zip(self.end.as_ref()) else {
            return 0;
        };
        let pauses = self
            .suspensions_ms
            .chunks(2)
            .map(|it| (it.get(1).unwrap_or(&end.end_ms) - it[0]).max(0));
        let paused_ms = pauses.sum::<i64>() + self.frozen_ms;
        let seconds = (end.end_ms - paused_ms) / 1000 - self.started_ms / 1000;
        allocation.shares.iter().map(|share| share.cpus.len() as u64 * seconds.max(0) as u64).sum()
    }

    /// The script runs on the first.
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        let shares = self.allocation.iter().flat_map(|allocation| &allocation.shares);
        shares.map(|share| share.node.as_str())
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.end.as_ref()?.outcome.as_ref()
    }
}
