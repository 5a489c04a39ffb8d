//! The scheduler: which pending job starts next, and where.
//!
//! Jobs are taken by partition tier, then priority, then age. One that does not fit keeps the nodes
//! that it could use from those behind it, so it cannot starve, and leaves the others free.

mod demand;
mod obstacle;
mod place;
mod queue;
mod step;

pub use demand::Demand;
pub use obstacle::{Obstacle, obstacle};
pub use place::{Room, could_hold, place};
pub use queue::{Queue, Rank};
pub use step::place_step;

use std::cmp::Reverse;
use std::collections::BTreeSet;

use muster_proto::v1::partition_config::State as PartitionState;
use muster_proto::v1::{Allocation, JobStarted};

use crate::state::{NodeIndex, Partition, State};

/// How many differently shaped jobs of one partition may be passed over before a pass leaves it.
const DEPTH: usize = 1000;

/// One walk down the queues. Its cost follows the jobs that start and the shapes that are stuck,
/// not the number that wait.
pub struct Pass {
    /// By partition; `None` once nothing more can start there.
    cursors: Vec<Option<Cursor>>,
    kept: BTreeSet<NodeIndex>,
}

#[derive(Default)]
struct Cursor {
    after: Option<Rank>,
    passed_over: usize,
}

impl Pass {
    pub fn new(state: &State) -> Self {
        let cursors = state
            .layout()
            .partitions()
            .iter()
            .map(|partition| starts_jobs(partition).then(Cursor::default));
        Self { cursors: cursors.collect(), kept: BTreeSet::new() }
    }

    /// The next job to start on nodes that are `ready`. Apply it before asking for another.
    pub fn next(&mut self, state: &State, ready: impl Fn(&str) -> bool) -> Option<JobStarted> {
        let layout = state.layout();
        let in_service = |node| {
            let name = &layout.node(node).name;
            ready(name) && state.outage(name).is_none()
        };
        loop {
            let (partition, rank, demand) = self.first_in_line(state)?;
            let open = |node| !self.kept.contains(&node) && in_service(node);
            if let Some(shares) = place(demand, partition, layout, |node| {
                open(node).then(|| Room::Left(state.usage(node)))
            }) {
                let allocation = Allocation { partition: partition.config.name.clone(), shares };
                return Some(JobStarted {
                    attempt: Some(state.job(rank.job)?.attempt.into()),
                    allocation: Some(allocation),
                });
            }
            // A job that waits for a node to come back has no use for the others meanwhile.
            if place(demand, partition, layout, |node| in_service(node).then_some(Room::Whole))
                .is_some()
            {
                self.kept.extend(place::candidates(demand, partition, layout));
            }
            let has_open_nodes =
                partition.nodes.iter().any(|node| !self.kept.contains(node) && in_service(*node));
            let cursor = &mut self.cursors[partition.index];
            let passed_over = cursor.as_ref().map_or(0, |cursor| cursor.passed_over) + 1;
            *cursor = (has_open_nodes && passed_over < DEPTH)
                .then_some(Cursor { after: Some(rank), passed_over });
        }
    }

    fn first_in_line<'a>(&self, state: &'a State) -> Option<(&'a Partition, Rank, &'a Demand)> {
        let heads = state.layout().partitions().iter().zip(&self.cursors).filter_map(
            |(partition, cursor)| {
                let (rank, demand) = state.queue(partition).heads(cursor.as_ref()?.after).next()?;
                Some((partition, rank, demand))
            },
        );
        heads.min_by_key(|(partition, rank, _)| {
            let asked = || {
                state
                    .job(rank.job)?
                    .partitions()
                    .iter()
                    .position(|name| *name == partition.config.name)
            };
            (Reverse(partition.config.priority_tier), *rank, asked())
        })
    }
}

pub fn starts_jobs(partition: &Partition) -> bool {
    matches!(partition.config.state(), PartitionState::Up | PartitionState::Drain)
}
