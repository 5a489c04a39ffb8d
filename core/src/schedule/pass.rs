//! A pass walks down the queues once, in [`SchedulingOrder`]. A job that does not fit keeps the
//! nodes that it could use from the jobs behind it, so it cannot starve. If a [`StandingPlan`] has
//! booked it, it keeps only what is booked. A job that is over a limit keeps nothing, unless
//! `assoc_limit_stop` is set.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::sync::{Arc, OnceLock};

use muster_proto::v1::event::Kind;
use muster_slurm::cost::{Work, charge};
use muster_slurm::units::Time;

use super::completing::waiting_partitions;
use super::depth::{may_keep_nodes, stops_others};
use super::known_turns::KnownTurns;
use super::order::SchedulingOrder;
use super::permit::{PolicyVeto, StartPermit};
use super::standing::{BookedTres, StandingPlan};
use super::start::{has_licenses, has_room, in_service, is_permitted, start, starts_jobs};
use super::together::{Placement, place_together, ready_components, start_together};
use crate::facts::Job;
use crate::index::{
    GroupRank, JobDemand, NodePortion, NodePosition, NodeSharing, Partition, QueueGroup,
    candidates, fits_idle, focus, is_open, is_within, place_now, reserved, within_reach,
};
use crate::policy::priority::{FairShares, Priorities};
use crate::state::State;

/// How many groups of one partition may find no room before the pass gives up on that partition.
const DEPTH: usize = 1000;
/// How many groups one pass may go around by their bookings.
const BACKFILL_DEPTH: usize = 100;
/// Stands in `kept_from` for a node that no job may have, however short.
const ALWAYS: Time = Time(i64::MIN);

/// What a pass may take over from earlier passes and plans.
#[derive(Default)]
pub struct PassMemory {
    /// Used to record the priority of a lone job, and so spare it a fair tree. These shares never
    /// affect the order.
    pub recent_shares: FairShares,
    pub turns: KnownTurns,
    pub standing: Option<Arc<StandingPlan>>,
}

/// One walk down the queues. Call [`next`](Self::next) or [`advance`](Self::advance), apply the
/// events, and repeat until it is done.
///
/// The cost grows with the jobs that start and the groups that wait, not with the number of jobs in
/// a group.
pub struct Pass {
    memory: PassMemory,
    /// Each group that has yet to be tried, ordered by its first job, with the index of its
    /// partition.
    group_fronts: BinaryHeap<Reverse<(SchedulingOrder, usize, Arc<QueueGroup>)>>,
    /// For each partition, how many groups have found no room. `None` once nothing more can start
    /// there.
    passed_over: Vec<Option<usize>>,
    /// For each node, the time from which it is kept for a job that did not fit.
    kept_from: Vec<Option<Time>>,
    /// The partition of each group that the pass has gone around by its bookings.
    backfilled_behind: Vec<usize>,
    in_service: Arc<[OnceLock<bool>]>,
    /// The partition whose groups are being added to `group_fronts`, and the last group that was
    /// added.
    lining_up: (usize, Option<Arc<QueueGroup>>),
    /// The licences that are kept for jobs that did not fit, by their position in the
    /// configuration.
    kept_licenses: BTreeSet<usize>,
    /// What the booked jobs that the pass has gone around will count for against limits.
    kept_tres: Vec<Arc<BookedTres>>,
    /// The state's counter before the last start. If the counter has moved, that start may have
    /// queued other jobs ahead, and the pass begins again.
    rejudgements: Option<u64>,
}

pub enum PassProgress {
    /// Apply these events before asking for more.
    Start(Vec<Kind>),
    Paused,
    Done,
}

impl Pass {
    pub fn new(state: &State) -> Self {
        Self::with_memory(state, PassMemory::default())
    }

    pub fn with_memory(state: &State, memory: PassMemory) -> Self {
        let partitions = state.layout().partitions();
        let nodes = state.config().nodes.len();
        Self {
            memory: PassMemory { turns: memory.turns.renewed(state), ..memory },
            group_fronts: BinaryHeap::new(),
            passed_over: partitions.iter().map(|it| starts_jobs(it).then_some(0)).collect(),
            kept_from: vec![None; nodes],
            backfilled_behind: Vec::new(),
            in_service: vec![OnceLock::new(); nodes].into(),
            lining_up: (0, None),
            kept_licenses: BTreeSet::new(),
            kept_tres: Vec::new(),
            rejudgements: None,
        }
    }

    /// Ends the pass, and gives what the next one can use.
    pub fn into_turns(self) -> KnownTurns {
        self.memory.turns
    }

