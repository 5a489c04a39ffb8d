//! Pairs the facts with their indexes. Every layer above `index` reads the cluster through [`State`].

use std::ops::Bound::{Excluded, Included, Unbounded};
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use muster_proto::v1::{Batch, BatchId, Condition, Transaction};
use muster_slurm::units::{JobId, Minutes, Time, Uid};
use muster_slurm::usage_period;

use crate::facts::{ApplyError, Facts, Job};
use crate::index::{
    Eligibility, IndexedFacts, Ineligibility, JobAlarm, Partition, PartitionQueue, SchedulerIndex,
    TresInUse, alarm, describe_dependency, is_never_satisfied, priority_flags, reserved,
    unmet_conditions, wait,
};

/// The cluster at one point of the log. It dereferences to [`IndexedFacts`], and through that to [`Facts`].
///
/// Its input is events. A follower calls [`apply`](Self::apply) for each batch. A leader builds a batch by
/// calling [`advance`](Self::advance), then [`transact`](Self::transact) any number of times, then
/// [`seal`](Self::seal). Its outputs are the attempts that ended, which leave the state for the history.
///
/// A clone costs two pointers, so a snapshot may be taken wherever one is convenient.
#[derive(Clone, Default)]
pub struct State {
    indexed: Arc<IndexedFacts>,
    scheduler: Arc<SchedulerIndex>,
}

impl From<Facts> for State {
    fn from(facts: Facts) -> Self {
        Self::setting_aside(facts, [])
    }
}

impl Deref for State {
    type Target = IndexedFacts;

    fn deref(&self) -> &IndexedFacts {
        &self.indexed
    }
}

impl State {
    /// Makes a state in which these jobs and arrays never start and have no deadlines. The facts are unchanged.
    pub fn setting_aside(facts: Facts, jobs: impl IntoIterator<Item = JobId>) -> Self {
        let indexed = IndexedFacts::from(facts);
        let scheduler = SchedulerIndex::new(&indexed, jobs.into_iter().collect());
        Self { indexed: indexed.into(), scheduler: scheduler.into() }
    }

    /// Applies the batch in a log entry of term `term`, unless the batch is void. Returns the attempts that
    /// ended.
    pub fn apply(&mut self, batch: &Batch, term: u64) -> Result<Vec<Job>, ApplyError> {
        let (indexed, scheduler) = self.unshare();
        indexed.apply_observed(batch, term, |indexed, change| scheduler.follow(indexed, change))
    }

    /// Begins a batch. Two steps in time leave the same state as one step to the later time.
    pub fn advance(&mut self, to: Time) {
        let (indexed, scheduler) = self.unshare();
        indexed.advance(to);
        scheduler.follow_time(indexed);
    }

    /// Applies one transaction of the batch. Returns the attempts that ended.
    pub fn transact(&mut self, transaction: &Transaction) -> Result<Vec<Job>, ApplyError> {
        let (indexed, scheduler) = self.unshare();
        indexed.transact_observed(transaction, |indexed, change| scheduler.follow(indexed, change))
    }

    /// Ends the batch.
    pub fn seal(&mut self, id: BatchId) {
        Arc::make_mut(&mut self.indexed).seal(id);
    }

    fn unshare(&mut self) -> (&mut IndexedFacts, &mut SchedulerIndex) {
        (Arc::make_mut(&mut self.indexed), Arc::make_mut(&mut self.scheduler))
    }

    /// Whether the indexes equal those that are built afresh from the facts. This is slow, and meant for tests.
    pub fn has_true_indexes(&self) -> bool {
        let set_aside = self.scheduler.queues.set_aside.iter().copied();
        let fresh = Self::setting_aside(self.facts().clone(), set_aside);
        self.has_true_lookups()
            && self.has_same_usage(&fresh)
            && self.scheduler.is_same(&fresh.scheduler)
    }

    /// Sets one more job or array aside, as [`setting_aside`](Self::setting_aside) does.
    pub fn set_aside(&mut self, id: JobId) {
        Arc::make_mut(&mut self.scheduler).set_aside(&self.indexed, id);
    }

