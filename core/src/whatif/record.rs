//! Makes a workload of a log's events.

use std::collections::BTreeMap;

use muster_proto::v1::event::Kind;
use muster_proto::v1::{Event, JobStarted, JobState, LoggedEvent, Transaction};
use muster_slurm::units::{JobId, Time, Unit};

use super::{Change, Displaced, Input, Stint, Workload, index};
use crate::state::{ApplyError, Facts, Job, State};

pub struct Recorder {
    state: State,
    /// Jobs that were submitted earlier are left out.
    since: Time,
    first_job: Option<JobId>,
    /// Since when each job has been stopping.
    stopping: BTreeMap<JobId, Time>,
    pub workload: Workload,
}

impl Recorder {
    pub fn new(since: Time) -> Self {
        let state = State::for_replay(Facts::default());
        Self {
            state,
            since,
            first_job: None,
            stopping: BTreeMap::new(),
            workload: Workload::default(),
        }
    }

    /// Takes every event, from the first.
    pub fn follow(&mut self, logged: LoggedEvent) -> Result<(), ApplyError> {
        let (now, was_asked) = (Time(logged.time_ms), logged.caller.is_some());
        let mut transaction = Transaction { origin: None, events: Vec::from_iter(logged.event) };
        self.state.advance(now);
        let ended = self.state.transact(&transaction)?.pop();
        self.workload.reach(now);
        let Some(Event { kind: Some(event) }) = transaction.events.pop() else { return Ok(()) };
        let (id, change) = match event {
            Kind::JobSubmitted(job) if now >= self.since => {
                self.first_job.get_or_insert(JobId(job.job));
                let (owner, spec) = (job.owner.unwrap_or_default(), job.spec.unwrap_or_default());
                self.workload.submit(now, JobId(job.job), owner, spec);
                return Ok(());
            }
            Kind::JobEnded(_) => {
                ended.iter().for_each(|job| self.ended(job, was_asked));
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
            Kind::TasksSplit(split) if was_asked => (split.job, Change::Split),
            Kind::JobHeld(held) => (held.job, Change::Hold(held.hold())),
            Kind::JobRevived(it) => (it.attempt.unwrap_or_default().job, Change::Revive),
            // The scheduler fitted it to the partition that it started in.
            Kind::JobUpdated(_) if !was_asked => return Ok(()),
            Kind::JobUpdated(it) => (
                it.job,
                Change::Update(it.spec.unwrap_or_default().into(), it.dependency.is_some()),
            ),
            Kind::ArrayThrottled(it) => {
                let input = Input::Change(JobId(it.array), None, Change::Throttle(it.throttle));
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
            Kind::NodeRegistered(_) | Kind::NodeChanged(_) => {}
            Kind::Reserved(_) | Kind::Unreserved(_) => {}
            _ => return,
        }
        self.workload.inputs.push((now, Input::Fact(fact.into())));
    }

    fn change(&mut self, job: &Job, change: Change) {
        let tasks = job.part.as_ref().map(|part| part.tasks.clone());
        self.workload.inputs.push((self.state.now(), Input::Change(job.family(), tasks, change)));
    }

    fn ended(&mut self, job: &Job, was_asked: bool) {
        let Some(end) = job.end() else { return };
        match end.run {
            Some(_) => self.ran(job, end.state, end.requeued),
            None if was_asked => self.change(job, Change::Cancel),
            None => {}
        }
    }

    fn ran(&mut self, job: &Job, state: JobState, requeue: bool) {
        let is_taken = self.first_job.is_some_and(|first| first <= job.family());
        let told = self.stopping.remove(&job.id());
        let Some(run) = job.run().filter(|_| is_taken) else { return };
        let (task, until) = ((job.family(), index(job)), self.state.now());
        self.workload.happened.add(task, job, until);
        if state == JobState::Preempted {
            let displaced = Displaced {
                started: run.started,
                told_to_stop: told.unwrap_or(until),
                ended: until,
            };
            self.workload.displacements.entry(task).or_default().push(displaced);
        }
        if !(state == JobState::Preempted && requeue) {
            let stint = Stint {
                span: run.started..until,
                notice: told.filter(|_| state != JobState::Preempted).map(|told| until.since(told)),
                state,
                requeue,
            };
            self.workload.stints.entry(task).or_default().push_back(stint);
        }
    }
}
