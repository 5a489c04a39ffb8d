//! Ids and quantities, each a type of its own so that one cannot stand in for another.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::Duration;

use muster_proto::v1;
use serde::{Deserialize, Serialize};

macro_rules! newtype {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);
    };
}

newtype!(JobId(u64));
newtype!(StepId(u32));
newtype!(Uid(u32));
newtype! {
    /// Mebibytes.
    Mib(u64)
}
newtype! {
    /// A time limit.
    Minutes(u32)
}
newtype! {
    /// Milliseconds since 1970, in UTC.
    Time(i64)
}

newtype! {
    /// Identifies a command across retries. The client chooses the id at random.
    RequestId([u8; 16])
}
newtype! {
    /// The hash by which events name a secret that is kept beside the log.
    AttachmentName([u8; 32])
}

impl From<AttachmentName> for bytes::Bytes {
    fn from(name: AttachmentName) -> Self {
        Self::copy_from_slice(&name.0)
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Uid {
    pub const ROOT: Self = Self(0);
}

impl Minutes {
    pub const UNLIMITED: Self = Self(u32::MAX);

    /// `None` for no limit.
    pub fn duration(self) -> Option<Duration> {
        (self != Self::UNLIMITED).then(|| Duration::from_mins(self.0.into()))
    }

    /// The duration to plan for. An unlimited time counts as a year, so that a plan reaches past
    /// the job's end.
    pub fn horizon(self) -> Duration {
        self.duration().unwrap_or(Duration::from_hours(365 * 24))
    }
}

impl Time {
    pub const FOR_EVER: Self = Self(i64::MAX);

    /// The time since `earlier`, or zero if `earlier` is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).try_into().unwrap_or(0))
    }
}

fn millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(millis(duration)))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(millis(duration)))
    }
}

/// One run of a job. Attempts count from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Attempt {
    pub job: JobId,
    pub number: u32,
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.job, self.number)
    }
}

impl From<v1::AttemptId> for Attempt {
    fn from(id: v1::AttemptId) -> Self {
        Self { job: JobId(id.job), number: id.attempt }
    }
}

impl From<Attempt> for v1::AttemptId {
    fn from(attempt: Attempt) -> Self {
        Self { job: attempt.job.0, attempt: attempt.number }
    }
}

/// What a node runs under one supervisor: the node's part of an attempt, or of one of the attempt's
/// steps. An attempt sorts before its steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Unit {
    pub attempt: Attempt,
    pub step: Option<StepId>,
}

impl Attempt {
    pub fn step(self, step: StepId) -> Unit {
        Unit { attempt: self, step: Some(step) }
    }
}

impl fmt::Display for Unit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.attempt.fmt(f)?;
        self.step.iter().try_for_each(|step| write!(f, ".{}", step.0))
    }
}

impl From<Attempt> for Unit {
    fn from(attempt: Attempt) -> Self {
        Self { attempt, step: None }
    }
}

impl From<v1::UnitId> for Unit {
    fn from(id: v1::UnitId) -> Self {
        Self {
            attempt: Attempt { job: JobId(id.job), number: id.attempt },
            step: id.step.map(StepId),
        }
    }
}

impl From<Unit> for v1::UnitId {
    fn from(Unit { attempt, step }: Unit) -> Self {
        Self { job: attempt.job.0, attempt: attempt.number, step: step.map(|step| step.0) }
    }
}
