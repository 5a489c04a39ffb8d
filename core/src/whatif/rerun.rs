//! Simulates a leader without I/O, and nodes on which each job lasts as long as it did in the
//! record.
//!
//! A job that starts at its recorded time also ends at its recorded time, and a plan that is due
//! near a recorded plan waits for that moment. Otherwise the milliseconds that a real leader takes
//! would soon swap two events, and everything after that would differ.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use muster_proto::v1::command::Action;
use muster_proto::v1::event::Kind;
use muster_proto::v1::job_change::Field;
use muster_proto::v1::node_config::DeclaredState;
use muster_proto::v1::{
    ArrayThrottled, Config, Event, Hold, JobChange, JobEnded, JobFilter, JobHeld, JobSpec,
    JobState, JobUpdated, NodeLoss, Outcome, Payload, PreemptType, Refusal, Requeue, Stop,
    Stopping, Submit, TasksSplit, Transaction, UpdateJobs, User, outcome, reply, stop,
};
use muster_slurm::refusal::{Code, refuse};
use muster_slurm::syntax::dependency;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{Attempt, JobId, Time, Unit};

use super::metrics::ClusterSchedule;
use super::{
    RecordedChange, RecordedPreemption, RecordedRun, RecordedTaskId, Workload, WorkloadInput,
    coincide, index,
};
use crate::decide;
use crate::decide::{EndedJobs, HistoryLookup};
use crate::facts::{ApplyError, ArrayOutcome, Job, PayloadNames};
use crate::index::JobTimers;
use crate::schedule::{PLAN_REST, Pass, Plan, next_review};
use crate::state::State;

/// Once nothing has run or been requested for this long, reviews and decays are spaced by an eighth
/// of the idle time.
const IDLE_PERIOD: Duration = Duration::from_hours(24);

type Result<T = ()> = std::result::Result<T, ApplyError>;

#[derive(Default)]
pub struct RerunResult {
    pub schedule: ClusterSchedule,
    /// How many submissions were refused, for each reason.
    pub refused: BTreeMap<Code, usize>,
}

#[derive(Default)]
struct SimulatedCluster {
    state: State,
    unregistered: BTreeSet<String>,
    recorded_runs: BTreeMap<RecordedTaskId, VecDeque<RecordedRun>>,
    preemptions: BTreeMap<RecordedTaskId, Vec<RecordedPreemption>>,
    /// Maps each recorded job id to its id in the simulation. `recorded_ids` is the inverse.
    ids: BTreeMap<JobId, JobId>,
    recorded_ids: BTreeMap<JobId, JobId>,
    /// When each running job ends. `notices` has when each begins to stop by itself.
    endings: JobTimers,
    notices: JobTimers,
    /// When each running job next loses nodes that it outlives.
    losses: JobTimers,
    /// The jobs that the scheduler has told to stop.
    halted: BTreeSet<JobId>,
    recorded_plans: BTreeSet<Time>,
    next_plan: Option<Time>,
    rested: Time,
    /// The last time at which a job ran or an input arrived.
    active: Time,
    /// The last attempt of each job, and how each array fared.
    ended: BTreeMap<JobId, Arc<Job>>,
    array_outcomes: BTreeMap<JobId, ArrayOutcome>,
    /// When the record ends.
    horizon: Time,
    outcome: RerunResult,
}

/// Runs the workload under `config`, or with `None` under each recorded configuration in turn.
/// `progress` is called for each submission.
pub fn rerun(
    workload: &Workload,
    config: Option<Config>,
    mut progress: impl FnMut(),
) -> Result<RerunResult> {
    let mut cluster = SimulatedCluster {
        unregistered: workload.nodes.clone(),
        recorded_runs: workload.recorded_runs.clone(),
        preemptions: workload.preemptions.clone(),
        recorded_plans: workload.plans.clone(),
        horizon: workload.span.unwrap_or_default().1,
        ..SimulatedCluster::default()
    };
    let is_given = config.is_some();
    cluster.apply(Vec::from_iter(config.map(Box::new).map(Kind::Configured)))?;
    let mut inputs = workload.inputs.iter().peekable();
    while let Some(now) = cluster.next_moment(inputs.peek().map(|(time, _)| *time)) {
        cluster.state.advance(now);
        if cluster.endings.next().is_some() || inputs.peek().is_some_and(|(time, _)| *time <= now) {
            cluster.active = now;
        }
        cluster.end_what_is_due()?;
        while let Some((_, input)) = inputs.next_if(|(time, _)| *time <= now) {
            match input {
                WorkloadInput::Submit(id, owner, spec) => {
                    cluster.submit(*id, owner, spec)?;
                    progress();
                }
                WorkloadInput::Change(id, tasks, change) => {
                    cluster.change(*id, tasks.as_ref(), change)?
                }
                WorkloadInput::Fact(fact) if is_given && is_configuration(fact) => {}
                WorkloadInput::Fact(fact) => cluster.apply(vec![(**fact).clone()])?,
            }
        }
        cluster.schedule()?;
    }
    Ok(cluster.outcome)
}

