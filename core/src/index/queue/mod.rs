//! Sorts live jobs by what they wait for: resources, a time, or a throttle.

pub(super) mod alarm;
pub(super) mod group;
mod lapse;
pub(super) mod partition_queue;
pub(super) mod variant;
pub(super) mod wait;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use alarm::alarm;
use group::{GroupRank, QueueGroup};
use imbl::{OrdMap, OrdSet, Vector};
use muster_slurm::cost::{Work, charge};
use muster_slurm::units::{JobId, Time};
use partition_queue::PartitionQueue;
use variant::JobVariant;
use wait::{Ineligibility, switch_wait, throttle_room, wait};

use super::dependency::DependencyIndex;
use super::focus;
use super::resources::IndexedFacts;
use super::resources::layout::Partition;
use super::timers::JobTimers;
use crate::facts::{Facts, Job};

/// How many parts of a throttled array are queued at once. Each start and end may move all of them.
const PARTS_IN_LINE: usize = 64;

/// The queue of each partition, and the times at which jobs must be looked at again.
///
/// A job is *filed* here under what it waits for. Other jobs and the clock can change that, and then the job
/// must be filed again.
#[derive(Clone, Default)]
pub(crate) struct QueueIndex {
    /// Indexed by partition: the jobs that wait only for resources.
    pub queues: Vector<PartitionQueue>,
    /// When each job that waits for a time is to be filed again.
    pub postponed: JobTimers,
    /// When the leader has to act on each job.
    pub alarms: JobTimers,
    /// The jobs and arrays that are never filed, so that the scheduler never reaches them.
    pub set_aside: OrdSet<JobId>,
    queued: OrdMap<JobId, QueueEntry>,
    /// Each entry is a throttled array, and a part of it that only the throttle could keep out of the queue.
    ready_parts: OrdSet<(JobId, JobId)>,
}

#[derive(Clone)]
struct QueueEntry {
    since: Time,
    groups: JobGroups,
}

/// A job's group for each partition and variant, under the size limits of when the job was filed.
/// Most jobs have one, which needs no allocation.
#[derive(Clone)]
enum JobGroups {
    One(Arc<QueueGroup>),
    Several(Arc<[Arc<QueueGroup>]>),
}

impl JobGroups {
    fn all(&self) -> &[Arc<QueueGroup>] {
        match self {
            Self::One(group) => std::slice::from_ref(group),
            Self::Several(groups) => groups,
        }
    }
}

impl QueueIndex {
    /// Files all live jobs. Those that share an owner and a specification have their groups worked
    /// out once.
    pub fn new(
        state: &IndexedFacts,
        dependencies: &DependencyIndex,
        set_aside: OrdSet<JobId>,
    ) -> Self {
        let queues = state.config().partitions.iter().map(|_| PartitionQueue::default()).collect();
        let mut index = Self { queues, set_aside, ..Self::default() };
        let mut alike = HashMap::<_, (JobGroups, Vec<GroupRank>)>::new();
        let mut array_parts = Vec::new();
        for job in state.jobs(..) {
            let _outer = focus::on(job.submitted_id());
            if job.part.is_some() {
                array_parts.push(job);
            } else if let Some(since) = index.file_unless_ready(state, dependencies, job) {
                let leaves = index.wait_for_switches(state, job, since);
                let key = (job.uid(), Arc::as_ptr(&job.spec), leaves);
                let (groups, ranks) = alike
                    .entry(key)
                    .or_insert_with(|| (index.join_groups(state, job, leaves, None), Vec::new()));
                ranks.push(GroupRank::new(state, job, since));
                index.queued.insert(job.id(), QueueEntry { since, groups: groups.clone() });
            }
        }
        for (groups, ranks) in alike.into_values() {
            for group in groups.all() {
                let queue = &mut index.queues[group.partition];
                queue.insert(state, QueueGroup::clone(group), ranks.iter().copied());
            }
        }
        array_parts.into_iter().for_each(|job| index.file(state, dependencies, job));
        index
    }

    pub fn queue(&self, partition: &Partition) -> &PartitionQueue {
        &self.queues[partition.index]
    }

    pub fn is_set_aside(&self, job: &Job) -> bool {
        [job.id(), job.submitted_id()].iter().any(|id| self.set_aside.contains(id))
    }

    /// Whether both have the same jobs filed in the same places.
    pub fn is_same(&self, other: &Self) -> bool {
        self.queues == other.queues
            && self.postponed == other.postponed
            && self.alarms == other.alarms
            && self.ready_parts == other.ready_parts
    }

    pub fn is_queued(&self, job: JobId) -> bool {
        self.queued.contains_key(&job)
    }

    /// Whether a job is queued behind others of its group in every partition, so that its presence
    /// cannot change a pass.
    pub fn is_behind_in_group(&self, state: &IndexedFacts, job: &Job) -> bool {
        self.queued.get(&job.id()).is_some_and(|QueueEntry { groups, .. }| {
            groups.all().iter().all(|group| {
                let first = self.queues[group.partition].first_of(&group.renewed(state));
                first.is_none_or(|first| first.job != job.id())
            })
        })
    }

    /// Call this when the size limits of the partition with this index have changed.
    pub fn follow_limits(&mut self, state: &IndexedFacts, partition: usize) {
        self.queues[partition].follow_limits(state);
    }

