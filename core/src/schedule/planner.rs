//! Backfill. Each waiting job, in order, books the earliest time and nodes that the jobs before it
//! have left. A job that books the present can start, and by construction delays none of those
//! jobs.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use imbl::OrdSet;
use muster_proto::v1::{Forecast, PreemptType};
use muster_slurm::syntax::hostlist;
use muster_slurm::units::{JobId, Minutes, Time};

use super::budget::{PlanBudget, PlanWork};
use super::calendar::{BackfillCalendar, BookedSlot};
use super::depth::{BackfillDepth, may_keep_nodes, stops_others};
use super::order::SchedulingOrder;
use super::permit::{PolicyVeto, StartPermit};
use super::preempt::{PreemptingSlot, choose_victims};
use super::standing::{BookedTres, BookingNotes, StandingPlan};
use super::start::{in_service, starts_jobs};
use super::together::{Placement, ready_components};
use crate::facts::Job;
use crate::index::{
    GroupRank, JobDemand, JobVariant, NodePortion, NodePosition, NodeSharing, Partition,
    QueueGroup, ScopeTres, TresInUse, fits_idle, is_by_task, is_within, obstacle, reserved,
    throttle_room,
};
use crate::policy::billing::JobBill;
use crate::policy::preemption;
use crate::policy::priority::Priorities;
use crate::state::State;

/// How many jobs of one group are booked ahead, and how many in all.
const BOOKINGS_PER_GROUP: usize = 200;
const BOOKINGS: usize = 5000;
/// While no job runs, how soon a job that waits for a limit is supposed to be within it.
const LIMIT_WAIT: Duration = Duration::from_mins(5);

/// A job that has booked the present, with the jobs that must be preempted for it.
pub(super) struct PlannedStart {
    /// One for each component of a heterogeneous job.
    pub placements: Vec<Placement>,
    pub victims: Vec<JobId>,
    /// The job's priority.
    pub score: i64,
    /// The variant that was booked, and for which time limit. A heterogeneous job has neither.
    pub shape: Option<(JobVariant, Minutes)>,
}

pub(super) struct PlanOutcome {
    pub starts: VecDeque<PlannedStart>,
    pub forecasts: BTreeMap<JobId, Forecast>,
    pub standing: Option<StandingPlan>,
}

/// The planner's progress through one group in one partition.
struct GroupCursor<'a> {
    partition: &'a Partition,
    group: &'a Arc<QueueGroup>,
    ranks: &'a OrdSet<GroupRank>,
    /// No job of the group starts before the job ahead of it.
    not_before: Time,
    booked_ahead: usize,
    /// The job whose turn it is, and its priority.
    rank: GroupRank,
    score: i64,
    /// Whether that job may book a later time.
    may_book_ahead: bool,
}

/// The booked slot of a job, or of an array's next task.
struct Booking<'a> {
    partition: &'a Partition,
    slot: BookedSlot,
}

pub(super) struct BackfillPlanner<'a> {
    state: &'a State,
    /// Indexed by node.
    in_service: Vec<bool>,
    calendar: BackfillCalendar<'a>,
    /// Counts running and booked jobs as if all ran at once, so that no job is booked that a limit
    /// might stop.
    tres_in_use: TresInUse,
    bookings: BTreeMap<JobId, Booking<'a>>,
    /// The slots beyond `bf_window`, which are forecasts and keep nothing.
    distant: BTreeMap<JobId, Booking<'a>>,
    depth: BackfillDepth,
    /// Indexed by partition: whether a job has been tried there that cannot start now.
    is_blocked: Vec<bool>,
    starts: VecDeque<PlannedStart>,
    notes: BookingNotes<'a>,
    /// How many tasks are booked, by job and by array.
    tasks_booked: BTreeMap<JobId, u32>,
    array_booked: BTreeMap<JobId, u32>,
    booked_ahead: usize,
    /// Indexed by partition.
    booked_ahead_in: Vec<u32>,
    /// The earliest time from which some nodes are kept for jobs that have no booking.
    fenced_from: Option<Time>,
    /// Without backfill: by partition, when the last job that was booked starts.
    last_starts: BTreeMap<usize, Time>,
    /// For each partition and QOS, the running jobs that may be preempted, in the order in which to
    /// take them.
    preemptees: BTreeMap<(usize, String), Rc<[&'a Job]>>,
    /// The running jobs that are stopping, or are to be preempted.
    leaving: BTreeSet<JobId>,
}

