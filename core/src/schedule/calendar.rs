//! What is claimed of each node and of the licences, from now on, and the earliest gap that a job fits.

use std::collections::BTreeSet;
use std::ops::Range;

use muster_slurm::units::{JobId, Time};

use super::offer::{Offer, Portion};
use super::place::{candidates, job_gpus};
use super::reserved::{self, is_open};
use super::work::{Chore, Work};
use super::{Demand, SLACK, Tenant, place};
use crate::state::{Load, NodeIndex, Partition, State};

pub(super) struct Calendar<'a> {
    state: &'a State,
    /// By node.
    nodes: Vec<Profile>,
    licenses: Profile,
    /// The running jobs to take for gone.
    pub absent: BTreeSet<JobId>,
    pub work: Work,
}

#[derive(Clone)]
pub(super) struct Slot {
    pub span: Range<Time>,
    pub portions: Vec<Portion>,
    tenant: Tenant,
}

/// The claims on one thing.
#[derive(Default)]
struct Profile {
    /// In the order of time, with ends before the starts that they make room for.
    edges: Vec<Edge>,
    /// Nothing more may be claimed past this.
    fence: Time,
    /// Of a node: the CPUs that its running jobs leave, until the first of them ends.
    spare: Option<(u32, Time)>,
    /// Whether any claim so far was of a job that shares its nodes with no other user.
    excludes_others: bool,
}

struct Edge {
    at: Time,
    is_start: bool,
    job: JobId,
    tenant: Tenant,
    load: Load,
}

impl Profile {
    fn claim(&mut self, job: JobId, tenant: Tenant, span: &Range<Time>, load: &Load) {
        self.excludes_others |= tenant.excludes_others;
        for (at, is_start) in [(span.start, true), (span.end, false)] {
            let place =
                self.edges.partition_point(|edge| (edge.at, edge.is_start) <= (at, is_start));
            self.edges.insert(place, Edge { at, is_start, job, tenant, load: load.clone() });
        }
    }

    /// What is left of `capacity` for the whole of `span`.
    fn room(&self, capacity: &Load, span: &Range<Time>, absent: &BTreeSet<JobId>) -> Load {
        let (mut load, mut peak) = (Load::default(), Load::default());
        let edges = self.edges.iter().take_while(|edge| edge.at < span.end);
        for edge in edges.filter(|edge| !absent.contains(&edge.job)) {
            if edge.is_start {
                load.add(&edge.load);
                continue;
            }
            if edge.at > span.start {
                peak.raise(&load);
            }
            load.subtract(&edge.load);
        }
        peak.raise(&load);
        capacity.without(&peak)
    }

    /// The most that the claims add up to at any time in `span`, each counting for its `weight`.
    fn peak(
        &self,
        span: &Range<Time>,
        absent: &BTreeSet<JobId>,
        weight: impl Fn(&Edge) -> u32,
    ) -> u32 {
        let (mut sum, mut peak) = (0_i64, 0);
        let edges = self.edges.iter().take_while(|edge| edge.at < span.end);
        for edge in edges.filter(|edge| !absent.contains(&edge.job)) {
            if !edge.is_start && edge.at > span.start {
                peak = peak.max(sum);
            }
            sum += i64::from(weight(edge)) * if edge.is_start { 1 } else { -1 };
        }
        peak.max(sum) as u32
    }

    fn ends(&self) -> impl Iterator<Item = Time> {
        self.edges.iter().filter(|edge| !edge.is_start).map(|edge| edge.at)
    }
}

