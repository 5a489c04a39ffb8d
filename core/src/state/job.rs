//! One attempt of a job, from the queue to its end.

use std::sync::Arc;

use muster_proto::v1::{self, Hold, JobSpec, JobState, Outcome, Stop, User};
use serde::{Deserialize, Serialize};

use super::Run;
use crate::units::{AttachmentName, Attempt, JobId, Time, Uid};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub attempt: Attempt,
    pub owner: User,
    pub spec: Arc<JobSpec>,
    pub payload: PayloadNames,
    /// For a later attempt, when it was requeued.
    pub submitted: Time,
    /// `None` while it is held.
    pub eligible: Option<Time>,
    pub phase: Phase,
    /// Rises with every event that concerns the job.
    pub revision: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Phase {
    Pending(Hold),
    Running(Box<Run>),
    Ended(Box<End>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct End {
    pub state: JobState,
    pub at: Time,
    /// The hold that it was under, if it never left the queue.
    pub hold: Hold,
    pub run: Option<Run>,
    pub outcome: Option<Outcome>,
    pub stop: Option<Stop>,
    pub requeued: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PayloadNames {
    pub script: AttachmentName,
    pub environment: AttachmentName,
    pub invocation: AttachmentName,
}

impl Job {
    pub fn id(&self) -> JobId {
        self.attempt.job
    }

    pub fn uid(&self) -> Uid {
        Uid(self.owner.uid)
    }

    pub fn state(&self) -> JobState {
        match &self.phase {
            Phase::Pending(_) => JobState::Pending,
            Phase::Running(run) if run.progress.stop.is_some() => JobState::Completing,
            Phase::Running(_) => JobState::Running,
            Phase::Ended(end) => end.state,
        }
    }

    pub fn running(&self) -> Option<&Run> {
        match &self.phase {
            Phase::Running(run) => Some(run),
            Phase::Pending(_) | Phase::Ended(_) => None,
        }
    }

    pub fn end(&self) -> Option<&End> {
        match &self.phase {
            Phase::Ended(end) => Some(end),
            Phase::Pending(_) | Phase::Running(_) => None,
        }
    }

    /// Its run, present or past.
    pub fn run(&self) -> Option<&Run> {
        self.running().or_else(|| self.end()?.run.as_ref())
    }

    /// The partition that it ran in, or else those that it asked for.
    pub fn partitions(&self) -> &[String] {
        self.run()
            .map_or(&self.spec.partitions, |run| std::slice::from_ref(&run.allocation.partition))
    }

    /// Makes it pending as of `now`.
    pub(super) fn wait(&mut self, hold: Hold, now: Time) {
        self.phase = Phase::Pending(hold);
        self.eligible =
            (hold == Hold::None).then(|| now.max(Time(self.spec.begin_ms.unwrap_or(now.0))));
    }
}

impl From<PayloadNames> for v1::PayloadNames {
    fn from(names: PayloadNames) -> Self {
        Self {
            script: names.script.into(),
            environment: names.environment.into(),
            invocation: names.invocation.into(),
        }
    }
}

impl TryFrom<&v1::PayloadNames> for PayloadNames {
    type Error = std::array::TryFromSliceError;

    fn try_from(names: &v1::PayloadNames) -> Result<Self, Self::Error> {
        Ok(Self {
            script: AttachmentName(names.script[..].try_into()?),
            environment: AttachmentName(names.environment[..].try_into()?),
            invocation: AttachmentName(names.invocation[..].try_into()?),
        })
    }
}
