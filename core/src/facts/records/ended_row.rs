//! An ended attempt as the history stores it. The schema is protobuf, so a release that adds a field
//! still reads the rows that earlier ones wrote. A tag is never given a new meaning.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use muster_proto::v1::{
    self, Allocation, AttemptId, JobSpec, NodeLoss, Outcome, Signal, StepShare, StepSpec, StepView,
    Stop, TaskRange, Tasks, User,
};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{AttachmentName, JobId, StepId, Time};
use prost::Message;

use crate::facts::records::job::{ArrayPart, Job, JobEnd, JobPhase};
use crate::facts::records::labels::JobLabels;
use crate::facts::records::node_positions::NodePositions;
use crate::facts::records::run::{JobRun, Preemption, RunningStep, SuspensionTimes, UnitProgress};
use crate::facts::waits::array_outcome::{ArrayOutcome, StartAndEnd};

#[derive(Message)]
pub struct EndedRow {
    #[prost(message, required, tag = 1)]
    attempt: AttemptId,
    #[prost(message, required, tag = 2)]
    owner: User,
    /// Only the labels, if `spec_hash` is set.
    #[prost(message, required, tag = 3)]
    spec: JobSpec,
    /// Names a specification that is stored apart.
    #[prost(bytes = "bytes", optional, tag = 4)]
    pub spec_hash: Option<Bytes>,
    #[prost(message, required, tag = 5)]
    payload: v1::PayloadNames,
    #[prost(message, optional, tag = 6)]
    part: Option<Tasks>,
    #[prost(int64, tag = 7)]
    submit_ms: i64,
    #[prost(int64, optional, tag = 8)]
    eligible_ms: Option<i64>,
    #[prost(int32, tag = 9)]
    hold: i32,
    #[prost(uint32, tag = 10)]
    node_failures: u32,
    #[prost(uint64, tag = 11)]
    revision: u64,
    #[prost(uint64, tag = 12)]
    own_revision: u64,
    #[prost(uint64, tag = 13)]
    serial: u64,
    #[prost(int32, tag = 14)]
    state: i32,
    #[prost(int64, tag = 15)]
    end_ms: i64,
    #[prost(message, optional, tag = 16)]
    run: Option<RunRow>,
    #[prost(message, optional, tag = 17)]
    outcome: Option<Outcome>,
    #[prost(message, optional, tag = 18)]
    stop: Option<Stop>,
    #[prost(bool, tag = 19)]
    requeued: bool,
    #[prost(message, optional, tag = 20)]
    array_outcome: Option<ArrayRow>,
    #[prost(bool, tag = 21)]
    was_dependent: bool,
    #[prost(uint32, optional, tag = 22)]
    priority: Option<u32>,
    #[prost(bool, tag = 23)]
    is_imported: bool,
}

impl EndedRow {
    /// `None` unless the job has ended.
    pub fn new(job: &Job, spec_hash: Option<Bytes>) -> Option<Self> {
        let end = job.end()?;
        let spec = if spec_hash.is_some() { JobSpec::default() } else { (*job.spec).clone() };
        Some(Self {
            attempt: job.attempt.into(),
            owner: (*job.owner).clone(),
            spec: job.labels.added_to(spec),
            spec_hash,
            payload: job.payload.into(),
            part: job.part.as_deref().map(Into::into),
            submit_ms: job.submitted.0,
            eligible_ms: job.eligible.map(|time| time.0),
            hold: job.hold.into(),
            node_failures: job.node_failures,
            revision: job.revision,
            own_revision: job.own_revision,
            serial: end.serial,
            state: end.state.into(),
            end_ms: end.at.0,
            run: end.run.as_ref().map(RunRow::new),
            outcome: end.outcome.clone(),
            stop: end.stop.clone(),
            requeued: end.requeued,
            array_outcome: end.array_outcome.as_ref().map(ArrayRow::new),
            was_dependent: end.was_dependent,
            priority: end.priority,
            is_imported: end.is_imported,
        })
    }

