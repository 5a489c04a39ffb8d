//! Keeps the scheduler's indexes in step with the changes that the fold reports.

use std::collections::BTreeSet;

use imbl::OrdSet;
use muster_proto::v1::job_spec;
use muster_slurm::cost::{Work, charge};
use muster_slurm::units::{JobId, Time, Uid};

use super::dependency::DependencyIndex;
use super::dependency::singletons::SingletonIndex;
use super::list_bytes::ListBytes;
use super::queue::QueueIndex;
use super::resources::IndexedFacts;
use super::sorted_set::sorted_set;
use super::tres_in_use::TresInUse;
use crate::facts::{FactsChange, Job};

/// The indexes that only decisions and views need. None of them is stored or compared between controllers.
///
/// Call [`follow`](Self::follow) after every event and [`follow_time`](Self::follow_time) whenever the time
/// advances. The result is always what [`new`](Self::new) would build from the same facts.
///
/// A job is first *counted* in the indexes that depend on that job alone. It is then *filed* in the
/// [`QueueIndex`], which also depends on other jobs.
#[derive(Clone, Default)]
pub(crate) struct SchedulerIndex {
    pub dependencies: DependencyIndex,
    pub queues: QueueIndex,
    pub tres_in_use: TresInUse,
    pub list_bytes: ListBytes,
    /// The live jobs of each owner.
    pub owned: OrdSet<(Uid, JobId)>,
    /// The jobs that last only as long as an `srun` or `salloc` watches them.
    pub attended: OrdSet<JobId>,
    /// The jobs that have been told to stop, by the time of that.
    pub stopping: OrdSet<(Time, JobId)>,
    pub configuring: OrdSet<JobId>,
    /// The number of live jobs, with each task of an array counted as one.
    pub task_count: u64,
    /// Rises whenever the start or end of one job causes other jobs to be filed again.
    pub rejudgements: u64,
}

impl SchedulerIndex {
    pub fn new(state: &IndexedFacts, set_aside: OrdSet<JobId>) -> Self {
        let mut index = Self {
            owned: sorted_set(state.jobs(..).map(|job| (job.uid(), job.id()))),
            ..Self::default()
        };
        index.dependencies.singletons = SingletonIndex::new(state);
        state.jobs(..).for_each(|job| index.count_alone(state, job));
        index.file_all(state, set_aside);
        index
    }

    /// Builds the indexes that depend on the configuration and on the accounts.
    fn file_all(&mut self, state: &IndexedFacts, set_aside: OrdSet<JobId>) {
        self.tres_in_use = TresInUse::new(state);
        self.queues = QueueIndex::new(state, &self.dependencies, set_aside);
    }

    /// `state` already includes the change.
    pub fn follow(&mut self, state: &IndexedFacts, change: &FactsChange) {
        match change {
            FactsChange::Unindexed | FactsChange::PartitionPolicy => {}
            FactsChange::Outage(_) | FactsChange::Power(_) => {}
            FactsChange::Clock => self.follow_time(state),
            FactsChange::PartitionLimits(index) => self.queues.follow_limits(state, *index),
            FactsChange::Rules => self.file_all(state, self.queues.set_aside.clone()),
            FactsChange::Reservation(name) => {
                let concerned = state.jobs(..).filter(|job| job.spec.reservation == *name);
                self.refile(state, concerned.map(|job| job.id()).collect());
            }
            FactsChange::Submitted(job) => self.replace(state, None, Some(job)),
            FactsChange::Revived(job) => {
                self.replace(state, None, Some(job));
                self.rejudge(state, job, false);
            }
            FactsChange::Revised { old, new } => self.replace(state, Some(old), Some(new)),
            FactsChange::Started { old, new } => {
                self.replace(state, Some(old), Some(new));
                self.rejudge(state, new, true);
            }
            FactsChange::Ended { old, next } => {
                self.replace(state, Some(old), next.as_deref());
                self.rejudge(state, old, false);
            }
            FactsChange::Split { old, rest, split_off } => {
                self.replace(state, None, Some(split_off));
                self.replace(state, Some(old), Some(rest));
            }
            &FactsChange::Throttle { array, is_switched } => {
                if is_switched {
                    self.refile(state, state.array_parts().pending_parts(array).collect());
                }
                self.queues.line_up_parts(state, &self.dependencies, array);
            }
            FactsChange::Milestone(job) => self.refile(state, [*job].into()),
        }
    }

