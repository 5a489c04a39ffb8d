//! One walk down the queues, by partition tier, then priority, then age. A job that does not fit keeps
//! what it could use from those behind it, so it cannot starve.

use std::collections::BTreeSet;

use muster_proto::v1::event::Kind;

use super::place::candidates;
use super::reserved::{self, is_open, is_within};
use super::{Demand, Rank, fits_idle, has_licenses, in_service, place, start, starts_jobs};
use crate::state::{NodeIndex, Partition, State};

/// How many differently shaped jobs of one partition may be passed over before a pass leaves it.
const DEPTH: usize = 1000;

/// Its cost follows the jobs that start and the shapes that are stuck, not the number that wait.
pub struct Pass {
    /// By partition; `None` once nothing more can start there.
    cursors: Vec<Option<Cursor>>,
    kept: BTreeSet<NodeIndex>,
    /// By their place in the configuration.
    kept_licenses: BTreeSet<usize>,
}

#[derive(Default)]
struct Cursor {
    after: Option<Rank>,
    passed_over: usize,
}

impl Pass {
    pub fn new(state: &State) -> Self {
        let partitions = state.layout().partitions().iter();
        let cursors = partitions.map(|partition| starts_jobs(partition).then(Cursor::default));
        Self { cursors: cursors.collect(), kept: BTreeSet::new(), kept_licenses: BTreeSet::new() }
    }

    /// The events that start the next job, on nodes that are `ready`. Apply them before asking for more.
    pub fn next(&mut self, state: &State, ready: impl Fn(&str) -> bool) -> Option<Vec<Kind>> {
        let in_service = |node| in_service(state, &ready, node);
        loop {
            let (partition, rank, demand) = self.first_in_line(state)?;
            let (job, span) = (state.job(rank.job)?, reserved::span(state, demand, state.now()));
            let open = |node| in_service(node) && is_open(state, demand, node, &span);
            let room = |node| (!self.kept.contains(&node) && open(node)).then(|| state.free(node));
            let is_licensed = has_licenses(state, demand)
                && licenses(demand).all(|it| !self.kept_licenses.contains(&it));
            if let Some(portions) =
                is_licensed.then(|| place(demand, partition, state, room)).flatten()
            {
                if state.kin().dependents(job.family()).next().is_some() {
                    // Its start may put a job in line ahead of where the pass has come to.
                    *self = Self::new(state);
                }
                return start(state, job, partition, &portions, false);
            }
            // A job that waits for a node to come back has no use for the others meanwhile. Without
            // backfill to fill the gaps, nor has one that waits for a licence or a reservation's end.
            let backfill = state.config().backfill;
            let in_reach = |node| in_service(node) && is_within(state, demand, node);
            if fits_idle(demand, partition, state, in_reach) {
                self.kept_licenses.extend(licenses(demand));
                if backfill || is_licensed && fits_idle(demand, partition, state, open) {
                    self.keep(demand, partition, state);
                }
            }
            self.pass_over(partition, rank, in_service);
        }
    }

    fn keep(&mut self, demand: &Demand, partition: &Partition, state: &State) {
        if state.config().backfill || !demand.required.is_empty() || !demand.reservation.is_empty()
        {
            self.kept.extend(candidates(demand, partition, state));
        } else {
            self.kept.extend(&partition.nodes);
        }
    }

    fn pass_over(
        &mut self,
        partition: &Partition,
        rank: Rank,
        in_service: impl Fn(NodeIndex) -> bool,
    ) {
        let cursor = &mut self.cursors[partition.index];
        let passed_over = cursor.as_ref().map_or(0, |cursor| cursor.passed_over) + 1;
        if passed_over == DEPTH {
            self.kept.extend(&partition.nodes);
        }
        let has_open_nodes =
            partition.nodes.iter().any(|node| !self.kept.contains(node) && in_service(*node));
        *cursor = has_open_nodes.then_some(Cursor { after: Some(rank), passed_over });
    }

    fn first_in_line<'a>(&self, state: &'a State) -> Option<(&'a Partition, Rank, &'a Demand)> {
        let partitions = state.layout().partitions().iter().zip(&self.cursors);
        let heads = partitions.filter_map(|(partition, cursor)| {
            let (rank, demand) = state.queue(partition).heads(cursor.as_ref()?.after).next()?;
            Some((partition, rank, demand))
        });
        heads.min_by_key(|(partition, rank, _)| rank.turn(partition, state))
    }
}

fn licenses(demand: &Demand) -> impl Iterator<Item = usize> {
    (0..demand.licenses.counts.len()).filter(|license| demand.licenses.count(*license) > 0)
}