fn is_configuration(fact: &Kind) -> bool {
    matches!(fact, Kind::Configured(_) | Kind::PartitionUpdated(_))
}

impl SimulatedCluster {
    /// `None` once no input is left, nothing runs, and nothing waits for a time.
    fn next_moment(&self, input: Option<Time>) -> Option<Time> {
        let state = &self.state;
        let ending = self.endings.next();
        let notice = self.notices.next();
        let next =
            [input, ending, notice, self.losses.next(), self.next_plan, state.next_release()];
        let next = next.into_iter().flatten().min()?;
        let ages = state
            .config()
            .priorities
            .is_some_and(|weights| weights.multifactor && weights.age.max(weights.fair_share) > 0);
        let review = (ages && state.has_queue()).then(|| next_review(state.now()));
        let quiet = state.now().since(self.active);
        let earliest = if quiet > IDLE_PERIOD { state.now() + quiet / 8 } else { Time(0) };
        let routine = review.into_iter().chain(state.next_decay()).map(|due| due.max(earliest));
        routine.chain(state.next_alarm()).chain([next]).min()
    }

    fn schedule(&mut self) -> Result {
        let now = self.state.now();
        self.pass()?;
        // Without backfill or preemption, a plan would only make forecasts.
        if !self.state.config().backfill && self.state.config().preempt_type() == PreemptType::None
        {
            self.next_plan = None;
            return Ok(());
        }
        let recorded = self.recorded_plans.range(now..).next().filter(|it| coincide(**it, now));
        let due = self.next_plan.take().or(recorded.copied()).unwrap_or(now.max(self.rested));
        if due > now || !self.state.has_queue() {
            self.next_plan = self.state.has_queue().then_some(due);
            return Ok(());
        }
        self.rested = now + PLAN_REST;
        self.recorded_plans.remove(&now);
        let mut plan = Plan::new(&self.state, |node| self.is_ready(node), None);
        match self.drain(|cluster| plan.next(&cluster.state, |node| cluster.is_ready(node)))? {
            true => self.schedule(),
            false => Ok(()),
        }
    }

    fn pass(&mut self) -> Result {
        self.drain(|cluster| {
            Some(decide::due(&cluster.state)).filter(|events| !events.is_empty())
        })?;
        let mut pass = Pass::new(&self.state);
        self.drain(|cluster| pass.next(&cluster.state, |node| cluster.is_ready(node))).map(drop)
    }

    /// Returns whether there was anything to apply.
    fn drain(&mut self, mut next: impl FnMut(&Self) -> Option<Vec<Kind>>) -> Result<bool> {
        let mut any = false;
        while let Some(events) = next(self) {
            self.apply(events)?;
            any = true;
        }
        Ok(any)
    }

    fn is_ready(&self, node: &str) -> bool {
        !self.unregistered.contains(node)
    }

    /// No program runs here, so a job waits neither for a `PrologSlurmctld` nor for a cloud node.
    fn apply(&mut self, mut events: Vec<Kind>) -> Result {
        for event in &mut events {
            let Kind::Configured(config) = event else { continue };
            (config.power, config.job_programs) = (None, None);
            let in_the_cloud = config.nodes.iter().filter(|it| it.state() == DeclaredState::Cloud);
            in_the_cloud.for_each(|node| _ = self.unregistered.remove(&node.name));
        }
        let events = events.into_iter().map(|kind| Event { kind: Some(kind) }).collect();
        let transaction = Transaction { origin: None, events };
        let now = self.state.now();
        for job in self.state.transact(&transaction)? {
            self.outcome.schedule.add(self.task(&job), &job, now);
            self.endings.set(job.id(), None);
            self.notices.set(job.id(), None);
            self.losses.set(job.id(), None);
            self.halted.remove(&job.id());
            self.array_outcomes.extend(
                job.end().and_then(|end| Some((job.submitted_id(), end.array_outcome.clone()?))),
            );
            self.ended.insert(job.id(), Arc::new(job));
        }
        for event in transaction.events.into_iter().filter_map(|event| event.kind) {
            match event {
                Kind::Configured(config) => self.outcome.schedule.resize(now, &config),
                Kind::NodeRegistered(it) => _ = self.unregistered.remove(&it.node),
                Kind::JobStarted(it) => self.started(it.attempt.unwrap_or_default().into()),
                Kind::Stopping(it) => self.stop(it.unit.unwrap_or_default().into()),
                _ => {}
            }
        }
        Ok(())
    }