    /// The events that start the next job, on nodes that are `ready`. Apply them before asking for more.
    pub fn next(&mut self, state: &State, ready: impl Fn(&str) -> bool) -> Option<Vec<Kind>> {
        match self.advance(state, ready, || false) {
            PassProgress::Start(events) => Some(events),
            PassProgress::Paused | PassProgress::Done => None,
        }
    }

    /// As [`next`](Self::next), but returns early when `must_pause` is true. The pass can continue
    /// on any later state with the same configuration. Jobs that were queued meanwhile may be left
    /// for the next pass.
    pub fn advance(
        &mut self,
        state: &State,
        ready: impl Fn(&str) -> bool,
        must_pause: impl Fn() -> bool,
    ) -> PassProgress {
        if self.rejudgements.take().is_some_and(|before| before != state.rejudgements()) {
            *self = Self::with_memory(state, std::mem::take(&mut self.memory));
        }
        waiting_partitions(state).into_iter().for_each(|index| self.passed_over[index] = None);
        if self.passed_over.iter().all(Option::is_none) {
            return PassProgress::Done;
        }
        let is_lined_up = self.line_up_all(state, &must_pause);
        let progress =
            if is_lined_up { self.walk(state, ready, must_pause) } else { PassProgress::Paused };
        if let PassProgress::Paused = progress {
            self.in_service = vec![OnceLock::new(); self.kept_from.len()].into();
        }
        progress
    }

    /// Adds every group to `group_fronts`. Returns false if it had to pause.
    fn line_up_all(&mut self, state: &State, must_pause: impl Fn() -> bool) -> bool {
        while let Some(partition) = state.layout().partitions().get(self.lining_up.0) {
            let groups = state.queue(partition).groups_after(self.lining_up.1.take());
            for (group, ranks) in groups.take_while(|_| starts_jobs(partition)) {
                self.line_up(state, partition, group.clone(), ranks.get_min().copied());
                if must_pause() {
                    self.lining_up.1 = Some(group.clone());
                    return false;
                }
            }
            self.lining_up.0 += 1;
        }
        true
    }

    fn walk(
        &mut self,
        state: &State,
        ready: impl Fn(&str) -> bool,
        must_pause: impl Fn() -> bool,
    ) -> PassProgress {
        let known = self.in_service.clone();
        let in_service =
            |node: NodePosition| *known[node.0].get_or_init(|| in_service(state, &ready, node));
        while !must_pause() {
            let Some((turn, partition, group)) = self.first_in_line(state) else {
                return PassProgress::Done;
            };
            let Some(job) = state.job(turn.rank.job) else { return PassProgress::Done };
            let job = &*group.variant.job(job);
            let demand = &group.demand;
            let _outer = focus::on(job.submitted_id());
            charge(Work::Job, 1);
            if job.spec.component.is_some() {
                match self.try_components(state, &ready, job, partition, turn) {
                    Some(events) => return PassProgress::Start(events),
                    None => continue,
                }
            }
            let permit = match StartPermit::new(state, job, demand, partition, state.tres_in_use())
            {
                Ok(permit) => permit,
                Err(veto) => {
                    self.wait_for_limit(state, job, &group, partition, turn, veto);
                    continue;
                }
            };
            let span = reserved::span(state, demand, state.now());
            let open = |node| in_service(node) && is_open(state, demand, node, &span);
            let least = demand.least().cpus;
            let room = |node: NodePosition| {
                let is_clear = self.kept_from[node.0].is_none_or(|from| span.end <= from);
                let room = is_clear.then(|| group.sharing.room(state, least, node))?;
                room.filter(|_| open(node))
            };
            let is_licensed = has_licenses(state, demand)
                && licenses(demand).all(|it| !self.kept_licenses.contains(&it));
            match permit.place(demand, |demand| {
                is_licensed.then(|| place_now(demand, partition, state, room))?
            }) {
                Ok(Some(portions)) if !self.leaves_booked_tres(state, &permit, &portions) => {
                    continue;
                }
                Ok(Some(portions)) => {
                    self.rejudgements = Some(state.rejudgements());
                    self.group_fronts.push(Reverse((turn, partition.index, group.clone())));
                    let score = self.score(state, job, demand, partition, turn);
                    let is_backfill = self.backfilled_behind.contains(&partition.index);
                    let demand = &*demand.stretched(|longer| {
                        self.still_fits(state, job, longer, partition, &portions)
                    });
                    let events =
                        start(state, job, demand, partition, &portions, score, is_backfill);
                    return events.map_or(PassProgress::Done, PassProgress::Start);
                }
                Ok(None) if !group.keeps_nothing => {}
                Ok(None) => continue,
                Err(veto) => {
                    self.wait_for_limit(state, job, &group, partition, turn, veto);
                    continue;
                }
            }
            if !self.may_keep_nodes(state, job, demand, partition, turn) {
                self.pass_over(partition, in_service);
                continue;
            }
            if self.keep_bookings(state, partition, &group) {
                self.kept_licenses.extend(licenses(demand));
                continue;
            }
            // A job that waits for a node to return to service keeps no other nodes meanwhile.
            // Without backfill to fill the gaps, neither does a job that waits for a licence or for
            // a reservation to end.
            let in_reach = |node| in_service(node) && is_within(state, demand, node);
            if fits_idle(demand, partition, state, in_reach) {
                self.kept_licenses.extend(licenses(demand));
                if state.config().backfill
                    || is_licensed && fits_idle(demand, partition, state, open)
                {
                    self.keep(demand, partition, state);
                }
            }
            self.pass_over(partition, in_service);
        }
        PassProgress::Paused
    }

