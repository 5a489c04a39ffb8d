//! One walk down the queues, in the order of [`Turn`]. A job that does not fit keeps what it could use
//! from those behind it, so it cannot starve. One that is over a limit keeps nothing.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::rc::Rc;
use std::sync::Arc;

use muster_proto::v1::condition::Kind as Condition;
use muster_proto::v1::event::Kind;

use super::place::candidates;
use super::reserved::{self, is_open, is_within};
use super::{
    Demand, Group, Permit, Rank, Turn, fits_idle, has_licenses, in_service, place, start,
    starts_jobs,
};
use crate::policy::priority::{FairShares, Priorities};
use crate::state::{Job, NodeIndex, Partition, State};

/// How many groups of one partition may find no room before a pass leaves it.
const DEPTH: usize = 1000;

/// Its cost follows the jobs that start and the groups that wait, not the number of jobs in them.
pub struct Pass {
    /// `None` while there is only one group, and so nothing to compare.
    priorities: Option<Priorities>,
    /// For the record of a job that starts with nothing to compare.
    recent_shares: FairShares,
    /// Each group that has yet to be tried, by its first job's turn, with the index of its partition.
    heads: BinaryHeap<Reverse<(Turn, usize, Arc<Group>)>>,
    /// By partition, how many groups have found no room; `None` once nothing more can start there.
    passed_over: Vec<Option<usize>>,
    /// By node.
    kept: Vec<bool>,
    in_service: Rc<[OnceCell<bool>]>,
    /// By their place in the configuration.
    kept_licenses: BTreeSet<usize>,
    is_outdated: bool,
}

impl Pass {
    pub fn new(state: &State) -> Self {
        Self::with_shares(state, FairShares::default())
    }

    /// A series of passes that share `recent_shares` spares each lone job a fair tree of its own. They
    /// never bear on the order.
    pub fn with_shares(state: &State, recent_shares: FairShares) -> Self {
        let (partitions, nodes) = (state.layout().partitions(), state.config().nodes.len());
        let groups: usize = partitions.iter().map(|partition| state.queue(partition).len()).sum();
        let mut pass = Self {
            priorities: (groups > 1).then(|| Priorities::new(state.now())),
            recent_shares,
            heads: BinaryHeap::new(),
            passed_over: partitions.iter().map(|it| starts_jobs(it).then_some(0)).collect(),
            kept: vec![false; nodes],
            in_service: vec![OnceCell::new(); nodes].into(),
            kept_licenses: BTreeSet::new(),
            is_outdated: false,
        };
        for partition in partitions.iter().filter(|partition| starts_jobs(partition)) {
            for (group, ranks) in state.queue(partition).groups() {
                pass.line_up(state, partition, group.clone(), ranks.get_min().copied());
            }
        }
        pass
    }

    /// The events that start the next job, on nodes that are `ready`. Apply them before asking for more.
    pub fn next(&mut self, state: &State, ready: impl Fn(&str) -> bool) -> Option<Vec<Kind>> {
        if self.is_outdated {
            *self = Self::with_shares(state, self.recent_shares.clone());
        }
        let known = self.in_service.clone();
        let in_service =
            |node: NodeIndex| *known[node.0].get_or_init(|| in_service(state, &ready, node));
        loop {
            let (turn, partition, group) = self.first_in_line(state)?;
            let (job, demand) = (state.job(turn.rank.job)?, &group.demand);
            let Ok(permit) = Permit::new(state, job, demand, partition, state.holdings()) else {
                continue;
            };
            let span = reserved::span(state, demand, state.now());
            let open = |node| in_service(node) && is_open(state, demand, node, &span);
            let least = demand.least().cpus;
            let room = |node: NodeIndex| {
                let room = (!self.kept[node.0]).then(|| group.tenant.room(state, least, node))?;
                room.filter(|_| open(node))
            };
            let is_licensed = has_licenses(state, demand)
                && licenses(demand).all(|it| !self.kept_licenses.contains(&it));
            match permit.place(demand, |demand| {
                is_licensed.then(|| place(demand, partition, state, room))?
            }) {
                Ok(Some(portions)) => {
                    self.is_outdated = frees_others(state, job);
                    self.heads.push(Reverse((turn, partition.index, group.clone())));
                    let score = match self.priorities {
                        Some(_) => turn.score(),
                        None => Priorities::with_shares(state.now(), self.recent_shares.clone())
                            .score(state, &job.spec, demand, partition, turn.rank.since),
                    };
                    return start(state, job, demand, partition, &portions, score, false);
                }
                Ok(None) => {}
                Err(_) => continue,
            }
            // A job that waits for a node to come back has no use for the others meanwhile. Without
            // backfill to fill the gaps, nor has one that waits for a licence or a reservation's end.
            let in_reach = |node| in_service(node) && is_within(state, demand, node);
            if fits_idle(demand, partition, state, in_reach) {
                self.kept_licenses.extend(licenses(demand));
                if state.config().backfill
                    || is_licensed && fits_idle(demand, partition, state, open)
                {
                    self.keep(demand, partition, state);
                }
            }
            self.pass_over(partition, in_service);
        }
    }

    fn line_up(
        &mut self,
        state: &State,
        partition: &Partition,
        group: Arc<Group>,
        first: Option<Rank>,
    ) {
        let turn =
            first.and_then(|rank| rank.turn(state, self.priorities.as_ref(), partition, &group));
        self.heads.extend(turn.map(|turn| Reverse((turn, partition.index, group))));
    }

    /// A group whose first job has left since it was lined up takes the turn of its next.
    fn first_in_line<'a>(&mut self, state: &'a State) -> Option<(Turn, &'a Partition, Arc<Group>)> {
        while self.passed_over.iter().any(Option::is_some) {
            let Reverse((turn, index, group)) = self.heads.pop()?;
            let partition = &state.layout().partitions()[index];
            match self.passed_over[index].and_then(|_| state.queue(partition).first_of(&group)) {
                Some(first) if first == turn.rank => return Some((turn, partition, group)),
                first => self.line_up(state, partition, group, first),
            }
        }
        None
    }

    fn keep(&mut self, demand: &Demand, partition: &Partition, state: &State) {
        if state.config().backfill || !demand.required.is_empty() || !demand.reservation.is_empty()
        {
            self.keep_nodes(&candidates(demand, partition, state));
        } else {
            self.keep_nodes(&partition.nodes);
        }
    }

    fn keep_nodes(&mut self, nodes: &[NodeIndex]) {
        nodes.iter().for_each(|node| self.kept[node.0] = true);
    }

    fn pass_over(&mut self, partition: &Partition, in_service: impl Fn(NodeIndex) -> bool) {
        let passed_over = self.passed_over[partition.index].unwrap_or(0) + 1;
        if passed_over == DEPTH {
            self.keep_nodes(&partition.nodes);
        }
        let has_open_nodes =
            partition.nodes.iter().any(|node| !self.kept[node.0] && in_service(*node));
        self.passed_over[partition.index] = has_open_nodes.then_some(passed_over);
    }
}

/// Whether a job's start may put others in line, perhaps ahead of where the pass has come to.
fn frees_others(state: &State, job: &Job) -> bool {
    let dependents = state.kin().dependents(job.family()).filter_map(|id| state.job(id));
    let mut conditions = dependents.flat_map(|it| &it.dependency).flat_map(|it| &it.conditions);
    conditions.any(|condition| condition.kind() == Condition::After)
}

fn licenses(demand: &Demand) -> impl Iterator<Item = usize> {
    (0..demand.licenses.counts.len()).filter(|license| demand.licenses.count(*license) > 0)
}
