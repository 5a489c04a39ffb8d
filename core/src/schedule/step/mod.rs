//! Fits a step into its job's allocation, around the steps that are running there.

mod demand;
mod ranks;
mod room;

use demand::StepDemand;
use muster_proto::v1::{Config, JobSpec, Refusal, Resources, StepResources, StepShare};
use muster_slurm::cost::{Work, charge};
use muster_slurm::limits::STEPS_AT_ONCE;
use muster_slurm::refusal::{Code, refuse};
use room::StepNodes;

use crate::facts::JobRun;
use crate::index::IndexedFacts;

/// Places a step. A step that could never fit is refused with the reason, and a step that does not
/// fit now with `NodesBusy`.
pub fn place_step(
    state: &IndexedFacts,
    job: &JobSpec,
    run: &JobRun,
    asked: &StepResources,
) -> Result<Vec<StepShare>, Refusal> {
    let config = state.config();
    charge(Work::Entry, run.allocation.shares.len());
    if asked.overcommit {
        check_tasks(config, asked.tasks.unwrap_or(0).into(), run.allocation.shares.len())?;
    }
    let nothing = Resources::default();
    let of_job = job.resources.as_ref().unwrap_or(&nothing);
    let mut nodes = StepNodes::new(state, run, asked)?;
    let demand = StepDemand::new(config, of_job, run, asked, &mut nodes)?;
    let alone = demand.fit(&nodes.rooms).map_err(refuse)?;
    let tasks = alone.iter().flat_map(|part| &part.share).map(|share| u64::from(share.tasks));
    check_tasks(config, tasks.sum(), alone.len())?;
    let mut parts = if asked.overlap {
        alone
    } else {
        demand.fit(&nodes.left(run, demand.is_exact)).or(Err(refuse(Code::NodesBusy)))?
    };
    if is_at_limit(run, &parts) {
        return Err(refuse(Code::NodesBusy));
    }
    ranks::assign(&mut parts, run, asked.plane, &nodes.of_ranks);
    Ok(parts)
}

/// As in Slurm, `MaxTasksPerNode` limits the mean over a step's nodes.
fn check_tasks(config: &Config, tasks: u64, nodes: usize) -> Result<(), Refusal> {
    match u64::from(config.max_tasks_per_node) * nodes as u64 {
        most @ 1.. if tasks > most => Err(refuse(Code::InvalidTaskCount)),
        _ => Ok(()),
    }
}

/// Whether one of these nodes already runs the most steps of this job that it may. Each step takes
/// a process and descriptors that none of the job's limits count.
fn is_at_limit(run: &JobRun, parts: &[StepShare]) -> bool {
    if run.steps.len() < STEPS_AT_ONCE {
        return false;
    }
    let mut counts = vec![0; run.allocation.shares.len()];
    let places = run.steps.values().flat_map(|step| step.nodes()).filter_map(|it| run.place_of(it));
    places.for_each(|place| counts[place] += 1);
    charge(Work::Glance, counts.iter().sum());
    let shares = parts.iter().flat_map(|part| &part.share);
    let mut places = shares.filter_map(|share| run.place_of(&share.node));
    places.any(|place| counts[place] >= STEPS_AT_ONCE + run.allocation.shares[place].cpus.len())
}
