//! Which of a step's tasks run on which node.

use muster_proto::v1::{JobView, StepView, UnitId};
use muster_slurm::syntax::hostlist;

#[derive(Clone, Debug)]
pub struct Layout {
    pub unit: UnitId,
    pub nodes: Vec<Node>,
    /// By rank, an index among `nodes`.
    places: Vec<usize>,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub name: String,
    pub ranks: Vec<u32>,
}

impl Layout {
    /// A step that has ended no longer says where its ranks were.
    pub fn of(job: &JobView, step: &StepView) -> Self {
        let shares = step.shares.iter().map(|it| Node {
            name: it.share.as_ref().map(|share| share.node.clone()).unwrap_or_default(),
            ranks: it.ranks.clone(),
        });
        let mut nodes: Vec<_> = shares.collect();
        if nodes.is_empty() {
            let names = hostlist::expand(&step.nodes).unwrap_or_default();
            nodes.extend(names.into_iter().map(|name| Node { name, ranks: Vec::new() }));
        }
        Self::new(UnitId { job: job.id, attempt: job.attempt, step: Some(step.id) }, nodes)
    }

    pub fn new(unit: UnitId, nodes: Vec<Node>) -> Self {
        let by_node = nodes.iter().enumerate();
        let mut ranks = Vec::from_iter(
            by_node.flat_map(|(at, node)| node.ranks.iter().map(move |&rank| (rank, at))),
        );
        ranks.sort_unstable();
        Self { unit, places: ranks.into_iter().map(|(_, at)| at).collect(), nodes }
    }

    /// `JOB.STEP`.
    pub fn id(&self) -> String {
        format!("{}.{}", self.unit.job, self.unit.step())
    }

    pub fn tasks(&self) -> u32 {
        self.places.len() as u32
    }

    /// Each rank's node.
    pub fn places(&self) -> &[usize] {
        &self.places
    }

    pub fn node_of(&self, rank: u32) -> Option<usize> {
        self.places.get(rank as usize).copied()
    }
}
