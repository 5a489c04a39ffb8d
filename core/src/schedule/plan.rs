//! Backfill. Each waiting job, in its order, books the earliest time and nodes that those before it have
//! left. One that books the present can start, and by construction delays none of them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use imbl::OrdSet;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Forecast, JobSpec};

use super::calendar::{Calendar, Slot, WORK};
use super::queue::Turn;
use super::reserved::{self, is_open, is_within};
use super::wait::throttle_room;
use super::{
    Demand, Portion, Rank, dependency, fits_idle, has_licenses, in_service, start, starts_jobs,
};
use crate::state::{Job, Partition, State};
use crate::syntax::hostlist;
use crate::units::{JobId, Time};

/// How long after it was made a plan may be acted on. Every booking is this much longer than its job.
pub const SLACK: Duration = Duration::from_secs(3);
/// How many jobs of one shape are booked ahead, and how many in all.
const BOOKINGS_PER_SHAPE: usize = 200;
const BOOKINGS: usize = 5000;

pub type Forecasts = Arc<BTreeMap<JobId, Forecast>>;

pub struct Plan {
    /// The snapshot that it was made on.
    basis: State,
    starts: VecDeque<Start>,
    pub forecasts: Forecasts,
}

struct Start {
    job: JobId,
    spec: Arc<JobSpec>,
    partition: usize,
    portions: Vec<Portion>,
}

impl Plan {
    /// With `also`, that job is forecast even if the plan stops short of it.
    pub fn new(state: &State, ready: impl Fn(&str) -> bool, also: Option<JobId>) -> Self {
        let mut planner = Planner::new(state, &ready);
        planner.book_queues();
        if let Some(job) =
            also.filter(|id| !planner.bookings.contains_key(id)).and_then(|id| state.job(id))
        {
            planner.book_last(job);
        }
        let forecasts = planner.bookings.iter().map(|(id, booking)| (*id, booking.forecast(state)));
        Self {
            basis: state.clone(),
            forecasts: Arc::new(forecasts.collect()),
            starts: planner.starts,
        }
    }

    /// The events that start the plan's next job, if `state` still allows. Apply them before asking for more.
    pub fn next(&mut self, state: &State, ready: impl Fn(&str) -> bool) -> Option<Vec<Kind>> {
        let is_current = state.now() <= self.basis.now() + SLACK
            && std::ptr::eq(state.config(), self.basis.config());
        let mut starts = std::iter::from_fn(|| self.starts.pop_front()).filter(|_| is_current);
        starts.find_map(|Start { job, spec, partition, portions }| {
            let job = state.job(job).filter(|job| job.is_pending() && job.spec == spec)?;
            let partition = &state.layout().partitions()[partition];
            let demand = Demand::new(&spec, &partition.config, state.layout());
            let span = reserved::span(state, &demand, state.now());
            let is_free = |Portion { node, load, .. }: &Portion| {
                in_service(state, &ready, *node)
                    && is_open(state, &demand, *node, &span)
                    && state.free(*node).covers(load)
            };
            (has_licenses(state, &demand) && portions.iter().all(is_free)).then_some(())?;
            start(state, job, partition, &portions, true)
        })
    }
}

/// The waiting jobs of one shape in one partition.
struct Line<'a> {
    partition: &'a Partition,
    demand: &'a Demand,
    ranks: &'a OrdSet<Rank>,
    /// None of them starts before the one ahead.
    not_before: Time,
    booked_ahead: usize,
}

/// Of a job, or an array's next task.
struct Booking<'a> {
    partition: &'a Partition,
    slot: Slot,
}

impl Booking<'_> {
    fn forecast(&self, state: &State) -> Forecast {
        let portions = self.slot.portions.iter();
        Forecast {
            start_ms: self.slot.span.start.0,
            partition: self.partition.config.name.clone(),
            nodes: hostlist::fold(portions.clone().map(|it| &state.layout().node(it.node).name)),
            cpus: portions.map(|portion| portion.load.cpus).sum(),
        }
    }
}

struct Planner<'a, R> {
    state: &'a State,
    ready: &'a R,
    calendar: Calendar<'a>,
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
}

impl<'a, R: Fn(&str) -> bool> Planner<'a, R> {
    fn new(state: &'a State, ready: &'a R) -> Self {
        Self {
            state,
            ready,
            calendar: Calendar::new(state, |node| in_service(state, ready, node)),
            bookings: BTreeMap::new(),
            starts: VecDeque::new(),
            tasks_booked: BTreeMap::new(),
            array_booked: BTreeMap::new(),
            booked_ahead: 0,
            fenced_from: None,
            last_starts: BTreeMap::new(),
        }
    }

