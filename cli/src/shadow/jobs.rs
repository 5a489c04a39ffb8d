//! Logs what has happened to Slurm's jobs since the log's time, each event at the time that Slurm gives.
//!
//! Every step first looks at the state, and does nothing if the log already has it. So a look may overlap
//! the one before, and may be cut short anywhere.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use muster_core::decide::settle_import;
use muster_core::facts::{Job, PayloadNames};
use muster_core::index::Ineligibility;
use muster_proto::v1::event::Kind;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{
    Allocation, ArrayThrottled, AttemptId, Dependency, Hold, JobHeld, JobRevived, JobSpec,
    JobStarted, JobState, JobSubmitted, JobSuspended, JobUpdated, Stop, Tally, TasksSplit,
};
use muster_slurm::syntax::array;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Time};

use super::log::ShadowLog;
use super::request;
use super::sighting::{Sighting, SightingsByJob};

/// The variants are in the order in which different jobs take them within one second.
#[derive(Clone, Copy)]
enum Milestone {
    End,
    Submission,
    Release,
    Start,
}

enum Happening<'a> {
    Job(Milestone, &'a Sighting),
    Other(Box<Kind>),
}

/// What the sightings show of one array.
struct SeenArray<'a> {
    tasks: TaskSet,
    throttle: u32,
    /// The part that was eligible first, which stands for the submission.
    first: &'a Sighting,
    parts: Vec<&'a Sighting>,
}

impl SeenArray<'_> {
    /// Only `squeue` shows a throttle, and only while tasks are pending. Otherwise it shows in tasks that
    /// became eligible at different times, and is taken to be the most that ran at once.
    fn infer_throttle(&mut self) {
        let jobs = || self.parts.iter().map(|part| &part.job);
        let is_staggered = jobs().any(|job| job.eligible_ms > self.first.job.eligible_ms);
        if !is_staggered || jobs().any(|job| job.state() == JobState::Pending) {
            return;
        }
        let starts = jobs().filter_map(|job| Some((job.start_ms?, 1)));
        let ran = self.parts.iter().filter(|part| part.job.start_ms.is_some());
        let mut changes =
            Vec::from_iter(starts.chain(ran.filter_map(|it| Some((it.end()?.0, -1)))));
        changes.sort();
        let running = changes.into_iter().scan(0, |count: &mut i32, (_, change)| {
            *count += change;
            Some(*count)
        });
        self.throttle = running.fold(1, i32::max).unsigned_abs();
    }
}

/// Call [`catch_up`](Self::catch_up), and then [`compare`](Self::compare) if the sightings are those of
/// the present.
pub struct JobFollower<'a> {
    log: &'a mut ShadowLog,
    seen: &'a SightingsByJob,
    arrays: BTreeMap<JobId, SeenArray<'a>>,
    /// The attempts that are live in Slurm, and that the log has caught up with.
    current: Vec<&'a Sighting>,
}

impl<'a> JobFollower<'a> {
    pub fn new(log: &'a mut ShadowLog, seen: &'a SightingsByJob) -> Self {
        let mut arrays = BTreeMap::new();
        for part in seen.0.values().flat_map(|attempts| attempts.first()) {
            let Some((id, tasks)) = part.part() else { continue };
            let new =
                SeenArray { tasks: TaskSet::default(), throttle: 0, first: part, parts: vec![] };
            let array = arrays.entry(id).or_insert(new);
            array.tasks.add(&tasks);
            array.throttle = array.throttle.max(part.throttle);
            array.parts.push(part);
            let eligible = |it: &&Sighting| it.job.eligible_ms.unwrap_or(i64::MAX);
            array.first = std::cmp::min_by_key(array.first, part, eligible);
        }
        arrays.values_mut().for_each(SeenArray::infer_throttle);
        Self { log, seen, arrays, current: Vec::new() }
    }