    /// The jobs and arrays that are set aside and have not ended.
    pub fn jobs_set_aside(&self) -> impl Iterator<Item = JobId> {
        let is_live =
            |id: &JobId| self.job(*id).is_some() || self.array_parts().parts(*id).next().is_some();
        self.scheduler.queues.set_aside.iter().copied().filter(is_live)
    }

    pub fn is_set_aside(&self, job: &Job) -> bool {
        self.scheduler.queues.is_set_aside(job)
    }

    pub fn tres_in_use(&self) -> &TresInUse {
        &self.scheduler.tres_in_use
    }

    /// The number of live jobs, with each task of an array counted as one.
    pub fn task_count(&self) -> u64 {
        self.scheduler.task_count
    }

    /// The [weight](muster_slurm::lists::weight) of the lists of a user's live jobs.
    pub fn list_bytes(&self, owner: Uid) -> usize {
        self.scheduler.list_bytes.of(owner)
    }

    /// A user's live jobs with ids above `after`, in ascending order.
    pub fn owned_after(&self, owner: Uid, after: JobId) -> impl Iterator<Item = JobId> {
        let later = (Excluded((owner, after)), Included((owner, JobId(u64::MAX))));
        self.scheduler.owned.range(later).map(|(_, job)| *job)
    }

    /// The jobs that last only as long as an `srun` or `salloc` watches them.
    pub fn attended(&self) -> impl Iterator<Item = JobId> {
        self.scheduler.attended.iter().copied()
    }

    /// The jobs that have their nodes and have yet to be launched.
    pub fn configuring(&self) -> impl Iterator<Item = &Arc<Job>> {
        self.scheduler.configuring.iter().filter_map(|id| self.job(*id))
    }

    /// Since when a pending job has waited only for resources, or else what keeps it out of the queue.
    pub fn eligibility(&self, job: &Job) -> Result<Eligibility, Ineligibility> {
        wait(self, &self.scheduler.dependencies, job)
    }

    /// Whether a job's dependency can be met for none of its tasks.
    pub fn is_never_satisfied(&self, job: &Job) -> bool {
        is_never_satisfied(self, &self.scheduler.dependencies, job)
    }

    /// What a job still waits for, as Slurm shows it.
    pub fn dependency_text(&self, job: &Job) -> String {
        describe_dependency(self, &self.scheduler.dependencies, job)
    }

    /// The conditions of a job's dependency that are not met, each with whether it never can be.
    pub fn unmet<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = (&'a Condition, bool)> {
        unmet_conditions(self, &self.scheduler.dependencies, job)
    }

    /// Among the jobs with this job's owner and name, the job or array whose turn it is under `singleton`.
    pub fn first_with_name(&self, job: &Job) -> Option<JobId> {
        self.scheduler.dependencies.singletons.first_with_name(job)
    }

    /// How many conditions of dependencies name a job or an array.
    pub fn conditions_on(&self, job: JobId) -> usize {
        self.scheduler.dependencies.conditions.conditions_on(job)
    }

    /// Whether the limit on arrays that wait for this job by `aftercorr` has been reached.
    pub fn is_fully_paired(&self, job: JobId) -> bool {
        self.scheduler.dependencies.conditions.is_fully_paired(self, job)
    }

    /// Whether any job waits only for resources.
    pub fn has_queue(&self) -> bool {
        self.scheduler.queues.queues.iter().any(|queue| !queue.is_empty())
    }

    /// Whether a job is queued behind others of its group, so that its presence cannot change a pass.
    pub fn is_behind_in_group(&self, job: JobId) -> bool {
        self.job(job).is_some_and(|job| self.scheduler.queues.is_behind_in_group(self, job))
    }

    /// The next moment at which time alone changes something.
    pub fn next_deadline(&self) -> Option<Time> {
        [self.next_release(), self.next_alarm(), self.next_decay()].into_iter().flatten().min()
    }

