//! The checks and the events that a pass and a plan share when they start a job.

use muster_proto::v1::event::Kind;
use muster_proto::v1::node_power::Phase;
use muster_proto::v1::partition_config::State as PartitionState;
use muster_proto::v1::{Allocation, JobSetup, JobStarted, JobUpdated, TasksSplit};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{Attempt, Minutes};

use super::permit::StartPermit;
use super::pick;
use crate::facts::{Job, set_sizing, sizing_of};
use crate::index::{
    JobDemand, NodePortion, NodePosition, NodeSharing, Partition, is_open, reserved, within_reach,
};
use crate::policy::billing::JobBill;
use crate::policy::{priority, sizing};
use crate::state::State;

pub(crate) fn starts_jobs(partition: &Partition) -> bool {
    matches!(partition.config.state(), PartitionState::Up | PartitionState::Drain)
}

/// `ready` tells whether a node's agent can be given a job.
pub(super) fn in_service(state: &State, ready: &impl Fn(&str) -> bool, node: NodePosition) -> bool {
    state.takes_jobs(node, ready)
}

pub fn has_licenses(state: &State, demand: &JobDemand) -> bool {
    demand.licenses.counts.is_empty()
        || reserved::free_licenses(state, demand).covers(&demand.licenses)
}

/// Whether the nodes' states, the reservations and the limits let the job have these portions.
pub(super) fn is_permitted(
    state: &State,
    ready: &impl Fn(&str) -> bool,
    job: &Job,
    demand: &JobDemand,
    partition: &Partition,
    portions: &[NodePortion],
) -> bool {
    let span = reserved::span(state, demand, state.now());
    let is_usable = |node| in_service(state, ready, node) && is_open(state, demand, node, &span);
    let permit = StartPermit::new(state, job, demand, partition, state.tres_in_use());
    portions.iter().all(|portion| is_usable(portion.node))
        && permit.and_then(|permit| permit.covers(portions)).is_ok()
}

/// Whether the portions and the job's licences are free.
pub(super) fn has_room(
    state: &State,
    job: &Job,
    demand: &JobDemand,
    partition: &Partition,
    portions: &[NodePortion],
) -> bool {
    let sharing = NodeSharing::new(job, Some(partition));
    let is_free = |NodePortion { node, load, .. }: &NodePortion| {
        let room = sharing.room(state, 0, *node);
        room.is_some_and(|room| within_reach(state, demand, *node, room).covers(load))
    };
    has_licenses(state, demand) && portions.iter().all(is_free)
}

/// The events that start a job, or its next task, on free portions. `None` if the job is not
/// eligible.
///
/// `score` is the job's priority. An update comes first if `job` is a variant, or if its time or size
/// changes as it starts.
pub(super) fn start(
    state: &State,
    job: &Job,
    demand: &JobDemand,
    partition: &Partition,
    portions: &[NodePortion],
    score: i64,
    backfilled: bool,
) -> Option<Vec<Kind>> {
    #[cfg(feature = "planted-faults")]
    crate::schedule::planted::trigger("start", &job.whole_spec());
    let ready = state.eligibility(job).ok()?;
    let split = ready.task.filter(|_| job.task_count() > 1).map(|task| TasksSplit {
        from: job.id().0,
        job: state.next_job_id().0,
        tasks: TaskSet::of(task).ranges(),
    });
    let attempt =
        split.as_ref().map_or(job.attempt, |_| Attempt { job: state.next_job_id(), number: 0 });
    let mut sized = sizing::in_partition(&job.spec, &partition.config.name);
    let mut time_limit = demand.time_limit_from(state.now());
    if let Some(end) = demand.stretches_to.and(reserved::end_of_jobs(state, &demand.reservation)) {
        let left = Minutes((end.since(state.now()).as_secs() / 60).try_into().unwrap_or(u32::MAX));
        time_limit = time_limit.min(left.max(Minutes(job.spec.least_minutes())));
    }
    sized.time_limit_minutes = Some(time_limit.0);
    let is_variant = state.job(job.id()).is_some_and(|queued| queued.spec != job.spec);
    let updated = (is_variant || sized != sizing_of(&job.spec)).then(|| {
        let mut updated = JobUpdated { job: attempt.job.0, ..JobUpdated::default() };
        if muster_slurm::lists::are_long(&job.spec) && state.format() > 1 && !is_variant {
            updated.sizing = Some(sized);
        } else {
            set_sizing(updated.spec.insert(job.whole_spec()), sized);
        }
        Kind::JobUpdated(Box::new(updated))
    });
    let shares = portions.iter().map(|portion| pick::pick(state, demand, portion)).collect();
    let charge = Some(JobBill::placed(state, &job.spec, partition, portions).charge(partition));
    let started = JobStarted {
        attempt: Some(attempt.into()),
        allocation: Some(Allocation { partition: partition.config.name.clone(), shares, charge }),
        eligible_ms: ready.since.0,
        backfilled,
        priority: Some(priority::shown(score)),
        setup: setup(state, job, portions),
    };
    Some(
        split
            .map(Kind::TasksSplit)
            .into_iter()
            .chain(updated)
            .chain([Kind::JobStarted(started)])
            .collect(),
    )
}

/// What the job must wait for before its launch, if anything. The components of a heterogeneous job
/// are launched together, so each waits if another may have to.
fn setup(state: &State, job: &Job, portions: &[NodePortion]) -> Option<JobSetup> {
    let boots = portions.iter().any(|it| state.power().phase(it.node) != Phase::On)
        || job.spec.component.is_some() && muster_slurm::power::saving(state.config()).is_some();
    let programs = state.config().job_programs.as_ref();
    let awaits_prolog = programs.is_some_and(|programs| !programs.prologs.is_empty());
    (boots || awaits_prolog).then_some(JobSetup { boots, awaits_prolog })
}
