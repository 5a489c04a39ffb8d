//! The future claims on each node and on the licences, and the search for the earliest gap that a
//! job fits.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use muster_slurm::units::{JobId, Time};

use super::budget::{PlanBudget, PlanWork};
use super::together::{Component, in_some_order};
use crate::index::{
    JobDemand, NodeOffer, NodePortion, NodePosition, NodeSharing, Partition, ResourceAmounts,
    candidates, is_open, kept_until, place, reserved, within_reach,
};
use crate::policy::overrun::expected_end;
use crate::state::State;

/// How long after it was made a plan may be acted on. Every booking is this much longer than its job.
pub const SLACK: Duration = Duration::from_secs(3);

pub(super) struct BackfillCalendar<'a> {
    state: &'a State,
    /// Indexed by node.
    nodes: Vec<ResourceProfile>,
    licenses: ResourceProfile,
    /// The running jobs whose claims are ignored, to try out their preemption.
    pub absent: BTreeSet<JobId>,
    pub work: PlanBudget,
}

#[derive(Clone)]
pub(super) struct BookedSlot {
    pub span: Range<Time>,
    pub portions: Vec<NodePortion>,
    sharing: NodeSharing,
}

/// The claims on one node, or on the licences.
#[derive(Default)]
struct ResourceProfile {
    /// Sorted by time. An end comes before a start at the same time.
    edges: Vec<ClaimEdge>,
    /// No new claim may extend past this time.
    fence: Time,
    /// For a node, the CPUs that its running jobs leave free, and when the first of those jobs
    /// ends.
    spare: Option<(u32, Time)>,
    /// Whether any claim so far was of a job that shares its nodes with no other user.
    excludes_others: bool,
}

struct ClaimEdge {
    at: Time,
    is_start: bool,
    job: JobId,
    sharing: NodeSharing,
    load: ResourceAmounts,
}

impl ResourceProfile {
    fn claim(
        &mut self,
        job: JobId,
        sharing: NodeSharing,
        span: &Range<Time>,
        load: &ResourceAmounts,
    ) {
        self.excludes_others |= sharing.excludes_others;
        for (at, is_start) in [(span.start, true), (span.end, false)] {
            let place =
                self.edges.partition_point(|edge| (edge.at, edge.is_start) <= (at, is_start));
            self.edges.insert(place, ClaimEdge { at, is_start, job, sharing, load: load.clone() });
        }
    }

    /// What is left of `capacity` for the whole of `span`.
    fn room(
        &self,
        capacity: &ResourceAmounts,
        span: &Range<Time>,
        absent: &BTreeSet<JobId>,
    ) -> ResourceAmounts {
        capacity.without(&self.load(span, |job| !absent.contains(&job)))
    }

