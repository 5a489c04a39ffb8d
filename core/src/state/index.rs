//! What is computed from the facts to make decisions cheap. None of it is stored or compared.
//!
//! A job is *linked* to what it holds and to other jobs, which depends on that job alone. It is also
//! *filed* by what it waits for, which others can change.

use std::collections::BTreeSet;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet, Vector};
use muster_proto::v1::{NodeConfig, Reservation, Share, job_spec};

use super::timers::Timers;
use super::{Job, Kin, Layout, Load, NodeIndex, State, Tally, Usage};
use crate::schedule::{Demand, Queue, Rank, alarm, obstacle, wait};
use crate::units::JobId;

#[derive(Clone, Default)]
pub(super) struct Index {
    pub layout: Arc<Layout>,
    /// By node.
    pub usage: Vector<Usage>,
    pub licenses: Load,
    pub reserved: OrdMap<NodeIndex, Vec<Arc<Reservation>>>,
    pub kin: Kin,
    pub attended: OrdSet<JobId>,
    pub task_count: u64,
    /// By partition: the jobs that want only resources.
    pub queues: Vector<Queue>,
    /// When a job that waits for a time is to be filed again.
    pub postponed: Timers,
    /// When the leader has to do something to a job.
    pub alarms: Timers,
}

impl State {
    pub(super) fn reindex(&mut self) {
        let (config, jobs) = (self.facts.config.clone(), self.facts.jobs.clone());
        self.index = Index {
            usage: config.nodes.iter().map(|_| Usage::default()).collect(),
            queues: config.partitions.iter().map(|_| Queue::default()).collect(),
            layout: Arc::new(Layout::new(config)),
            ..Index::default()
        };
        self.index_reservations();
        jobs.values().for_each(|job| self.link(job));
        jobs.values().for_each(|job| self.file(job));
    }

    /// Whether the indexes are what the facts give when indexed afresh.
    pub fn has_true_indexes(&self) -> bool {
        let (own, Self { index: fresh, .. }) = (&self.index, Self::from(self.facts.clone()));
        let same = |a: &Load, b: &Load| a.covers(b) && b.covers(a);
        (&own.usage, &own.kin, &own.queues) == (&fresh.usage, &fresh.kin, &fresh.queues)
            && (&own.postponed, &own.alarms) == (&fresh.postponed, &fresh.alarms)
            && (&own.attended, own.task_count) == (&fresh.attended, fresh.task_count)
            && same(&own.licenses, &fresh.licenses)
    }

    pub(super) fn index_reservations(&mut self) {
        self.index.reserved.clear();
        for reservation in self.facts.reservations.values() {
            for node in reservation.nodes.iter().filter_map(|it| self.index.layout.find_node(it)) {
                self.index.reserved.entry(node).or_default().push(reservation.clone());
            }
        }
    }

    /// Puts `new` in the place of `old`, either of which may be missing. Tallies must be up to date.
    pub(super) fn replace(&mut self, old: Option<&Job>, new: Option<Job>) {
        if let Some(old) = old {
            self.unfile(old);
            self.unlink(old);
            self.facts.jobs.remove(&old.id());
        }
        let new = new.map(Arc::new);
        if let Some(new) = &new {
            self.facts.jobs.insert(new.id(), new.clone());
            self.link(new);
            self.file(new);
        }
        let changed = old.into_iter().chain(new.as_deref());
        let others = changed.flat_map(|job| self.swayed_by(job));
        self.refile(others.filter(|id| new.as_ref().is_none_or(|new| new.id() != *id)).collect());
    }

    fn swayed_by(&self, job: &Job) -> impl Iterator<Item = JobId> {
        let (kin, family) = (self.kin(), job.family());
        let is_at_throttle =
            |array: &Tally| array.throttle > 0 && array.throttle - 1 <= kin.running(family);
        let throttled =
            self.array(family).is_some_and(is_at_throttle).then(|| kin.pending_parts(family));
        kin.dependents(family)
            .chain(throttled.into_iter().flatten())
            .chain(kin.singletons_near(job))
    }

    pub(super) fn refile(&mut self, jobs: BTreeSet<JobId>) {
        for id in jobs {
            if let Some(job) = self.job(id).cloned() {
                self.unfile(&job);
                self.file(&job);
            }
        }
    }

    fn link(&mut self, job: &Job) {
        let index = &mut self.index;
        index.kin.insert(job);
        index.task_count += u64::from(job.task_count());
        if job.spec.kind() == job_spec::Kind::Attended {
            index.attended.insert(job.id());
        }
        index.on_resources(job, Usage::take, Load::add);
    }

    fn unlink(&mut self, job: &Job) {
        let index = &mut self.index;
        index.kin.remove(job);
        index.task_count -= u64::from(job.task_count());
        index.attended.remove(&job.id());
        index.on_resources(job, Usage::release, Load::subtract);
    }

    fn file(&mut self, job: &Job) {
        self.index.alarms.set(job.id(), alarm(self, job).map(|(time, _)| time));
        if !job.is_pending() {
            return;
        }
        if let Err(wait) = wait(self, job) {
            return self.index.postponed.set(job.id(), wait.until());
        }
        let layout = self.index.layout.clone();
        for partition in job.partitions().iter().filter_map(|name| layout.find_partition(name)) {
            let demand = Demand::new(&job.spec, &partition.config, &layout);
            if self.queue(partition).has(&demand) || obstacle(&demand, partition, self).is_none() {
                self.index.queues[partition.index].insert(demand, Rank::of(job));
            }
        }
    }

    fn unfile(&mut self, job: &Job) {
        let Index { layout, queues, postponed, alarms, .. } = &mut self.index;
        alarms.set(job.id(), None);
        if job.is_pending() {
            postponed.set(job.id(), None);
            for partition in job.partitions().iter().filter_map(|name| layout.find_partition(name))
            {
                let demand = Demand::new(&job.spec, &partition.config, layout);
                queues[partition.index].remove(&demand, Rank::of(job));
            }
        }
    }
}

impl Index {
    fn on_resources(
        &mut self,
        job: &Job,
        on_node: fn(&mut Usage, JobId, &Share, &NodeConfig),
        on_licenses: fn(&mut Load, &Load),
    ) {
        let Some(run) = job.running() else { return };
        for share in run.held() {
            if let Some(node) = self.layout.find_node(&share.node) {
                on_node(&mut self.usage[node.0], job.id(), &share, self.layout.node(node));
            }
        }
        on_licenses(&mut self.licenses, &self.layout.licenses(&job.spec.licenses));
    }
}
