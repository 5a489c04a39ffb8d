//! Which of a step's tasks run on which node.

use muster_proto::v1::{JobView, StepView, UnitId};
use muster_slurm::syntax::hostlist;

#[derive(Clone, Debug)]
pub struct TaskLayout {
    /// The step, or its first component.
    pub unit: UnitId,
    pub nodes: Vec<NodeRanks>,
    /// For each rank, the index of its node in `nodes`.
    node_of_rank: Vec<usize>,
    /// Above 0 for a later component by itself.
    first_rank: u32,
}

#[derive(Clone, Debug)]
pub struct NodeRanks {
    pub name: String,
    pub unit: UnitId,
    pub ranks: Vec<u32>,
}

impl TaskLayout {
    /// The layout of a step. The nodes of an ended step have no ranks, since the cluster no longer
    /// reports them.
    pub fn of(job: &JobView, step: &StepView) -> Self {
        let unit = UnitId { job: job.id, attempt: job.attempt, step: Some(step.id) };
        let shares = step.shares.iter().map(|on_node| NodeRanks {
            unit,
            name: on_node.share.as_ref().map(|share| share.node.clone()).unwrap_or_default(),
            ranks: on_node.ranks.clone(),
        });
        let mut nodes: Vec<_> = shares.collect();
        if nodes.is_empty() {
            let names = hostlist::expand(&step.nodes).unwrap_or_default();
            nodes.extend(names.into_iter().map(|name| NodeRanks { name, unit, ranks: Vec::new() }));
        }
        Self::new(unit, nodes)
    }

    pub fn new(unit: UnitId, nodes: Vec<NodeRanks>) -> Self {
        let by_node = nodes.iter().enumerate();
        let mut ranks = Vec::from_iter(
            by_node.flat_map(|(at, node)| node.ranks.iter().map(move |&rank| (rank, at))),
        );
        ranks.sort_unstable();
        let first_rank = ranks.first().map_or(0, |(rank, _)| *rank);
        Self {
            unit,
            first_rank,
            node_of_rank: ranks.into_iter().map(|(_, at)| at).collect(),
            nodes,
        }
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
        self.node_of_rank.get(rank.checked_sub(self.first_rank)? as usize).copied()
    }

    /// The ids of the step's components.
    pub fn units(&self) -> Vec<UnitId> {
        let mut units =
            Vec::from_iter([self.unit].into_iter().chain(self.nodes.iter().map(|it| it.unit)));
        units.dedup();
        units
    }
}
