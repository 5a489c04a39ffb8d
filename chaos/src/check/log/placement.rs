//! Checks that an allocation has the shape that its job asked for, and lies where it may in the network.

use muster_proto::v1::gpu_request::Per;
use muster_proto::v1::topology::Kind;
use muster_proto::v1::{Allocation, Hint, NodeConfig, Resources, Share, Topology};
use muster_slurm::syntax::hostlist;

use super::model::LogModel;
use crate::check::{RuleResult, require};

impl LogModel {
    /// Checks a job that is about to start.
    pub(super) fn check_placement(&self, id: u64, allocation: &Allocation) -> RuleResult {
        let logged_job = &self.jobs[&id];
        let Some(asked) = &logged_job.spec.resources else { return Ok(()) };
        let shares = &allocation.shares;
        let place = |share: &Share| self.config.nodes.iter().position(|it| it.name == share.node);
        let mut places = Vec::from_iter(shares.iter().filter_map(place));
        for (share, place) in shares.iter().zip(&places) {
            let lack = lack_on_node(asked, share, &self.config.nodes[*place]);
            require!(Placement, lack.is_none(), "job {id} has {share:?}, against its {lack:?}");
        }
        let lack = lack_in_all(asked, shares);
        require!(Placement, lack.is_none(), "job {id} has {shares:?}, against its {lack:?}");

        let nodes = Vec::from_iter(shares.iter().map(|share| &share.node));
        places.sort_unstable();
        let are_adjacent = places.is_sorted_by(|one, next| one + 1 == *next);
        require!(Placement, are_adjacent || !asked.contiguous, "job {id} has a gap in {nodes:?}");

        let Some(topology) = &self.config.topology else { return Ok(()) };
        let counts = Vec::from_iter(topology.groups.iter().map(|group| {
            let members = hostlist::expand(&group.nodes).unwrap_or_default();
            nodes.iter().filter(|node| members.contains(node)).count() as u32
        }));
        let leaves = counts.iter().filter(|count| **count > 0).count() as u32;
        let is_close = match topology.kind() {
            Kind::Flat => true,
            Kind::Tree => asked.switches.is_none_or(|switches| {
                let longest_s = topology.max_switch_wait_s.unwrap_or(300);
                let wait_s = switches.wait_s.unwrap_or(longest_s).min(longest_s);
                let has_waited = self.time_ms >= logged_job.submitted_ms + i64::from(wait_s) * 1000;
                has_waited || switches.count == 0 || leaves <= switches.count
            }),
            Kind::Block => keeps_to_blocks(topology, asked.segment, &counts, nodes.len() as u32),
        };
        require!(Placement, is_close, "job {id} has {nodes:?}, in {leaves} switches or blocks");
        Ok(())
    }
}

/// The first option that a share does not honour.
fn lack_on_node(asked: &Resources, share: &Share, node: &NodeConfig) -> Option<&'static str> {
    let threads = node.threads_per_core.max(1);
    let mut cores = Vec::from_iter(share.cpus.iter().map(|cpu| cpu / threads));
    cores.dedup();
    let cores = cores.len() as u32;
    let is_hinted = !matches!(asked.hint(), Hint::None | Hint::Multithread);
    let used_threads = asked.threads_per_core.or(is_hinted.then_some(1)).unwrap_or(threads);
    let usable_cpus = (cores * used_threads).min(share.cpus.len() as u32);
    let tasks = if asked.overcommit { 1 } else { share.tasks };
    let gpus = share.gpus.len() as u32;
    let requests = || asked.gpus.iter().chain(&asked.same_gpus);
    let by_socket = requests().any(|it| it.per() == Per::Socket);
    let has_gpus = requests().all(|it| match it.per() {
        Per::Node => by_socket || gpus >= it.count,
        Per::Task => gpus >= it.count * share.tasks,
        // As in Slurm, only the sockets on which the job could have a core count.
        Per::Socket => gpus >= it.count * asked.sockets_per_node.unwrap_or(1).min(cores),
        Per::Job => true,
    });
    let holds = |most: Option<u32>, units: u32| most.is_none_or(|most| tasks <= most * units);
    let options = [
        ("--cpus-per-task", usable_cpus >= tasks * asked.cpus_per_task.unwrap_or(1)),
        ("--threads-per-core", asked.threads_per_core <= Some(threads)),
        ("--cores-per-socket", asked.cores_per_socket <= Some(node.cores_per_socket)),
        ("--sockets-per-node", asked.sockets_per_node <= Some(node.sockets)),
        ("--ntasks-per-core", holds(asked.tasks_per_core, cores)),
        ("--ntasks-per-socket", holds(asked.tasks_per_socket, node.sockets)),
        ("--core-spec", asked.system_cores.unwrap_or(0) == 0 || is_whole(share, node)),
        ("GPUs", has_gpus),
    ];
    first_unmet(options)
}

fn is_whole(share: &Share, node: &NodeConfig) -> bool {
    share.cpus.len() + share.system_cpus.len() + node.system_cpus.len() == node.cpus as usize
}

/// The first option that the shares together do not honour.
fn lack_in_all(asked: &Resources, shares: &[Share]) -> Option<&'static str> {
    let nodes = shares.len() as u32;
    let tasks: u32 = shares.iter().map(|share| share.tasks).sum();
    let gpus: u32 = shares.iter().map(|share| share.gpus.len() as u32).sum();
    let named = hostlist::expand(&asked.task_nodes).unwrap_or_default();
    let is_as_named = |share: &Share| {
        named.iter().filter(|it| **it == share.node).count() == share.tasks as usize
    };
    first_unmet([
        ("--nodes", asked.max_nodes.is_none_or(|most| nodes <= most)),
        ("--nodes", asked.min_nodes.is_none_or(|least| nodes >= least)),
        ("--ntasks", asked.tasks.is_none_or(|count| tasks >= count)),
        ("--distribution=arbitrary", named.is_empty() || shares.iter().all(is_as_named)),
        (
            "--gpus",
            asked
                .gpus
                .iter()
                .chain(&asked.same_gpus)
                .all(|it| it.per() != Per::Job || gpus >= it.count),
        ),
    ])
}

fn first_unmet<const N: usize>(options: [(&'static str, bool); N]) -> Option<&'static str> {
    options.into_iter().find(|(_, is_met)| !is_met).map(|(name, _)| name)
}

/// `counts` has how many of a job's `size` nodes are in each block. A job lies in as few blocks as hold
/// it, and a job with segments has whole segments in each block.
fn keeps_to_blocks(topology: &Topology, segment: Option<u32>, counts: &[u32], size: u32) -> bool {
    let blocks = counts.iter().filter(|count| **count > 0).count() as u32;
    let is_close = match segment {
        Some(segment) => counts.iter().all(|count| count.is_multiple_of(segment.min(size))),
        None => topology.block_sizes.first().is_none_or(|each| blocks <= size.div_ceil(*each)),
    };
    is_close && counts.iter().sum::<u32>() == size
}
