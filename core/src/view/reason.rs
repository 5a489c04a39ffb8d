//! Why a job waits, or why it failed, in Slurm's words.

use std::collections::BTreeMap;

use muster_proto::v1::partition_config::State as PartitionState;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::{Hold, JobState, outcome};

use super::Presence;
use crate::policy::entitlement::Bar;
use crate::policy::priority::Priorities;
use crate::schedule::reserved::{self, barrier, is_maintenance, is_open, is_within};
use crate::schedule::{
    Demand, Obstacle, Permit, Rank, Veto, Wait, dependency, fits_idle, has_licenses, obstacle,
    place, wait,
};
use crate::state::{End, Job, Load, NodeIndex, Partition, Phase, State};
use crate::syntax::hostlist;
use crate::units::{JobId, Time};

const NODES_UNAVAILABLE: &str =
    "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions";

pub(super) struct Reasons<'a> {
    state: &'a State,
    presence: &'a Presence,
    now: Time,
    pub priorities: Priorities,
    /// By partition and reservation: the job that the next free resources go to.
    first_in_line: BTreeMap<(usize, String), Option<JobId>>,
}

impl<'a> Reasons<'a> {
    pub fn new(state: &'a State, presence: &'a Presence, now: Time) -> Self {
        Self {
            state,
            presence,
            now,
            priorities: Priorities::new(now),
            first_in_line: BTreeMap::new(),
        }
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
            let demand = Demand::new(&job.spec, &partition.config, self.state);
            match self.barred(job, &demand, partition) {
                None if self.first_in_line(partition, &demand.reservation) == Some(job.id()) => {
                    return "Resources".to_owned();
                }
                None => return "Priority".to_owned(),
                Some(reason) => drop(first.get_or_insert(reason)),
            }
        }
        first.unwrap_or_default()
    }

    /// What keeps the job out of a partition, other than the jobs that are on its nodes or ahead of it.
    fn barred(&self, job: &Job, demand: &Demand, partition: &Partition) -> Option<String> {
        let reason = match (partition.config.state(), obstacle(demand, partition, self.state)) {
            (PartitionState::Down, _) => "PartitionDown",
            (PartitionState::Inactive, _) => "PartitionInactive",
            (_, Some(Obstacle::TimeLimit)) => "PartitionTimeLimit",
            (_, Some(Obstacle::NodeLimit)) => "PartitionNodeLimit",
            (_, Some(Obstacle::Size)) if demand.constraint != Default::default() => {
                "BadConstraints"
            }
            (_, Some(Obstacle::Size)) => "PartitionConfig",
            _ if let Some(reason) = self.veto(job, demand, partition) => return Some(reason),
            _ if !has_licenses(self.state, demand) => "Licenses",
            _ if self.has_nodes(demand, partition) => return None,
            _ => return Some(self.missing_nodes(demand, partition)),
        };
        Some(reason.to_owned())
    }

    fn missing_nodes(&self, demand: &Demand, partition: &Partition) -> String {
        let (state, span) = (self.state, reserved::span(self.state, demand, self.now));
        let in_reach = |node| self.in_service(node) && is_within(state, demand, node);
        if fits_idle(demand, partition, state, in_reach) {
            let mut barriers =
                partition.nodes.iter().filter_map(|it| barrier(state, demand, *it, &span));
            let why = match barriers.any(is_maintenance) {
                true => "Reserved for maintenance",
                false => "May be reserved for other job",
            };
            return format!("ReqNodeNotAvail, {why}");
        }
        let missing = demand.required.iter().filter(|node| !self.in_service(**node));
        match hostlist::fold(missing.map(|node| &state.layout().node(*node).name)) {
            none if none.is_empty() => NODES_UNAVAILABLE.to_owned(),
            missing => format!("ReqNodeNotAvail, UnavailableNodes:{missing}"),
        }
    }

    fn first_in_line(&mut self, partition: &Partition, reservation: &str) -> Option<JobId> {
        let (state, key) = (self.state, (partition.index, reservation.to_owned()));
        if !self.first_in_line.contains_key(&key) {
            let groups = state
                .queue(partition)
                .groups()
                .filter(|(it, _)| it.demand.reservation == reservation);
            let turn =
                |group, rank: &Rank| rank.turn(state, Some(&self.priorities), partition, group);
            let heads =
                groups.filter_map(|(group, ranks)| Some((turn(group, ranks.get_min()?)?, group)));
            let first = BTreeMap::from_iter(heads).into_iter().find(|(turn, group)| {
                state
                    .job(turn.rank.job)
                    .is_some_and(|job| self.barred(job, &group.demand, partition).is_none())
            });
            self.first_in_line.insert(key.clone(), first.map(|(turn, _)| turn.rank.job));
        }
        self.first_in_line[&key]
    }

    /// A limit on what the job asks for or, failing that, on what it would be given.
    fn veto(&self, job: &Job, demand: &Demand, partition: &Partition) -> Option<String> {
        let (state, layout) = (self.state, self.state.layout());
        let place = |demand: &Demand| {
            let on = |room: &dyn Fn(NodeIndex) -> Load| {
                place(demand, partition, state, |it| self.in_service(it).then(|| room(it)))
            };
            on(&|node| state.free(node)).or_else(|| on(&|node| layout.capacity(node).clone()))
        };
        let permit = Permit::new(state, job, demand, partition, state.holdings());
        let placed =
            permit.and_then(|it| if it.has_limits() { it.place(demand, place) } else { Ok(None) });
        Some(match placed.err()? {
            Veto::Limit(rule) => rule.reason(),
            Veto::Bar(Bar::Account) => "AccountNotAllowed".to_owned(),
            Veto::Bar(Bar::Qos) => "QOSNotAllowed".to_owned(),
            Veto::Bar(Bar::MissingQos) => "InvalidQOS".to_owned(),
        })
    }

    fn has_nodes(&self, demand: &Demand, partition: &Partition) -> bool {
        let span = reserved::span(self.state, demand, self.now);
        let open = |node| self.in_service(node) && is_open(self.state, demand, node, &span);
        fits_idle(demand, partition, self.state, open)
    }

    fn in_service(&self, node: NodeIndex) -> bool {
        let name = &self.state.layout().node(node).name;
        self.state.outage(name).is_none()
            && self.presence.get(name).is_some_and(|heard| heard.responding)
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
