//! Which jobs stay off the nodes that are kept for an expedited job.

use muster_slurm::units::{JobId, Time};

use super::demand::JobDemand;
use crate::facts::{Facts, Job};
use crate::index::resources::IndexedFacts;
use crate::index::resources::node_position::NodePosition;

impl JobDemand {
    /// The demand of this job in particular, which may be expedited.
    pub fn of_job(self, facts: &Facts, job: &Job) -> Self {
        Self { expedited: facts.expedited().get(job.id()).map(|_| keeper_id(job)), ..self }
    }
}

/// The components of a heterogeneous job keep their nodes together.
fn keeper_id(job: &Job) -> JobId {
    job.first_component().unwrap_or(job.id())
}

/// Until when a node is kept from a job. A reservation's jobs are kept off its nodes only by one of
/// their own.
pub fn kept_until(state: &IndexedFacts, demand: &JobDemand, node: NodePosition) -> Option<Time> {
    state.expedited().keeps_nodes().then_some(())?;
    let is_reserved_for_it = state.claims_on(node).any(|it| it.name == demand.reservation);
    let mut latest = None;
    for (id, until) in state.expedited().keepers(&state.layout().node(node).name) {
        let keeper = state.job(id)?;
        if demand.expedited == Some(keeper_id(keeper)) {
            return None;
        } else if !is_reserved_for_it || keeper.spec.reservation == demand.reservation {
            latest = latest.max(Some(until));
        }
    }
    latest
}
