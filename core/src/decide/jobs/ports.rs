//! Reserves ports of `MpiParams=ports=` for a step. Steps that share a node never share a port.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{PortRange, Refusal, StepResources, StepShare};
use muster_slurm::cost::{Work, charge};
use muster_slurm::refusal::{Code, refuse, refuse_with};

use crate::state::State;

/// How many ports a step gets. As in Slurm, the default is one more than its tasks on any one node.
pub(super) fn wanted(state: &State, asked: &StepResources, shares: &[StepShare]) -> usize {
    match asked.ports {
        Some(count) => count as usize,
        None if asked.is_launcher || state.config().mpi_ports.is_none() => 0,
        None => shares.iter().map(|part| part.ranks.len() + 1).max().unwrap_or(0),
    }
}

/// Chooses `count` ports that are free on all the nodes of `shares`. Where the search begins depends
/// on `turn`, so that a step seldom gets the ports that the last one has just closed.
pub(super) fn choose<'a>(
    state: &State,
    count: usize,
    shares: impl IntoIterator<Item = &'a StepShare>,
    turn: u64,
) -> Result<Vec<PortRange>, Refusal> {
    if count == 0 {
        return Ok(Vec::new());
    }
    let all = state.config().mpi_ports.map_or(0..0, |range| range.first..range.last + 1);
    if count > all.len() {
        let detail = format!(
            "Requires more ports than can be reserved: {count}, and MpiParams has {}",
            all.len()
        );
        return Err(refuse_with(Code::TooLarge, detail));
    }
    let taken = taken(state, &BTreeSet::from_iter(shares.into_iter().filter_map(node)));
    let start = all.start + (turn.wrapping_mul(count as u64) % all.len() as u64) as u32;
    let free = (start..all.end).chain(all.start..start).filter(|port| !taken.contains(port));
    let mut chosen = Vec::from_iter(free.take(count));
    charge(Work::Item, count + taken.len());
    if chosen.len() < count {
        return Err(refuse(Code::NodesBusy));
    }
    chosen.sort_unstable();
    let runs = chosen.chunk_by(|port, next| port + 1 == *next);
    Ok(runs.map(|run| PortRange { first: run[0], last: run[run.len() - 1] }).collect())
}

/// The ports of the running steps that have a part of any of these nodes.
fn taken(state: &State, nodes: &BTreeSet<&str>) -> BTreeSet<u32> {
    charge(Work::Name, nodes.len());
    let jobs = nodes.iter().flat_map(|node| state.jobs_on(node));
    let runs = BTreeMap::from_iter(jobs.filter_map(|job| Some((job.id(), job.running()?))));
    let steps = runs.values().flat_map(|run| run.steps.values());
    let neighbours = steps.filter(|step| {
        charge(Work::Glance, step.shares.len());
        step.shares.iter().filter_map(node).any(|node| nodes.contains(node))
    });
    neighbours.flat_map(|step| &step.spec.ports).flat_map(|it| it.first..=it.last).collect()
}

fn node(part: &StepShare) -> Option<&str> {
    Some(&part.share.as_ref()?.node)
}