impl<'a> Calendar<'a> {
    /// Running jobs are taken to last until their limits, and those that are past them a moment more.
    pub fn new(state: &'a State, in_service: &[bool], work: Work) -> Self {
        let (layout, now) = (state.layout(), state.now());
        let mut nodes = Vec::from_iter(layout.nodes().map(|_| Profile::default()));
        let mut licenses = Profile::default();
        for job in state.running() {
            let Some((run, expiry)) = job.running().zip(job.expiry(now)) else { continue };
            let last =
                state.reservation(&job.spec.reservation).map_or(expiry, |it| Time(it.end_ms));
            let last = run.preemption.map_or(last, |it| it.grace_end.min(last));
            let end = if run.progress.stop.is_some() { now } else { expiry.min(last) };
            let span = now..end.max(now + SLACK);
            let tenant = Tenant::new(job, layout.find_partition(&run.allocation.partition));
            work.count(Chore::Enter, 1);
            for share in run.held() {
                if let Some(node) = layout.find_node(&share.node) {
                    nodes[node.0].claim(
                        job.id(),
                        tenant,
                        &span,
                        &Load::of_share(&share, layout.node(node)),
                    );
                }
            }
            if !job.spec.licenses.is_empty() {
                licenses.claim(job.id(), tenant, &span, &layout.licenses(&job.spec.licenses));
            }
        }
        for ((node, _), profile) in layout.nodes().zip(&mut nodes) {
            let first_end = profile.ends().next();
            let room = profile.room(layout.capacity(node), &(now..now + SLACK), &BTreeSet::new());
            profile.spare = first_end.map(|end| (room.cpus, end));
        }
        work.count(Chore::Enter, nodes.len());
        let mut calendar = Self { state, nodes, licenses, absent: BTreeSet::new(), work };
        calendar.open_fences(in_service);
        calendar
    }

    /// Lets the nodes that are in service be claimed for any time, and the others for none.
    pub fn open_fences(&mut self, in_service: &[bool]) {
        for (in_service, profile) in in_service.iter().zip(&mut self.nodes) {
            profile.fence = if *in_service { Time::FOR_EVER } else { self.state.now() };
        }
        self.licenses.fence = Time::FOR_EVER;
    }

    pub fn book(&mut self, job: JobId, demand: &Demand, slot: &Slot) {
        for portion in &slot.portions {
            self.nodes[portion.node.0].claim(job, slot.tenant, &slot.span, &portion.load);
        }
        if !demand.licenses.counts.is_empty() {
            self.licenses.claim(job, slot.tenant, &slot.span, &demand.licenses);
        }
    }

    pub fn cancel(&mut self, job: JobId, slot: &Slot) {
        for portion in &slot.portions {
            self.nodes[portion.node.0].edges.retain(|edge| edge.job != job);
        }
        self.licenses.edges.retain(|edge| edge.job != job);
    }

    /// Keeps all that such a job could use from being claimed past `from`.
    pub fn fence(&mut self, demand: &Demand, partition: &Partition, from: Time) {
        for node in self.candidates(demand, partition) {
            self.nodes[node.0].fence = self.nodes[node.0].fence.min(from);
        }
        if !demand.licenses.counts.is_empty() {
            self.licenses.fence = self.licenses.fence.min(from);
        }
    }

    /// Room only grows where a claim or a reservation ends, so those are the times to try. Between its
    /// own such times a node's offer only shrinks, so the offers last seen tell which are worth trying.
    pub fn earliest(
        &self,
        demand: &Demand,
        tenant: Tenant,
        partition: &Partition,
        from: Time,
    ) -> Option<Slot> {
        if let Some(slot) = self.try_at(demand, tenant, partition, from) {
            return Some(slot);
        }
        let nodes = self.candidates(demand, partition);
        let mut openings = Vec::new();
        for (index, node) in nodes.iter().enumerate() {
            let reserved = self.state.reservations_on(*node).iter().map(|it| Time(it.end_ms));
            openings.extend(self.nodes[node.0].ends().chain(reserved).map(|at| (at, Some(index))));
        }
        if !demand.licenses.counts.is_empty() {
            openings.extend(self.licenses.ends().map(|at| (at, None)));
        }
        openings.retain(|(at, _)| *at > from && !demand.is_too_late(*at));
        openings.sort_unstable();
        self.work.count(Chore::Sift, nodes.len() + openings.len());

        let mut reach = Reach::new(nodes.len());
        let see = |reach: &mut Reach, indexes: &mut dyn Iterator<Item = usize>, at| {
            let offer = self.offers(demand, tenant, at);
            indexes.for_each(|index| reach.set(index, offer(nodes[index])));
        };
        see(&mut reach, &mut (0..nodes.len()), from);
        for together in openings.chunk_by(|a, b| a.0 == b.0) {
            let at = together[0].0;
            see(&mut reach, &mut together.iter().filter_map(|(_, index)| *index), at);
            if reach.might_hold(demand) && self.has_licenses(demand, at) {
                match self.try_at(demand, tenant, partition, at) {
                    None if self.work.is_spent() => return None,
                    None => see(&mut reach, &mut (0..nodes.len()), at),
                    found => return found,
                }
            }
        }
        None
    }

