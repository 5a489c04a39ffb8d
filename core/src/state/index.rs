//! What is computed from the facts to make decisions cheap. None of it is stored or compared.
//!
//! A job is *linked* to what it holds and to other jobs, which depends on that job alone. It is also
//! *filed* by what it waits for, which others can change.

use std::collections::BTreeSet;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet, Vector};
use muster_proto::v1::{NodeConfig, Reservation, Share, job_spec};
use muster_slurm::cost::{Work, charge};
use muster_slurm::tres::Tres;
use muster_slurm::units::{JobId, Time};

use super::stored::LiveLists;
use super::timers::Timers;
use super::{
    Dependents, Held, Holdings, Job, Kin, Layout, Load, NodeIndex, Scope, State, Usage, rate,
};
use crate::focus;
use crate::schedule::{
    Demand, Group, Queue, Rank, Tenant, Wait, alarm, obstacle, throttle_room, wait,
};

/// How many parts of a throttled array are in line at once. Each start and end may move them all.
const PARTS_IN_LINE: usize = 64;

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
    pub dependents: Dependents,
    /// Rises whenever one job's start or end has others filed again.
    pub rejudgements: u64,
    pub lists: LiveLists,
    /// Jobs and arrays that are never filed, so that no scheduler comes to them.
    pub set_aside: OrdSet<JobId>,
    pub holdings: Holdings,
    pub attended: OrdSet<JobId>,
    pub task_count: u64,
    /// By partition: the jobs that want only resources.
    pub queues: Vector<Queue>,
    queued: OrdMap<JobId, Queued>,
    /// By throttled array, the parts that only the throttle could keep out of line.
    ready_parts: OrdSet<(JobId, JobId)>,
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
            set_aside: self.index.set_aside.clone(),
            ..Index::default()
        };
        self.index_reservations();
        jobs.values().for_each(|job| self.link(job));
        jobs.values().for_each(|job| self.file(job));
    }

    /// Whether the indexes are what the facts give when indexed afresh.
    pub fn has_true_indexes(&self) -> bool {
        let own = &self.index;
        let fresh = Self::setting_aside(self.facts.clone(), own.set_aside.iter().copied()).index;
        let same = |a: &Load, b: &Load| a.covers(b) && b.covers(a);
        (&own.usage, &own.kin, &own.queues) == (&fresh.usage, &fresh.kin, &fresh.queues)
            && (&own.postponed, &own.alarms) == (&fresh.postponed, &fresh.alarms)
            && (&own.attended, own.task_count) == (&fresh.attended, fresh.task_count)
            && (&own.dependents, &own.ready_parts) == (&fresh.dependents, &fresh.ready_parts)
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
        let new = new.map(Arc::new);
        let turns = [old, new.as_deref()].map(|job| self.kin().turn(job?));
        if let Some(old) = old {
            self.unfile(old);
            self.unlink(old);
            self.facts.jobs.remove(&old.id());
        }
        if let Some(new) = &new {
            self.facts.jobs.insert(new.id(), new.clone());
            self.link(new);
            self.file(new);
        }
        if let Some(old) = old {
            old.dependency.iter().for_each(|awaited| self.forget_dependency(awaited));
            old.part.iter().for_each(|part| self.line_up_parts(part.array));
        }
        for (name, before) in turns.into_iter().flatten() {
            let after = self.kin().first_of(name);
            let families = before.into_iter().chain(after).filter(|_| before != after);
            self.refile(families.flat_map(|family| self.kin().singletons(name, family)).collect());
        }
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
        charge(Work::Job, 1);
        self.add_dependent(job);
        let index = &mut self.index;
        index.lists.add(job);
        index.kin.insert(job);
        index.task_count += u64::from(job.task_count());
        if job.spec.kind() == job_spec::Kind::Attended {
            index.attended.insert(job.id());
        }
        index.on_resources(job, Usage::take, Load::add);
        self.on_holdings(job, Holdings::add);
    }

    fn unlink(&mut self, job: &Job) {
        self.remove_dependent(job);
        let index = &mut self.index;
        index.lists.remove(job);
        index.kin.remove(job);
        index.task_count -= u64::from(job.task_count());
        index.attended.remove(&job.id());
        index.on_resources(job, Usage::release, Load::subtract);
        self.on_holdings(job, Holdings::subtract);
    }

    fn file(&mut self, job: &Job) {
        if self.index.is_for_replay || self.is_set_aside(job) {
            return;
        }
        let _outer = focus::on(job.family());
        charge(Work::Job, 1);
        self.index.alarms.set(job.id(), alarm(self, job).map(|(time, _)| time));
        match job.is_pending().then(|| wait(self, job)) {
            Some(Ok(_) | Err(Wait::Throttle))
                if job.part.is_some() && self.is_throttled(job.family()) =>
            {
                self.index.ready_parts.insert((job.family(), job.id()));
            }
            Some(Ok(ready)) => self.enqueue(job, ready.since),
            Some(Err(wait)) => self.index.postponed.set(job.id(), wait.until()),
            None => {}
        }
        job.part.iter().for_each(|part| self.line_up_parts(part.array));
    }

    fn is_throttled(&self, array: JobId) -> bool {
        self.array(array).is_some_and(|array| array.throttle > 0)
    }

    /// Has the first ready parts of a throttled array in line if it has room, and no others. At most one
    /// part may have become ready since the last call.
    pub(super) fn line_up_parts(&mut self, array: JobId) {
        let ready = self.index.ready_parts.range((array, JobId(0))..=(array, JobId(u64::MAX)));
        let parts = ready.take(PARTS_IN_LINE + 1).filter_map(|(_, id)| self.job(*id).cloned());
        let parts = Vec::from_iter(parts);
        charge(Work::Glance, parts.len());
        let has_room = parts.first().is_some_and(|job| throttle_room(self, job) > 0);
        for (place, job) in parts.iter().enumerate() {
            if !has_room || place == PARTS_IN_LINE || !self.is_throttled(array) {
                self.index.dequeue(job.id());
            } else if !self.index.is_queued(job.id())
                && let Ok(ready) = wait(self, job)
            {
                self.enqueue(job, ready.since);
            }
        }
    }

    fn enqueue(&mut self, job: &Job, since: Time) {
        let rank = Rank::new(self, job, since);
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
        self.index.alarms.set(job.id(), None);
        self.index.postponed.set(job.id(), None);
        self.index.ready_parts.remove(&(job.family(), job.id()));
        self.index.dequeue(job.id());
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

    pub fn is_queued(&self, job: JobId) -> bool {
        self.queued.contains_key(&job)
    }

    fn dequeue(&mut self, job: JobId) {
        if let Some(Queued { rank, groups }) = self.queued.remove(&job) {
            groups
                .iter()
                .for_each(|(partition, group)| self.queues[*partition].remove(group, rank));
        }
    }

    fn on_resources(
        &mut self,
        job: &Job,
        on_node: fn(&mut Usage, JobId, Tenant, &Share, &NodeConfig),
        on_licenses: fn(&mut Load, &Load),
    ) {
        let Some(run) = job.running() else { return };
        charge(Work::Entry, run.allocation.shares.len());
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
