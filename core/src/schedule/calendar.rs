//! What is claimed of each node and of the licences, from now on, and the earliest gap that a job fits.

use std::collections::BTreeSet;
use std::ops::Range;

use super::offer::{Offer, Portion};
use super::place::{candidates, job_gpus};
use super::reserved::{self, is_open};
use super::{Demand, SLACK, place};
use crate::state::{Load, NodeIndex, Partition, State};
use crate::units::{JobId, Time};

pub(super) struct Calendar<'a> {
    state: &'a State,
    /// By node.
    nodes: Vec<Profile>,
    licenses: Profile,
    /// The running jobs to take for gone.
    pub absent: BTreeSet<JobId>,
    /// How many edges have been read, as a measure of the time taken.
    pub work: u64,
}

#[derive(Clone)]
pub(super) struct Slot {
    pub span: Range<Time>,
    pub portions: Vec<Portion>,
}

/// The claims on one thing.
#[derive(Default)]
struct Profile {
    /// In the order of time, with ends before the starts that they make room for.
    edges: Vec<Edge>,
    /// Nothing more may be claimed past this.
    fence: Time,
}

struct Edge {
    at: Time,
    is_start: bool,
    job: JobId,
    load: Load,
}

impl Profile {
    fn claim(&mut self, job: JobId, span: &Range<Time>, load: &Load) {
        for (at, is_start) in [(span.start, true), (span.end, false)] {
            let place =
                self.edges.partition_point(|edge| (edge.at, edge.is_start) <= (at, is_start));
            self.edges.insert(place, Edge { at, is_start, job, load: load.clone() });
        }
    }

    /// What is left of `capacity` for the whole of `span`.
    fn room(&self, capacity: &Load, span: &Range<Time>, absent: &BTreeSet<JobId>) -> Option<Load> {
        (span.end <= self.fence).then_some(())?;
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
        Some(capacity.without(&peak))
    }

    fn ends(&self) -> impl Iterator<Item = Time> {
        self.edges.iter().filter(|edge| !edge.is_start).map(|edge| edge.at)
    }
}

impl<'a> Calendar<'a> {
    /// Running jobs are taken to last until their limits, and those that are past them a moment more.
    pub fn new(state: &'a State, in_service: impl Fn(NodeIndex) -> bool) -> Self {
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
            for share in run.held() {
                if let Some(node) = layout.find_node(&share.node) {
                    nodes[node.0].claim(
                        job.id(),
                        &span,
                        &Load::of_share(&share, layout.node(node)),
                    );
                }
            }
            if !job.spec.licenses.is_empty() {
                licenses.claim(job.id(), &span, &layout.licenses(&job.spec.licenses));
            }
        }
        let mut calendar = Self { state, nodes, licenses, absent: BTreeSet::new(), work: 0 };
        calendar.open_fences(in_service);
        calendar
    }

    /// Lets the nodes that are in service be claimed for any time, and the others for none.
    pub fn open_fences(&mut self, in_service: impl Fn(NodeIndex) -> bool) {
        for ((node, _), profile) in self.state.layout().nodes().zip(&mut self.nodes) {
            profile.fence = if in_service(node) { Time::FOR_EVER } else { self.state.now() };
        }
        (self.licenses.fence, self.work) = (Time::FOR_EVER, 0);
    }

    pub fn book(&mut self, job: JobId, demand: &Demand, slot: &Slot) {
        for portion in &slot.portions {
            self.nodes[portion.node.0].claim(job, &slot.span, &portion.load);
        }
        if !demand.licenses.counts.is_empty() {
            self.licenses.claim(job, &slot.span, &demand.licenses);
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
        for node in candidates(demand, partition, self.state) {
            self.nodes[node.0].fence = self.nodes[node.0].fence.min(from);
        }
        if !demand.licenses.counts.is_empty() {
            self.licenses.fence = self.licenses.fence.min(from);
        }
    }

    /// Room only grows where a claim or a reservation ends, so those are the times to try. Between its
    /// own such times a node's offer only shrinks, so the offers last seen tell which are worth trying.
    pub fn earliest(&mut self, demand: &Demand, partition: &Partition, from: Time) -> Option<Slot> {
        if let Some(slot) = self.try_at(demand, partition, from) {
            return Some(slot);
        }
        let nodes = candidates(demand, partition, self.state);
        let mut openings = Vec::new();
        for (index, node) in nodes.iter().enumerate() {
            let reserved = self.state.reservations_on(*node).iter().map(|it| Time(it.end_ms));
            openings.extend(self.nodes[node.0].ends().chain(reserved).map(|at| (at, Some(index))));
        }
        if !demand.licenses.counts.is_empty() {
            openings.extend(self.licenses.ends().map(|at| (at, None)));
        }
        openings.retain(|(at, _)| *at > from);
        openings.sort_unstable();

        let mut reach = Reach::new(nodes.len());
        let see = |calendar: &mut Self, reach: &mut Reach, index: usize, at| {
            reach.set(index, calendar.offer(demand, nodes[index], at));
        };
        (0..nodes.len()).for_each(|index| see(self, &mut reach, index, from));
        for together in openings.chunk_by(|a, b| a.0 == b.0) {
            let at = together[0].0;
            together
                .iter()
                .filter_map(|(_, index)| *index)
                .for_each(|it| see(self, &mut reach, it, at));
            if reach.might_hold(demand) && self.has_licenses(demand, at) {
                match self.try_at(demand, partition, at) {
                    None if self.work > WORK => return None,
                    None => (0..nodes.len()).for_each(|index| see(self, &mut reach, index, at)),
                    found => return found,
                }
            }
        }
        None
    }

    pub fn try_at(&mut self, demand: &Demand, partition: &Partition, at: Time) -> Option<Slot> {
        let (span, work) = (self.span(demand, at), std::cell::Cell::new(0));
        let room = |node: NodeIndex| {
            work.update(|work| work + 1 + self.nodes[node.0].edges.len() as u64);
            self.room(demand, node, &span)
        };
        let portions =
            self.has_licenses(demand, at).then(|| place(demand, partition, self.state, room));
        self.work += work.get();
        Some(Slot { span, portions: portions?? })
    }

    fn offer(&mut self, demand: &Demand, node: NodeIndex, at: Time) -> Option<Offer> {
        self.work += 1 + self.nodes[node.0].edges.len() as u64;
        let room = self.room(demand, node, &self.span(demand, at))?;
        let is_enough =
            |offer: &Offer| demand.max_nodes > 1 || offer.tasks >= demand.tasks.unwrap_or(0);
        Offer::new(demand, self.state.layout(), node, room).filter(is_enough)
    }

    fn room(&self, demand: &Demand, node: NodeIndex, span: &Range<Time>) -> Option<Load> {
        is_open(self.state, demand, node, span).then_some(())?;
        self.nodes[node.0].room(self.state.layout().capacity(node), span, &self.absent)
    }

    fn has_licenses(&self, demand: &Demand, at: Time) -> bool {
        let all = || self.state.layout().licenses(&self.state.config().licenses);
        let room = || self.licenses.room(&all(), &self.span(demand, at), &self.absent);
        demand.licenses.counts.is_empty()
            || room().is_some_and(|room| room.covers(&demand.licenses))
    }

    /// Long enough that the job may start as late as a plan may be acted on.
    fn span(&self, demand: &Demand, at: Time) -> Range<Time> {
        at..reserved::span(self.state, demand, at + SLACK).end
    }
}

/// The [`Calendar::work`] after which a plan goes no further: about a second's.
pub(super) const WORK: u64 = 50_000_000;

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
