//! Why a job waits, or why it failed, in Slurm's words.

use std::collections::BTreeMap;

use muster_proto::v1::partition_config::State as PartitionState;
use muster_proto::v1::{Hold, JobState, outcome, stop};

use super::Presence;
use crate::schedule::{Demand, Obstacle, Room, obstacle, place};
use crate::state::{End, Job, NodeIndex, Partition, Phase, State};
use crate::syntax::hostlist;
use crate::units::JobId;

const NODES_UNAVAILABLE: &str =
    "Nodes required for job are DOWN, DRAINED or reserved for jobs in higher priority partitions";

pub(super) struct Reasons<'a> {
    state: &'a State,
    presence: &'a Presence,
    /// By partition: the job that the next free resources go to.
    first_in_line: BTreeMap<usize, Option<JobId>>,
}

impl<'a> Reasons<'a> {
    pub fn new(state: &'a State, presence: &'a Presence) -> Self {
        Self { state, presence, first_in_line: BTreeMap::new() }
    }

    pub fn of(&mut self, job: &Job) -> String {
        let reason = match &job.phase {
            Phase::Pending(Hold::None) if job.eligible > Some(self.state.now()) => "BeginTime",
            Phase::Pending(Hold::None) => return self.queued(job),
            Phase::Pending(hold) => held(*hold),
            Phase::Running(_) => "",
            Phase::Ended(end) => ended(end),
        };
        reason.to_owned()
    }

    /// The reason in the first partition where the job is in line, or else in its first.
    fn queued(&mut self, job: &Job) -> String {
        let layout = self.state.layout();
        let mut first = None;
        for partition in job.partitions().iter().filter_map(|name| layout.find_partition(name)) {
            match self.barred(job, partition) {
                None if self.first_in_line(partition) == Some(job.id()) => {
                    return "Resources".to_owned();
                }
                None => return "Priority".to_owned(),
                Some(reason) => drop(first.get_or_insert(reason)),
            }
        }
        first.unwrap_or_default()
    }

    /// What keeps the job out of a partition, other than the jobs that are there or ahead of it.
    fn barred(&self, job: &Job, partition: &Partition) -> Option<String> {
        let layout = self.state.layout();
        let demand = Demand::new(&job.spec, &partition.config, layout);
        let reason =
            match (partition.config.state(), obstacle(&job.spec, &demand, partition, layout)) {
                (PartitionState::Down, _) => "PartitionDown",
                (PartitionState::Inactive, _) => "PartitionInactive",
                (_, Some(Obstacle::TimeLimit)) => "PartitionTimeLimit",
                (_, Some(Obstacle::NodeLimit)) => "PartitionNodeLimit",
                (_, Some(Obstacle::Size)) => "PartitionConfig",
                _ if self.has_nodes(&demand, partition) => return None,
                _ => {
                    let missing = demand.required.iter().filter(|node| !self.in_service(**node));
                    let missing = hostlist::fold(missing.map(|node| &layout.node(*node).name));
                    if missing.is_empty() {
                        NODES_UNAVAILABLE
                    } else {
                        return Some(format!("ReqNodeNotAvail, UnavailableNodes:{missing}"));
                    }
                }
            };
        Some(reason.to_owned())
    }

    fn first_in_line(&mut self, partition: &Partition) -> Option<JobId> {
        if !self.first_in_line.contains_key(&partition.index) {
            let first = self
                .state
                .queue(partition)
                .heads(None)
                .find(|(_, demand)| self.has_nodes(demand, partition));
            self.first_in_line.insert(partition.index, first.map(|(rank, _)| rank.job));
        }
        self.first_in_line[&partition.index]
    }

    fn has_nodes(&self, demand: &Demand, partition: &Partition) -> bool {
        place(demand, partition, self.state.layout(), |node| {
            self.in_service(node).then_some(Room::Whole)
        })
        .is_some()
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
        Hold::User => "JobHeldUser",
        Hold::Admin => "JobHeldAdmin",
        Hold::RequeueLimit => "JobHoldMaxRequeue",
    }
}

fn ended(end: &End) -> &'static str {
    let never_ran =
        end.outcome.as_ref().is_some_and(|outcome| outcome.kind() == outcome::Kind::JobFault);
    match end.state {
        JobState::Failed if never_ran => "JobLaunchFailure",
        JobState::Failed => "NonZeroExitCode",
        _ if end.stop.as_ref().is_some_and(|stop| stop.cause() == stop::Cause::Abandoned) => {
            "InactiveLimit"
        }
        JobState::Timeout => "TimeLimit",
        JobState::OutOfMemory => "OutOfMemory",
        JobState::NodeFail => "NodeDown",
        _ => held(end.hold),
    }
}
