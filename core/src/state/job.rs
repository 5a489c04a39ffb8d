//! One attempt of a job, from the queue to its end.

use std::sync::Arc;

use muster_proto::v1::{self, Hold, JobSpec, JobState, Outcome, Stop, User};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{AttachmentName, Attempt, JobId, Minutes, Time, Uid};
use prost::Message;
use serde::{Deserialize, Serialize};

use super::{Awaited, Run, Tally};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub attempt: Attempt,
    pub owner: User,
    pub spec: Arc<JobSpec>,
    pub payload: PayloadNames,
    pub part: Option<Arc<Part>>,
    /// Until it first starts.
    pub dependency: Option<Arc<Awaited>>,
    /// For a later attempt, when it was requeued.
    pub submitted: Time,
    /// While it is pending, since when neither a hold nor its begin time keeps it back.
    pub eligible: Option<Time>,
    pub hold: Hold,
    /// How many of its attempts a node has failed.
    pub mishaps: u32,
    pub phase: Phase,
    /// Rises with every event that concerns the job.
    pub revision: u64,
    /// Its revision after the last event that was about more than one of its steps.
    pub own_revision: u64,
}

/// The tasks of an array that one job stands for. A job that has started stands for one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    pub array: JobId,
    pub tasks: TaskSet,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Phase {
    Pending,
    Running(Box<Run>),
    Ended(Box<End>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct End {
    /// How many attempts of any job had ended before it.
    pub serial: u64,
    pub state: JobState,
    pub at: Time,
    pub run: Option<Run>,
    pub outcome: Option<Outcome>,
    pub stop: Option<Stop>,
    pub requeued: bool,
    /// How its array fared, if it was the last of it.
    pub tally: Option<Tally>,
    /// Whether it left the queue with a dependency.
    pub was_dependent: bool,
    /// That of its run, or what another scheduler recorded.
    pub priority: Option<u32>,
    /// Whether another scheduler ran it. Then it has no payload.
    pub is_imported: bool,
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

    /// The id that it was submitted under: its array's, or its own.
    pub fn family(&self) -> JobId {
        self.part.as_ref().map_or(self.id(), |part| part.array)
    }

    pub fn task_count(&self) -> u32 {
        self.part.as_ref().map_or(1, |part| part.tasks.len())
    }

    /// The job that these of its tasks become when they are split from it.
    pub fn offshoot(&self, id: JobId, tasks: TaskSet) -> Self {
        let part = Some(Arc::new(Part { array: self.family(), tasks }));
        let attempt = if id == self.id() { self.attempt } else { Attempt { job: id, number: 0 } };
        Self { attempt, part, ..self.clone() }
    }

    pub fn uid(&self) -> Uid {
        Uid(self.owner.uid)
    }

    pub fn time_limit(&self) -> Minutes {
        Minutes(self.spec.time_limit_minutes())
    }

    pub fn state(&self) -> JobState {
        match &self.phase {
            Phase::Pending if matches!(self.hold, Hold::SpecialExit | Hold::RequeuedSpecial) => {
                JobState::SpecialExit
            }
            Phase::Pending => JobState::Pending,
            Phase::Running(run) if run.progress.stop.is_some() => JobState::Completing,
            Phase::Running(run) if run.suspension.is_on => JobState::Suspended,
            Phase::Running(_) => JobState::Running,
            Phase::Ended(end) => end.state,
        }
    }

    pub fn is_pending(&self) -> bool {
        matches!(self.phase, Phase::Pending)
    }

    pub fn running(&self) -> Option<&Run> {
        match &self.phase {
            Phase::Running(run) => Some(run),
            Phase::Pending | Phase::Ended(_) => None,
        }
    }

    pub fn end(&self) -> Option<&End> {
        match &self.phase {
            Phase::Ended(end) => Some(end),
            Phase::Pending | Phase::Running(_) => None,
        }
    }

    pub fn is_imported(&self) -> bool {
        self.end().is_some_and(|end| end.is_imported)
    }

    /// For a job that has left the queue, since when it had waited only for its turn.
    pub fn past_eligibility(&self) -> Option<Time> {
        self.eligible.filter(|_| !self.end().is_some_and(|end| end.was_dependent))
    }

    /// Its priority as it started, if the log has that.
    pub fn recorded_priority(&self) -> Option<u32> {
        self.running().map_or_else(|| self.end()?.priority, |run| run.priority)
    }

    /// Orders the attempts that have one id. Imported ones may have come in any order.
    pub fn sequence(&self) -> impl Ord + use<> {
        let imported = self.end().filter(|end| end.is_imported);
        (imported.map(|end| (end.at, !end.requeued)), self.attempt.number)
    }

    /// Its run, present or past.
    pub fn run(&self) -> Option<&Run> {
        self.running().or_else(|| self.end()?.run.as_ref())
    }

    /// When a running job reaches its time limit, if it is not suspended after `now`.
    pub fn expiry(&self, now: Time) -> Option<Time> {
        let run = self.running()?;
        Some(run.started + self.time_limit().horizon() + run.suspension.total(now))
    }

    /// The partition that it ran in, or else those that it asked for.
    pub fn partitions(&self) -> &[String] {
        self.run()
            .map_or(&self.spec.partitions, |run| std::slice::from_ref(&run.allocation.partition))
    }

    /// The attachments of its own payload and of its steps'.
    pub fn secrets(&self) -> impl Iterator<Item = AttachmentName> {
        let of_steps = self.run().into_iter().flat_map(|run| &run.step_secrets).copied();
        self.payload.all().into_iter().filter(|_| !self.is_imported()).chain(of_steps)
    }

    /// About the bytes that it takes in memory, once it has ended.
    pub fn footprint(&self) -> usize {
        const OWN: usize = 1536;
        const NODE: usize = 384;
        const STEP: usize = 1024;
        let of_run = |run: &Run| run.allocation.shares.len() * NODE + run.past_steps.len() * STEP;
        OWN + self.spec.encoded_len() + self.run().map_or(0, of_run)
    }

    /// A copy, for an event that is about the whole job.
    pub(super) fn revised(&self) -> Self {
        Self { revision: self.revision + 1, own_revision: self.revision + 1, ..self.clone() }
    }

    /// Makes it pending as of `now`.
    pub(super) fn wait(&mut self, now: Time) {
        self.phase = Phase::Pending;
        let begin = self.spec.begin_ms.map_or(now, Time);
        self.eligible = (self.hold == Hold::None).then(|| now.max(begin));
    }
}

impl PayloadNames {
    pub fn all(self) -> [AttachmentName; 3] {
        [self.script, self.environment, self.invocation]
    }
}

impl From<&Part> for v1::Tasks {
    fn from(part: &Part) -> Self {
        Self { array: part.array.0, ranges: part.tasks.ranges() }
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