    /// Logs all that happened up to `until`, with the `others` among it. An end that `sacct` does not have
    /// is logged only if `takes_unaccounted`.
    pub fn catch_up(
        &mut self,
        until: Time,
        others: Vec<(Time, Kind)>,
        takes_unaccounted: bool,
    ) -> Result<()> {
        let others = others.into_iter().filter(|(time, _)| *time <= until);
        let mut all = Vec::from_iter(others.map(|(at, it)| ((at, 0), Happening::Other(it.into()))));
        for attempts in self.seen.0.values() {
            // The second, and a rank within it that keeps one job's milestones in their order.
            let mut last = (self.log.state.now(), 0);
            let mut milestones = attempts.iter().flat_map(milestones);
            let is_caught_up = milestones.all(|(milestone, time, attempt)| {
                last = (last.0, last.1 + 1).max((time, milestone as usize));
                let is_unsure = matches!(milestone, Milestone::End) && !attempt.is_accounted;
                let is_due = last.0 <= until && (takes_unaccounted || !is_unsure);
                all.extend(is_due.then_some((last, Happening::Job(milestone, attempt))));
                is_due
            });
            self.current.extend(attempts.last().filter(|last| is_caught_up && last.is_live()));
        }
        all.sort_by_key(|(order, _)| *order);
        for ((time, _), happening) in all {
            self.log.advance(time)?;
            match happening {
                Happening::Other(event) => self.log.record(*event)?,
                Happening::Job(Milestone::Submission, attempt) => self.submit(attempt)?,
                Happening::Job(Milestone::Release, attempt) => self.release(attempt)?,
                Happening::Job(Milestone::Start, attempt) => self.start(attempt)?,
                Happening::Job(Milestone::End, attempt) => self.end(attempt)?,
            }
        }
        self.log.advance(until)
    }

    /// Logs the changes of live jobs for which Slurm gives no time.
    pub fn compare(mut self) -> Result<()> {
        for attempt in std::mem::take(&mut self.current) {
            if attempt.job.state() == JobState::Pending && self.job(attempt.id()).is_none() {
                self.give_own_id(attempt)?;
            }
            match self.job(attempt.id()) {
                Some(job) if job.is_pending() => self.compare_pending(&job, attempt)?,
                Some(job) => self.compare_running(&job, attempt)?,
                None => {}
            }
        }
        Ok(())
    }

    fn job(&self, id: JobId) -> Option<Arc<Job>> {
        self.log.state.job(id).cloned()
    }

    fn submit(&mut self, attempt: &Sighting) -> Result<()> {
        let id = attempt.id();
        if let Some(job) = self.job(id) {
            let is_requeued = job.attempt.number > 0 && attempt.submitted() == self.log.state.now();
            return if is_requeued { self.hold(id, attempt.hold) } else { Ok(()) };
        }
        if let Some(before) = self.log.ended.get(&id) {
            return self.revive(attempt, before.number + 1);
        }
        let Some((array, _)) = attempt.part() else { return self.add(id, attempt, None) };
        match self.arrays.get(&array) {
            Some(seen) if self.job(array).is_none() && !self.log.ended.contains_key(&array) => {
                self.add(array, seen.first, Some((seen.tasks.clone(), seen.throttle)))
            }
            _ => Ok(()),
        }
    }

    /// `array` has the tasks and the throttle.
    fn add(&mut self, id: JobId, attempt: &Sighting, array: Option<(TaskSet, u32)>) -> Result<()> {
        let dependency = request::dependency(&self.log.state, &attempt.dependency);
        let mut spec = request::spec(&self.log.state, attempt);
        spec.dependency = request::dependency_text(dependency.as_ref());
        if let Some((tasks, throttle)) = &array {
            spec.array = array::normal_form(tasks, *throttle);
            spec.set_kind(JobKind::Batch);
        }
        let (tasks, throttle) = array.unwrap_or_default();
        let owner = attempt.job.owner.clone();
        let submitted = JobSubmitted {
            job: id.0,
            owner: owner.clone(),
            spec: Some(spec),
            payload: Some(PayloadNames::default().into()),
            tasks: tasks.ranges(),
            throttle,
            dependency,
        };
        self.log.record_request(owner, Kind::JobSubmitted(submitted.into()))?;
        // A job that ended without ever being eligible must not run in `muster whatif` either.
        let was_held = attempt.end().is_some() && attempt.job.eligible_ms.is_none();
        self.hold(id, if was_held { Hold::User } else { attempt.hold })
    }

    fn revive(&mut self, attempt: &Sighting, number: u32) -> Result<()> {
        let state = &self.log.state;
        let tasks = attempt.job.tasks.clone().filter(|_| {
            let Some((array, tasks)) = attempt.part() else { return false };
            let has_them = |known: &TaskSet| tasks.iter().all(|task| known.contains(task));
            state.array_outcome(array).is_none_or(|it| it.is_array && has_them(&it.ended))
        });
        let past = tasks.as_ref().map(|part| Tally {
            job: part.array,
            is_array: true,
            tasks: part.ranges.clone(),
            ..Tally::default()
        });
        let revived = JobRevived {
            attempt: Some(AttemptId { job: attempt.id().0, attempt: number }),
            owner: attempt.job.owner.clone(),
            spec: Some(request::spec(state, attempt)),
            payload: Some(PayloadNames::default().into()),
            tasks,
            past,
            restored: None,
        };
        self.log.record_request(None, Kind::JobRevived(revived.into()))
    }