impl<'a> BackfillPlanner<'a> {
    /// `work` holds what has already been spent of the budget.
    pub fn new(state: &'a State, ready: impl Fn(&str) -> bool, work: PlanBudget) -> Self {
        let nodes = state.layout().nodes();
        let in_service = Vec::from_iter(nodes.map(|(node, _)| in_service(state, &ready, node)));
        let leaving =
            state.running().filter(|job| job.running().is_some_and(|run| run.is_leaving()));
        Self {
            state,
            calendar: BackfillCalendar::new(state, &in_service, work),
            in_service,
            tres_in_use: state.tres_in_use().clone(),
            bookings: BTreeMap::new(),
            distant: BTreeMap::new(),
            depth: BackfillDepth::new(state),
            is_blocked: vec![false; state.layout().partitions().len()],
            starts: VecDeque::new(),
            notes: BookingNotes::default(),
            tasks_booked: BTreeMap::new(),
            array_booked: BTreeMap::new(),
            booked_ahead: 0,
            booked_ahead_in: vec![0; state.layout().partitions().len()],
            fenced_from: None,
            last_starts: BTreeMap::new(),
            preemptees: BTreeMap::new(),
            leaving: leaving.map(|job| job.id()).collect(),
        }
    }

    pub fn plan(mut self, last: Option<JobId>) -> PlanOutcome {
        let state = self.state;
        let last = last.and_then(|id| state.job(id)).map(|job| &**job);
        self.book_queues(last);
        if let Some(job) = last.filter(|job| !self.bookings.contains_key(&job.id())) {
            self.book_last(job);
        }
        let forecast = |Booking { partition, slot }: &Booking| Forecast {
            start_ms: slot.span.start.0,
            partition: partition.config.name.clone(),
            nodes: hostlist::fold(
                slot.portions.iter().map(|it| &state.layout().node(it.node).name),
            ),
            cpus: slot.portions.iter().map(|portion| portion.load.cpus).sum(),
            cpus_by_node: slot.portions.iter().map(|portion| portion.load.cpus).collect(),
        };
        let distant = self.distant.iter().filter(|(id, _)| !self.bookings.contains_key(id));
        let all = self.bookings.iter().chain(distant);
        // A pass that went around the bookings would backfill jobs that are too deep in the queue.
        let may_stand = state.config().backfill && !self.depth.is_limited();
        PlanOutcome {
            starts: self.starts,
            forecasts: all.map(|(id, booking)| (*id, forecast(booking))).collect(),
            standing: (may_stand && self.calendar.work.is_costly())
                .then(|| StandingPlan::new(state, self.notes)),
        }
    }

    /// Whether the job books the present, and all the work spent so far.
    pub fn books_now(mut self, job: &Job) -> (bool, PlanBudget) {
        self.book_queues(Some(job));
        (
            self.starts.iter().flat_map(|start| &start.placements).any(|it| it.job == job.id()),
            self.calendar.work,
        )
    }