    fn may_keep_nodes(
        &self,
        state: &State,
        job: &Job,
        demand: &JobDemand,
        partition: &Partition,
        turn: SchedulingOrder,
    ) -> bool {
        may_keep_nodes(state, turn.rank.since, || self.score(state, job, demand, partition, turn))
    }

    fn wait_for_limit(
        &mut self,
        state: &State,
        job: &Job,
        group: &QueueGroup,
        partition: &Partition,
        turn: SchedulingOrder,
        veto: PolicyVeto,
    ) {
        if stops_others(state, job, group, partition, veto)
            && self.may_keep_nodes(state, job, &group.demand, partition, turn)
        {
            self.keep(&group.demand, partition, state);
        }
    }

    /// Whether a job that fits its portions would do so with the longer time limit of `demand`.
    fn still_fits(
        &self,
        state: &State,
        job: &Job,
        demand: &JobDemand,
        partition: &Partition,
        portions: &[NodePortion],
    ) -> bool {
        let end = reserved::span(state, demand, state.now()).end;
        portions.iter().all(|it| self.kept_from[it.node.0].is_none_or(|from| end <= from))
            && is_permitted(state, &|_| true, job, demand, partition, portions)
            && has_room(state, job, demand, partition, portions)
    }

    fn score(
        &self,
        state: &State,
        job: &Job,
        demand: &JobDemand,
        partition: &Partition,
        turn: SchedulingOrder,
    ) -> i64 {
        if self.memory.turns.has_priorities() {
            return turn.score();
        }
        let priorities = Priorities::with_shares(state.now(), self.memory.recent_shares.clone());
        let since = priorities.accruing_since(state, job, turn.rank.since);
        priorities.score(state, &job.spec, demand, partition, since)
    }

    /// Starts all components of a heterogeneous job, or keeps the nodes that each could use.
    fn try_components(
        &mut self,
        state: &State,
        ready: &impl Fn(&str) -> bool,
        first: &Job,
        partition: &Partition,
        turn: SchedulingOrder,
    ) -> Option<Vec<Kind>> {
        let components = ready_components(state, first, state.tres_in_use())?;
        let demands = Vec::from_iter(components.iter().map(|it| &it.demands[..]));
        let waiting = waiting_partitions(state);
        let free = |index: usize, partition: &Partition, demand: &JobDemand, node: NodePosition| {
            let span = reserved::span(state, demand, state.now());
            let is_clear = !waiting.contains(&partition.index)
                && self.kept_from[node.0].is_none_or(|from| span.end <= from)
                && licenses(demand).all(|it| !self.kept_licenses.contains(&it))
                && in_service(state, ready, node)
                && is_open(state, demand, node, &span);
            let sharing = NodeSharing::new(components[index].job, Some(partition));
            Some(within_reach(
                state,
                demand,
                node,
                is_clear.then(|| sharing.room(state, 1, node))??,
            ))
        };
        if let Some(placed) = place_together(state, &demands, free) {
            let placements = components.iter().zip(placed).map(|(it, (partition, portions))| {
                Placement { job: it.job.id(), partition: partition.index, portions }
            });
            let score = self.score(state, first, &demands[0][0].1, partition, turn);
            self.rejudgements = Some(state.rejudgements());
            return start_together(state, ready, &Vec::from_iter(placements), score, false);
        }
        let idle = |_, _: &_, demand: &JobDemand, node| {
            let in_reach = in_service(state, ready, node) && is_within(state, demand, node);
            in_reach.then(|| state.layout().capacity(node).clone())
        };
        self.may_keep_nodes(state, first, &demands[0][0].1, partition, turn).then_some(())?;
        place_together(state, &demands, idle)?;
        for (partition, demand) in demands.into_iter().flatten() {
            self.kept_licenses.extend(licenses(demand));
            self.keep(demand, partition, state);
        }
        None
    }