    fn task(&self, job: &Job) -> RecordedTaskId {
        (self.recorded_ids.get(&job.submitted_id()).copied().unwrap_or_default(), index(job))
    }

    fn recorded_run(&self, job: &Job) -> Option<&RecordedRun> {
        self.recorded_runs.get(&self.task(job))?.front()
    }

    /// A job that never ran in the record runs to its limit, or to the end of the record.
    fn started(&mut self, attempt: Attempt) {
        let now = self.state.now();
        let Some(job) = self.state.job(attempt.job) else { return };
        let end = match self.recorded_run(job).map(|recorded_run| &recorded_run.span) {
            Some(span) if coincide(span.start, now) && span.end >= now => span.end,
            Some(span) => now + span.end.since(span.start),
            None => now + job.time_limit().horizon().min(self.horizon.since(now)),
        };
        let end = end.max(self.preempted_until(job, |it| it.started));
        self.notices.set(attempt.job, self.recorded_run(job).and_then(|it| Some(end - it.notice?)));
        self.endings.set(attempt.job, Some(end));
        self.losses.set(attempt.job, self.loss(attempt.job, 0).map(|(time, _)| time));
        self.active = now;
    }

    /// A recorded loss of a running job, by its number, and when it is due. It comes as long after the
    /// start as it did in the record.
    fn loss(&self, id: JobId, number: usize) -> Option<(Time, &NodeLoss)> {
        let job = self.state.job(id)?;
        let (started, recorded) = (job.running()?.started, self.recorded_run(job)?);
        let loss = recorded.losses.get(number)?.as_ref();
        let is_on_time = coincide(recorded.span.start, started);
        let origin = if is_on_time { recorded.span.start } else { started };
        Some((origin + Time(loss.at_ms).since(recorded.span.start), loss))
    }

    /// Takes the nodes of a job's next recorded loss from it, by their places in its allocation.
    fn shrink(&mut self, id: JobId) -> Result {
        self.losses.set(id, None);
        let Some(job) = self.state.job(id).cloned() else { return Ok(()) };
        let Some(run) = job.running().filter(|run| !run.is_leaving()) else { return Ok(()) };
        let (number, shares) = (run.losses.len(), &run.allocation.shares);
        let lost = self.loss(id, number).into_iter().flat_map(|(_, loss)| &loss.shares);
        let lost = Vec::from_iter(lost.filter_map(|it| shares.get(it.place as usize)));
        if lost.is_empty() || lost.len() == shares.len() {
            return Ok(());
        }
        let nodes = Vec::from_iter(lost.iter().map(|share| &*share.node));
        let shrunk = decide::shrunk(&self.state, &job, run, &nodes, String::new());
        self.apply(vec![Kind::JobShrunk(shrunk)])?;
        self.losses.set(id, self.loss(id, number + 1).map(|(time, _)| time));
        Ok(())
    }

    /// A job that is told to stop does so at once, unless the record says how long that took.
    fn stop(&mut self, Unit { attempt, .. }: Unit) {
        let Some(job) = self.state.job(attempt.job) else { return };
        self.halted.insert(attempt.job);
        self.notices.set(attempt.job, None);
        self.endings.set(attempt.job, Some(self.preempted_until(job, |it| it.told_to_stop)));
    }

    /// The recorded end of a preempted attempt of this job whose `moment` is now. Without such an
    /// attempt, the result is now.
    fn preempted_until(&self, job: &Job, moment: fn(&RecordedPreemption) -> Time) -> Time {
        let now = self.state.now();
        let all = self.preemptions.get(&self.task(job)).into_iter().flatten();
        all.filter(|it| coincide(moment(it), now)).fold(now, |end, it| end.max(it.ended))
    }

