//! Folds the events that bring a job into the queue, change it, start it and end it.

use std::sync::Arc;

use muster_proto::v1;
use muster_proto::v1::{
    ArrayThrottled, Dependency, Hold, JobEnded, JobHeld, JobPreempted, JobRevived, JobStarted,
    JobState, JobSubmitted, JobSuspended, JobUpdated, TaskRange, TasksSplit,
};
use muster_slurm::lists;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{Attempt, JobId, Time};

use super::fields::{ApplyError, Result, attempt, need, payload};
use crate::facts::Facts;
use crate::facts::change::FactsChange;
use crate::facts::records::job::{ArrayPart, Job, JobEnd, JobPhase};
use crate::facts::records::labels::JobLabels;
use crate::facts::records::run::{JobRun, Preemption};
use crate::facts::records::sizing::set_sizing;
use crate::facts::waits::array_outcome::ArrayOutcome;
use crate::facts::waits::dependency::{DependencyId, JobDependency};

impl Facts {
    pub(super) fn submit(&mut self, submitted: &JobSubmitted) -> Result<FactsChange> {
        let id = self.issue(submitted.job)?;
        let mut job = self.new_job(
            Attempt { job: id, number: 0 },
            &submitted.owner,
            &submitted.spec,
            &submitted.payload,
        )?;
        if !submitted.tasks.is_empty() {
            let tasks = tasks(&submitted.tasks)?;
            self.array_outcomes
                .insert(id, ArrayOutcome::of_array(tasks.clone(), submitted.throttle));
            job.part = Some(Arc::new(ArrayPart { array: id, tasks }));
        }
        job.dependency = self.depend(&job, job.revision, submitted.dependency.as_ref())?;
        job.hold = if job.spec.hold { Hold::User } else { Hold::None };
        job.wait(self.now());
        Ok(FactsChange::Submitted(self.insert(job)))
    }

    pub(super) fn revive(&mut self, revived: &JobRevived) -> Result<FactsChange> {
        let attempt = attempt(revived.attempt)?;
        if self.job(attempt.job).is_some() || !self.has_issued(attempt.job) {
            return Err(ApplyError::Illegal(attempt.job));
        }
        let mut job = self.new_job(attempt, &revived.owner, &revived.spec, &revived.payload)?;
        revived.past.iter().try_for_each(|past| self.recall(past))?;
        if let Some(part) = &revived.tasks {
            let array = JobId(part.array);
            let tasks = tasks(&part.ranges)?;
            self.array_outcomes.get_mut(&array).ok_or(ApplyError::Illegal(array))?.revive(&tasks);
            job.part = Some(Arc::new(ArrayPart { array, tasks }));
        } else {
            self.array_outcomes.remove(&attempt.job);
        }
        self.history_revision += 1;
        job.wait(self.now());
        revived.restored.iter().try_for_each(|restored| self.restore(&mut job, restored))?;
        Ok(FactsChange::Revived(self.insert(job)))
    }

    /// Gives a revived job what it had when it was cancelled.
    fn restore(&mut self, job: &mut Job, restored: &v1::Restoration) -> Result<()> {
        let age = need(restored.age.as_ref(), "age")?;
        job.submitted = Time(restored.submit_ms);
        job.eligible = age.eligible_ms.map(Time);
        job.hold = restored.hold();
        job.node_failures = restored.node_failures;
        job.dependency = self.depend(job, job.revision, restored.dependency.as_ref())?;
        let unbegun = tasks(&restored.unbegun)?;
        self.count(job, |array_outcome, _| array_outcome.begun.remove(&unbegun));
        self.restore_place(age);
        Ok(())
    }

    pub(super) fn split(&mut self, split: &TasksSplit) -> Result<FactsChange> {
        let from = JobId(split.from);
        let tasks = tasks(&split.tasks)?;
        let old = self.find(from, Job::is_pending)?;
        let mut rest = old.part.as_deref().cloned().ok_or(ApplyError::Illegal(from))?;
        rest.tasks.remove(&tasks);
        if tasks.is_empty()
            || rest.tasks.is_empty()
            || rest.tasks.len() + tasks.len() != old.task_count()
        {
            return Err(ApplyError::Illegal(from));
        }
        let split_off = old.split_off(self.issue(split.job)?, tasks);
        let split_off = self.insert(split_off);
        let rest = self.revise(&old, |job| job.part = Some(Arc::new(rest)));
        Ok(FactsChange::Split { old, rest, split_off })
    }

