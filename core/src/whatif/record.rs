//! Makes a workload of a log's events.

use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{Event, JobStarted, JobState, LoggedEvent, Transaction};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Time, Unit};

use super::{RecordedChange, RecordedPreemption, RecordedRun, Workload, WorkloadInput, index};
use crate::facts::{ApplyError, Facts, Job};
use crate::index::IndexedFacts;

/// Call [`follow`](Self::follow) for each event, then [`finish`](Self::finish) for the workload.
pub struct WorkloadRecorder {
    state: IndexedFacts,
    /// Jobs that were submitted earlier are left out.
    since: Time,
    first_job: Option<JobId>,
    /// Since when each job has been stopping.
    stopping: BTreeMap<JobId, Time>,
    pub workload: Workload,
}

impl WorkloadRecorder {
    pub fn new(since: Time) -> Self {
        let state = IndexedFacts::from(Facts::default());
        Self {
            state,
            since,
            first_job: None,
            stopping: BTreeMap::new(),
            workload: Workload::default(),
        }
    }

    /// Call this with every event of the log, from the first.
    pub fn follow(&mut self, logged: LoggedEvent) -> Result<(), ApplyError> {
        let now = Time(logged.time_ms);
        let was_asked = logged.caller.is_some();
        let mut transaction = Transaction { origin: None, events: Vec::from_iter(logged.event) };
        // In a shadow's log, an import ends a live job.
        let shadowed = transaction.events.iter().find_map(|event| match &event.kind {
            Some(Kind::JobImported(it)) => self.state.job(JobId(it.attempt?.job)).cloned(),
            _ => None,
        });
        self.state.advance(now);
        let ended = self.state.transact(&transaction)?.pop();
        self.workload.reach(now);
        let Some(Event { kind: Some(event) }) = transaction.events.pop() else { return Ok(()) };
        let (id, change) = match event {
            Kind::JobSubmitted(job) if now >= self.since => {
                self.first_job.get_or_insert(JobId(job.job));
                let owner = job.owner.unwrap_or_default();
                let spec = job.spec.unwrap_or_default();
                self.workload.submit(now, JobId(job.job), owner, spec);
                return Ok(());
            }
            Kind::JobEnded(_) => {
                ended.iter().for_each(|job| self.ended(job, was_asked));
                return Ok(());
            }
            Kind::JobImported(_) => {
                if let Some((job, live)) = ended.zip(shadowed) {
                    let part = live.part.clone();
                    self.ended(&Job { part, eligible: live.eligible, ..job }, true);
                }
                return Ok(());
            }
            Kind::TasksSplit(dropped) if dropped.job == 0 => {
                let tasks = TaskSet::from_ranges(&dropped.tasks);
                for change in [RecordedChange::Split, RecordedChange::Cancel] {
                    let input = WorkloadInput::Change(JobId(dropped.from), tasks.clone(), change);
                    self.workload.inputs.push((now, input));
                }
                return Ok(());
            }
            Kind::JobStarted(JobStarted { backfilled: true, .. }) | Kind::JobPreempted(_) => {
                self.workload.plans.insert(now);
                return Ok(());
            }
            Kind::Stopping(it) => {
                let Unit { attempt, step } = it.unit.unwrap_or_default().into();
                self.stopping.extend(step.is_none().then_some((attempt.job, now)));
                return Ok(());
            }
            Kind::JobExpedited(it) => {
                let job = self.state.job(JobId(it.attempt.unwrap_or_default().job));
                let task = job.map(|job| (job.submitted_id(), index(job)));
                let runs = task.and_then(|task| self.workload.recorded_runs.get_mut(&task));
                runs.and_then(|runs| runs.back_mut())
                    .into_iter()
                    .for_each(|it| it.expedites = true);
                return Ok(());
            }
            Kind::TasksSplit(split) if was_asked => (split.job, RecordedChange::Split),
            Kind::JobHeld(held) => (held.job, RecordedChange::Hold(held.hold())),
            Kind::JobRevived(it) if it.restored.is_some() => {
                (it.attempt.unwrap_or_default().job, RecordedChange::Restore)
            }
            Kind::JobRevived(it) => (it.attempt.unwrap_or_default().job, RecordedChange::Revive),
            // The scheduler made this update, to fit the job to the partition that it started in.
            Kind::JobUpdated(_) if !was_asked => return Ok(()),
            Kind::JobUpdated(it) => (
                it.job,
                RecordedChange::Update(it.spec.unwrap_or_default().into(), it.dependency.is_some()),
            ),
            Kind::ArrayThrottled(it) => {
                let input = WorkloadInput::Change(
                    JobId(it.array),
                    None,
                    RecordedChange::Throttle(it.throttle),
                );
                self.workload.inputs.push((now, input));
                return Ok(());
            }
            fact => {
                self.fact(fact);
                return Ok(());
            }
        };
        if let Some(job) = self.state.job(JobId(id)).cloned() {
            self.change(&job, change);
        }
        Ok(())
    }

    pub fn finish(mut self) -> Workload {
        self.state.clone().running().for_each(|job| self.ran(job, JobState::Completed, false));
        self.workload
    }

    fn fact(&mut self, fact: Kind) {
        let now = self.state.now();
        match &fact {
            Kind::Configured(config) => {
                self.workload.nodes.extend(config.nodes.iter().map(|node| node.name.clone()));
                self.workload.happened.resize(now, config);
            }
            Kind::Founded(_) | Kind::FormatRaised(_) | Kind::DirectoryEdited(_) => {}
            Kind::NodeRegistered(_) | Kind::NodeChanged(_) | Kind::SuspectsChanged(_) => {}
            Kind::PartitionUpdated(_) | Kind::Reserved(_) | Kind::Unreserved(_) => {}
            _ => return,
        }
        self.workload.inputs.push((now, WorkloadInput::Fact(fact.into())));
    }

    fn change(&mut self, job: &Job, change: RecordedChange) {
        let tasks = job.part.as_ref().map(|part| part.tasks.clone());
        self.workload
            .inputs
            .push((self.state.now(), WorkloadInput::Change(job.submitted_id(), tasks, change)));
    }

    fn ended(&mut self, job: &Job, was_asked: bool) {
        let Some(end) = job.end() else { return };
        match end.run {
            Some(_) => self.ran(job, end.state, end.requeued),
            None if was_asked => self.change(job, RecordedChange::Cancel),
            None => {}
        }
    }

    fn ran(&mut self, job: &Job, state: JobState, requeue: bool) {
        let is_taken = self.first_job.is_some_and(|first| first <= job.submitted_id());
        let told = self.stopping.remove(&job.id());
        let Some(run) = job.run().filter(|_| is_taken) else { return };
        let task = (job.submitted_id(), index(job));
        let until = self.state.now();
        self.workload.happened.add(task, job, until);
        // A rerun ends jobs before it plans. If the log has a plan first in the same millisecond, the
        // end is put after that plan.
        let until = until + Duration::from_millis(self.workload.plans.contains(&until).into());
        if state == JobState::Preempted {
            let displaced = RecordedPreemption {
                started: run.started,
                told_to_stop: told.unwrap_or(until),
                ended: until,
            };
            self.workload.preemptions.entry(task).or_default().push(displaced);
        }
        if !(state == JobState::Preempted && requeue) {
            let recorded_run = RecordedRun {
                span: run.started..until,
                notice: told.filter(|_| state != JobState::Preempted).map(|told| until.since(told)),
                state,
                requeue,
                losses: run.losses.iter().cloned().collect(),
                expedites: false,
            };
            self.workload.recorded_runs.entry(task).or_default().push_back(recorded_run);
        }
    }
}
