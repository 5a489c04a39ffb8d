//! Which of a step's tasks run on which node.

use muster_proto::v1::{JobView, StepView, UnitId};
use muster_slurm::syntax::hostlist;

#[derive(Clone, Debug)]
pub struct TaskLayout {
    pub unit: UnitId,
    pub nodes: Vec<NodeRanks>,
    /// For each rank, the index of its node in `nodes`.
    node_of_rank: Vec<usize>,
}

#[derive(Clone, Debug)]
pub struct NodeRanks {
    pub name: String,
    pub ranks: Vec<u32>,
}

impl TaskLayout {
    /// The layout of a step. The nodes of an ended step have no ranks, since the cluster no longer
    /// reports them.
    pub fn of(job: &JobView, step: &StepView) -> Self {
        let shares = step.shares.iter().map(|on_node| NodeRanks {
            name: on_node.share.as_ref().map(|share| share.node.clone()).unwrap_or_default(),
            ranks: on_node.ranks.clone(),
        });
        let mut nodes: Vec<_> = shares.collect();
        if nodes.is_empty() {
            let names = hostlist::expand(&step.nodes).unwrap_or_default();
            nodes.extend(names.into_iter().map(|name| NodeRanks { name, ranks: Vec::new() }));
        }
        Self::new(UnitId { job: job.id, attempt: job.attempt, step: Some(step.id) }, nodes)
    }

    pub fn new(unit: UnitId, nodes: Vec<NodeRanks>) -> Self {
        let by_node = nodes.iter().enumerate();
        let mut ranks = Vec::from_iter(
            by_node.flat_map(|(at, node)| node.ranks.iter().map(move |&rank| (rank, at))),
        );
        ranks.sort_unstable();
        Self { unit, node_of_rank: ranks.into_iter().map(|(_, at)| at).collect(), nodes }
    }

    /// The step's id as `JOB.STEP`.
    pub fn id(&self) -> String {
        format!("{}.{}", self.unit.job, self.unit.step())
    }

    pub fn tasks(&self) -> u32 {
        self.node_of_rank.len() as u32
    }

    /// For each rank, the index of its node.
    pub fn node_of_rank(&self) -> &[usize] {
        &self.node_of_rank
    }

    pub fn node_of(&self, rank: u32) -> Option<usize> {
        self.node_of_rank.get(rank as usize).copied()
    }
}