    /// Books the waiting jobs in order. Stopping early is safe, since the jobs left out are behind
    /// all booked jobs. Booking also stops once `last` has been tried in each of its partitions.
    fn book_queues(&mut self, last: Option<&Job>) {
        let state = self.state;
        let priorities = Priorities::new(self.state.now());
        let in_turn = |cursor: GroupCursor<'a>| {
            let turn =
                cursor.rank.turn(state, Some(&priorities), cursor.partition, cursor.group)?;
            Some((turn, cursor))
        };
        let mut cursors: BTreeMap<SchedulingOrder, GroupCursor> = BTreeMap::new();
        for partition in state.layout().partitions().iter().filter(|it| starts_jobs(it)) {
            for (group, ranks) in state.queue(partition).groups() {
                let Some(&rank) = ranks.get_min() else { continue };
                let cursor = GroupCursor {
                    rank,
                    partition,
                    group,
                    ranks,
                    not_before: state.now(),
                    booked_ahead: 0,
                    score: 0,
                    may_book_ahead: true,
                };
                cursors.extend(in_turn(cursor));
            }
        }
        self.calendar.work.count(PlanWork::Enter, cursors.len());
        let mut turns_left = last
            .map_or(usize::MAX, |job| job.partitions().len() * JobVariant::all(state, job).len());
        while let Some((turn, mut cursor)) = cursors.pop_first() {
            let rank = turn.rank;
            cursor.score = turn.score();
            let job = state.job(rank.job).map(|job| cursor.group.variant.job(job));
            let goes_on = job.is_some_and(|job| self.book_job(&job, &mut cursor));
            turns_left -= usize::from(last.is_some_and(|job| job.id() == rank.job));
            let next = cursor.ranks.range(rank..).nth(1);
            if goes_on && next.is_none() {
                self.notes.complete(cursor.partition, cursor.group);
            }
            if turns_left == 0 || self.is_spent() {
                return;
            }
            let next = next.filter(|_| goes_on);
            cursors.extend(next.and_then(|&rank| in_turn(GroupCursor { rank, ..cursor })));
        }
    }

    fn is_spent(&self) -> bool {
        self.booked_ahead >= BOOKINGS
            || self.calendar.work.is_spent()
            || self.depth.has_started_enough()
    }

    /// Whether `bf_job_part_count_reserve` lets one more job of the partition book a later time.
    fn may_book_ahead(&self, partition: &Partition) -> bool {
        let config = self.state.config();
        let most = Some(config.backfill_reservations).filter(|most| config.backfill && *most > 0);
        most.is_none_or(|most| self.booked_ahead_in[partition.index] < most)
    }

    /// Whether a job, or its next task, is tried. Only plans preempt, so a job that is too deep for
    /// backfill is still tried for the present if it could preempt and is first in its partition.
    fn take_turn(&mut self, job: &Job, cursor: &mut GroupCursor<'a>) -> bool {
        let partition = cursor.partition;
        let is_in_depth = self.depth.take_try(job, partition);
        cursor.may_book_ahead = is_in_depth
            && self.may_book_ahead(partition)
            && may_keep_nodes(self.state, cursor.rank.since, || cursor.score);
        is_in_depth
            || !self.is_blocked[partition.index] && !self.preemptees(job, partition).is_empty()
    }

    /// Books as many of the job's tasks as may run. Returns whether to continue with the next job
    /// of its group.
    fn book_job(&mut self, job: &Job, cursor: &mut GroupCursor<'a>) -> bool {
        if job.spec.component.is_some() {
            self.book_components(job, cursor);
            return false;
        }
        if job.task_count() == 1 && self.bookings.contains_key(&job.id()) {
            self.rebook(job, cursor);
            return true;
        }
        for _ in 0..self.unbooked_tasks(job) {
            if self.depth.is_array_booked(job, cursor.partition) {
                self.calendar.work.count(PlanWork::Enter, 1);
                break;
            }
            let state = self.state;
            let tres_in_use = self.tres_in_use.clone();
            let permit = match StartPermit::new(
                state,
                job,
                &cursor.group.demand,
                cursor.partition,
                &tres_in_use,
            ) {
                Ok(permit) => permit,
                Err(veto) => {
                    self.book_over_limit(job, cursor, veto);
                    return false;
                }
            };
            if !self.take_turn(job, cursor) {
                return false;
            }
            let is_deep = cursor.booked_ahead == BOOKINGS_PER_GROUP || self.is_spent();
            let found = permit.place(&cursor.group.demand, |demand| {
                (!is_deep).then(|| self.earliest(job, demand, cursor))?
            });
            self.is_blocked[cursor.partition.index] |= found
                .as_ref()
                .is_ok_and(|it| it.as_ref().is_none_or(|it| it.slot.span.start > state.now()));
            let mut found = match found {
                Ok(Some(found)) if self.depth.reaches(found.slot.span.start) => found,
                Ok(Some(PreemptingSlot { slot, .. })) => {
                    self.distant
                        .entry(job.id())
                        .or_insert(Booking { partition: cursor.partition, slot });
                    return false;
                }
                Ok(None) if cursor.may_book_ahead && !cursor.group.keeps_nothing => {
                    self.fence(cursor, is_deep);
                    return false;
                }
                Ok(None) => return false,
                Err(veto) => {
                    self.book_over_limit(job, cursor, veto);
                    return false;
                }
            };
            cursor.not_before = found.slot.span.start;
            let is_ahead = usize::from(cursor.not_before > state.now());
            cursor.booked_ahead += is_ahead;
            self.booked_ahead += is_ahead;
            let demand = self.stretch(job, cursor, &mut found.slot);
            let against_limits = self.count(job, cursor.partition, &demand, &found.slot);
            let GroupCursor { partition, group, rank, .. } = *cursor;
            self.notes.add(partition, group, rank, &found.slot, against_limits);
            self.book(job, cursor, demand.time_limit, found);
        }
        true
    }

    /// With `assoc_limit_stop`, books a job that is over a limit. Nothing tells when it will be
    /// within the limit, so it is booked from the next end of a job.
    fn book_over_limit(&mut self, job: &Job, cursor: &mut GroupCursor<'a>, veto: PolicyVeto) {
        let GroupCursor { partition, group, .. } = *cursor;
        let state = self.state;
        if !(stops_others(state, job, group, partition, veto)
            && self.take_turn(job, cursor)
            && cursor.may_book_ahead)
        {
            return;
        }
        let from =
            self.calendar.first_end().unwrap_or(state.now() + LIMIT_WAIT).max(cursor.not_before);
        let slot = self.calendar.earliest(&group.demand, group.sharing, partition, from);
        if let Some(slot) = slot.filter(|slot| self.depth.reaches(slot.span.start)) {
            self.booked_ahead += 1;
            self.is_blocked[partition.index] = true;
            self.enter(job, partition, &group.demand, slot);
        }
    }

    /// Books all components of a heterogeneous job for one time. They preempt no job.
    fn book_components(&mut self, first: &Job, cursor: &mut GroupCursor<'a>) {
        let state = self.state;
        let is_new = !self.bookings.contains_key(&first.id());
        let Some(components) =
            is_new.then(|| ready_components(state, first, &self.tres_in_use)).flatten()
        else {
            return;
        };
        if !self.take_turn(first, cursor) {
            return;
        }
        let from = self.last_starts.get(&cursor.partition.index).copied().unwrap_or(state.now());
        let Some(found) = self.calendar.earliest_together(&components, from) else { return };
        let is_ahead = found.iter().any(|(_, slot)| slot.span.start > state.now());
        let is_near = found.iter().all(|(_, slot)| self.depth.reaches(slot.span.start));
        self.is_blocked[cursor.partition.index] |= is_ahead;
        if is_ahead && !(cursor.may_book_ahead && is_near) {
            return;
        }
        self.booked_ahead += usize::from(is_ahead);
        let mut placements = Vec::new();
        for (component, (choice, slot)) in components.iter().zip(found) {
            let (partition, demand) = &component.demands[choice];
            self.count(component.job, partition, demand, &slot);
            placements.push(self.enter(component.job, partition, demand, slot));
        }
        let start =
            PlannedStart { placements, victims: Vec::new(), score: cursor.score, shape: None };
        if !is_ahead {
            self.depth.count_start();
            self.starts.push_back(start);
        }
    }

    /// Lengthens the slot of a job with `--time-min` that starts now, as far as the jobs before it and
    /// its limits allow.
    fn stretch(
        &self,
        job: &Job,
        cursor: &GroupCursor<'a>,
        slot: &mut BookedSlot,
    ) -> Cow<'a, JobDemand> {
        let GroupCursor { partition, group, .. } = *cursor;
        if slot.span.start > self.state.now() {
            return Cow::Borrowed(&group.demand);
        }
        let demand = group.demand.stretched(|longer| {
            let permit = StartPermit::new(self.state, job, longer, partition, &self.tres_in_use);
            self.calendar.has_room_for(longer, slot)
                && permit.and_then(|permit| permit.covers(&slot.portions)).is_ok()
        });
        slot.span = self.calendar.span(&demand, slot.span.start);
        demand
    }

    fn unbooked_tasks(&self, job: &Job) -> u32 {
        let booked = |counts: &BTreeMap<JobId, u32>, id| counts.get(&id).copied().unwrap_or(0);
        let ready = if is_by_task(job) { 1 } else { job.task_count() };
        let room = throttle_room(self.state, job) - booked(&self.array_booked, job.submitted_id());
        room.min(ready - booked(&self.tasks_booked, job.id()))
    }

    fn count(
        &mut self,
        job: &Job,
        partition: &Partition,
        demand: &JobDemand,
        slot: &BookedSlot,
    ) -> Option<Arc<BookedTres>> {
        *self.tasks_booked.entry(job.id()).or_default() += 1;
        *self.array_booked.entry(job.submitted_id()).or_default() += 1;
        let scopes =
            self.state.scopes(job.uid(), &job.spec, std::slice::from_ref(&partition.config.name));
        (!scopes.is_empty()).then(|| {
            let bill = JobBill::placed(self.state, &job.spec, partition, &slot.portions);
            let now = self.state.now();
            let expiry = now + demand.time_limit_from(now).horizon();
            let held = ScopeTres::running(
                bill.tres.clone(),
                bill.nodes.iter().copied(),
                bill.rate(),
                expiry,
            );
            self.tres_in_use.add(scopes.clone(), &held);
            Arc::new(BookedTres { scopes, held })
        })
    }

    /// A job that is booked in another of its partitions moves to this one if it starts sooner here.
    fn rebook(&mut self, job: &Job, cursor: &mut GroupCursor<'a>) {
        let state = self.state;
        let group = cursor.group;
        let demand = &group.demand;
        let is_ahead = |it: &&Booking| it.slot.span.start > state.now();
        let Some(old) = self.bookings.get(&job.id()).filter(is_ahead).map(|it| it.slot.clone())
        else {
            return;
        };
        let Ok(permit) =
            StartPermit::new(state, job, demand, cursor.partition, state.tres_in_use())
        else {
            return;
        };
        if !self.take_turn(job, cursor) {
            return;
        }
        self.calendar.cancel(job.id(), &old);
        match permit.place(demand, |demand| self.earliest(job, demand, cursor)) {
            Ok(Some(mut found)) if found.slot.span.start < old.span.start => {
                let time_limit = self.stretch(job, cursor, &mut found.slot).time_limit;
                if let Some(Booking { partition, .. }) = self.bookings.remove(&job.id()) {
                    self.booked_ahead_in[partition.index] -= 1;
                }
                self.notes.add(cursor.partition, cursor.group, cursor.rank, &found.slot, None);
                self.book(job, cursor, time_limit, found);
            }
            _ => self.calendar.book(job.id(), demand, &old),
        }
    }

    /// Finds the job's earliest slot. A job preempts others only if it cannot start now otherwise.
    /// If it cannot start now even so, it is booked as if its preemptees were not running.
    fn earliest(
        &mut self,
        job: &Job,
        demand: &JobDemand,
        cursor: &GroupCursor,
    ) -> Option<PreemptingSlot<'a>> {
        let state = self.state;
        let partition = cursor.partition;
        let sharing = cursor.group.sharing;
        let from = cursor
            .not_before
            .max(self.last_starts.get(&partition.index).copied().unwrap_or_default());
        let preemptees = self.preemptees(job, partition);
        let alone = |slot| PreemptingSlot { slot, victims: Vec::new() };
        if !preemptees.is_empty() && from == state.now() {
            let found = self.calendar.try_at(demand, sharing, partition, from).map(alone);
            let found = found.or_else(|| {
                choose_victims(
                    &mut self.calendar,
                    state,
                    (demand, sharing, partition),
                    &preemptees,
                    &self.leaving,
                )
            });
            if found.is_some() {
                return found;
            }
        }
        if !cursor.may_book_ahead || cursor.group.keeps_nothing {
            let now = Some(from).filter(|from| *from == state.now())?;
            return self.calendar.try_at(demand, sharing, partition, now).map(alone);
        }
        self.calendar.absent = preemptees.iter().map(|job| job.id()).collect();
        let slot = self.calendar.earliest(demand, sharing, partition, from);
        self.calendar.absent.clear();
        slot.map(alone)
    }

    fn preemptees(&mut self, job: &Job, partition: &Partition) -> Rc<[&'a Job]> {
        let state = self.state;
        let qos = &*job.spec.qos;
        let find = || {
            let running =
                (state.config().preempt_type() != PreemptType::None).then(|| state.running());
            let mut preemptees = Vec::from_iter(running.into_iter().flatten());
            preemptees.retain(|victim| preemption::terms(state, qos, partition, victim).is_some());
            preemptees.sort_by_cached_key(|victim| preemption::preemptee_order(state, victim));
            preemptees.into()
        };
        self.preemptees.entry((partition.index, qos.to_owned())).or_insert_with(find).clone()
    }

    fn book(
        &mut self,
        job: &Job,
        cursor: &GroupCursor<'a>,
        time_limit: Minutes,
        PreemptingSlot { slot, victims }: PreemptingSlot,
    ) {
        let victims = Vec::from_iter(victims.iter().map(|it| it.id()));
        self.leaving.extend(&victims);
        let is_now = slot.span.start == self.state.now();
        // A job that waits for its victims to leave must not use up the starts of plan after plan.
        if is_now && victims.is_empty() {
            self.depth.count_start();
        } else if !is_now {
            self.depth.count_booking_ahead(job, cursor.partition);
        }
        let placement = self.enter(job, cursor.partition, &cursor.group.demand, slot);
        let start = || PlannedStart {
            placements: vec![placement],
            victims,
            score: cursor.score,
            shape: Some((cursor.group.variant.clone(), time_limit)),
        };
        self.starts.extend(is_now.then(start));
    }

    fn enter(
        &mut self,
        job: &Job,
        partition: &'a Partition,
        demand: &JobDemand,
        slot: BookedSlot,
    ) -> Placement {
        self.calendar.book(job.id(), demand, &slot);
        self.booked_ahead_in[partition.index] += u32::from(slot.span.start > self.state.now());
        if !self.state.config().backfill {
            self.last_starts.insert(partition.index, slot.span.start);
        }
        let portions = slot.portions.clone();
        self.bookings.entry(job.id()).or_insert(Booking { partition, slot });
        Placement { job: job.id(), partition: partition.index, portions }
    }

    /// Keeps nodes for the rest of a group that gets no more bookings. They are kept from the
    /// soonest that the group could start: its last booking, or the fence of another group that
    /// stopped it.
    fn fence(&mut self, cursor: &GroupCursor, is_deep: bool) {
        let &GroupCursor { partition, not_before, .. } = cursor;
        let demand = &cursor.group.demand;
        let in_reach = |node: NodePosition| {
            self.calendar.work.count(PlanWork::Filter, 1);
            self.in_service[node.0] && is_within(self.state, demand, node)
        };
        let from = match self.fenced_from {
            _ if is_deep => not_before,
            Some(fence) if fits_idle(demand, partition, self.state, in_reach) => {
                fence.max(not_before)
            }
            _ => return,
        };
        self.calendar.fence(demand, partition, from);
        self.fenced_from = Some(self.fenced_from.map_or(from, |fence| fence.min(from)));
    }

    /// Books a job behind all others and past any fence, from the time that it may begin. A
    /// partition whose rules would not start the job now is the last choice.
    fn book_last(&mut self, job: &Job) {
        let state = self.state;
        self.calendar.open_fences(&self.in_service);
        self.calendar.work = PlanBudget::default();
        let reserved = state.reservation(&job.spec.reservation);
        let reserved = reserved.filter(|it| !reserved::flags(it).flex).map(|it| it.start_ms);
        let from = state.now().max(job.spec.begin_ms.max(reserved).map(Time).unwrap_or_default());
        let partitions =
            job.partitions().iter().filter_map(|name| state.layout().find_partition(name));
        let bookings = partitions.filter(|it| starts_jobs(it)).filter_map(|partition| {
            let demand = JobDemand::new(&job.spec, &partition.config, state).of_job(state, job);
            let is_barred = obstacle(&demand, partition, state).is_some()
                || StartPermit::new(state, job, &demand, partition, state.tres_in_use()).is_err();
            let sharing = NodeSharing::new(job, Some(partition));
            let slot = self.calendar.earliest(&demand, sharing, partition, from)?;
            Some((is_barred, Booking { partition, slot }))
        });
        let first =
            bookings.min_by_key(|(is_barred, booking)| (*is_barred, booking.slot.span.start));
        self.bookings.extend(first.map(|(_, booking)| (job.id(), booking)));
    }
}

impl AsRef<[NodePortion]> for PreemptingSlot<'_> {
    fn as_ref(&self) -> &[NodePortion] {
        &self.slot.portions
    }
}
