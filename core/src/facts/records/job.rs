//! The record of one attempt of a job, from its submission to its end.

use std::sync::Arc;

use muster_proto::v1;
use muster_proto::v1::{Hold, JobSpec, JobState, MailType, Outcome, Stop, User};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{AttachmentName, Attempt, JobId, Minutes, Time, Uid};
use prost::Message;
use serde::{Deserialize, Serialize};

use crate::facts::records::labels::JobLabels;
use crate::facts::records::payload::PayloadNames;
use crate::facts::records::run::JobRun;
use crate::facts::waits::array_outcome::ArrayOutcome;
use crate::facts::waits::dependency::JobDependency;

/// One attempt of a job, or of the part of an array that has not been split further. The facts hold
/// it while it is pending or running, and the history once it has ended.
#[derive(Clone, Debug)]
pub struct Job {
    pub attempt: Attempt,
    pub owner: Arc<User>,
    /// The specification without the `labels`. Jobs that ask for the same things share it.
    pub spec: Arc<JobSpec>,
    pub labels: JobLabels,
    pub payload: PayloadNames,
    pub part: Option<Arc<ArrayPart>>,
    /// The dependency is dropped when the job first starts.
    pub dependency: Option<Arc<JobDependency>>,
    /// For a later attempt, this is the time of the requeue.
    pub submitted: Time,
    /// For a pending job, the time from which neither a hold nor `--begin` keeps it back. `None`
    /// while it is held.
    pub eligible: Option<Time>,
    pub hold: Hold,
    /// How many of the job's attempts ended in NODE_FAIL.
    pub node_failures: u32,
    pub phase: JobPhase,
    /// Rises with every event that concerns the job.
    pub revision: u64,
    /// The revision after the last event that concerned the whole job and not just one step.
    pub own_revision: u64,
}

// With the counts of its `Arc`, a job fills one of the allocator's blocks of 256 bytes.
const _: () = assert!(size_of::<Job>() <= 240);

/// The tasks of an array that one job record stands for. A job that has started stands for exactly
/// one task.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ArrayPart {
    pub array: JobId,
    pub tasks: TaskSet,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum JobPhase {
    Pending,
    Running(Box<JobRun>),
    Ended(Box<JobEnd>),
}

/// How an attempt ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobEnd {
    /// How many attempts of any job had ended before this attempt.
    pub serial: u64,
    pub state: JobState,
    pub at: Time,
    pub run: Option<JobRun>,
    pub outcome: Option<Outcome>,
    pub stop: Option<Stop>,
    pub requeued: bool,
    /// The outcome of the job's array, if this was the last part of the array to end.
    pub array_outcome: Option<ArrayOutcome>,
    /// Whether the job ended while pending with a dependency.
    pub was_dependent: bool,
    /// The priority at the job's start, or the one that another scheduler recorded.
    pub priority: Option<u32>,
    /// Whether another scheduler ran the job. Such a job has no payload.
    pub is_imported: bool,
}

impl Job {
    pub fn id(&self) -> JobId {
        self.attempt.job
    }

    /// The id that the job was submitted under: its array's id, or else its own.
    pub fn submitted_id(&self) -> JobId {
        self.part.as_ref().map_or(self.id(), |part| part.array)
    }

    /// The id of the heterogeneous job that this job is a component of.
    pub fn first_component(&self) -> Option<JobId> {
        self.spec.component.map(|component| JobId(component.first))
    }

    /// The ids of all components of this job's heterogeneous job, or none for any other job.
    pub fn component_ids(&self) -> impl Iterator<Item = JobId> + use<> {
        let v1::Component { first, count, .. } = self.spec.component.unwrap_or_default();
        (first..first + u64::from(count)).map(JobId)
    }

    /// Whether the job is a component after the first. It runs no script, and starts with the first.
    pub fn is_later_component(&self) -> bool {
        self.spec.component.is_some_and(|component| component.offset > 0)
    }

    /// How often the job has been requeued. An undone cancellation does not count.
    pub fn restarts(&self) -> u32 {
        muster_slurm::shape::restarts(&self.spec, self.id().0, self.attempt.number)
    }

    /// Marks the specification for the attempt that follows if this one's cancellation is undone.
    pub fn spec_after_undo(&self, spec: JobSpec) -> JobSpec {
        let undone_attempts = self.attempt.number + 1 - self.restarts();
        let undone_part = if self.task_count() > 1 { self.id().0 } else { 0 };
        JobSpec { undone_attempts, undone_part, ..spec }
    }

    pub fn task_count(&self) -> u32 {
        self.part.as_ref().map_or(1, |part| part.tasks.len())
    }

    /// The job that these tasks become when they are split from this job.
    pub fn split_off(&self, id: JobId, tasks: TaskSet) -> Self {
        let part = Some(Arc::new(ArrayPart { array: self.submitted_id(), tasks }));
        let attempt = if id == self.id() { self.attempt } else { Attempt { job: id, number: 0 } };
        Self { attempt, part, ..self.clone() }
    }

    /// The specification with the labels, as events and answers have it.
    pub fn whole_spec(&self) -> JobSpec {
        self.labels.added_to((*self.spec).clone())
    }

