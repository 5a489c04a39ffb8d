//! The outline tells each node of a job or a step about the other nodes. It stays small however
//! many they are.

use muster_proto::v1::{JobSpec, Outline, Share, StepShare};
use muster_slurm::syntax::hostlist;

/// The outline for the job's first node. Other nodes differ only in `node_index`.
pub fn outline_job(spec: &JobSpec, shares: &[Share]) -> Outline {
    let asked = spec.resources.as_ref();
    let is_counted = asked.is_some_and(|asked| asked.tasks.or(asked.tasks_per_node).is_some());
    let cpus_per_task = asked.and_then(|asked| asked.cpus_per_task).unwrap_or(1).max(1);
    let tasks = shares.iter().map(|share| match is_counted {
        true => share.tasks,
        false => (share.cpus.len() as u32 / cpus_per_task).max(1),
    });
    outline(&Vec::from_iter(shares), &Vec::from_iter(tasks))
}

/// The outline for the step's first node. Other nodes differ only in `node_index`.
pub fn outline_step(parts: &[StepShare]) -> Outline {
    let shares = Vec::from_iter(parts.iter().flat_map(|part| &part.share));
    outline(&shares, &Vec::from_iter(parts.iter().map(|part| part.ranks.len() as u32)))
}

fn outline(shares: &[&Share], tasks: &[u32]) -> Outline {
    let cpus = Vec::from_iter(shares.iter().map(|share| share.cpus.len() as u32));
    Outline {
        nodes: hostlist::fold(shares.iter().map(|share| &share.node)).into(),
        node_count: shares.len() as u32,
        node_index: 0,
        tasks: tasks.iter().sum(),
        cpus_per_node: runs(&cpus).into(),
        tasks_per_node: runs(tasks).into(),
        has_gpus: shares.iter().any(|share| !share.gpus.is_empty()),
    }
}

/// A count for each node, as in `16(x2),4`.
fn runs(counts: &[u32]) -> String {
    let runs = counts.chunk_by(u32::eq).map(|run| match run.len() {
        1 => run[0].to_string(),
        length => format!("{}(x{length})", run[0]),
    });
    Vec::from_iter(runs).join(",")
}