    fn end_what_is_due(&mut self) -> Result {
        while let Some(id) = self.losses.due(self.state.now()) {
            self.shrink(id)?;
        }
        while let Some(id) = self.notices.due(self.state.now()) {
            self.notices.set(id, None);
            let unit = self.state.job(id).map(|job| Unit::from(job.attempt).into());
            let stop = Some(Stop { cause: stop::Cause::Finished.into(), ..Stop::default() });
            let events = vec![Event { kind: Some(Kind::Stopping(Stopping { unit, stop })) }];
            self.state.transact(&Transaction { origin: None, events })?;
        }
        while let Some(id) = self.endings.due(self.state.now()) {
            let job = self.state.job(id).ok_or(ApplyError::Illegal(id))?.clone();
            let task = self.task(&job);
            let attempt = job.attempt;
            if let Some(run) = job.running().filter(|_| self.halted.contains(&id)) {
                let kind = outcome::Kind::Ran.into();
                let end_ms = self.state.now().0;
                for node in run.nodes() {
                    let outcome = Outcome { kind, end_ms, ..Outcome::default() };
                    self.apply(decide::ended(&self.state, node, attempt.into(), outcome))?;
                }
                continue;
            }
            let recorded_run = self.recorded_runs.get_mut(&task).and_then(VecDeque::pop_front);
            let is_expedited = recorded_run.as_ref().is_some_and(|it| it.expedites)
                && job.hold == Hold::None
                && !self.state.config().scheduler.unwrap_or_default().no_expedite;
            let nodes = job.running().into_iter().flat_map(|run| run.nodes());
            let healthy = nodes.filter(|node| self.state.outage(node).is_none());
            let expedited = is_expedited.then(|| decide::expedited(&self.state, &job, healthy));
            let (state, requeue) =
                recorded_run.map_or((JobState::Completed, false), |it| (it.state, it.requeue));
            self.apply(
                [self.ending(attempt, state, requeue)].into_iter().chain(expedited).collect(),
            )?;
        }
        Ok(())
    }

    fn ending(&self, attempt: Attempt, state: JobState, requeue: bool) -> Kind {
        let attempt = Some(attempt.into());
        let state = state.into();
        let end_ms = self.state.now().0;
        Kind::JobEnded(JobEnded { attempt, state, end_ms, requeue, ..JobEnded::default() })
    }

    fn ask(
        &mut self,
        user: &User,
        action: Action,
    ) -> Result<std::result::Result<reply::Result, Refusal>> {
        let lookup = HistoryLookup::new(&self.state, &action);
        let jobs = lookup.jobs.iter().filter_map(|id| Some((*id, self.ended.get(id)?.clone())));
        let jobs = BTreeMap::from_iter(jobs);
        let submitted_ids = jobs.values().map(|job| job.submitted_id());
        let array_outcomes = submitted_ids
            .filter_map(|id| Some((id, self.array_outcomes.get(&id)?.clone())))
            .collect();
        let past = EndedJobs { lookup, jobs, array_outcomes, ..EndedJobs::default() };
        match decide::command(&self.state, &past, user, action, |_| PayloadNames::default()) {
            Ok(decision) => self.apply(decision.events).map(|()| Ok(decision.result)),
            Err(refusal) => Ok(Err(refusal)),
        }
    }

    fn submit(&mut self, id: JobId, owner: &User, spec: &JobSpec) -> Result {
        // Groups are not logged. The job was accepted, so its owner is assumed to be in every group
        // that a partition allows.
        let partitions = self.state.config().partitions.iter();
        let groups = partitions.flat_map(|partition| partition.allow_groups.clone()).collect();
        let dependency = self.translate(&spec.dependency);
        let mut spec =
            JobSpec { dependency, mail_types: Vec::new(), warning: None, ..spec.clone() };
        crate::policy::sizing::restore(&mut spec);
        let submit =
            Submit { spec: Some(spec), payload: Some(Payload::default()), ..<_>::default() };
        match self.ask(&User { groups, ..owner.clone() }, Action::Submit(submit))? {
            Ok(reply::Result::Submitted(submitted)) => {
                self.ids.insert(id, JobId(submitted.job));
                self.recorded_ids.insert(JobId(submitted.job), id);
            }
            other => {
                let refusal = other.err().unwrap_or(refuse(Code::Unspecified));
                *self.outcome.refused.entry(refusal.code()).or_default() += 1;
            }
        }
        Ok(())
    }

