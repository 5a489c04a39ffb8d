//! Backfill. Each waiting job, in its order, books the earliest time and nodes that those before it have
//! left. One that books the present can start, and by construction delays none of them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;

use imbl::OrdSet;
use muster_proto::v1::{Forecast, PreemptType};
use muster_slurm::syntax::hostlist;
use muster_slurm::units::{JobId, Time};

use super::calendar::{Calendar, Slot};
use super::displace::{Displacement, displace};
use super::reserved::is_within;
use super::wait::throttle_room;
use super::work::{Chore, Work};
use super::{
    Demand, Group, Permit, Portion, Rank, Tenant, Turn, dependency, fits_idle, in_service,
    obstacle, starts_jobs,
};
use crate::policy::billing::Bill;
use crate::policy::preemption;
use crate::policy::priority::Priorities;
use crate::state::{Held, Holdings, Job, NodeIndex, Partition, State};

/// How many jobs of one group are booked ahead, and how many in all.
const BOOKINGS_PER_GROUP: usize = 200;
const BOOKINGS: usize = 5000;

/// A job that has booked the present, and those that have to make way for it.
pub(super) struct Start {
    pub job: JobId,
    pub partition: usize,
    pub portions: Vec<Portion>,
    pub victims: Vec<JobId>,
    /// Its priority.
    pub score: i64,
}

/// One group in one partition.
struct Line<'a> {
    partition: &'a Partition,
    group: &'a Group,
    ranks: &'a OrdSet<Rank>,
    /// None of them starts before the one ahead.
    not_before: Time,
    booked_ahead: usize,
    /// The priority of the job whose turn it is.
    score: i64,
}

/// Of a job, or an array's next task.
struct Booking<'a> {
    partition: &'a Partition,
    slot: Slot,
}

pub(super) struct Planner<'a> {
    state: &'a State,
    /// By node.
    in_service: Vec<bool>,
    calendar: Calendar<'a>,
    /// Of running and booked jobs, as if all ran at once. So none is booked that a limit might stop.
    holdings: Holdings,
    bookings: BTreeMap<JobId, Booking<'a>>,
    starts: VecDeque<Start>,
    /// How many tasks are booked, by job and by array.
    tasks_booked: BTreeMap<JobId, u32>,
    array_booked: BTreeMap<JobId, u32>,
    booked_ahead: usize,
    /// The earliest time from which some nodes are kept for jobs that have no booking.
    fenced_from: Option<Time>,
    /// Without backfill: by partition, when the last job that was booked starts.
    last_starts: BTreeMap<usize, Time>,
    /// By partition and QOS, the running jobs that may be displaced, in the order to take them.
    prey: BTreeMap<(usize, &'a str), Rc<[&'a Job]>>,
    /// The running jobs that are stopping, or are to make way.
    leaving: BTreeSet<JobId>,
}

impl<'a> Planner<'a> {
    /// `work` is what has been spent of its budget already.
    pub fn new(state: &'a State, ready: impl Fn(&str) -> bool, work: Work) -> Self {
        let nodes = state.layout().nodes();
        let in_service = Vec::from_iter(nodes.map(|(node, _)| in_service(state, &ready, node)));
        let leaving =
            state.running().filter(|job| job.running().is_some_and(|run| run.is_leaving()));
        Self {
            state,
            calendar: Calendar::new(state, &in_service, work),
            in_service,
            holdings: state.holdings().clone(),
            bookings: BTreeMap::new(),
            starts: VecDeque::new(),
            tasks_booked: BTreeMap::new(),
            array_booked: BTreeMap::new(),
            booked_ahead: 0,
            fenced_from: None,
            last_starts: BTreeMap::new(),
            prey: BTreeMap::new(),
            leaving: leaving.map(|job| job.id()).collect(),
        }
    }

