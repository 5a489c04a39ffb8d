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

use super::given_lists::GivenLists;
use super::soft_state::PresenceByNode;
use crate::facts::{Job, JobEnd, JobPhase};
use crate::index::{
    GroupRank, Ineligibility, JobDemand, JobVariant, NodePortion, NodePosition, Partition,
    PartitionObstacle, QueueGroup, barrier, fits_idle, is_maintenance, is_open, is_within,
    kept_until, obstacle, place, reserved,
};
use crate::policy::priority::Priorities;
use crate::schedule::{PolicyVeto, StartPermit, all_wait_since, has_licenses};
use crate::state::State;

/// The most entries in each of the larger caches. One entry may list every node.
const REMEMBERED: usize = 4096;
/// The reason of a job that is first in line after the loss of a node, and waits for nodes.
const EXPEDITED: &str = "ExpeditedRequeue";
const NODES_UNAVAILABLE: &str =
    "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions";

/// What keeps a job out of a partition, other than the jobs that are on its nodes or ahead of it.
pub(super) enum PartitionBarrier<'a> {
    Closed(PartitionState),
    Obstacle(PartitionObstacle),
    Veto(PolicyVeto<'a>),
    Reserved(Option<&'a Reservation>),
    /// Holds the nodes that are kept for expedited jobs, as a host list, and the last end of that.
    Kept(String, Time),
    /// Holds the required nodes that are unavailable, as a host list.
    Unavailable(String),
}

impl PartitionBarrier<'_> {
    fn reason(self, demand: &JobDemand) -> String {
        let reason = match self {
            Self::Closed(PartitionState::Down) => "PartitionDown",
            Self::Closed(_) => "PartitionInactive",
            Self::Obstacle(obstacle) => obstacle.reason(demand),
            Self::Veto(veto) => return veto.reason(),
            _ if demand.expedited.is_some() => EXPEDITED,
            Self::Kept(..) => "ReqNodeNotAvail, Kept for an expedited job",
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

pub(super) struct PendingReasons<'a> {
    state: &'a State,
    presence: &'a PresenceByNode,
    now: Time,
    pub cache: ViewCache,
}

/// Results that were worked out for some jobs and hold for others, at one moment of one state.
pub struct ViewCache {
    pub(super) priorities: Priorities,
    pub(super) lists: GivenLists,
    /// By partition and reservation: the job that the next free resources go to.
    first_in_line: BTreeMap<(usize, String), Option<JobId>>,
    /// Keyed by the partition's index and the group.
    barriers: BTreeMap<(usize, QueueGroup), Option<String>>,
    /// Keyed first by the partition's index.
    placements: RefCell<BTreeMap<(usize, NodeAvailability, JobDemand), Option<Placement>>>,
    /// Indexed by node.
    in_service: OnceCell<Vec<OnceCell<bool>>>,
}

type Placement = Arc<[NodePortion]>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum NodeAvailability {
    Free,
    Idle,
}

impl ViewCache {
    pub fn new(now: Time) -> Self {
        Self {
            priorities: Priorities::new(now),
            lists: GivenLists::default(),
            first_in_line: BTreeMap::new(),
            barriers: BTreeMap::new(),
            placements: RefCell::default(),
            in_service: OnceCell::new(),
        }
    }
}

impl<'a> PendingReasons<'a> {
    pub fn new(state: &'a State, presence: &'a PresenceByNode, now: Time) -> Self {
        Self { state, presence, now, cache: ViewCache::new(now) }
    }

    /// The components of a heterogeneous job wait for the same thing.
    pub fn of(&mut self, job: &Job) -> String {
        let state = self.state;
        let waiting =
            job.component_ids().filter(|_| job.is_pending()).filter_map(|id| state.job(id));
        let reasons = waiting.filter(|it| it.is_pending()).map(|it| self.alone(it));
        let telling = reasons.min_by_key(|reason| ["Priority", "Resources"].contains(&&**reason));
        telling.unwrap_or_else(|| self.alone(job))
    }

    fn alone(&mut self, job: &Job) -> String {
        let reason = match &job.phase {
            JobPhase::Running(_) => held(job.hold),
            JobPhase::Ended(end) => ended(job, end),
            JobPhase::Pending => match self.state.eligibility(job) {
                Ok(ready) if all_wait_since(self.state).is_some_and(|it| it <= ready.since) => {
                    "None"
                }
                Ok(_) => return self.queued(job),
                Err(Ineligibility::Held) => held(job.hold),
                Err(Ineligibility::Dependency(_)) if self.state.is_never_satisfied(job) => {
                    "DependencyNeverSatisfied"
                }
                Err(Ineligibility::Dependency(_)) => "Dependency",
                Err(Ineligibility::Begin(_)) => "BeginTime",
                Err(Ineligibility::Reservation(_)) => "Reservation",
                Err(Ineligibility::NoReservation)
                    if self
                        .state
                        .reservation(&job.spec.reservation)
                        .is_some_and(reserved::has_ended) =>
                {
                    "Reservation"
                }
                Err(Ineligibility::NoReservation) => "ReservationDeleted",
                Err(Ineligibility::Throttle) => "JobArrayTaskLimit",
            },
        };
        reason.to_owned()
    }

    /// The reason in the first partition where nothing bars the job, or else in the job's first
    /// partition.
    fn queued(&mut self, job: &Job) -> String {
        let layout = self.state.layout();
        let mut first = None;
        for partition in job.partitions().iter().filter_map(|name| layout.find_partition(name)) {
            match self.barrier_of_group(job, partition) {
                None if self.state.expedited().get(job.id()).is_some() => {
                    return EXPEDITED.to_owned();
                }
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
        let key =
            (partition.index, QueueGroup::new(self.state, job, partition, JobVariant::default()));
        if let Some(known) = self.cache.barriers.get(&key) {
            return known.clone();
        }
        let found = self.barred(job, &key.1.demand, partition).map(|it| it.reason(&key.1.demand));
        if self.cache.barriers.len() == REMEMBERED {
            self.cache.barriers.clear();
        }
        self.cache.barriers.insert(key, found.clone());
        found
    }

    pub fn barred<'b>(
        &self,
        job: &'b Job,
        demand: &JobDemand,
        partition: &'b Partition,
    ) -> Option<PartitionBarrier<'b>>
    where
        'a: 'b,
    {
        Some(match (partition.config.state(), obstacle(demand, partition, self.state)) {
            (closed @ (PartitionState::Down | PartitionState::Inactive), _) => {
                PartitionBarrier::Closed(closed)
            }
            (_, Some(obstacle)) if obstacle != PartitionObstacle::Licenses => {
                PartitionBarrier::Obstacle(obstacle)
            }
            _ if let Some(veto) = self.veto(job, demand, partition) => PartitionBarrier::Veto(veto),
            _ if !has_licenses(self.state, demand) => {
                PartitionBarrier::Obstacle(PartitionObstacle::Licenses)
            }
            _ if self.has_nodes(demand, partition) => return None,
            _ => self.missing_nodes(demand, partition),
        })
    }

    fn missing_nodes(&self, demand: &JobDemand, partition: &Partition) -> PartitionBarrier<'a> {
        let state = self.state;
        let span = reserved::span(self.state, demand, self.now);
        let in_reach = |node| self.in_service(node) && is_within(state, demand, node);
        if fits_idle(demand, partition, state, in_reach) {
            let barriers =
                partition.nodes.iter().filter_map(|it| barrier(state, demand, *it, &span));
            let reservation = barriers.max_by_key(|it| is_maintenance(it));
            let kept = partition.nodes.iter().filter_map(|node| {
                Some((&state.layout().node(*node).name, kept_until(state, demand, *node)?))
            });
            let (names, ends): (Vec<_>, Vec<_>) = kept.unzip();
            return match ends.into_iter().max().filter(|_| reservation.is_none()) {
                Some(until) => PartitionBarrier::Kept(hostlist::fold(names), until),
                None => PartitionBarrier::Reserved(reservation),
            };
        }
        let missing = demand.required.iter().filter(|node| !self.in_service(**node));
        PartitionBarrier::Unavailable(hostlist::fold(
            missing.map(|node| &state.layout().node(*node).name),
        ))
    }

    fn first_in_line(&mut self, partition: &Partition, reservation: &str) -> Option<JobId> {
        let state = self.state;
        let key = (partition.index, reservation.to_owned());
        if !self.cache.first_in_line.contains_key(&key) {
            let groups = state.queue(partition).groups().filter(|(it, _)| {
                it.demand.reservation == reservation && !it.variant.is_optional()
            });
            let turn = |group, rank: &GroupRank| {
                rank.turn(state, Some(&self.cache.priorities), partition, group)
            };
            let group_fronts =
                groups.filter_map(|(group, ranks)| Some((turn(group, ranks.get_min()?)?, group)));
            let mut group_fronts = BinaryHeap::from_iter(group_fronts.map(Reverse));
            let first = std::iter::from_fn(|| Some(group_fronts.pop()?.0)).find(|(turn, group)| {
                state
                    .job(turn.rank.job)
                    .is_some_and(|job| self.barred(job, &group.demand, partition).is_none())
            });
            self.cache.first_in_line.insert(key.clone(), first.map(|(turn, _)| turn.rank.job));
        }
        self.cache.first_in_line[&key]
    }

    /// Checks the limits against the job's request, and then against its placement: on free
    /// resources if it fits there, and otherwise on idle nodes.
    fn veto<'b>(
        &self,
        job: &'b Job,
        demand: &JobDemand,
        partition: &'b Partition,
    ) -> Option<PolicyVeto<'b>>
    where
        'a: 'b,
    {
        let permit =
            match StartPermit::new(self.state, job, demand, partition, self.state.tres_in_use()) {
                Ok(permit) => Some(permit).filter(StartPermit::has_limits)?,
                Err(veto) => return Some(veto),
            };
        let has_room = self.placement(demand, partition, NodeAvailability::Free).is_some();
        let room = if has_room { NodeAvailability::Free } else { NodeAvailability::Idle };
        permit.place(demand, |demand| self.placement(demand, partition, room)).err()
    }

    /// The placement that the job would get. The time limit and the deadline have no effect on it.
    fn placement(
        &self,
        demand: &JobDemand,
        partition: &Partition,
        room: NodeAvailability,
    ) -> Option<Placement> {
        let state = self.state;
        let least = demand.least().cpus;
        let load = |node| match room {
            NodeAvailability::Free => state.room_for(least, node),
            NodeAvailability::Idle => Some(state.layout().capacity(node).clone()),
        };
        let open = |node| load(node).filter(|_| self.in_service(node));
        let find = || place(demand, partition, state, open).map(Placement::from);
        let timeless = JobDemand { time_limit: Minutes(0), deadline: None, ..demand.clone() };
        let key = (partition.index, room, timeless);
        let mut placements = self.cache.placements.borrow_mut();
        if placements.len() == REMEMBERED {
            placements.clear();
        }
        placements.entry(key).or_insert_with(find).clone()
    }

    fn has_nodes(&self, demand: &JobDemand, partition: &Partition) -> bool {
        let span = reserved::span(self.state, demand, self.now);
        let open = |node| self.in_service(node) && is_open(self.state, demand, node, &span);
        fits_idle(demand, partition, self.state, open)
    }

    pub fn in_service(&self, node: NodePosition) -> bool {
        let unknown = || vec![OnceCell::new(); self.state.config().nodes.len()];
        *self.cache.in_service.get_or_init(unknown)[node.0].get_or_init(|| {
            self.state
                .takes_jobs(node, |name| self.presence.get(name).is_some_and(|it| it.responding))
        })
    }
}

pub(super) fn held(hold: Hold) -> &'static str {
    match hold {
        Hold::None => "",
        Hold::User | Hold::SpecialExit => "JobHeldUser",
        Hold::Admin => "JobHeldAdmin",
        Hold::RequeueLimit => "JobHoldMaxRequeue",
        Hold::Requeued | Hold::RequeuedSpecial => "job requeued in held state",
        Hold::PrologFailed => "launch failed requeued held",
    }
}

fn ended(job: &Job, end: &JobEnd) -> &'static str {
    let never_ran = end.outcome.as_ref().is_some_and(|it| it.kind() == outcome::Kind::JobFault);
    match (end.state, end.stop.as_ref().map(|stop| stop.cause())) {
        (JobState::Failed, _) if never_ran => "JobLaunchFailure",
        (JobState::Failed, _) => "NonZeroExitCode",
        (_, Some(Cause::Abandoned)) => "InactiveLimit",
        (_, Some(Cause::IdleGpus)) => "IdleGpus",
        (_, Some(Cause::DependencyFailed)) => "DependencyNeverSatisfied",
        (JobState::Deadline, _) => "DeadLine",
        (JobState::Timeout, _) => "TimeLimit",
        (JobState::OutOfMemory, _) => "OutOfMemory",
        (JobState::NodeFail, _) => "NodeDown",
        _ if end.run.is_none() => held(job.hold),
        _ => "",
    }
}
