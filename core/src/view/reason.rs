//! Why a job waits, or why it failed, in Slurm's words.

use std::cell::{OnceCell, RefCell};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use muster_proto::v1::partition_config::State as PartitionState;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Hold, JobState, Reservation, outcome};
use muster_slurm::syntax::hostlist;
use muster_slurm::units::{JobId, Minutes, Time};

use super::Presence;
use crate::policy::priority::Priorities;
use crate::schedule::reserved::{self, barrier, is_maintenance, is_open, is_within};
use crate::schedule::{
    Demand, Group, Obstacle, Permit, Portion, Rank, Veto, Wait, dependency, fits_idle,
    has_licenses, obstacle, place, wait,
};
use crate::state::{End, Job, NodeIndex, Partition, Phase, State};

/// Of each kind of finding. One may list every node.
const REMEMBERED: usize = 4096;
const NODES_UNAVAILABLE: &str =
    "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions";

/// What keeps a job out of a partition, other than the jobs that are on its nodes or ahead of it.
pub(super) enum Barrier<'a> {
    Closed(PartitionState),
    Obstacle(Obstacle),
    Veto(Veto<'a>),
    Reserved(Option<&'a Reservation>),
    /// With those that it requires, as a host list.
    Unavailable(String),
}

impl Barrier<'_> {
    fn reason(self, demand: &Demand) -> String {
        let reason = match self {
            Self::Closed(PartitionState::Down) => "PartitionDown",
            Self::Closed(_) => "PartitionInactive",
            Self::Obstacle(obstacle) => obstacle.reason(demand),
            Self::Veto(veto) => return veto.reason(),
            Self::Reserved(Some(it)) if is_maintenance(it) => {
                "ReqNodeNotAvail, Reserved for maintenance"
            }
            Self::Reserved(_) => "ReqNodeNotAvail, May be reserved for other job",
            Self::Unavailable(none) if none.is_empty() => NODES_UNAVAILABLE,
            Self::Unavailable(missing) => {
                return format!("ReqNodeNotAvail, UnavailableNodes:{missing}");
            }
        };
        reason.to_owned()
    }
}

pub(super) struct Reasons<'a> {
    state: &'a State,
    presence: &'a Presence,
    now: Time,
    pub findings: Findings,
}

/// What has been worked out for some jobs and holds for others, at one moment of one state.
pub struct Findings {
    pub(super) priorities: Priorities,
    pub(super) lists: super::given_lists::GivenLists,
    /// By partition and reservation: the job that the next free resources go to.
    first_in_line: BTreeMap<(usize, String), Option<JobId>>,
    /// By partition.
    barriers: BTreeMap<(usize, Group), Option<String>>,
    /// By partition.
    placements: RefCell<BTreeMap<(usize, Room, Demand), Option<Placement>>>,
    /// By node.
    in_service: OnceCell<Vec<OnceCell<bool>>>,
}

type Placement = Arc<[Portion]>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Room {
    Free,
    Idle,
}

impl Findings {
    pub fn new(now: Time) -> Self {
        let (lists, first_in_line, barriers, placements, in_service) = Default::default();
        Self {
            priorities: Priorities::new(now),
            lists,
            first_in_line,
            barriers,
            placements,
            in_service,
        }
    }
}

impl<'a> Reasons<'a> {
    pub fn new(state: &'a State, presence: &'a Presence, now: Time) -> Self {
        Self { state, presence, now, findings: Findings::new(now) }
    }

    pub fn of(&mut self, job: &Job) -> String {
        let reason = match &job.phase {
            Phase::Running(_) => held(job.hold),
            Phase::Ended(end) => ended(job, end),
            Phase::Pending => match wait(self.state, job) {
                Ok(_) => return self.queued(job),
                Err(Wait::Held) => held(job.hold),
                Err(Wait::Dependency(_)) if dependency::is_hopeless(self.state, job) => {
                    "DependencyNeverSatisfied"
                }
                Err(Wait::Dependency(_)) => "Dependency",
                Err(Wait::Begin(_)) => "BeginTime",
                Err(Wait::Reservation(_)) => "Reservation",
                Err(Wait::NoReservation) => "ReservationDeleted",
                Err(Wait::Throttle) => "JobArrayTaskLimit",
            },
        };
        reason.to_owned()
    }