    fn line_up(
        &mut self,
        state: &State,
        partition: &Partition,
        group: Arc<QueueGroup>,
        first: Option<GroupRank>,
    ) {
        let turn = first.and_then(|rank| self.memory.turns.turn(state, partition, &group, rank));
        self.group_fronts.extend(turn.map(|turn| Reverse((turn, partition.index, group))));
    }

    /// Takes the next group to try. A group whose first job has left is ordered again by its next
    /// job.
    fn first_in_line<'a>(
        &mut self,
        state: &'a State,
    ) -> Option<(SchedulingOrder, &'a Partition, Arc<QueueGroup>)> {
        while self.passed_over.iter().any(Option::is_some) {
            let Reverse((turn, index, group)) = self.group_fronts.pop()?;
            let partition = &state.layout().partitions()[index];
            match self.passed_over[index].and_then(|_| state.queue(partition).first_of(&group)) {
                Some(first) if first == turn.rank => return Some((turn, partition, group)),
                first => self.line_up(state, partition, group, first),
            }
        }
        None
    }

    /// Keeps what the standing plan has booked for the group. Returns false if that is nothing.
    fn keep_bookings(
        &mut self,
        state: &State,
        partition: &Partition,
        group: &Arc<QueueGroup>,
    ) -> bool {
        let standing = self.memory.standing.clone();
        let standing = standing.filter(|_| self.backfilled_behind.len() < BACKFILL_DEPTH);
        let Some(claim) = standing.as_ref().and_then(|it| it.claim(state, partition, group)) else {
            return false;
        };
        for booked in claim.booked {
            self.keep_nodes(&booked.nodes, booked.start);
            self.kept_tres.extend(booked.against_limits.clone());
        }
        if let Some((nodes, from)) = claim.for_the_rest {
            self.keep_nodes(nodes, from);
        }
        self.backfilled_behind.push(partition.index);
        true
    }

    /// Whether the job stays within its limits beside the booked jobs ahead of it. Otherwise its
    /// start could put one of them over a limit that they share.
    fn leaves_booked_tres(
        &self,
        state: &State,
        permit: &StartPermit,
        portions: &[NodePortion],
    ) -> bool {
        if self.kept_tres.is_empty() || !permit.has_limits() {
            return true;
        }
        charge(Work::Name, self.kept_tres.len());
        let limited = permit.limited_scopes();
        let mut tres_in_use = state.tres_in_use().clone();
        for booked in &self.kept_tres {
            let shared = booked.scopes.iter().filter(|scope| limited.contains(scope));
            tres_in_use.add(shared.cloned().collect(), &booked.held);
        }
        permit.covers_beside(portions, &tres_in_use)
    }

    fn keep(&mut self, demand: &JobDemand, partition: &Partition, state: &State) {
        if state.config().backfill || !demand.required.is_empty() || !demand.reservation.is_empty()
        {
            self.keep_nodes(&candidates(demand, partition, state), ALWAYS);
        } else {
            self.keep_nodes(&partition.nodes, ALWAYS);
        }
    }

    fn keep_nodes(&mut self, nodes: &[NodePosition], from: Time) {
        charge(Work::Item, nodes.len() / 8);
        for node in nodes {
            let kept_from = &mut self.kept_from[node.0];
            *kept_from = Some(kept_from.map_or(from, |earlier| earlier.min(from)));
        }
    }

    fn pass_over(&mut self, partition: &Partition, in_service: impl Fn(NodePosition) -> bool) {
        let passed_over = self.passed_over[partition.index].unwrap_or(0) + 1;
        if passed_over == DEPTH {
            self.keep_nodes(&partition.nodes, ALWAYS);
        }
        let has_open_nodes = partition
            .nodes
            .iter()
            .any(|node| self.kept_from[node.0] != Some(ALWAYS) && in_service(*node));
        self.passed_over[partition.index] = has_open_nodes.then_some(passed_over);
    }
}

fn licenses(demand: &JobDemand) -> impl Iterator<Item = usize> {
    (0..demand.licenses.counts.len()).filter(|license| demand.licenses.count(*license) > 0)
}