    fn hold(&mut self, id: JobId, hold: Hold) -> Result<()> {
        match self.job(id).is_some_and(|job| job.is_pending() && job.hold != hold) {
            true => {
                let held = JobHeld { job: id.0, hold: hold.into() };
                self.log.record_request(None, Kind::JobHeld(held))
            }
            false => Ok(()),
        }
    }

    fn release(&mut self, attempt: &Sighting) -> Result<()> {
        let array = attempt.part().filter(|_| self.job(attempt.id()).is_none());
        self.hold(array.map_or(attempt.id(), |(array, _)| array), attempt.hold)
    }

    /// Splits a part from its array, if the array's job still stands for it and for more.
    fn split(&mut self, part: &Sighting) -> Result<()> {
        let Some((array, tasks)) = part.part() else { return Ok(()) };
        let is_new = self.job(part.id()).is_none() && !self.log.ended.contains_key(&part.id());
        let rest = self.job(array).filter(|job| job.is_pending()).and_then(|job| job.part.clone());
        let can_spare = |rest: &TaskSet| {
            rest.len() > tasks.len() && tasks.iter().all(|task| rest.contains(task))
        };
        if !is_new || !rest.is_some_and(|rest| can_spare(&rest.tasks)) {
            return Ok(());
        }
        let split = TasksSplit { from: array.0, job: part.id().0, tasks: tasks.ranges() };
        self.log.record(Kind::TasksSplit(split))
    }

    /// Makes the attempt a live job with its own id, which stands for no other part of its array.
    fn give_own_id(&mut self, attempt: &Sighting) -> Result<Arc<Job>> {
        let id = attempt.id();
        self.split(attempt)?;
        if self.job(id).is_none() {
            // The log's array lacks this task. Its record still has the array's id in the end.
            self.add(id, attempt, None)?;
        }
        if self.job(id).is_some_and(|job| job.task_count() > 1) {
            let parts = self.arrays.get(&id).map(|array| array.parts.clone());
            parts.into_iter().flatten().try_for_each(|part| self.split(part))?;
        }
        self.job(id).with_context(|| format!("job {id} is not live"))
    }

    /// Drops the tasks of a pending array that are not among `kept`, but never all of them.
    fn keep_tasks(&mut self, job: &Job, kept: &TaskSet) -> Result<()> {
        let Some(mut dropped) = job.part.as_ref().map(|part| part.tasks.clone()) else {
            return Ok(());
        };
        dropped.remove(kept);
        if dropped.len() == job.task_count() {
            dropped.remove(&TaskSet::of(dropped.first().unwrap_or(0)));
        }
        if dropped.is_empty() {
            return Ok(());
        }
        let dropped = TasksSplit { from: job.id().0, job: 0, tasks: dropped.ranges() };
        self.log.record_request(None, Kind::TasksSplit(dropped))
    }

    fn start(&mut self, attempt: &Sighting) -> Result<()> {
        let job = self.give_own_id(attempt)?;
        if !job.is_pending() {
            return Ok(());
        }
        let task = attempt.part().and_then(|(_, tasks)| tasks.first());
        self.keep_tasks(&job, &TaskSet::of(task.unwrap_or(0)))?;
        self.hold(job.id(), Hold::None)?;
        let mut seen = attempt.job.clone();
        settle_import(&self.log.state, &mut seen);
        seen.allocation.iter_mut().for_each(|allocation| self.choose_free(allocation));
        // Slurm counts the wait under a throttle as a time of not being eligible, and Muster does not.
        let state = &self.log.state;
        let is_throttled = state.array(job.submitted_id()).is_some_and(|it| it.throttle > 0);
        let own = is_throttled.then(|| state.eligibility(&job).ok()).flatten();
        let eligible_ms = own.map(|eligible| eligible.since.0).or(seen.eligible_ms);
        self.log.record(Kind::JobStarted(JobStarted {
            attempt: Some(job.attempt.into()),
            allocation: seen.allocation,
            eligible_ms: eligible_ms.unwrap_or(seen.submit_ms),
            backfilled: false,
            priority: seen.priority,
            setup: None,
        }))
    }