    /// `spec` is the specification that `spec_hash` names. Gives `None` for a malformed row.
    pub fn into_job(mut self, spec: Option<Arc<JobSpec>>) -> Option<Job> {
        let end = JobEnd {
            serial: self.serial,
            state: self.state.try_into().ok()?,
            at: Time(self.end_ms),
            run: load_if_any(self.run, RunRow::load)?,
            outcome: self.outcome,
            stop: self.stop,
            requeued: self.requeued,
            array_outcome: load_if_any(self.array_outcome, ArrayRow::load)?,
            was_dependent: self.was_dependent,
            priority: self.priority,
            is_imported: self.is_imported,
        };
        let part = |Tasks { array, ranges }| {
            Some(Arc::new(ArrayPart { array: JobId(array), tasks: TaskSet::from_ranges(&ranges)? }))
        };
        Some(Job {
            attempt: self.attempt.into(),
            owner: Arc::new(self.owner),
            labels: JobLabels::take_from(&mut self.spec),
            spec: spec.unwrap_or_else(|| Arc::new(self.spec)),
            payload: (&self.payload).try_into().ok()?,
            part: load_if_any(self.part, part)?,
            dependency: None,
            submitted: Time(self.submit_ms),
            eligible: self.eligible_ms.map(Time),
            hold: self.hold.try_into().ok()?,
            node_failures: self.node_failures,
            phase: JobPhase::Ended(Box::new(end)),
            revision: self.revision,
            own_revision: self.own_revision,
        })
    }
}

/// The outer `None` means a malformed row.
fn load_if_any<R, T>(row: Option<R>, load: impl FnOnce(R) -> Option<T>) -> Option<Option<T>> {
    row.map_or(Some(None), |row| load(row).map(Some))
}

#[derive(Message)]
struct RunRow {
    #[prost(int64, tag = 1)]
    start_ms: i64,
    #[prost(message, required, tag = 2)]
    allocation: Allocation,
    #[prost(message, required, tag = 3)]
    progress: ProgressRow,
    #[prost(message, repeated, tag = 4)]
    steps: Vec<RunningStepRow>,
    #[prost(message, repeated, tag = 5)]
    past_steps: Vec<StepView>,
    #[prost(bytes = "bytes", repeated, tag = 6)]
    step_secrets: Vec<Bytes>,
    #[prost(uint32, tag = 7)]
    highest_exit_code: u32,
    #[prost(uint32, tag = 8)]
    highest_signal: u32,
    #[prost(bool, tag = 9)]
    last_fault_was_memory: bool,
    #[prost(message, required, tag = 10)]
    suspension: SuspensionRow,
    #[prost(uint32, tag = 11)]
    amendments: u32,
    #[prost(bool, tag = 12)]
    was_warned: bool,
    #[prost(bool, tag = 13)]
    was_backfilled: bool,
    #[prost(uint32, optional, tag = 14)]
    priority: Option<u32>,
    #[prost(message, optional, tag = 15)]
    preemption: Option<PreemptionRow>,
    #[prost(message, repeated, tag = 210)]
    losses: Vec<NodeLoss>,
}

impl RunRow {
    fn new(run: &JobRun) -> Self {
        Self {
            start_ms: run.started.0,
            allocation: (*run.allocation).clone(),
            losses: run.losses.iter().map(|loss| (**loss).clone()).collect(),
            progress: ProgressRow::new(&run.progress),
            steps: run.steps.iter().map(|(id, step)| RunningStepRow::new(*id, step)).collect(),
            past_steps: run.past_steps.values().map(|step| (**step).clone()).collect(),
            step_secrets: run.step_secrets.iter().map(|name| (*name).into()).collect(),
            highest_exit_code: run.highest_exit.0,
            highest_signal: run.highest_exit.1,
            last_fault_was_memory: run.last_fault_was_memory,
            suspension: SuspensionRow::new(run.suspension),
            amendments: run.amendments,
            was_warned: run.was_warned,
            was_backfilled: run.was_backfilled,
            priority: run.priority,
            preemption: run.preemption.map(|it| PreemptionRow {
                by: it.by.0,
                at_ms: it.at.0,
                grace_end_ms: it.grace_end.0,
                requeue: it.requeue,
            }),
        }
    }

