//! What is computed from the facts to make decisions cheap. None of it is stored or compared.
//!
//! A job is *linked* to what it holds and to other jobs, which depends on that job alone. It is also
//! *filed* by what it waits for, which others can change.

use std::collections::BTreeSet;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet, Vector};
use muster_proto::v1::{NodeConfig, Reservation, Share, job_spec};

use super::timers::Timers;
use super::{Held, Holdings, Job, Kin, Layout, Load, NodeIndex, Scope, State, Tally, Usage, rate};
use crate::schedule::{Demand, Group, Queue, Rank, Tenant, alarm, obstacle, wait};
use crate::tres::Tres;
use crate::units::JobId;

#[derive(Clone, Default)]
pub(super) struct Index {
    /// If so, jobs are not filed, and nothing is summed for limits.
    is_for_replay: bool,
    pub layout: Arc<Layout>,
    /// By node. Each is shared by itself, or a change to one would copy its 63 neighbours.
    pub usage: Vector<Arc<Usage>>,
    pub licenses: Load,
    pub reserved: OrdMap<NodeIndex, Vec<Arc<Reservation>>>,
    pub kin: Kin,
    pub holdings: Holdings,
    pub attended: OrdSet<JobId>,
    pub task_count: u64,
    /// By partition: the jobs that want only resources.
    pub queues: Vector<Queue>,
    queued: OrdMap<JobId, Queued>,
    /// When a job that waits for a time is to be filed again.
    pub postponed: Timers,
    /// When the leader has to do something to a job.
    pub alarms: Timers,
}

/// Where a job is in line: its group in each partition, by the partition's index.
#[derive(Clone)]
struct Queued {
    rank: Rank,
    groups: Box<[(usize, Arc<Group>)]>,
}

impl State {
    pub(super) fn reindex(&mut self) {
        let (config, jobs) = (self.facts.config.clone(), self.facts.jobs.clone());
        self.index = Index {
            usage: config.nodes.iter().map(|_| Arc::default()).collect(),
            queues: config.partitions.iter().map(|_| Queue::default()).collect(),
            layout: Arc::new(Layout::new(config)),
            is_for_replay: self.index.is_for_replay,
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
            && own.holdings == fresh.holdings
            && same(&own.licenses, &fresh.licenses)
    }

    /// Whether a job is in line behind others like it, so that no pass can go otherwise for its being there.
    pub fn is_behind_its_like(&self, job: JobId) -> bool {
        self.index.queued.get(&job).is_some_and(|Queued { rank, groups }| {
            groups
                .iter()
                .all(|(partition, it)| self.index.queues[*partition].first_of(it) != Some(*rank))
        })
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
        if self.index.is_for_replay {
            return;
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
        self.on_holdings(job, Holdings::add);
    }

    fn unlink(&mut self, job: &Job) {
        let index = &mut self.index;
        index.kin.remove(job);
        index.task_count -= u64::from(job.task_count());
        index.attended.remove(&job.id());
        index.on_resources(job, Usage::release, Load::subtract);
        self.on_holdings(job, Holdings::subtract);
    }

    fn file(&mut self, job: &Job) {
        if self.index.is_for_replay {
            return;
        }
        self.index.alarms.set(job.id(), alarm(self, job).map(|(time, _)| time));
        if !job.is_pending() {
            return;
        }
        let rank = match wait(self, job) {
            Ok(ready) => Rank::new(self, job, ready.since),
            Err(wait) => return self.index.postponed.set(job.id(), wait.until()),
        };
        let partitions =
            job.partitions().iter().filter_map(|name| self.layout().find_partition(name));
        let groups = partitions.filter_map(|partition| {
            let demand = Demand::new(&job.spec, &partition.config, self);
            let group = Group::new(job, partition, demand);
            let known = self.queue(partition).find(&group);
            let group = known.or_else(|| {
                obstacle(&group.demand, partition, self).is_none().then(|| Arc::new(group))
            });
            Some((partition.index, group?))
        });
        let groups: Box<[_]> = groups.collect();
        for (partition, group) in &groups {
            self.index.queues[*partition].insert(group.clone(), rank);
        }
        self.index.queued.insert(job.id(), Queued { rank, groups });
    }

    fn unfile(&mut self, job: &Job) {
        let Index { queues, queued, postponed, alarms, .. } = &mut self.index;
        alarms.set(job.id(), None);
        postponed.set(job.id(), None);
        if let Some(Queued { rank, groups }) = queued.remove(&job.id()) {
            groups.iter().for_each(|(partition, group)| queues[*partition].remove(group, rank));
        }
    }

    fn on_holdings(&mut self, job: &Job, change: fn(&mut Holdings, Vec<Scope>, &Held)) {
        if self.index.is_for_replay {
            return;
        }
        let scopes = self.scopes(job.uid(), &job.spec, job.partitions());
        let held = match job.running() {
            _ if scopes.is_empty() => return,
            None => Held::waiting(job.task_count()),
            Some(run) => {
                let expiry =
                    job.expiry(run.suspension.changed.unwrap_or(run.started)).unwrap_or_default();
                let nodes = run.nodes().filter_map(|name| self.layout().find_node(name));
                Held::running(Tres::of_allocation(&run.allocation), nodes, rate(job), expiry)
            }
        };
        change(&mut self.index.holdings, scopes, &held);
    }
}

impl Index {
    pub fn for_replay() -> Self {
        Self { is_for_replay: true, ..Self::default() }
    }

    fn on_resources(
        &mut self,
        job: &Job,
        on_node: fn(&mut Usage, JobId, Tenant, &Share, &NodeConfig),
        on_licenses: fn(&mut Load, &Load),
    ) {
        let Some(run) = job.running() else { return };
        let tenant = Tenant::new(job, self.layout.find_partition(&run.allocation.partition));
        for share in run.held() {
            if let Some(node) = self.layout.find_node(&share.node) {
                on_node(
                    Arc::make_mut(&mut self.usage[node.0]),
                    job.id(),
                    tenant,
                    &share,
                    self.layout.node(node),
                );
            }
        }
        on_licenses(&mut self.licenses, &self.layout.licenses(&job.spec.licenses));
    }
}
