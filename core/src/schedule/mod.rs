//! The scheduler: which pending job starts next, and where.
//!
//! A [`Pass`] starts jobs in their order, after every change. A [`Plan`] looks ahead on a snapshot, to
//! forecast the rest and to find those that can start early without delaying any, and the jobs
//! that have to make way for others.

mod calendar;
mod demand;
pub mod dependency;
mod displace;
mod obstacle;
mod offer;
mod pass;
mod permit;
mod pick;
mod place;
mod plan;
mod planner;
mod prospect;
mod queue;
pub mod reserved;
mod step;
mod tenancy;
mod topology;
mod wait;
mod work;

use std::time::Duration;

pub use demand::{Demand, Gpus, Memory};
use muster_proto::v1::event::Kind;
use muster_proto::v1::partition_config::State as PartitionState;
use muster_proto::v1::{Allocation, JobStarted, JobUpdated, TasksSplit};
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{Attempt, Time};
pub use obstacle::{Obstacle, obstacle};
pub use offer::Portion;
pub use pass::{Pass, Progress};
pub use permit::{Permit, Veto};
pub use place::{candidates, could_hold, fits_idle, place};
pub use plan::{Forecasts, Plan, SLACK, Trials};
pub use prospect::{Blocked, Blocker, blocked};
pub use queue::{Group, Queue, Rank, Turn};
pub use step::place_step;
pub use tenancy::Tenant;
use topology::Topology;
pub(crate) use wait::throttle_room;
pub use wait::{Alarm, Ready, Wait, alarm, wait};

use crate::policy::billing::Bill;
use crate::policy::{priority, sizing};
use crate::state::{Job, NodeIndex, Partition, State};

const REVIEW_MS: i64 = 10_000;

/// The least time between two plans.
pub const PLAN_REST: Duration = Duration::from_millis(20);

/// Whether an event may change what can start, or when.
pub fn bears_on_schedule(event: &Kind) -> bool {
    match event {
        Kind::Stopping(it) => it.unit.is_some_and(|unit| unit.step.is_none()),
        Kind::StepStarted(_) | Kind::StepEnded(_) | Kind::ShareEnded(_) => false,
        Kind::Signalled(_) | Kind::JobWarned(_) => false,
        Kind::MilestonePassed(_) | Kind::MailDue(_) | Kind::MailHandled(_) => false,
        Kind::OwnerKeyMade(_) | Kind::PayloadRead(_) | Kind::Erased(_) => false,
        Kind::RequestRefused(_) | Kind::JobIdsTaken(_) | Kind::HostsInvited(_) => false,
        _ => true,
    }
}

/// Age and usage move priorities and limits with no event to mark it, so an unchanged queue is looked at
/// again. That goes by the log's clock, for a replay to look at the same moments.
pub fn next_review(after: Time) -> Time {
    Time((after.0 / REVIEW_MS + 1) * REVIEW_MS)
}

fn starts_jobs(partition: &Partition) -> bool {
    matches!(partition.config.state(), PartitionState::Up | PartitionState::Drain)
}

/// `ready` tells whether a node's agent can be given a job.
fn in_service(state: &State, ready: &impl Fn(&str) -> bool, node: NodeIndex) -> bool {
    let name = &state.layout().node(node).name;
    ready(name) && state.outage(name).is_none()
}

pub fn has_licenses(state: &State, demand: &Demand) -> bool {
    let all = || state.layout().licenses(&state.config().licenses);
    demand.licenses.counts.is_empty()
        || all().without(state.licenses_in_use()).covers(&demand.licenses)
}

/// The events that start a job, or its next task, on portions that are free. `None` if it is not ready.
///
/// `score` is its priority. If the partition or its deadline changes its time or size, it is updated first.
fn start(
    state: &State,
    job: &Job,
    demand: &Demand,
    partition: &Partition,
    portions: &[Portion],
    score: i64,
    backfilled: bool,
) -> Option<Vec<Kind>> {
    #[cfg(feature = "planted-faults")]
    crate::planted::spring("start", &job.spec);
    let ready = wait(state, job).ok()?;
    let split = ready.task.filter(|_| job.task_count() > 1).map(|task| TasksSplit {
        from: job.id().0,
        job: state.next_job_id().0,
        tasks: TaskSet::of(task).ranges(),
    });
    let attempt =
        split.as_ref().map_or(job.attempt, |_| Attempt { job: state.next_job_id(), number: 0 });
    let mut sized = sizing::in_partition(&job.spec, &partition.config.name);
    sized.time_limit_minutes = Some(demand.time_limit_from(state.now()).0);
    let updated = (sized != sizing::of(&job.spec)).then(|| {
        let mut updated = JobUpdated { job: attempt.job.0, ..JobUpdated::default() };
        if muster_slurm::lists::are_long(&job.spec) && state.format() > 1 {
            updated.sizing = Some(sized);
        } else {
            sizing::put(updated.spec.insert((*job.spec).clone()), sized);
        }
        Kind::JobUpdated(updated)
    });
    let shares = portions.iter().map(|portion| pick::pick(state, portion)).collect();
    let charge = Some(Bill::placed(state, &job.spec, partition, portions).charge(partition));
    let started = JobStarted {
        attempt: Some(attempt.into()),
        allocation: Some(Allocation { partition: partition.config.name.clone(), shares, charge }),
        eligible_ms: ready.since.0,
        backfilled,
        priority: Some(priority::shown(score)),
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
