//! Folds the events that bring a job into the queue, change it, start it and end it.

use std::sync::Arc;

use muster_proto::v1::{
    self, ArrayThrottled, Dependency, Hold, JobEnded, JobHeld, JobPreempted, JobRevived,
    JobStarted, JobState, JobSubmitted, JobSuspended, JobUpdated, TaskRange, TasksSplit,
};
use muster_slurm::lists;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{Attempt, JobId, Time};

use super::apply::{ApplyError, Result, attempt, need, payload};
use super::awaited::AwaitedId;
use super::{Awaited, End, Job, Part, Phase, Preemption, Run, State, Tally};
use crate::policy::sizing;

impl State {
    pub(super) fn submit(&mut self, submitted: &JobSubmitted) -> Result<()> {
        let id = self.issue(submitted.job)?;
        let mut job = self.newcomer(
            Attempt { job: id, number: 0 },
            &submitted.owner,
            &submitted.spec,
            &submitted.payload,
        )?;
        if !submitted.tasks.is_empty() {
            let tasks = tasks(&submitted.tasks)?;
            self.facts.tallies.insert(id, Tally::of_array(tasks.clone(), submitted.throttle));
            job.part = Some(Arc::new(Part { array: id, tasks }));
        }
        job.dependency = self.depend(&job, job.revision, submitted.dependency.as_ref())?;
        job.hold = if job.spec.hold { Hold::User } else { Hold::None };
        job.wait(self.now());
        self.replace(None, Some(job));
        Ok(())
    }

    pub(super) fn revive(&mut self, revived: &JobRevived) -> Result<()> {
        let attempt = attempt(revived.attempt)?;
        if self.job(attempt.job).is_some() || !self.has_issued(attempt.job) {
            return Err(ApplyError::Illegal(attempt.job));
        }
        let mut job = self.newcomer(attempt, &revived.owner, &revived.spec, &revived.payload)?;
        revived.past.iter().try_for_each(|past| self.recall(past))?;
        if let Some(part) = &revived.tasks {
            let (array, tasks) = (JobId(part.array), tasks(&part.ranges)?);
            self.facts.tallies.get_mut(&array).ok_or(ApplyError::Illegal(array))?.revive(&tasks);
            job.part = Some(Arc::new(Part { array, tasks }));
        } else {
            self.facts.tallies.remove(&attempt.job);
        }
        self.facts.history_revision += 1;
        job.wait(self.now());
        self.replace(None, Some(job.clone()));
        self.rejudge(&job);
        Ok(())
    }

    pub(super) fn split(&mut self, split: &TasksSplit) -> Result<()> {
        let (from, tasks) = (JobId(split.from), tasks(&split.tasks)?);
        let old = self.find(from, Job::is_pending)?;
        let mut rest = old.part.as_deref().cloned().ok_or(ApplyError::Illegal(from))?;
        rest.tasks.remove(&tasks);
        if tasks.is_empty()
            || rest.tasks.is_empty()
            || rest.tasks.len() + tasks.len() != old.task_count()
        {
            return Err(ApplyError::Illegal(from));
        }
        let offshoot = old.offshoot(self.issue(split.job)?, tasks);
        self.replace(None, Some(offshoot));
        self.revise(&old, |job| job.part = Some(Arc::new(rest)));
        Ok(())
    }

    pub(super) fn throttle(&mut self, throttled: &ArrayThrottled) -> Result<()> {
        let array = JobId(throttled.array);
        let tally = self.facts.tallies.get_mut(&array).ok_or(ApplyError::Illegal(array))?;
        let was_throttled = std::mem::replace(&mut tally.throttle, throttled.throttle) > 0;
        if was_throttled != (throttled.throttle > 0) {
            self.refile(self.kin().pending_parts(array).collect());
        }
        self.line_up_parts(array);
        Ok(())
    }

    pub(super) fn hold(&mut self, held: &JobHeld) -> Result<()> {
        let (old, now) = (self.find(JobId(held.job), |_| true)?, self.now());
        self.revise(&old, |job| {
            job.hold = held.hold();
            if job.is_pending() {
                job.wait(now);
            }
        });
        Ok(())
    }