    pub fn plan(mut self, last: Option<JobId>) -> (VecDeque<Start>, BTreeMap<JobId, Forecast>) {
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
        };
        (self.starts, self.bookings.iter().map(|(id, booking)| (*id, forecast(booking))).collect())
    }

    /// Whether the job books the present, and all the work spent so far.
    pub fn books_now(mut self, job: &Job) -> (bool, Work) {
        self.book_queues(Some(job));
        (self.starts.iter().any(|start| start.job == job.id()), self.calendar.work)
    }

    /// Stopping early is safe: the jobs that are left out are behind all that were booked. So it also stops
    /// once `last` has had its turn in each of its partitions.
    fn book_queues(&mut self, last: Option<&Job>) {
        let (state, priorities) = (self.state, Priorities::new(self.state.now()));
        let in_turn = |rank: Option<&Rank>, line: Line<'a>| {
            Some((rank?.turn(state, Some(&priorities), line.partition, line.group)?, line))
        };
        let mut lines: BTreeMap<Turn, Line> = BTreeMap::new();
        for partition in state.layout().partitions().iter().filter(|it| starts_jobs(it)) {
            for (group, ranks) in state.queue(partition).groups() {
                let line = Line {
                    partition,
                    group,
                    ranks,
                    not_before: state.now(),
                    booked_ahead: 0,
                    score: 0,
                };
                lines.extend(in_turn(ranks.get_min(), line));
            }
        }
        self.calendar.work.count(Chore::Enter, lines.len());
        let mut turns_left = last.map_or(usize::MAX, |job| job.partitions().len());
        while let Some((turn, mut line)) = lines.pop_first() {
            let rank = turn.rank;
            line.score = turn.score();
            let goes_on = state.job(rank.job).is_some_and(|job| self.book_job(job, &mut line));
            turns_left -= usize::from(last.is_some_and(|job| job.id() == rank.job));
            if turns_left == 0 || self.is_spent() {
                return;
            }
            lines.extend(in_turn(line.ranks.range(rank..).nth(1).filter(|_| goes_on), line));
        }
    }

    fn is_spent(&self) -> bool {
        self.booked_ahead >= BOOKINGS || self.calendar.work.is_spent()
    }

    /// Books as many of the job's tasks as may run. Returns whether to go on to the next in its line.
    fn book_job(&mut self, job: &'a Job, line: &mut Line<'a>) -> bool {
        if job.task_count() == 1 && self.bookings.contains_key(&job.id()) {
            self.rebook(job, line);
            return true;
        }
        for _ in 0..self.unbooked_tasks(job) {
            let (state, holdings) = (self.state, self.holdings.clone());
            let Ok(permit) = Permit::new(state, job, &line.group.demand, line.partition, &holdings)
            else {
                return false;
            };
            let is_deep = line.booked_ahead == BOOKINGS_PER_GROUP || self.is_spent();
            let found = match permit
                .place(&line.group.demand, |it| (!is_deep).then(|| self.earliest(job, it, line))?)
            {
                Ok(Some(found)) => found,
                Ok(None) => {
                    self.fence(line, is_deep);
                    return false;
                }
                Err(_) => return false,
            };
            line.not_before = found.slot.span.start;
            let is_ahead = usize::from(line.not_before > state.now());
            line.booked_ahead += is_ahead;
            self.booked_ahead += is_ahead;
            self.count(job, line, &found.slot);
            self.book(job, line, found);
        }
        true
    }

    fn unbooked_tasks(&self, job: &Job) -> u32 {
        let booked = |counts: &BTreeMap<JobId, u32>, id| counts.get(&id).copied().unwrap_or(0);
        let ready = if dependency::is_by_task(job) { 1 } else { job.task_count() };
        let room = throttle_room(self.state, job) - booked(&self.array_booked, job.family());
        room.min(ready - booked(&self.tasks_booked, job.id()))
    }

    fn count(&mut self, job: &Job, line: &Line, slot: &Slot) {
        let partition = line.partition;
        *self.tasks_booked.entry(job.id()).or_default() += 1;
        *self.array_booked.entry(job.family()).or_default() += 1;
        let scopes =
            self.state.scopes(job.uid(), &job.spec, std::slice::from_ref(&partition.config.name));
        if !scopes.is_empty() {
            let bill = Bill::placed(self.state, &job.spec, partition, &slot.portions);
            let now = self.state.now();
            let expiry = now + line.group.demand.time_limit_from(now).horizon();
            let held =
                Held::running(bill.tres.clone(), bill.nodes.iter().copied(), bill.rate(), expiry);
            self.holdings.add(scopes, &held);
        }
    }

    /// A job that is booked in another of its partitions moves to this one if it starts sooner here.
    fn rebook(&mut self, job: &'a Job, line: &Line<'a>) {
        let (state, demand) = (self.state, &line.group.demand);
        let is_ahead = |it: &&Booking| it.slot.span.start > state.now();
        let Some(old) = self.bookings.get(&job.id()).filter(is_ahead).map(|it| it.slot.clone())
        else {
            return;
        };
        let Ok(permit) = Permit::new(state, job, demand, line.partition, state.holdings()) else {
            return;
        };
        self.calendar.cancel(job.id(), &old);
        match permit.place(demand, |demand| self.earliest(job, demand, line)) {
            Ok(Some(found)) if found.slot.span.start < old.span.start => {
                self.bookings.remove(&job.id());
                self.book(job, line, found);
            }
            _ => self.calendar.book(job.id(), demand, &old),
        }
    }

    /// A job that may displace others does so only if it cannot start without. If it cannot start even
    /// so, it is booked as if they were not there.
    fn earliest(&mut self, job: &'a Job, demand: &Demand, line: &Line) -> Option<Displacement<'a>> {
        let (state, partition) = (self.state, line.partition);
        let tenant = line.group.tenant;
        let from = line
            .not_before
            .max(self.last_starts.get(&partition.index).copied().unwrap_or_default());
        let (prey, alone) =
            (self.prey(job, partition), |slot| Displacement { slot, victims: Vec::new() });
        if !prey.is_empty() && from == state.now() {
            let found = self.calendar.try_at(demand, tenant, partition, from).map(alone);
            let found = found.or_else(|| {
                displace(
                    &mut self.calendar,
                    state,
                    (demand, tenant, partition),
                    &prey,
                    &self.leaving,
                )
            });
            if found.is_some() {
                return found;
            }
        }
        self.calendar.absent = prey.iter().map(|job| job.id()).collect();
        let slot = self.calendar.earliest(demand, tenant, partition, from);
        self.calendar.absent.clear();
        slot.map(alone)
    }

    fn prey(&mut self, job: &'a Job, partition: &Partition) -> Rc<[&'a Job]> {
        let (state, qos) = (self.state, &*job.spec.qos);
        let find = || {
            let running =
                (state.config().preempt_type() != PreemptType::None).then(|| state.running());
            let mut prey = Vec::from_iter(running.into_iter().flatten());
            prey.retain(|victim| preemption::terms(state, qos, partition, victim).is_some());
            prey.sort_by_cached_key(|victim| preemption::worth(state, victim));
            prey.into()
        };
        self.prey.entry((partition.index, qos)).or_insert_with(find).clone()
    }

    fn book(&mut self, job: &Job, line: &Line<'a>, Displacement { slot, victims }: Displacement) {
        let (partition, victims) =
            (line.partition, Vec::from_iter(victims.iter().map(|it| it.id())));
        self.calendar.book(job.id(), &line.group.demand, &slot);
        self.leaving.extend(&victims);
        if !self.state.config().backfill {
            self.last_starts.insert(partition.index, slot.span.start);
        }
        if slot.span.start == self.state.now() {
            let portions = slot.portions.clone();
            self.starts.push_back(Start {
                job: job.id(),
                partition: partition.index,
                portions,
                victims,
                score: line.score,
            });
        }
        self.bookings.entry(job.id()).or_insert(Booking { partition, slot });
    }

    /// The rest of a line gets no bookings, so it keeps its nodes from the soonest that it could start:
    /// after its last booking or, if it ran into another line's fence, from there.
    fn fence(&mut self, line: &Line, is_deep: bool) {
        let (&Line { partition, not_before, .. }, demand) = (line, &line.group.demand);
        let in_reach = |node: NodeIndex| {
            self.calendar.work.count(Chore::Sift, 1);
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

    /// Books a job behind all others, past any fence, from the time that it may begin. A partition
    /// that would not start it now is its last choice.
    fn book_last(&mut self, job: &Job) {
        let state = self.state;
        self.calendar.open_fences(&self.in_service);
        self.calendar.work = Work::default();
        let reserved = state.reservation(&job.spec.reservation).map(|it| it.start_ms);
        let from = state.now().max(job.spec.begin_ms.max(reserved).map(Time).unwrap_or_default());
        let partitions =
            job.partitions().iter().filter_map(|name| state.layout().find_partition(name));
        let bookings = partitions.filter(|it| starts_jobs(it)).filter_map(|partition| {
            let demand = Demand::new(&job.spec, &partition.config, state);
            let is_barred = obstacle(&demand, partition, state).is_some()
                || Permit::new(state, job, &demand, partition, state.holdings()).is_err();
            let tenant = Tenant::new(job, Some(partition));
            let slot = self.calendar.earliest(&demand, tenant, partition, from)?;
            Some((is_barred, Booking { partition, slot }))
        });
        let first = bookings.min_by_key(|(is_barred, it)| (*is_barred, it.slot.span.start));
        self.bookings.extend(first.map(|(_, booking)| (job.id(), booking)));
    }
}

impl AsRef<[Portion]> for Displacement<'_> {
    fn as_ref(&self) -> &[Portion] {
        &self.slot.portions
    }
}