    /// The reason in the first partition where the job is in line, or else in its first.
    fn queued(&mut self, job: &Job) -> String {
        let layout = self.state.layout();
        let mut first = None;
        for partition in job.partitions().iter().filter_map(|name| layout.find_partition(name)) {
            match self.barrier_of_group(job, partition) {
                None if self.first_in_line(partition, &job.spec.reservation) == Some(job.id()) => {
                    return "Resources".to_owned();
                }
                None => return "Priority".to_owned(),
                Some(barrier) => drop(first.get_or_insert(barrier)),
            }
        }
        first.unwrap_or_default()
    }

    fn barrier_of_group(&mut self, job: &Job, partition: &Partition) -> Option<String> {
        let key = (
            partition.index,
            Group::new(job, partition, Demand::new(&job.spec, &partition.config, self.state)),
        );
        if let Some(known) = self.findings.barriers.get(&key) {
            return known.clone();
        }
        let found = self.barred(job, &key.1.demand, partition).map(|it| it.reason(&key.1.demand));
        if self.findings.barriers.len() == REMEMBERED {
            self.findings.barriers.clear();
        }
        self.findings.barriers.insert(key, found.clone());
        found
    }

    pub fn barred<'b>(
        &self,
        job: &'b Job,
        demand: &Demand,
        partition: &'b Partition,
    ) -> Option<Barrier<'b>>
    where
        'a: 'b,
    {
        Some(match (partition.config.state(), obstacle(demand, partition, self.state)) {
            (closed @ (PartitionState::Down | PartitionState::Inactive), _) => {
                Barrier::Closed(closed)
            }
            (_, Some(obstacle)) if obstacle != Obstacle::Licenses => Barrier::Obstacle(obstacle),
            _ if let Some(veto) = self.veto(job, demand, partition) => Barrier::Veto(veto),
            _ if !has_licenses(self.state, demand) => Barrier::Obstacle(Obstacle::Licenses),
            _ if self.has_nodes(demand, partition) => return None,
            _ => self.missing_nodes(demand, partition),
        })
    }

    fn missing_nodes(&self, demand: &Demand, partition: &Partition) -> Barrier<'a> {
        let (state, span) = (self.state, reserved::span(self.state, demand, self.now));
        let in_reach = |node| self.in_service(node) && is_within(state, demand, node);
        if fits_idle(demand, partition, state, in_reach) {
            let barriers =
                partition.nodes.iter().filter_map(|it| barrier(state, demand, *it, &span));
            return Barrier::Reserved(barriers.max_by_key(|it| is_maintenance(it)));
        }
        let missing = demand.required.iter().filter(|node| !self.in_service(**node));
        Barrier::Unavailable(hostlist::fold(missing.map(|node| &state.layout().node(*node).name)))
    }

    fn first_in_line(&mut self, partition: &Partition, reservation: &str) -> Option<JobId> {
        let (state, key) = (self.state, (partition.index, reservation.to_owned()));
        if !self.findings.first_in_line.contains_key(&key) {
            let groups = state
                .queue(partition)
                .groups()
                .filter(|(it, _)| it.demand.reservation == reservation);
            let turn = |group, rank: &Rank| {
                rank.turn(state, Some(&self.findings.priorities), partition, group)
            };
            let heads =
                groups.filter_map(|(group, ranks)| Some((turn(group, ranks.get_min()?)?, group)));
            let mut heads = BinaryHeap::from_iter(heads.map(Reverse));
            let first = std::iter::from_fn(|| Some(heads.pop()?.0)).find(|(turn, group)| {
                state
                    .job(turn.rank.job)
                    .is_some_and(|job| self.barred(job, &group.demand, partition).is_none())
            });
            self.findings.first_in_line.insert(key.clone(), first.map(|(turn, _)| turn.rank.job));
        }
        self.findings.first_in_line[&key]
    }

    /// A limit on what the job asks for or, failing that, on what it would be given: now or, if
    /// there is no room, on idle nodes.
    fn veto<'b>(&self, job: &'b Job, demand: &Demand, partition: &'b Partition) -> Option<Veto<'b>>
    where
        'a: 'b,
    {
        let permit = match Permit::new(self.state, job, demand, partition, self.state.holdings()) {
            Ok(permit) => Some(permit).filter(Permit::has_limits)?,
            Err(veto) => return Some(veto),
        };
        let has_room = self.placement(demand, partition, Room::Free).is_some();
        let room = if has_room { Room::Free } else { Room::Idle };
        permit.place(demand, |demand| self.placement(demand, partition, room)).err()
    }

    /// What the job would be given. Time has no bearing on that.
    fn placement(&self, demand: &Demand, partition: &Partition, room: Room) -> Option<Placement> {
        let (state, least) = (self.state, demand.least().cpus);
        let load = |node| match room {
            Room::Free => state.room_for(least, node),
            Room::Idle => Some(state.layout().capacity(node).clone()),
        };
        let open = |node| load(node).filter(|_| self.in_service(node));
        let find = || place(demand, partition, state, open).map(Placement::from);
        let timeless = Demand { time_limit: Minutes(0), deadline: None, ..demand.clone() };
        let key = (partition.index, room, timeless);
        let mut placements = self.findings.placements.borrow_mut();
        if placements.len() == REMEMBERED {
            placements.clear();
        }
        placements.entry(key).or_insert_with(find).clone()
    }

    fn has_nodes(&self, demand: &Demand, partition: &Partition) -> bool {
        let span = reserved::span(self.state, demand, self.now);
        let open = |node| self.in_service(node) && is_open(self.state, demand, node, &span);
        fits_idle(demand, partition, self.state, open)
    }

    pub fn in_service(&self, node: NodeIndex) -> bool {
        let unknown = || vec![OnceCell::new(); self.state.config().nodes.len()];
        *self.findings.in_service.get_or_init(unknown)[node.0].get_or_init(|| {
            let name = &self.state.layout().node(node).name;
            self.state.outage(name).is_none()
                && self.presence.get(name).is_some_and(|heard| heard.responding)
        })
    }
}