    fn load(self) -> Option<JobRun> {
        let secret = |name: &Bytes| name[..].try_into().ok().map(AttachmentName);
        let past_steps = self.past_steps.into_iter().map(|step| (StepId(step.id), Arc::new(step)));
        Some(JobRun {
            started: Time(self.start_ms),
            positions: NodePositions::new(self.allocation.shares.iter().map(|it| &*it.node)),
            allocation: Arc::new(self.allocation),
            losses: self.losses.into_iter().map(Arc::new).collect(),
            progress: self.progress.load(),
            steps: self.steps.into_iter().map(RunningStepRow::load).collect::<Option<_>>()?,
            past_steps: past_steps.collect(),
            step_secrets: self.step_secrets.iter().map(secret).collect::<Option<_>>()?,
            highest_exit: (self.highest_exit_code, self.highest_signal),
            last_fault_was_memory: self.last_fault_was_memory,
            suspension: self.suspension.load(),
            amendments: self.amendments,
            stopping_since: None,
            setup: None,
            was_warned: self.was_warned,
            was_backfilled: self.was_backfilled,
            priority: self.priority,
            preemption: self.preemption.map(|it| Preemption {
                by: JobId(it.by),
                at: Time(it.at_ms),
                grace_end: Time(it.grace_end_ms),
                requeue: it.requeue,
            }),
        })
    }
}

#[derive(Message)]
struct PreemptionRow {
    #[prost(uint64, tag = 1)]
    by: u64,
    #[prost(int64, tag = 2)]
    at_ms: i64,
    #[prost(int64, tag = 3)]
    grace_end_ms: i64,
    #[prost(bool, tag = 4)]
    requeue: bool,
}

/// A step that had not ended when its job did.
#[derive(Message)]
struct RunningStepRow {
    #[prost(uint32, tag = 1)]
    id: u32,
    #[prost(message, required, tag = 2)]
    spec: StepSpec,
    #[prost(message, required, tag = 3)]
    payload: v1::PayloadNames,
    #[prost(int64, tag = 4)]
    start_ms: i64,
    #[prost(message, repeated, tag = 5)]
    shares: Vec<StepShare>,
    #[prost(uint64, tag = 6)]
    revision: u64,
    #[prost(uint64, tag = 7)]
    inherited_memory_mib: u64,
    #[prost(message, required, tag = 8)]
    suspension: SuspensionRow,
    #[prost(message, required, tag = 9)]
    progress: ProgressRow,
}

impl RunningStepRow {
    fn new(id: StepId, step: &RunningStep) -> Self {
        Self {
            id: id.0,
            spec: step.spec.clone(),
            payload: step.payload.into(),
            start_ms: step.started.0,
            shares: step.shares.clone(),
            revision: step.revision,
            inherited_memory_mib: step.inherited_memory_mib,
            suspension: SuspensionRow::new(step.suspension),
            progress: ProgressRow::new(&step.progress),
        }
    }

    fn load(self) -> Option<(StepId, Arc<RunningStep>)> {
        let step = RunningStep {
            spec: self.spec,
            payload: (&self.payload).try_into().ok()?,
            started: Time(self.start_ms),
            positions: NodePositions::new(self.shares.iter().map(RunningStep::node_of)),
            shares: self.shares,
            revision: self.revision,
            inherited_memory_mib: self.inherited_memory_mib,
            suspension: self.suspension.load(),
            progress: self.progress.load(),
        };
        Some((StepId(self.id), Arc::new(step)))
    }
}