    pub(super) fn throttle(&mut self, throttled: &ArrayThrottled) -> Result<FactsChange> {
        let array = JobId(throttled.array);
        let array_outcome =
            self.array_outcomes.get_mut(&array).ok_or(ApplyError::Illegal(array))?;
        let was_throttled = std::mem::replace(&mut array_outcome.throttle, throttled.throttle) > 0;
        Ok(FactsChange::Throttle { array, is_switched: was_throttled != (throttled.throttle > 0) })
    }

    pub(super) fn hold(&mut self, held: &JobHeld) -> Result<FactsChange> {
        let old = self.find(JobId(held.job), |_| true)?;
        let now = self.now();
        let new = self.revise(&old, |job| {
            job.hold = held.hold();
            if job.is_pending() {
                job.wait(now);
            }
        });
        Ok(FactsChange::Revised { old, new })
    }

    pub(super) fn update(&mut self, updated: &JobUpdated) -> Result<FactsChange> {
        let old = self.find(JobId(updated.job), |_| true)?;
        let now = self.now();
        let mut spec = match updated.sizing {
            Some(sized) => {
                let mut spec = old.whole_spec();
                set_sizing(&mut spec, sized);
                spec
            }
            None => need(updated.spec.clone(), "spec")?,
        };
        let labels = JobLabels::take_from(&mut spec).interned(&self.labels);
        let spec = self.shared_with_siblings(&old, spec);
        let dependency = updated.dependency.as_ref();
        let dependency =
            dependency.map(|given| self.depend(&old, old.revision + 1, Some(given))).transpose()?;
        let new = self.revise(&old, |job| {
            job.spec = spec;
            if job.labels != labels {
                job.labels = labels;
            }
            job.dependency = dependency.unwrap_or(job.dependency.take());
            let limits = job.time_limit().cmp(&old.time_limit());
            match &mut job.phase {
                JobPhase::Pending if job.spec.begin_ms != old.spec.begin_ms => job.wait(now),
                JobPhase::Running(run) if limits.is_ne() => {
                    run.amendments += 1;
                    run.was_warned &= limits.is_lt();
                }
                _ => {}
            }
        });
        Ok(FactsChange::Revised { old, new })
    }

    /// Reuses the specification of a running task of the same array if it is equal, so that long
    /// lists are in memory once.
    fn shared_with_siblings(&self, job: &Job, spec: v1::JobSpec) -> Arc<v1::JobSpec> {
        const TRIED: usize = 16;
        let tried = if lists::are_long(&spec) { TRIED } else { 0 };
        let siblings = self.array_parts().running_parts(job.submitted_id()).rev().take(tried);
        let same = siblings.filter_map(|id| self.job(id)).find(|sibling| *sibling.spec == spec);
        same.map_or_else(|| self.shared(spec), |sibling| sibling.spec.clone())
    }

    /// Long lists count against their owner's limit once for each copy, so they are not interned.
    fn shared(&self, spec: v1::JobSpec) -> Arc<v1::JobSpec> {
        if lists::weight(&spec) > 0 { Arc::new(spec) } else { self.specs.intern(spec) }
    }

    pub(super) fn start(&mut self, started: &JobStarted) -> Result<FactsChange> {
        let attempt = attempt(started.attempt)?;
        let now = self.now();
        let may_start =
            |job: &Job| job.attempt == attempt && job.is_pending() && job.task_count() == 1;
        let old = self.find(attempt.job, may_start)?;
        let mut run =
            JobRun::new(now, need(started.allocation.clone(), "allocation")?, started.backfilled);
        run.priority = started.priority;
        run.setup = started.setup;
        self.count(&old, |array_outcome, tasks| array_outcome.begin(tasks, now));
        let new = self.revise(&old, |job| {
            job.phase = JobPhase::Running(Box::new(run));
            job.eligible = Some(Time(started.eligible_ms));
            job.dependency = None;
        });
        self.meters.run(&new, now);
        self.expedited.remove(attempt.job);
        self.directory.note_job(&old.spec);
        Ok(FactsChange::Started { old, new })
    }