    pub fn file(&mut self, state: &IndexedFacts, dependencies: &DependencyIndex, job: &Job) {
        let _outer = focus::on(job.submitted_id());
        if let Some(since) = self.file_unless_ready(state, dependencies, job) {
            self.enqueue(state, job, since);
        }
        if let Some(part) = job.part.as_ref().filter(|_| !self.is_set_aside(job)) {
            self.line_up_parts(state, dependencies, part.array);
        }
    }

    /// Files a job everywhere but in the queues. If it belongs there, returns since when.
    fn file_unless_ready(
        &mut self,
        state: &IndexedFacts,
        dependencies: &DependencyIndex,
        job: &Job,
    ) -> Option<Time> {
        if self.is_set_aside(job) {
            return None;
        }
        charge(Work::Job, 1);
        self.alarms.set(job.id(), alarm(state, dependencies, job).map(|(time, _)| time));
        match job.is_pending().then(|| wait(state, dependencies, job))? {
            Ok(_) | Err(Ineligibility::Throttle)
                if job.part.is_some() && is_throttled(state, job.submitted_id()) =>
            {
                self.ready_parts.insert((job.submitted_id(), job.id()));
            }
            Ok(_) if job.is_later_component() => {}
            Ok(ready) => return Some(ready.since),
            Err(wait) => self.postponed.set(job.id(), wait.until()),
        }
        None
    }

    pub fn unfile(&mut self, state: &IndexedFacts, job: &Job) {
        self.alarms.set(job.id(), None);
        self.postponed.set(job.id(), None);
        self.ready_parts.remove(&(job.submitted_id(), job.id()));
        self.dequeue(state, job);
    }

    pub fn refile(
        &mut self,
        state: &IndexedFacts,
        dependencies: &DependencyIndex,
        jobs: BTreeSet<JobId>,
    ) {
        for id in jobs {
            if let Some(job) = state.job(id).cloned() {
                self.unfile(state, &job);
                self.file(state, dependencies, &job);
            }
        }
    }

    /// Queues the first ready parts of a throttled array if the throttle has room, and dequeues the
    /// others. At most one part may have become ready since the last call.
    pub fn line_up_parts(
        &mut self,
        state: &IndexedFacts,
        dependencies: &DependencyIndex,
        array: JobId,
    ) {
        let ready = self.ready_parts.range((array, JobId(0))..=(array, JobId(u64::MAX)));
        let parts = ready.take(PARTS_IN_LINE + 1).filter_map(|(_, id)| state.job(*id).cloned());
        let parts = Vec::from_iter(parts);
        charge(Work::Glance, parts.len());
        let has_room = parts.first().is_some_and(|job| throttle_room(state, job) > 0);
        for (place, job) in parts.iter().enumerate() {
            if !has_room || place == PARTS_IN_LINE || !is_throttled(state, array) {
                self.dequeue(state, job);
            } else if !self.is_queued(job.id())
                && let Ok(ready) = wait(state, dependencies, job)
            {
                self.enqueue(state, job, ready.since);
            }
        }
    }

    fn enqueue(&mut self, state: &IndexedFacts, job: &Job, since: Time) {
        let rank = GroupRank::new(state, job, since);
        let leaves = self.wait_for_switches(state, job, since);
        let groups = self.join_groups(state, job, leaves, Some(rank));
        self.queued.insert(job.id(), QueueEntry { since, groups });
    }

    /// The most leaf switches that a job accepts at present. The job is filed again once it has waited
    /// long enough for them.
    fn wait_for_switches(&mut self, state: &IndexedFacts, job: &Job, since: Time) -> Option<u32> {
        let (leaves, until) = switch_wait(state, job, since)?;
        self.postponed.set(job.id(), Some(until));
        Some(leaves)
    }

    /// Finds or adds the job's group for each partition and variant, and puts `rank` in each.
    fn join_groups(
        &mut self,
        state: &IndexedFacts,
        job: &Job,
        leaves: Option<u32>,
        rank: Option<GroupRank>,
    ) -> JobGroups {
        let partitions =
            job.partitions().iter().filter_map(|name| state.layout().find_partition(name));
        let variants = JobVariant::all(state, job);
        let ways = partitions.flat_map(|partition| variants.iter().map(move |it| (partition, it)));
        let groups = Vec::from_iter(ways.map(|(partition, variant)| {
            let mut group = QueueGroup::new(state, job, partition, variant.clone());
            group.demand.arrangement.leaves = leaves;
            self.queues[partition.index].insert(state, group, rank)
        }));
        match <[_; 1]>::try_from(groups) {
            Ok([group]) => JobGroups::One(group),
            Err(groups) => JobGroups::Several(groups.into()),
        }
    }

    fn dequeue(&mut self, state: &IndexedFacts, job: &Job) {
        if let Some(QueueEntry { since, groups }) = self.queued.remove(&job.id()) {
            self.postponed.set(job.id(), None);
            let rank = GroupRank::new(state, job, since);
            for group in groups.all() {
                self.queues[group.partition].remove(&group.renewed(state), rank);
            }
        }
    }
}

fn is_throttled(facts: &Facts, array: JobId) -> bool {
    facts.array(array).is_some_and(|array| array.throttle > 0)
}