    /// Rewrites a dependency to the simulation's job ids, and drops conditions on jobs that the
    /// simulation lacks.
    fn translate(&self, text: &str) -> String {
        let parsed = dependency::parse(text).unwrap_or_default();
        let conditions = parsed.conditions.into_iter().filter_map(|mut condition| {
            if condition.job != 0 {
                condition.job = self.ids.get(&JobId(condition.job))?.0;
            }
            Some(dependency::format(&condition, false))
        });
        Vec::from_iter(conditions).join(if parsed.any { "?" } else { "," })
    }

    fn change(
        &mut self,
        recorded: JobId,
        tasks: Option<&TaskSet>,
        change: &RecordedChange,
    ) -> Result {
        let Some(&submitted_id) = self.ids.get(&recorded) else { return Ok(()) };
        let common = |job: &Job| {
            let both = job.part.as_ref().zip(tasks);
            both.map(|(part, tasks)| TaskSet::from_iter(part.tasks.common(tasks)))
        };
        let ids: BTreeSet<_> = match change {
            RecordedChange::Revive | RecordedChange::Restore if tasks.is_some() => self
                .ended
                .range(submitted_id..)
                .filter(|it| it.1.submitted_id() == submitted_id)
                .map(|it| *it.0)
                .collect(),
            _ => self.state.array_parts().parts(submitted_id).chain([submitted_id]).collect(),
        };
        for id in ids {
            let job = self.state.job(id).or(self.ended.get(&id)).cloned();
            if let Some(job) = job.filter(|job| common(job).is_none_or(|shared| !shared.is_empty()))
            {
                self.change_job(&job, common(&job), change)?;
            }
        }
        Ok(())
    }

    fn change_job(&mut self, job: &Job, tasks: Option<TaskSet>, change: &RecordedChange) -> Result {
        let id = job.id().0;
        let root = User::default();
        let filter = Some(JobFilter { ids: vec![id], ..JobFilter::default() });
        let event = match (change, tasks) {
            (RecordedChange::Revive, _) if job.end().is_some() => {
                return self
                    .ask(&root, Action::Requeue(Requeue { filter, ..<_>::default() }))
                    .map(drop);
            }
            (RecordedChange::Restore, _) if job.end().is_some_and(|end| end.run.is_none()) => {
                let array = job.submitted_id();
                let past = self.array_outcomes.get(&array).map(|outcome| outcome.to_message(array));
                self.apply(vec![super::restoration::restoration(job, past)])?;
                let field = Some(Field::Dependency(job.spec.dependency.clone()));
                let update = UpdateJobs { filter, changes: vec![JobChange { field }], after: 0 };
                return self.ask(&root, Action::UpdateJobs(update)).map(drop);
            }
            _ if job.end().is_some() => return Ok(()),
            (RecordedChange::Split, Some(tasks)) if tasks.len() < job.task_count() => {
                let job = self.state.next_job_id().0;
                Kind::TasksSplit(TasksSplit { from: id, job, tasks: tasks.ranges() })
            }
            (RecordedChange::Hold(hold), _) => {
                Kind::JobHeld(JobHeld { job: id, hold: (*hold).into() })
            }
            (&RecordedChange::Throttle(throttle), _) => {
                Kind::ArrayThrottled(ArrayThrottled { array: job.submitted_id().0, throttle })
            }
            (RecordedChange::Cancel, _) if job.is_pending() || self.recorded_run(job).is_none() => {
                self.ending(job.attempt, JobState::Cancelled, false)
            }
            (RecordedChange::Update(spec, true), _) => {
                let field = Some(Field::Dependency(self.translate(&spec.dependency)));
                let update = UpdateJobs { filter, changes: vec![JobChange { field }], after: 0 };
                self.change_job(job, None, &RecordedChange::Update(spec.clone(), false))?;
                return self.ask(&root, Action::UpdateJobs(update)).map(drop);
            }
            (RecordedChange::Update(spec, false), _) => {
                let spec = match job.is_pending() {
                    true => JobSpec { mail_types: Vec::new(), warning: None, ..(**spec).clone() },
                    false => {
                        JobSpec { time_limit_minutes: spec.time_limit_minutes, ..job.whole_spec() }
                    }
                };
                Kind::JobUpdated(Box::new(JobUpdated {
                    job: id,
                    spec: Some(spec),
                    ..JobUpdated::default()
                }))
            }
            _ => return Ok(()),
        };
        self.apply(vec![event])
    }
}