fn held(hold: Hold) -> &'static str {
    match hold {
        Hold::None => "",
        Hold::User | Hold::SpecialExit => "JobHeldUser",
        Hold::Admin => "JobHeldAdmin",
        Hold::RequeueLimit => "JobHoldMaxRequeue",
        Hold::Requeued | Hold::RequeuedSpecial => "job requeued in held state",
        Hold::PrologFailed => "launch failed requeued held",
    }
}

fn ended(job: &Job, end: &End) -> &'static str {
    let never_ran = end.outcome.as_ref().is_some_and(|it| it.kind() == outcome::Kind::JobFault);
    match (end.state, end.stop.as_ref().map(|stop| stop.cause())) {
        (JobState::Failed, _) if never_ran => "JobLaunchFailure",
        (JobState::Failed, _) => "NonZeroExitCode",
        (_, Some(Cause::Abandoned)) => "InactiveLimit",
        (_, Some(Cause::DependencyFailed)) => "DependencyNeverSatisfied",
        (JobState::Deadline, _) => "DeadLine",
        (JobState::Timeout, _) => "TimeLimit",
        (JobState::OutOfMemory, _) => "OutOfMemory",
        (JobState::NodeFail, _) => "NodeDown",
        _ if end.run.is_none() => held(job.hold),
        _ => "",
    }
}