    pub(super) fn update(&mut self, updated: &JobUpdated) -> Result<()> {
        let (old, now) = (self.find(JobId(updated.job), |_| true)?, self.now());
        let spec = match updated.sizing {
            Some(sized) => {
                let mut spec = (*old.spec).clone();
                sizing::put(&mut spec, sized);
                spec
            }
            None => need(updated.spec.clone(), "spec")?,
        };
        let spec = self.shared_with_siblings(&old, spec);
        let dependency = updated.dependency.as_ref();
        let dependency =
            dependency.map(|it| self.depend(&old, old.revision + 1, Some(it))).transpose()?;
        self.revise(&old, |job| {
            job.spec = spec;
            job.dependency = dependency.unwrap_or(job.dependency.take());
            let limits = job.time_limit().cmp(&old.time_limit());
            match &mut job.phase {
                Phase::Pending if job.spec.begin_ms != old.spec.begin_ms => job.wait(now),
                Phase::Running(run) if limits.is_ne() => {
                    run.amendments += 1;
                    run.was_warned &= limits.is_lt();
                }
                _ => {}
            }
        });
        Ok(())
    }

    /// The tasks of an array that start alike have one copy of its long lists.
    fn shared_with_siblings(&self, job: &Job, spec: v1::JobSpec) -> Arc<v1::JobSpec> {
        const TRIED: usize = 16;
        let tried = if lists::are_long(&spec) { TRIED } else { 0 };
        let siblings = self.kin().running_parts(job.family()).rev().take(tried);
        let same = siblings.filter_map(|id| self.job(id)).find(|sibling| *sibling.spec == spec);
        same.map_or_else(|| Arc::new(spec), |sibling| sibling.spec.clone())
    }

    pub(super) fn start(&mut self, started: &JobStarted) -> Result<()> {
        let (attempt, now) = (attempt(started.attempt)?, self.now());
        let may_start =
            |job: &Job| job.attempt == attempt && job.is_pending() && job.task_count() == 1;
        let old = self.find(attempt.job, may_start)?;
        let mut run =
            Run::new(now, need(started.allocation.clone(), "allocation")?, started.backfilled);
        run.priority = started.priority;
        self.count(&old, |tally, tasks| tally.begin(tasks, now));
        self.revise(&old, |job| {
            job.phase = Phase::Running(Box::new(run));
            (job.eligible, job.dependency) = (Some(Time(started.eligible_ms)), None);
        });
        let job = self.facts.jobs[&attempt.job].clone();
        self.rejudge(&job);
        self.facts.meters.run(&job, now);
        self.facts.directory.note_job(&old.spec);
        Ok(())
    }

    pub(super) fn suspend(&mut self, suspended: &JobSuspended) -> Result<()> {
        let (attempt, now) = (attempt(suspended.attempt)?, self.now());
        let changes =
            |job: &Job| job.running().is_some_and(|it| it.suspension.is_on != suspended.suspended);
        let job = self.find(attempt.job, changes)?;
        match suspended.suspended {
            true => self.facts.meters.halt(&job, now, now),
            false => self.facts.meters.run(&job, now),
        }
        self.revise_run(attempt, |run| {
            run.suspension.set(suspended.suspended, now);
            for id in run.steps.clone().keys() {
                Arc::make_mut(&mut run.steps[id]).suspension.set(suspended.suspended, now);
            }
            run.amendments += 1;
        })
    }

    pub(super) fn preempt(&mut self, preempted: &JobPreempted) -> Result<()> {
        let &JobPreempted { attempt: id, by, grace_end_ms, requeue } = preempted;
        let preemption =
            Preemption { by: JobId(by), at: self.now(), grace_end: Time(grace_end_ms), requeue };
        self.revise_run(attempt(id)?, |run| run.preemption = Some(preemption))
    }

    pub(super) fn revise_run(&mut self, id: Attempt, change: impl FnOnce(&mut Run)) -> Result<()> {
        let old = self.find(id.job, |job| job.attempt == id && job.running().is_some())?;
        self.revise(&old, |job| {
            if let Phase::Running(run) = &mut job.phase {
                change(run);
            }
        });
        Ok(())
    }

