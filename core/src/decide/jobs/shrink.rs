//! Decides `--no-kill` for a job: whether an attempt runs on without the nodes that it has lost, and
//! what it then costs.

use std::collections::BTreeSet;

use muster_proto::v1::outcome::Kind as Ending;
use muster_proto::v1::{Charge, JobShrunk, Outcome, Share};
use muster_slurm::shrink::totals;

use crate::facts::{Job, JobRun, LiveUnit};
use crate::index::{NodePortion, ResourceAmounts};
use crate::policy::billing::JobBill;
use crate::state::State;

/// The event by which the attempt `whole` outlives the end of its parts on some nodes, if it does. As in
/// Slurm, it even outlives its script. A part that could not start is not outlived.
pub(super) fn outlive(
    state: &State,
    whole: LiveUnit,
    ended: &[(&str, &Outcome)],
) -> Option<JobShrunk> {
    let LiveUnit { job, run, .. } = whole;
    let (_, first) = ended.first().filter(|_| job.spec.no_kill)?;
    let nodes = Vec::from_iter(ended.iter().map(|(node, _)| *node));
    let runs_on = ended.iter().all(|(_, outcome)| outcome.kind() == Ending::Lost)
        && whole.stop().is_none()
        && run.setup.is_none()
        && nodes.len() < whole.node_count();
    runs_on.then(|| shrunk(state, job, run, &nodes, first.detail.clone()))
}

/// The event that takes `nodes` from a job's `run`.
pub(crate) fn shrunk(
    state: &State,
    job: &Job,
    run: &JobRun,
    nodes: &[&str],
    detail: String,
) -> JobShrunk {
    let lost = BTreeSet::from_iter(nodes.iter().copied());
    let left = Vec::from_iter(run.allocation.shares.iter().filter(|it| !lost.contains(&*it.node)));
    JobShrunk {
        attempt: Some(job.attempt.into()),
        nodes: nodes.iter().map(|node| (*node).to_owned()).collect(),
        left: Some(totals(left.iter().copied())),
        charge: charge(state, job, run, &left),
        detail,
    }
}

/// What is `left` is priced anew. The price never rises, even if the partition's weights have.
fn charge(state: &State, job: &Job, run: &JobRun, left: &[&Share]) -> Option<Charge> {
    let layout = state.layout();
    let before = run.allocation.charge.clone()?;
    let Some(partition) = layout.find_partition(&run.allocation.partition) else {
        return Some(before);
    };
    let portions = left.iter().filter_map(|share| {
        let node = layout.find_node(&share.node)?;
        let load = ResourceAmounts::of_share(share, layout.node(node));
        Some(NodePortion { node, tasks: share.tasks, load })
    });
    let bill = JobBill::placed(state, &job.spec, partition, &Vec::from_iter(portions));
    let Charge { billing_millionths, named, .. } = bill.charge(partition);
    let billing_millionths = billing_millionths.min(before.billing_millionths);
    Some(Charge { billing_millionths, named, ..before })
}