    /// Stopping early is safe: the jobs that are left out are behind all that were booked.
    fn book_queues(&mut self) {
        let state = self.state;
        let mut lines: BTreeMap<Turn, Line> = BTreeMap::new();
        for partition in state.layout().partitions().iter().filter(|it| starts_jobs(it)) {
            for (demand, ranks) in state.queue(partition).groups() {
                let line =
                    Line { partition, demand, ranks, not_before: state.now(), booked_ahead: 0 };
                lines.extend(ranks.get_min().map(|rank| (rank.turn(partition, state), line)));
            }
        }
        while let Some((Turn { rank, .. }, mut line)) = lines.pop_first() {
            let goes_on = state.job(rank.job).is_some_and(|job| self.book_job(job, &mut line));
            if self.is_spent() {
                return;
            }
            let next = line.ranks.range(rank..).nth(1).filter(|_| goes_on);
            lines.extend(next.map(|rank| (rank.turn(line.partition, state), line)));
        }
    }

    fn is_spent(&self) -> bool {
        self.booked_ahead >= BOOKINGS || self.calendar.work > WORK
    }

    /// Books as many of the job's tasks as may run. Returns whether to go on to the next in its line.
    fn book_job(&mut self, job: &Job, line: &mut Line<'a>) -> bool {
        if job.task_count() == 1 && self.bookings.contains_key(&job.id()) {
            self.rebook(job, line);
            return true;
        }
        for _ in 0..self.unbooked_tasks(job) {
            let is_deep = line.booked_ahead == BOOKINGS_PER_SHAPE || self.is_spent();
            let Some(slot) = (!is_deep).then(|| self.earliest(line)).flatten() else {
                self.fence(line, is_deep);
                return false;
            };
            line.not_before = slot.span.start;
            let is_ahead = usize::from(slot.span.start > self.state.now());
            line.booked_ahead += is_ahead;
            self.booked_ahead += is_ahead;
            *self.tasks_booked.entry(job.id()).or_default() += 1;
            *self.array_booked.entry(job.family()).or_default() += 1;
            self.book(job, line.partition, line.demand, slot);
        }
        true
    }

    fn unbooked_tasks(&self, job: &Job) -> u32 {
        let booked = |counts: &BTreeMap<JobId, u32>, id| counts.get(&id).copied().unwrap_or(0);
        let ready = if dependency::is_by_task(job) { 1 } else { job.task_count() };
        let room = throttle_room(self.state, job) - booked(&self.array_booked, job.family());
        room.min(ready - booked(&self.tasks_booked, job.id()))
    }

    /// A job that is booked in another of its partitions moves to this one if it starts sooner here.
    fn rebook(&mut self, job: &Job, line: &Line<'a>) {
        let is_ahead = |it: &&Booking| it.slot.span.start > self.state.now();
        let Some(old) = self.bookings.get(&job.id()).filter(is_ahead).map(|it| it.slot.clone())
        else {
            return;
        };
        self.calendar.cancel(job.id(), &old);
        match self.earliest(line).filter(|slot| slot.span.start < old.span.start) {
            Some(slot) => {
                self.bookings.remove(&job.id());
                self.book(job, line.partition, line.demand, slot);
            }
            None => self.calendar.book(job.id(), line.demand, &old),
        }
    }

    fn earliest(&mut self, line: &Line) -> Option<Slot> {
        let in_order = self.last_starts.get(&line.partition.index).copied().unwrap_or_default();
        self.calendar.earliest(line.demand, line.partition, line.not_before.max(in_order))
    }

    fn book(&mut self, job: &Job, partition: &'a Partition, demand: &Demand, slot: Slot) {
        self.calendar.book(job.id(), demand, &slot);
        if !self.state.config().backfill {
            self.last_starts.insert(partition.index, slot.span.start);
        } else if slot.span.start == self.state.now() {
            let (spec, portions) = (job.spec.clone(), slot.portions.clone());
            self.starts.push_back(Start {
                job: job.id(),
                spec,
                partition: partition.index,
                portions,
            });
        }
        self.bookings.entry(job.id()).or_insert(Booking { partition, slot });
    }

    /// The rest of a line gets no bookings, so it keeps its nodes from the soonest that it could start:
    /// after its last booking or, if it ran into another line's fence, from there.
    fn fence(&mut self, line: &Line, is_deep: bool) {
        let Line { partition, demand, not_before, .. } = *line;
        let in_reach =
            |node| in_service(self.state, self.ready, node) && is_within(self.state, demand, node);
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

    /// Books a job behind all others, past any fence, from the time that it may begin.
    fn book_last(&mut self, job: &Job) {
        let (state, layout) = (self.state, self.state.layout());
        self.calendar.open_fences(|node| in_service(state, self.ready, node));
        let reserved = state.reservation(&job.spec.reservation).map(|it| it.start_ms);
        let from = state.now().max(job.spec.begin_ms.max(reserved).map(Time).unwrap_or_default());
        let partitions = job.partitions().iter().filter_map(|name| layout.find_partition(name));
        let bookings = partitions.filter(|it| starts_jobs(it)).filter_map(|partition| {
            let demand = Demand::new(&job.spec, &partition.config, layout);
            Some(Booking { partition, slot: self.calendar.earliest(&demand, partition, from)? })
        });
        let first = bookings.min_by_key(|booking| booking.slot.span.start);
        self.bookings.extend(first.map(|booking| (job.id(), booking)));
    }
}