    /// Files again the jobs that waited for a time that has now come.
    pub fn follow_time(&mut self, state: &IndexedFacts) {
        while let Some(job) = self.queues.postponed.due(state.now()) {
            self.refile(state, [job].into());
        }
    }

    /// Takes a job, or all parts of an array, out of the queues for good.
    pub fn set_aside(&mut self, state: &IndexedFacts, id: JobId) {
        self.queues.set_aside.insert(id);
        self.refile(state, state.array_parts().parts(id).chain([id]).collect());
    }

    /// Compares the indexes that equal facts make equal, whatever events led to those facts.
    pub fn is_same(&self, other: &Self) -> bool {
        self.dependencies == other.dependencies
            && self.queues.is_same(&other.queues)
            && self.tres_in_use == other.tres_in_use
            && self.owned == other.owned
            && self.attended == other.attended
            && self.stopping == other.stopping
            && self.configuring == other.configuring
            && self.task_count == other.task_count
    }

    /// Indexes `new` in place of `old`. Either may be missing.
    fn replace(&mut self, state: &IndexedFacts, old: Option<&Job>, new: Option<&Job>) {
        let turns = [old, new].map(|job| self.dependencies.singletons.turn(job?));
        if let Some(old) = old {
            self.queues.unfile(state, old);
            self.uncount(state, old);
        }
        if let Some(new) = new {
            self.count(state, new);
            self.queues.file(state, &self.dependencies, new);
        }
        match (old, new) {
            (None, Some(new)) => _ = self.owned.insert((new.uid(), new.id())),
            (Some(old), None) => _ = self.owned.remove(&(old.uid(), old.id())),
            (Some(_), Some(_)) | (None, None) => {}
        }
        if let Some(dependency) = old.and_then(|old| old.dependency.as_ref()) {
            self.dependencies.conditions.forget(state, dependency);
        }
        if let Some(part) = old.and_then(|old| old.part.as_ref()) {
            self.queues.line_up_parts(state, &self.dependencies, part.array);
        }
        // If the turn among singletons has passed to another job, both jobs are filed again.
        for (name, before) in turns.into_iter().flatten() {
            let singletons = &self.dependencies.singletons;
            let after = singletons.first_of(name);
            let ids = before.into_iter().chain(after).filter(|_| before != after);
            let jobs = ids.flat_map(|id| singletons.singletons(name, id)).collect();
            self.refile(state, jobs);
        }
    }

    fn rejudge(&mut self, state: &IndexedFacts, job: &Job, has_started: bool) {
        let is_queued = |id| self.queues.is_queued(id);
        let affected = self.dependencies.conditions.rejudge(state, job, has_started, is_queued);
        self.rejudgements += u64::from(!affected.is_empty());
        self.refile(state, affected);
    }

    fn refile(&mut self, state: &IndexedFacts, jobs: BTreeSet<JobId>) {
        self.queues.refile(state, &self.dependencies, jobs);
    }

    fn count(&mut self, state: &IndexedFacts, job: &Job) {
        self.count_alone(state, job);
        self.dependencies.singletons.insert(job);
        self.tres_in_use.add_job(state, job);
    }

    /// Counts a job in the indexes that have no faster way to take all jobs at once.
    fn count_alone(&mut self, state: &IndexedFacts, job: &Job) {
        charge(Work::Job, 1);
        if let Some(dependency) = &job.dependency {
            self.dependencies.conditions.add(state, dependency);
        }
        self.list_bytes.add(job);
        self.stopping.extend(stopping(job));
        self.task_count += u64::from(job.task_count());
        if job.spec.kind() == job_spec::Kind::Attended {
            self.attended.insert(job.id());
        }
        if job.running().is_some_and(|run| run.setup.is_some()) {
            self.configuring.insert(job.id());
        }
    }

    /// Leaves the job's conditions in place, since the job's next version usually has the same ones.
    fn uncount(&mut self, state: &IndexedFacts, job: &Job) {
        self.dependencies.singletons.remove(job);
        self.list_bytes.remove(job);
        let was_counted = || self.owned.contains(&(job.uid(), job.id()));
        debug_assert!(was_counted(), "the index missed a change to job {}", job.id());
        self.task_count -= u64::from(job.task_count());
        self.attended.remove(&job.id());
        stopping(job).iter().for_each(|entry| _ = self.stopping.remove(entry));
        self.configuring.remove(&job.id());
        self.tres_in_use.remove_job(state, job);
    }
}

fn stopping(job: &Job) -> Option<(Time, JobId)> {
    Some((job.running()?.stopping_since?, job.id()))
}