    /// The next moment at which a postponed job may begin, a node returns, a reservation ends or
    /// `CompleteWait` runs out.
    pub(crate) fn next_release(&self) -> Option<Time> {
        let ends = self.reservations().map(reserved::next_end);
        let ends =
            ends.chain(self.completing().take(1).map(|(since, _)| since + self.complete_wait()));
        let resumption = self.next_resumption().map(|(time, _)| *time);
        ends.chain(resumption).chain(self.scheduler.queues.postponed.next()).min()
    }

    pub(crate) fn next_alarm(&self) -> Option<Time> {
        self.scheduler.queues.alarms.next()
    }

    /// When usage is next decayed or reset, or fair shares are next sampled.
    pub(crate) fn next_decay(&self) -> Option<Time> {
        let last = self.meters().last_decay()?;
        let config = self.config();
        let periodic = config
            .priorities
            .filter(|it| it.half_life_minutes > 0 || priority_flags(config).incr_only);
        let periodic = periodic.map(|it| last + Minutes(it.period_minutes).horizon());
        periodic.into_iter().chain(usage_period::next_start(config, last)).min()
    }

    /// The jobs for which `CompleteWait` holds others back, each with when it was told to stop,
    /// earliest first.
    pub(crate) fn completing(&self) -> impl Iterator<Item = (Time, JobId)> {
        let later = Excluded((self.now() - self.complete_wait(), JobId(u64::MAX)));
        let waits = self.config().complete_wait_s > 0;
        waits
            .then(|| self.scheduler.stopping.range((later, Unbounded)))
            .into_iter()
            .flatten()
            .copied()
    }

    fn complete_wait(&self) -> Duration {
        Duration::from_secs(self.config().complete_wait_s.into())
    }

    /// The job with the earliest alarm that is due.
    pub(crate) fn alarmed(&self) -> Option<&Arc<Job>> {
        self.job(self.scheduler.queues.alarms.due(self.now())?)
    }

    pub(crate) fn alarm_of(&self, job: &Job) -> Option<(Time, JobAlarm)> {
        alarm(self, &self.scheduler.dependencies, job)
    }

    pub(crate) fn queue(&self, partition: &Partition) -> &PartitionQueue {
        self.scheduler.queues.queue(partition)
    }

    /// A counter that rises whenever the start or end of one job moves other jobs in the queues.
    pub(crate) fn rejudgements(&self) -> u64 {
        self.scheduler.rejudgements
    }
}

/// A state that can follow the log: a [`State`], or the cheaper [`IndexedFacts`] of a replay. This is for code
/// that must work with either.
pub trait LogFollower {
    fn indexed(&self) -> &IndexedFacts;

    /// As [`State::apply`].
    fn apply(&mut self, batch: &Batch, term: u64) -> Result<Vec<Job>, ApplyError> {
        self.apply_watched(batch, term, |_| {})
    }

    /// As [`apply`](Self::apply), and calls `watch` before the first event and after each.
    fn apply_watched(
        &mut self,
        batch: &Batch,
        term: u64,
        watch: impl FnMut(&Facts),
    ) -> Result<Vec<Job>, ApplyError>;
}

impl LogFollower for State {
    fn indexed(&self) -> &IndexedFacts {
        &self.indexed
    }

    fn apply_watched(
        &mut self,
        batch: &Batch,
        term: u64,
        mut watch: impl FnMut(&Facts),
    ) -> Result<Vec<Job>, ApplyError> {
        let (indexed, scheduler) = self.unshare();
        indexed.apply_observed(batch, term, |indexed, change| {
            scheduler.follow(indexed, change);
            watch(indexed);
        })
    }
}

impl LogFollower for IndexedFacts {
    fn indexed(&self) -> &IndexedFacts {
        self
    }

    fn apply_watched(
        &mut self,
        batch: &Batch,
        term: u64,
        mut watch: impl FnMut(&Facts),
    ) -> Result<Vec<Job>, ApplyError> {
        self.apply_observed(batch, term, |indexed, _| watch(indexed))
    }
}
