//! The outline tells each node of a job or a step about the other nodes. It stays small however
//! many they are.

use muster_proto::v1::{JobSpec, Outline, Resources, Share, StepShare};

use crate::shape;
use crate::syntax::{hostlist, runs};

/// The outline for the job's first node. Other nodes differ only in `node_index`.
pub fn outline_job(spec: &JobSpec, shares: &[Share]) -> Outline {
    let nothing = Resources::default();
    let asked = spec.resources.as_ref().unwrap_or(&nothing);
    let tasks = shares.iter().map(|share| shape::tasks_on(asked, share));
    outline(&Vec::from_iter(shares), &Vec::from_iter(tasks))
}

/// The outline for the step's first node. Other nodes differ only in `node_index`.
pub fn outline_step(parts: &[StepShare]) -> Outline {
    let shares = Vec::from_iter(parts.iter().flat_map(|part| &part.share));
    outline(&shares, &Vec::from_iter(parts.iter().map(|part| part.ranks.len() as u32)))
}

fn outline(shares: &[&Share], tasks: &[u32]) -> Outline {
    let cpus = shares.iter().map(|share| shape::usable_cpus(share));
    Outline {
        nodes: hostlist::fold(shares.iter().map(|share| &share.node)).into(),
        node_count: shares.len() as u32,
        node_index: 0,
        tasks: tasks.iter().sum(),
        cpus_per_node: runs(cpus).into(),
        tasks_per_node: runs(tasks.iter().copied()).into(),
        has_gpus: shares.iter().any(|share| !share.gpus.is_empty()),
    }
}
