//! One start, as its event tells it.

use std::sync::Arc;

use muster_proto::v1::JobStarted;
use muster_slurm::units::{JobId, Time};

use crate::facts::Job;
use crate::fairness::queue::Waiting;
use crate::index::{JobDemand, NodePortion, NodePosition, Partition, ResourceAmounts, reserved};
use crate::policy::priority::Priorities;
use crate::state::State;

pub struct Start {
    /// The job with the QOS, size and time limit that it starts with.
    pub job: Arc<Job>,
    /// The job as it waited. For a task, this is the part of the array that had it.
    pub queued: Arc<Job>,
    eligible: Time,
    pub partition: usize,
    pub demand: JobDemand,
    /// In the order of the nodes.
    pub portions: Vec<NodePortion>,
    pub end: Time,
    /// Whether the scheduler says that it went around no job. This is only ever held against it.
    pub claims_order: bool,
    pub logged_priority: Option<u32>,
}

impl Start {
    /// `state` is the one just before the event, and `queued` the job before any split or update that
    /// the start began with. `None` if the cluster has no such job, partition or node.
    pub fn new(state: &State, queued: &Arc<Job>, since: Time, event: &JobStarted) -> Option<Self> {
        let job = state.job(JobId(event.attempt?.job))?.clone();
        let allocation = event.allocation.as_ref()?;
        let layout = state.layout();
        let partition = layout.find_partition(&allocation.partition)?;
        let portions = allocation.shares.iter().map(|share| {
            let node = layout.find_node(&share.node)?;
            let load = ResourceAmounts::of_share(share, layout.node(node));
            Some(NodePortion { node, tasks: share.tasks, load })
        });
        let mut portions: Vec<_> = portions.collect::<Option<_>>()?;
        portions.sort_by_key(|portion| portion.node);
        let asked = JobDemand::anywhere(&job.spec, &partition.config, state).of_job(state, &job);
        let demand = JobDemand { time_limit: job.time_limit(), deadline: None, ..asked };
        Some(Self {
            queued: queued.clone(),
            eligible: since,
            partition: partition.index,
            end: reserved::span(state, &demand, state.now()).end,
            demand,
            portions,
            claims_order: !event.backfilled && job.spec.component.is_none(),
            logged_priority: event.priority,
            job,
        })
    }

    pub fn partition<'a>(&self, state: &'a State) -> &'a Partition {
        &state.layout().partitions()[self.partition]
    }

    pub fn nodes(&self) -> impl Iterator<Item = NodePosition> {
        self.portions.iter().map(|portion| portion.node)
    }

    /// What the start takes of a node.
    pub fn load_on(&self, node: NodePosition) -> Option<&ResourceAmounts> {
        let found = self.portions.binary_search_by_key(&node, |portion| portion.node);
        found.ok().map(|index| &self.portions[index].load)
    }

    /// Whether the job was in the queue in `state`.
    pub fn is_queued_in(&self, state: &State) -> bool {
        let job = state.job(self.queued.id());
        job.is_some_and(|job| job.is_pending() && state.eligibility(job).is_ok())
    }

    /// The turn by which the job started, as `state` has it or would have had it. A heterogeneous job
    /// may start by its turn in any of its partitions.
    pub fn turn(&self, state: &State, priorities: &Priorities) -> Option<Waiting> {
        let then = state.job(self.queued.id()).filter(|job| job.is_pending());
        let then = then.and_then(|job| Some((job, state.eligibility(job).ok()?.since)));
        let (job, since) = then.unwrap_or((&self.queued, self.eligible));
        let spec = &self.job.spec;
        let is_taken = |way: &Waiting| {
            (way.partition == self.partition || spec.component.is_some())
                && (&way.job.spec.qos, &way.job.spec.reservation) == (&spec.qos, &spec.reservation)
        };
        let ways = Waiting::ways_since(state, priorities, job, since);
        ways.into_iter().min_by_key(|way| (!is_taken(way), way.turn))
    }

    /// Whether a job that waits wants a node or a licence that this start takes.
    pub fn is_contested_by(&self, state: &State, other: &Waiting) -> bool {
        self.nodes().any(|node| other.contends_for(state, node))
            || share_a_license(&self.demand, &other.group.demand)
    }
}

pub fn share_a_license(one: &JobDemand, other: &JobDemand) -> bool {
    one.licenses.counts.iter().zip(&other.licenses.counts).any(|(one, other)| *one.min(other) > 0)
}