    pub(super) fn end(&mut self, ended: &JobEnded) -> Result<Job> {
        let (attempt, at) = (attempt(ended.attempt)?, Time(ended.end_ms));
        let old = self.find(attempt.job, |job| job.attempt == attempt)?;
        if let Some(run) = old.running().filter(|run| !run.suspension.is_on) {
            let halted = at.max(run.suspension.changed.unwrap_or(at));
            self.facts.meters.halt(&old, halted, self.facts.now);
        }
        let next = ended.requeue.then(|| self.next_attempt(&old, ended.state()));
        if next.is_none() {
            self.count(&old, |tally, tasks| tally.end(tasks, ended.state(), at));
        }
        self.facts.endings += 1;
        let end = End {
            serial: self.facts.endings - 1,
            state: ended.state(),
            at,
            run: old.running().cloned(),
            outcome: ended.outcome.clone(),
            stop: ended.stop.clone(),
            requeued: ended.requeue,
            tally: self.array(old.family()).filter(|array| array.is_over()).cloned(),
            was_dependent: old.is_pending() && old.dependency.is_some(),
            priority: old.recorded_priority(),
            is_imported: false,
        };
        let phase = Phase::Ended(Box::new(end));
        let job = Job { phase, dependency: None, ..old.revised() };
        if next.is_none() && job.part.is_none() && self.dependents().is_awaited(job.id()) {
            self.facts.tallies.insert(job.id(), Tally::of_ended(&job));
        }
        self.facts.outbox.forget(&job);
        self.facts.directory.note_job(&job.spec);
        self.replace(Some(&old), next);
        self.rejudge(&job);
        self.drop_tally(old.family());
        Ok(job)
    }

    fn next_attempt(&self, job: &Job, state: JobState) -> Job {
        let mut next = Job {
            attempt: Attempt { number: job.attempt.number + 1, ..job.attempt },
            submitted: self.now(),
            mishaps: job.mishaps + u32::from(state == JobState::NodeFail),
            ..job.revised()
        };
        next.wait(self.now());
        next
    }

    fn issue(&mut self, id: u64) -> Result<JobId> {
        let id = JobId(id);
        if self.facts.issued.is_some_and(|(_, last)| id <= last) {
            return Err(ApplyError::Illegal(id));
        }
        self.take_id(id);
        Ok(id)
    }

    fn newcomer(
        &self,
        attempt: Attempt,
        owner: &Option<v1::User>,
        spec: &Option<v1::JobSpec>,
        names: &Option<v1::PayloadNames>,
    ) -> Result<Job> {
        Ok(Job {
            attempt,
            owner: need(owner.clone(), "owner")?,
            spec: Arc::new(need(spec.clone(), "spec")?),
            payload: payload(names.as_ref())?,
            part: None,
            dependency: None,
            submitted: self.now(),
            eligible: None,
            hold: Hold::None,
            mishaps: 0,
            phase: Phase::Pending,
            revision: 1,
            own_revision: 1,
        })
    }

    /// Takes in the tallies that a dependency brings, and gives the rest of it, for a job at a revision.
    fn depend(
        &mut self,
        job: &Job,
        revision: u64,
        dependency: Option<&Dependency>,
    ) -> Result<Option<Arc<Awaited>>> {
        let Some(Dependency { any, conditions, past }) = dependency else { return Ok(None) };
        past.iter().try_for_each(|past| self.recall(past))?;
        for (array, task) in conditions.iter().filter_map(|it| Some((JobId(it.job), it.task?))) {
            self.facts.tallies.get_mut(&array).into_iter().for_each(|tally| tally.name(task));
        }
        let id = AwaitedId(job.attempt, revision);
        let awaited = || Awaited::new(id, *any, conditions, job.part.is_some());
        Ok((!conditions.is_empty()).then(|| Arc::new(awaited())))
    }

    fn recall(&mut self, past: &v1::Tally) -> Result<()> {
        let tally = need(Tally::from_message(past), "tally")?;
        self.facts.tallies.entry(JobId(past.job)).or_insert(tally);
        Ok(())
    }

    fn count(&mut self, job: &Job, change: impl FnOnce(&mut Tally, &TaskSet)) {
        if let Some(part) = &job.part
            && let Some(tally) = self.facts.tallies.get_mut(&part.array)
        {
            change(tally, &part.tasks);
        }
    }

    fn find(&self, id: JobId, is_legal: impl Fn(&Job) -> bool) -> Result<Arc<Job>> {
        self.job(id).filter(|job| is_legal(job)).cloned().ok_or(ApplyError::Illegal(id))
    }

    fn revise(&mut self, old: &Job, change: impl FnOnce(&mut Job)) {
        let mut job = old.revised();
        change(&mut job);
        self.replace(Some(old), Some(job));
    }
}

fn tasks(ranges: &[TaskRange]) -> Result<TaskSet> {
    need(TaskSet::from_ranges(ranges), "tasks")
}