#[derive(Message)]
struct ProgressRow {
    #[prost(message, repeated, tag = 1)]
    signals: Vec<Signal>,
    #[prost(message, optional, tag = 2)]
    stop: Option<Stop>,
    #[prost(btree_map = "string, message", tag = 3)]
    ended: BTreeMap<String, Outcome>,
}

impl ProgressRow {
    fn new(progress: &UnitProgress) -> Self {
        let UnitProgress { signals, stop, ended, messages: _ } = progress.clone();
        Self { signals, stop, ended: ended.into_iter().collect() }
    }

    fn load(self) -> UnitProgress {
        UnitProgress {
            signals: self.signals,
            stop: self.stop,
            ended: self.ended.into(),
            messages: Default::default(),
        }
    }
}

#[derive(Message)]
struct SuspensionRow {
    #[prost(bool, tag = 1)]
    is_on: bool,
    #[prost(int64, optional, tag = 2)]
    changed_ms: Option<i64>,
    #[prost(uint64, tag = 3)]
    before_ms: u64,
    #[prost(uint64, tag = 4)]
    frozen_ms: u64,
}

impl SuspensionRow {
    fn new(SuspensionTimes { is_on, changed, before, frozen }: SuspensionTimes) -> Self {
        let [before_ms, frozen_ms] = [before, frozen].map(|time| time.as_millis() as u64);
        Self { is_on, changed_ms: changed.map(|time| time.0), before_ms, frozen_ms }
    }

    fn load(self) -> SuspensionTimes {
        let [before, frozen] = [self.before_ms, self.frozen_ms].map(Duration::from_millis);
        SuspensionTimes { is_on: self.is_on, changed: self.changed_ms.map(Time), before, frozen }
    }
}

#[derive(Message)]
struct ArrayRow {
    #[prost(bool, tag = 1)]
    is_array: bool,
    #[prost(message, repeated, tag = 2)]
    tasks: Vec<TaskRange>,
    #[prost(uint32, tag = 3)]
    step: u32,
    #[prost(uint32, tag = 4)]
    throttle: u32,
    #[prost(message, repeated, tag = 5)]
    begun: Vec<TaskRange>,
    #[prost(message, repeated, tag = 6)]
    ended: Vec<TaskRange>,
    #[prost(message, repeated, tag = 7)]
    failed: Vec<TaskRange>,
    #[prost(message, required, tag = 8)]
    latest: TimesRow,
    #[prost(btree_map = "uint32, message", tag = 9)]
    named: BTreeMap<u32, TimesRow>,
}

#[derive(PartialEq, Message)]
struct TimesRow {
    #[prost(int64, tag = 1)]
    start_ms: i64,
    #[prost(int64, tag = 2)]
    end_ms: i64,
}

impl ArrayRow {
    fn new(array: &ArrayOutcome) -> Self {
        let times = |it: &StartAndEnd| TimesRow { start_ms: it.begun.0, end_ms: it.ended.0 };
        Self {
            is_array: array.is_array,
            tasks: array.tasks.ranges(),
            step: array.step,
            throttle: array.throttle,
            begun: array.begun.ranges(),
            ended: array.ended.ranges(),
            failed: array.failed.ranges(),
            latest: times(&array.latest),
            named: array.named.iter().map(|(task, own)| (*task, times(own))).collect(),
        }
    }

    fn load(self) -> Option<ArrayOutcome> {
        let times = |it: TimesRow| StartAndEnd { begun: Time(it.start_ms), ended: Time(it.end_ms) };
        Some(ArrayOutcome {
            is_array: self.is_array,
            tasks: TaskSet::from_ranges(&self.tasks)?,
            step: self.step,
            throttle: self.throttle,
            begun: TaskSet::from_ranges(&self.begun)?,
            ended: TaskSet::from_ranges(&self.ended)?,
            failed: TaskSet::from_ranges(&self.failed)?,
            latest: times(self.latest),
            named: self.named.into_iter().map(|(task, own)| (task, times(own))).collect(),
        })
    }
}