    /// The most that the claims of the counted jobs come to at any time in `span`.
    fn load(&self, span: &Range<Time>, is_counted: impl Fn(JobId) -> bool) -> ResourceAmounts {
        let mut load = ResourceAmounts::default();
        let mut peak = ResourceAmounts::default();
        let edges = self.edges.iter().take_while(|edge| edge.at < span.end);
        for edge in edges.filter(|edge| is_counted(edge.job)) {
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
        peak
    }

    /// The highest sum of the claims at any time in `span`, where each claim counts for its
    /// `weight`.
    fn peak(
        &self,
        span: &Range<Time>,
        absent: &BTreeSet<JobId>,
        weight: impl Fn(&ClaimEdge) -> u32,
    ) -> u32 {
        let mut sum = 0_i64;
        let mut peak = 0;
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

impl<'a> BackfillCalendar<'a> {
    /// Assumes that each running job lasts until its [`expected_end`], and at least for [`SLACK`].
    pub fn new(state: &'a State, in_service: &[bool], work: PlanBudget) -> Self {
        let layout = state.layout();
        let now = state.now();
        let mut nodes = Vec::from_iter(layout.nodes().map(|_| ResourceProfile::default()));
        let mut licenses = ResourceProfile::default();
        for job in state.running() {
            let Some((run, end)) = job.running().zip(expected_end(state, job)) else { continue };
            let end = run.preemption.map_or(end, |it| it.grace_end.min(end));
            let end = if run.progress.stop.is_some() { now } else { end };
            let span = now..end.max(now + SLACK);
            let sharing = NodeSharing::new(job, layout.find_partition(&run.allocation.partition));
            work.count(PlanWork::Enter, 1);
            for share in run.held() {
                if let Some(node) = layout.find_node(&share.node) {
                    nodes[node.0].claim(
                        job.id(),
                        sharing,
                        &span,
                        &ResourceAmounts::of_share(&share, layout.node(node)),
                    );
                }
            }
            if !job.spec.licenses.is_empty() {
                licenses.claim(job.id(), sharing, &span, &layout.licenses(&job.spec.licenses));
            }
        }
        for ((node, _), profile) in layout.nodes().zip(&mut nodes) {
            let first_end = profile.ends().next();
            let room = profile.room(layout.capacity(node), &(now..now + SLACK), &BTreeSet::new());
            profile.spare = first_end.map(|end| (room.cpus, end));
        }
        work.count(PlanWork::Enter, nodes.len());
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

    /// When the first of the running jobs ends.
    pub fn first_end(&self) -> Option<Time> {
        self.work.count(PlanWork::Read, self.nodes.len());
        self.nodes.iter().filter_map(|profile| Some(profile.spare?.1)).min()
    }

    pub fn book(&mut self, job: JobId, demand: &JobDemand, slot: &BookedSlot) {
        for portion in &slot.portions {
            self.nodes[portion.node.0].claim(job, slot.sharing, &slot.span, &portion.load);
        }
        if !demand.licenses.counts.is_empty() {
            self.licenses.claim(job, slot.sharing, &slot.span, &demand.licenses);
        }
    }

    pub fn cancel(&mut self, job: JobId, slot: &BookedSlot) {
        for portion in &slot.portions {
            self.nodes[portion.node.0].edges.retain(|edge| edge.job != job);
        }
        self.licenses.edges.retain(|edge| edge.job != job);
    }

    /// Keeps every node and licence that such a job could use from being claimed past `from`.
    pub fn fence(&mut self, demand: &JobDemand, partition: &Partition, from: Time) {
        for node in self.candidates(demand, partition) {
            self.nodes[node.0].fence = self.nodes[node.0].fence.min(from);
        }
        if !demand.licenses.counts.is_empty() {
            self.licenses.fence = self.licenses.fence.min(from);
        }
    }

    /// The earliest slot at or after `from`. Room only grows where a claim, a reservation or the
    /// keeping of a node ends, so only those times are tried. A node's offer only shrinks between its own such times, so
    /// the offers last seen tell which times are worth a full try.
    pub fn earliest(
        &self,
        demand: &JobDemand,
        sharing: NodeSharing,
        partition: &Partition,
        from: Time,
    ) -> Option<BookedSlot> {
        if let Some(slot) = self.try_at(demand, sharing, partition, from) {
            return Some(slot);
        }
        let nodes = self.candidates(demand, partition);
        let mut openings = Vec::new();
        for (index, node) in nodes.iter().enumerate() {
            let reserved = self.state.claims_on(*node).map(|it| Time(it.end_ms));
            let ends = self.nodes[node.0].ends().chain(kept_until(self.state, demand, *node));
            openings.extend(ends.chain(reserved).map(|at| (at, Some(index))));
        }
        if !demand.licenses.counts.is_empty() {
            let reserved = self.state.reservations().map(|it| Time(it.end_ms));
            openings.extend(self.licenses.ends().chain(reserved).map(|at| (at, None)));
        }
        openings.retain(|(at, _)| *at > from && !demand.is_too_late(*at));
        openings.sort_unstable();
        self.work.count(PlanWork::Filter, nodes.len() + openings.len());

        let mut reach = OfferTotals::new(nodes.len());
        let see = |reach: &mut OfferTotals, indexes: &mut dyn Iterator<Item = usize>, at| {
            let offer = self.offers(demand, sharing, at);
            indexes.for_each(|index| reach.set(index, offer(nodes[index])));
        };
        see(&mut reach, &mut (0..nodes.len()), from);
        for together in openings.chunk_by(|a, b| a.0 == b.0) {
            let at = together[0].0;
            see(&mut reach, &mut together.iter().filter_map(|(_, index)| *index), at);
            if reach.might_hold(demand) && self.has_licenses(demand, at) {
                match self.try_at(demand, sharing, partition, at) {
                    None if self.work.is_spent() => return None,
                    None => see(&mut reach, &mut (0..nodes.len()), at),
                    found => return found,
                }
            }
        }
        None
    }

    /// The earliest slots at or after `from` that all begin at once. Each comes with the index of the
    /// component's demand that it meets.
    pub fn earliest_together(
        &mut self,
        components: &[Component],
        mut from: Time,
    ) -> Option<Vec<(usize, BookedSlot)>> {
        while !self.work.is_spent() {
            let mut later = None;
            let found = in_some_order(components.len(), |order| {
                let mut slots = BTreeMap::new();
                let failed = order.iter().copied().find(|&index| {
                    let Component { job, demands } = &components[index];
                    let each =
                        demands.iter().enumerate().filter_map(|(choice, (partition, demand))| {
                            let sharing = NodeSharing::new(job, Some(partition));
                            Some((choice, self.earliest(demand, sharing, partition, from)?))
                        });
                    match each.min_by_key(|(_, slot)| slot.span.start) {
                        Some((choice, slot)) if slot.span.start == from => {
                            self.book(job.id(), &demands[choice].1, &slot);
                            slots.insert(index, (choice, slot));
                            false
                        }
                        found => {
                            later =
                                later.into_iter().chain(found.map(|(_, it)| it.span.start)).min();
                            true
                        }
                    }
                });
                slots
                    .iter()
                    .for_each(|(index, (_, slot))| self.cancel(components[*index].job.id(), slot));
                failed.map_or_else(|| Ok(slots.into_values().collect()), Err)
            });
            if found.is_some() {
                return found;
            }
            let claimed = self.nodes.iter().chain([&self.licenses]).flat_map(|it| it.ends());
            let reserved = self.state.reservations().map(|reservation| Time(reservation.end_ms));
            let kept = self.state.expedited().iter().map(|(_, it)| it.kept_until);
            let ends = claimed.chain(reserved).chain(kept);
            let openings = Vec::from_iter(ends.filter(|at| *at > from));
            self.work.count(PlanWork::Filter, self.nodes.len() + openings.len());
            // A component may have waited only for another to end. No room opens at that time.
            let later = later?;
            from = if openings.contains(&later) { later } else { openings.into_iter().min()? };
        }
        None
    }

    pub fn try_at(
        &self,
        demand: &JobDemand,
        sharing: NodeSharing,
        partition: &Partition,
        at: Time,
    ) -> Option<BookedSlot> {
        (!demand.is_too_late(at) && self.has_licenses(demand, at)).then_some(())?;
        let portions = place(demand, partition, self.state, self.rooms(demand, sharing, at))?;
        Some(BookedSlot { span: self.span(demand, at), portions, sharing })
    }

    /// Whether the portions of a slot that is not yet booked stay free for the time of `demand`.
    pub fn has_room_for(&self, demand: &JobDemand, slot: &BookedSlot) -> bool {
        let room = self.rooms(demand, slot.sharing, slot.span.start);
        self.has_licenses(demand, slot.span.start)
            && slot
                .portions
                .iter()
                .all(|it| room(it.node).is_some_and(|room| room.covers(&it.load)))
    }

    /// The load on a profile of the jobs whose reservations pass `is_counted`.
    fn load_by_reservation(
        &self,
        profile: &ResourceProfile,
        span: &Range<Time>,
        is_counted: &dyn Fn(&str) -> bool,
    ) -> ResourceAmounts {
        self.work.count(PlanWork::Read, profile.edges.len());
        profile.load(span, |id| {
            !self.absent.contains(&id)
                && self.state.job(id).is_some_and(|job| is_counted(&job.spec.reservation))
        })
    }

    fn candidates(&self, demand: &JobDemand, partition: &Partition) -> Vec<NodePosition> {
        self.work.count(PlanWork::Filter, partition.nodes.len());
        candidates(demand, partition, self.state)
    }

    fn offers(
        &self,
        demand: &JobDemand,
        sharing: NodeSharing,
        at: Time,
    ) -> impl Fn(NodePosition) -> Option<NodeOffer> {
        let room = self.rooms(demand, sharing, at);
        let is_enough =
            |offer: &NodeOffer| demand.max_nodes > 1 || offer.tasks >= demand.tasks.unwrap_or(0);
        move |node| NodeOffer::new(demand, self.state.layout(), node, room(node)?).filter(is_enough)
    }

    /// What each node has left for the job, if it starts `at`.
    fn rooms(
        &self,
        demand: &JobDemand,
        sharing: NodeSharing,
        at: Time,
    ) -> impl Fn(NodePosition) -> Option<ResourceAmounts> {
        let span = self.span(demand, at);
        let least = demand.least().cpus;
        let is_present = at == self.state.now() && self.absent.is_empty();
        move |node| {
            let profile = &self.nodes[node.0];
            let is_full = |(cpus, until)| at < until && u64::from(cpus) < least;
            self.work.count(PlanWork::Read, 1);
            if self.absent.is_empty() && profile.spare.is_some_and(is_full)
                || span.end > profile.fence
                || !is_open(self.state, demand, node, &span)
            {
                return None;
            }
            self.work.count(PlanWork::Fetch, 1);
            self.work.count(PlanWork::Read, profile.edges.len());
            let peak = |weight: &dyn Fn(&ClaimEdge) -> u32| {
                self.work.count(PlanWork::Read, profile.edges.len());
                profile.peak(&span, &self.absent, weight)
            };
            if (sharing.excludes_others || profile.excludes_others)
                && peak(&|edge| sharing.conflicts_with(edge.sharing).into()) > 0
            {
                return None;
            }
            let layout = self.state.layout();
            let room = profile.room(layout.capacity(node), &span, &self.absent);
            let alike = |edge: &ClaimEdge| {
                if sharing.shares_cap(edge.sharing) { edge.load.cpus } else { 0 }
            };
            let room = sharing.capped(room, layout.node(node), || peak(&alike));
            let load_of =
                |test: &dyn Fn(&str) -> bool| self.load_by_reservation(profile, &span, test);
            let room = reserved::node_room(self.state, demand, (node, &span), room, &load_of);
            Some(if is_present { within_reach(self.state, demand, node, room) } else { room })
        }
    }

    fn has_licenses(&self, demand: &JobDemand, at: Time) -> bool {
        let all = || self.state.layout().licenses(&self.state.config().licenses);
        let has_room = |span: Range<Time>| {
            self.work.count(PlanWork::Read, self.licenses.edges.len());
            let room = self.licenses.room(&all(), &span, &self.absent);
            let load_of =
                |test: &dyn Fn(&str) -> bool| self.load_by_reservation(&self.licenses, &span, test);
            span.end <= self.licenses.fence
                && reserved::license_room(self.state, demand, &span, room, &load_of)
                    .covers(&demand.licenses)
        };
        demand.licenses.counts.is_empty() || has_room(self.span(demand, at))
    }

    /// The span to book. It is longer than the job by [`SLACK`], since the job may start that much
    /// later than planned.
    pub fn span(&self, demand: &JobDemand, at: Time) -> Range<Time> {
        at..reserved::span(self.state, demand, at + SLACK).end
    }
}

/// An upper bound on how much of a job some nodes could take together.
struct OfferTotals {
    /// For each node: 1 if it can take any part, then its tasks, then its GPUs. `sum` adds them up.
    each: Vec<[u64; 3]>,
    sum: [u64; 3],
}

impl OfferTotals {
    fn new(nodes: usize) -> Self {
        Self { each: vec![[0; 3]; nodes], sum: [0; 3] }
    }

    fn set(&mut self, index: usize, offer: Option<NodeOffer>) {
        let new = offer.map_or([0; 3], |offer| [1, offer.tasks.into(), offer.job_gpus.into()]);
        let old = std::mem::replace(&mut self.each[index], new);
        self.sum = std::array::from_fn(|amount| self.sum[amount] + new[amount] - old[amount]);
    }

    fn might_hold(&self, demand: &JobDemand) -> bool {
        let wanted = [demand.min_nodes, demand.tasks.unwrap_or(0), demand.job_gpus()];
        self.sum.iter().zip(wanted).all(|(sum, wanted)| *sum >= wanted.into())
    }
}