    pub fn try_at(
        &self,
        demand: &Demand,
        tenant: Tenant,
        partition: &Partition,
        at: Time,
    ) -> Option<Slot> {
        (!demand.is_too_late(at) && self.has_licenses(demand, at)).then_some(())?;
        let portions = place(demand, partition, self.state, self.rooms(demand, tenant, at))?;
        Some(Slot { span: self.span(demand, at), portions, tenant })
    }

    fn candidates(&self, demand: &Demand, partition: &Partition) -> Vec<NodeIndex> {
        self.work.count(Chore::Sift, partition.nodes.len());
        candidates(demand, partition, self.state)
    }

    fn offers(
        &self,
        demand: &Demand,
        tenant: Tenant,
        at: Time,
    ) -> impl Fn(NodeIndex) -> Option<Offer> {
        let room = self.rooms(demand, tenant, at);
        let is_enough =
            |offer: &Offer| demand.max_nodes > 1 || offer.tasks >= demand.tasks.unwrap_or(0);
        move |node| Offer::new(demand, self.state.layout(), node, room(node)?).filter(is_enough)
    }

    /// What each node has left for the job, if it starts `at`.
    fn rooms(
        &self,
        demand: &Demand,
        tenant: Tenant,
        at: Time,
    ) -> impl Fn(NodeIndex) -> Option<Load> {
        let (span, least) = (self.span(demand, at), demand.least().cpus);
        move |node| {
            let profile = &self.nodes[node.0];
            let is_full = |(cpus, until)| at < until && u64::from(cpus) < least;
            self.work.count(Chore::Glance, 1);
            if self.absent.is_empty() && profile.spare.is_some_and(is_full)
                || span.end > profile.fence
                || !is_open(self.state, demand, node, &span)
            {
                return None;
            }
            self.work.count(Chore::Fetch, 1);
            self.work.count(Chore::Glance, profile.edges.len());
            let peak = |weight: &dyn Fn(&Edge) -> u32| {
                self.work.count(Chore::Glance, profile.edges.len());
                profile.peak(&span, &self.absent, weight)
            };
            if (tenant.excludes_others || profile.excludes_others)
                && peak(&|edge| tenant.repels(edge.tenant).into()) > 0
            {
                return None;
            }
            let layout = self.state.layout();
            let room = profile.room(layout.capacity(node), &span, &self.absent);
            let alike =
                |edge: &Edge| if tenant.shares_cap(edge.tenant) { edge.load.cpus } else { 0 };
            Some(tenant.capped(room, layout.node(node), || peak(&alike)))
        }
    }

    fn has_licenses(&self, demand: &Demand, at: Time) -> bool {
        let all = || self.state.layout().licenses(&self.state.config().licenses);
        let has_room = |span: Range<Time>| {
            self.work.count(Chore::Glance, self.licenses.edges.len());
            span.end <= self.licenses.fence
                && self.licenses.room(&all(), &span, &self.absent).covers(&demand.licenses)
        };
        demand.licenses.counts.is_empty() || has_room(self.span(demand, at))
    }

    /// Long enough that the job may start as late as a plan may be acted on.
    fn span(&self, demand: &Demand, at: Time) -> Range<Time> {
        at..reserved::span(self.state, demand, at + SLACK).end
    }
}

/// The most that some nodes could take of a job together.
struct Reach {
    /// For each node and for all: 1 if it can take any, its tasks, and its GPUs.
    each: Vec<[u64; 3]>,
    sum: [u64; 3],
}

impl Reach {
    fn new(nodes: usize) -> Self {
        Self { each: vec![[0; 3]; nodes], sum: [0; 3] }
    }

    fn set(&mut self, index: usize, offer: Option<Offer>) {
        let new = offer.map_or([0; 3], |offer| [1, offer.tasks.into(), offer.job_gpus.into()]);
        let old = std::mem::replace(&mut self.each[index], new);
        self.sum = std::array::from_fn(|amount| self.sum[amount] + new[amount] - old[amount]);
    }

    fn might_hold(&self, demand: &Demand) -> bool {
        let wanted = [demand.min_nodes, demand.tasks.unwrap_or(0), job_gpus(demand)];
        self.sum.iter().zip(wanted).all(|(sum, wanted)| *sum >= wanted.into())
    }
}