    pub(super) fn suspend(&mut self, suspended: &JobSuspended) -> Result<FactsChange> {
        let attempt = attempt(suspended.attempt)?;
        let now = self.now();
        let changes =
            |job: &Job| job.running().is_some_and(|it| it.suspension.is_on != suspended.suspended);
        let job = self.find(attempt.job, changes)?;
        match suspended.suspended {
            true => self.meters.halt(&job, now, now),
            false => self.meters.run(&job, now),
        }
        self.revise_run(attempt, |run| {
            run.suspension.set(suspended.suspended, now);
            for id in run.steps.clone().keys() {
                Arc::make_mut(&mut run.steps[id]).suspension.set(suspended.suspended, now);
            }
            run.amendments += 1;
        })
    }

    pub(super) fn preempt(&mut self, preempted: &JobPreempted) -> Result<FactsChange> {
        let &JobPreempted { attempt: id, by, grace_end_ms, requeue } = preempted;
        let preemption =
            Preemption { by: JobId(by), at: self.now(), grace_end: Time(grace_end_ms), requeue };
        self.revise_run(attempt(id)?, |run| run.preemption = Some(preemption))
    }

    pub(super) fn revise_run(
        &mut self,
        id: Attempt,
        change: impl FnOnce(&mut JobRun),
    ) -> Result<FactsChange> {
        let old = self.find(id.job, |job| job.attempt == id && job.running().is_some())?;
        let new = self.revise(&old, |job| {
            if let JobPhase::Running(run) = &mut job.phase {
                change(run);
            }
        });
        Ok(FactsChange::Revised { old, new })
    }

    pub(super) fn end(&mut self, ended: &JobEnded) -> Result<(FactsChange, Job)> {
        let attempt = attempt(ended.attempt)?;
        let at = Time(ended.end_ms);
        let old = self.find(attempt.job, |job| job.attempt == attempt)?;
        if let Some(run) = old.running().filter(|run| !run.suspension.is_on) {
            let halted = at.max(run.suspension.changed.unwrap_or(at));
            self.meters.halt(&old, halted, self.now);
        }
        if self.reservations.contains_key(&old.spec.reservation) {
            self.reservation_uses.insert(old.spec.reservation.clone(), self.now);
        }
        let next = ended.requeue.then(|| self.next_attempt(&old, ended.state()));
        if next.is_none() {
            self.count(&old, |array_outcome, tasks| array_outcome.end(tasks, ended.state(), at));
        }
        self.endings += 1;
        let end = JobEnd {
            serial: self.endings - 1,
            state: ended.state(),
            at,
            run: old.running().cloned().map(|run| run.for_history()),
            outcome: ended.outcome.clone(),
            stop: ended.stop.clone(),
            requeued: ended.requeue,
            array_outcome: self.array(old.submitted_id()).filter(|array| array.is_over()).cloned(),
            was_dependent: old.is_pending() && old.dependency.is_some(),
            priority: old.recorded_priority(),
            is_imported: false,
        };
        let phase = JobPhase::Ended(Box::new(end));
        let job = Job { phase, dependency: None, ..old.revised() };
        if next.is_none() && job.part.is_none() && self.dependents().is_awaited(job.id()) {
            self.array_outcomes.insert(job.id(), job.outcome_as_array());
        }
        self.outbox.forget(&job);
        self.expedited.remove(attempt.job);
        self.directory.note_job(&job.spec);
        let next = next.map(Arc::new);
        self.replace(&old, next.clone());
        self.forget_outcome(old.submitted_id());
        Ok((FactsChange::Ended { old, next }, job))
    }

    fn next_attempt(&self, job: &Job, state: JobState) -> Job {
        let mut next = Job {
            attempt: Attempt { number: job.attempt.number + 1, ..job.attempt },
            submitted: self.now(),
            node_failures: job.node_failures + u32::from(state == JobState::NodeFail),
            ..job.revised()
        };
        next.wait(self.now());
        next
    }