    pub fn uid(&self) -> Uid {
        Uid(self.owner.uid)
    }

    pub fn time_limit(&self) -> Minutes {
        Minutes(self.spec.time_limit_minutes())
    }

    pub fn state(&self) -> JobState {
        match &self.phase {
            JobPhase::Pending if matches!(self.hold, Hold::SpecialExit | Hold::RequeuedSpecial) => {
                JobState::SpecialExit
            }
            JobPhase::Pending => JobState::Pending,
            JobPhase::Running(run) if run.progress.stop.is_some() => JobState::Completing,
            JobPhase::Running(run) if run.setup.is_some() => JobState::Configuring,
            JobPhase::Running(run) if run.suspension.is_on => JobState::Suspended,
            JobPhase::Running(_) => JobState::Running,
            JobPhase::Ended(end) => end.state,
        }
    }

    pub fn is_pending(&self) -> bool {
        matches!(self.phase, JobPhase::Pending)
    }

    pub fn running(&self) -> Option<&JobRun> {
        match &self.phase {
            JobPhase::Running(run) => Some(run),
            JobPhase::Pending | JobPhase::Ended(_) => None,
        }
    }

    pub fn end(&self) -> Option<&JobEnd> {
        match &self.phase {
            JobPhase::Ended(end) => Some(end),
            JobPhase::Pending | JobPhase::Running(_) => None,
        }
    }

    /// Whether `--mail-type` asks for this kind of mail.
    pub fn wants_mail(&self, kind: MailType) -> bool {
        self.spec.mail_types.contains(&kind.into())
            || kind == MailType::IdleGpus && !self.spec.mail_types.is_empty()
    }

    pub fn is_imported(&self) -> bool {
        self.end().is_some_and(|end| end.is_imported)
    }

    /// For a job that is no longer pending, the time from which it waited only for resources.
    pub fn past_eligibility(&self) -> Option<Time> {
        self.eligible.filter(|_| !self.end().is_some_and(|end| end.was_dependent))
    }

    /// The job's priority at its start, if the log has that.
    pub fn recorded_priority(&self) -> Option<u32> {
        self.running().map_or_else(|| self.end()?.priority, |run| run.priority)
    }

    /// A key that orders the attempts of one job id. Imported attempts may have been logged in any
    /// order.
    pub fn sequence(&self) -> impl Ord + use<> {
        let imported = self.end().filter(|end| end.is_imported);
        (imported.map(|end| (end.at, !end.requeued)), self.attempt.number)
    }

    /// The run of a job that is running or has run.
    pub fn run(&self) -> Option<&JobRun> {
        self.running().or_else(|| self.end()?.run.as_ref())
    }

    /// When a running job reaches its time limit, if it is not suspended after `now`.
    pub fn expiry(&self, now: Time) -> Option<Time> {
        let run = self.running()?;
        Some(run.started + self.time_limit().horizon() + run.suspension.total(now))
    }

    /// The partition that the job ran in, or else the partitions that it asked for.
    pub fn partitions(&self) -> &[String] {
        self.run()
            .map_or(&self.spec.partitions, |run| std::slice::from_ref(&run.allocation.partition))
    }

    /// The attachments of the job's payload and of its steps' payloads, and those of its mail addresses.
    pub fn secrets(&self) -> impl Iterator<Item = AttachmentName> {
        let of_steps = self.run().into_iter().flat_map(|run| &run.step_secrets).copied();
        self.payload
            .all()
            .into_iter()
            .filter(|_| !self.is_imported())
            .chain(of_steps)
            .chain(muster_slurm::private_texts::of_job(&self.spec))
    }

    /// Roughly how many bytes an ended job takes in memory.
    pub fn footprint(&self) -> usize {
        const OWN: usize = 1536;
        const NODE: usize = 384;
        const STEP: usize = 1024;
        let of_run =
            |run: &JobRun| run.allocation.shares.len() * NODE + run.past_steps.len() * STEP;
        OWN + self.spec.encoded_len() + self.labels.bytes() + self.run().map_or(0, of_run)
    }

    /// The outcome of a job that has ended and is not an array, as an array with the one task 0.
    pub fn outcome_as_array(&self) -> ArrayOutcome {
        let mut outcome = ArrayOutcome::of_single_job();
        if let Some(end) = self.end() {
            outcome.begin(&TaskSet::of(0), self.run().map_or(end.at, |run| run.started));
            outcome.end(&TaskSet::of(0), end.state, end.at);
        }
        outcome
    }

    /// A copy at the next revision, for an event that concerns the whole job.
    pub(in crate::facts) fn revised(&self) -> Self {
        Self { revision: self.revision + 1, own_revision: self.revision + 1, ..self.clone() }
    }

    /// Makes the job pending as of `now`.
    pub(in crate::facts) fn wait(&mut self, now: Time) {
        self.phase = JobPhase::Pending;
        let begin = self.spec.begin_ms.map_or(now, Time);
        self.eligible = (self.hold == Hold::None).then(|| now.max(begin));
    }
}

impl From<&ArrayPart> for v1::Tasks {
    fn from(part: &ArrayPart) -> Self {
        Self { array: part.array.0, ranges: part.tasks.ranges() }
    }
}
