//! The parts of a job's allocation that a step may use, and what other steps leave of them.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::v1::{Refusal, Share, StepResources};
use muster_slurm::config::threads;
use muster_slurm::cost::{Work, charge};
use muster_slurm::refusal::{Code, refuse, refuse_with};
use muster_slurm::syntax::hostlist;

use crate::facts::JobRun;
use crate::index::IndexedFacts;

/// What a step could have of one node.
#[derive(Clone)]
pub(super) struct StepRoom {
    pub share: Share,
    /// How many CPUs share a core.
    pub threads: u32,
}

pub(super) struct StepNodes {
    /// The `required` ones come first.
    pub rooms: Vec<StepRoom>,
    pub required: usize,
    /// For the distribution `arbitrary`, the index of each rank's node among the job's.
    pub of_ranks: Vec<usize>,
}

impl StepNodes {
    pub fn new(state: &IndexedFacts, run: &JobRun, asked: &StepResources) -> Result<Self, Refusal> {
        let expand = |hosts| {
            hostlist::expand(hosts)
                .map_err(|error| refuse_with(Code::InvalidNodeName, error.to_string()))
        };
        let room = |share: &Share| {
            let node = state.layout().find_node(&share.node);
            let threads = node.map_or(1, |node| threads(state.layout().node(node)));
            StepRoom { share: share.clone(), threads }
        };
        let shares = &run.allocation.shares;
        if !asked.task_nodes.is_empty() {
            let of_ranks =
                expand(&asked.task_nodes)?.iter().map(|node| run.place_of(node)).collect();
            let of_ranks: Vec<_> = Option::ok_or_else(of_ranks, || refuse(Code::NoSuchNodes))?;
            charge(Work::Name, of_ranks.len());
            let mut counts = BTreeMap::<usize, u32>::new();
            of_ranks.iter().for_each(|place| *counts.entry(*place).or_default() += 1);
            let with_tasks =
                |(place, tasks): (usize, _)| room(&Share { tasks, ..shares[place].clone() });
            let rooms = Vec::from_iter(counts.into_iter().map(with_tasks));
            return Ok(Self { required: rooms.len(), rooms, of_ranks });
        }
        let required = BTreeSet::from_iter(expand(&asked.required_nodes)?);
        let excluded = BTreeSet::from_iter(expand(&asked.excluded_nodes)?);
        let allowed = shares.iter().skip(asked.relative as usize);
        let (mut first, rest): (Vec<_>, Vec<_>) = allowed
            .filter(|share| !excluded.contains(&share.node))
            .partition(|share| required.contains(&share.node));
        if first.len() < required.len() {
            return Err(refuse(Code::NoSuchNodes));
        }
        // A node list without a count of nodes means exactly those nodes.
        if required.is_empty() || asked.max_nodes.or(asked.min_nodes) > Some(required.len() as u32)
        {
            first.extend(rest);
        }
        let rooms = first.into_iter().map(room).collect();
        Ok(Self { rooms, required: required.len(), of_ranks: Vec::new() })
    }

    /// What the running steps leave of each room. Steps with `--overlap` take nothing.
    pub fn left(&self, run: &JobRun, is_exact: bool) -> Vec<StepRoom> {
        let mut left: BTreeMap<_, _> =
            self.rooms.iter().map(|room| (&*room.share.node, room.clone())).collect();
        for step in run.steps.values() {
            charge(Work::Glance, step.shares.len());
            let Some(asked) = step.spec.resources.as_ref().filter(|asked| !asked.overlap) else {
                continue;
            };
            for held in step.parts().filter(|held| !step.progress.ended.contains_key(&held.node)) {
                let Some(StepRoom { share, .. }) = left.get_mut(&*held.node) else { continue };
                share.cpus.retain(|cpu| is_exact && held.cpus.binary_search(cpu).is_err());
                share
                    .gpus
                    .retain(|gpu| asked.gpus.is_none() || held.gpus.binary_search(gpu).is_err());
                // A share with 0 MiB means that memory is not counted, so a share that is used up
                // keeps 1 MiB.
                share.memory_mib =
                    share.memory_mib.saturating_sub(held.memory_mib).max(share.memory_mib.min(1));
            }
        }
        self.rooms.iter().filter_map(|room| left.remove(&*room.share.node)).collect()
    }
}