    fn issue(&mut self, id: u64) -> Result<JobId> {
        let id = JobId(id);
        // A shadow learns of Slurm's ids in any order.
        let is_free = self.is_shadow() && self.job(id).is_none();
        if !is_free && self.issued.is_some_and(|(_, last)| id <= last) {
            return Err(ApplyError::Illegal(id));
        }
        self.take_id(id);
        Ok(id)
    }

    fn new_job(
        &self,
        attempt: Attempt,
        owner: &Option<v1::User>,
        spec: &Option<v1::JobSpec>,
        names: &Option<v1::PayloadNames>,
    ) -> Result<Job> {
        let mut spec = need(spec.clone(), "spec")?;
        Ok(Job {
            attempt,
            owner: self.owners.intern(need(owner.clone(), "owner")?),
            labels: JobLabels::take_from(&mut spec).interned(&self.labels),
            spec: self.shared(spec),
            payload: payload(names.as_ref())?,
            part: None,
            dependency: None,
            submitted: self.now(),
            eligible: None,
            hold: Hold::None,
            node_failures: 0,
            phase: JobPhase::Pending,
            revision: 1,
            own_revision: 1,
        })
    }

    /// Stores the array outcomes that come with a dependency, and returns its conditions for the
    /// job at this revision.
    fn depend(
        &mut self,
        job: &Job,
        revision: u64,
        dependency: Option<&Dependency>,
    ) -> Result<Option<Arc<JobDependency>>> {
        let Some(Dependency { any, conditions, past }) = dependency else { return Ok(None) };
        past.iter().try_for_each(|past| self.recall(past))?;
        for (array, task) in conditions.iter().filter_map(|it| Some((JobId(it.job), it.task?))) {
            self.array_outcomes
                .get_mut(&array)
                .into_iter()
                .for_each(|array_outcome| array_outcome.name(task));
        }
        let id = DependencyId(job.attempt, revision);
        let awaited = || JobDependency::new(id, *any, conditions, job.part.is_some());
        Ok((!conditions.is_empty()).then(|| Arc::new(awaited())))
    }

    fn recall(&mut self, past: &v1::Tally) -> Result<()> {
        let array_outcome = need(ArrayOutcome::from_message(past), "tally")?;
        self.array_outcomes.entry(JobId(past.job)).or_insert(array_outcome);
        Ok(())
    }

    fn count(&mut self, job: &Job, change: impl FnOnce(&mut ArrayOutcome, &TaskSet)) {
        if let Some(part) = &job.part
            && let Some(array_outcome) = self.array_outcomes.get_mut(&part.array)
        {
            change(array_outcome, &part.tasks);
        }
    }

    pub(super) fn find(&self, id: JobId, is_legal: impl Fn(&Job) -> bool) -> Result<Arc<Job>> {
        self.job(id).filter(|job| is_legal(job)).cloned().ok_or(ApplyError::Illegal(id))
    }

    fn insert(&mut self, job: Job) -> Arc<Job> {
        let job = Arc::new(job);
        self.jobs.insert(job.clone());
        job
    }

    /// Replaces a job with a changed copy at the next revision, and returns the copy.
    pub(super) fn revise(&mut self, old: &Job, change: impl FnOnce(&mut Job)) -> Arc<Job> {
        let mut job = old.revised();
        change(&mut job);
        let job = Arc::new(job);
        self.replace(old, Some(job.clone()));
        job
    }

    fn replace(&mut self, old: &Job, new: Option<Arc<Job>>) {
        for released in self.jobs.replace(old, new) {
            self.forget_outcome(released);
        }
    }

    /// Forgets the outcome of a job or an array, if all of it has ended and no job waits for it.
    fn forget_outcome(&mut self, id: JobId) {
        if self.array_outcome(id).is_some_and(ArrayOutcome::is_over)
            && !self.dependents().is_awaited(id)
        {
            self.array_outcomes.remove(&id);
        }
    }
}

fn tasks(ranges: &[TaskRange]) -> Result<TaskSet> {
    need(TaskSet::from_ranges(ranges), "tasks")
}