    /// Slurm shows only how many CPUs and GPUs a job has, so it is given those that are free first.
    fn choose_free(&self, allocation: &mut Allocation) {
        let state = &self.log.state;
        for share in &mut allocation.shares {
            let Some(node) = state.layout().find_node(&share.node) else { continue };
            let (config, usage) = (state.layout().node(node), state.usage(node));
            let choose = |chosen: &mut Vec<u32>, all: u32, is_taken: &dyn Fn(u32) -> bool| {
                let mut indexes = Vec::from_iter(0..all.max(chosen.len() as u32));
                indexes.sort_by_key(|index| is_taken(*index));
                indexes.truncate(chosen.len());
                indexes.sort();
                *chosen = indexes;
            };
            choose(&mut share.cpus, config.cpus, &|cpu| usage.has_cpu(cpu));
            let gpus = config.gpus.iter().map(|group| group.count).sum();
            choose(&mut share.gpus, gpus, &|gpu| !usage.is_idle(gpu));
        }
    }

    fn end(&mut self, attempt: &Sighting) -> Result<()> {
        let live = self.give_own_id(attempt)?;
        let mut job = attempt.job.clone();
        job.attempt = Some(live.attempt.into());
        settle_import(&self.log.state, &mut job);
        let last = self.seen.0.get(&live.id()).and_then(|attempts| attempts.last());
        let goes_on = last.is_some_and(|last| last.submitted() > attempt.submitted());
        if goes_on && [JobState::NodeFail, JobState::Preempted].contains(&job.state()) {
            job.stop = Some(Stop { cause: Cause::Requeued.into(), ..Stop::default() });
        }
        if !attempt.is_accounted {
            let id = live.id();
            self.log.warn(format!("sacct has no record of job {id}, so its end is a guess"));
        }
        self.log.record(Kind::JobImported(job.into()))
    }

    fn compare_pending(&mut self, job: &Job, attempt: &Sighting) -> Result<()> {
        let id = job.id();
        if let Some(seen) = self.arrays.get(&id).filter(|_| job.part.is_some()) {
            let (tasks, throttle) = (seen.tasks.clone(), seen.throttle);
            self.keep_tasks(job, &tasks)?;
            if self.log.state.array(id).is_some_and(|array| array.throttle != throttle) {
                let throttled = ArrayThrottled { array: id.0, throttle };
                self.log.record_request(None, Kind::ArrayThrottled(throttled))?;
            }
        }
        self.hold(id, attempt.hold)?;
        let state = &self.log.state;
        let old = job.whole_spec();
        let new = request::spec(state, attempt);
        let is_postponed = old.begin_ms.max(new.begin_ms) > Some(state.now().0);
        let mut spec = JobSpec {
            begin_ms: if is_postponed { new.begin_ms } else { old.begin_ms },
            array: old.array.clone(),
            dependency: old.dependency.clone(),
            ..new
        };
        let is_dependent = matches!(state.eligibility(job), Err(Ineligibility::Dependency(_)));
        let dependency = match request::dependency(state, &attempt.dependency) {
            None if is_dependent && attempt.dependency.is_empty() => Some(Dependency::default()),
            given => given.filter(|_| job.dependency.is_none()),
        };
        if dependency.is_some() {
            spec.dependency = request::dependency_text(dependency.as_ref());
        }
        self.update(job, spec, dependency)
    }

    fn compare_running(&mut self, job: &Job, attempt: &Sighting) -> Result<()> {
        let suspended = attempt.job.state() == JobState::Suspended;
        if suspended != (job.state() == JobState::Suspended) {
            let change = JobSuspended { attempt: Some(job.attempt.into()), suspended };
            self.log.record_request(None, Kind::JobSuspended(change))?;
        }
        let Some(JobSpec { name, comment, time_limit_minutes, .. }) = attempt.job.spec.clone()
        else {
            return Ok(());
        };
        self.update(job, JobSpec { name, comment, time_limit_minutes, ..job.whole_spec() }, None)
    }

    fn update(&mut self, job: &Job, spec: JobSpec, dependency: Option<Dependency>) -> Result<()> {
        if spec == job.whole_spec() && dependency.is_none() {
            return Ok(());
        }
        let updated = JobUpdated { job: job.id().0, spec: Some(spec), dependency, sizing: None };
        self.log.record_request(None, Kind::JobUpdated(updated.into()))
    }
}

fn milestones(attempt: &Sighting) -> impl Iterator<Item = (Milestone, Time, &Sighting)> {
    let job = &attempt.job;
    let times = [
        (Milestone::Submission, Some(attempt.submitted())),
        // A pending job's `Eligible` may lie in the future, so its hold is compared instead.
        (Milestone::Release, job.start_ms.and(job.eligible_ms).min(job.start_ms).map(Time)),
        (Milestone::Start, job.start_ms.map(Time)),
        (Milestone::End, attempt.end()),
    ];
    let known = times.into_iter().filter(|_| job.state() != JobState::Completing);
    known.filter_map(move |(milestone, time)| Some((milestone, time?, attempt)))
}
