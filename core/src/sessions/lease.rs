//! The leases that the leader grants. When its lease runs out, a node freezes the jobs that may be
//! requeued or may outlive it. That is before the leader can give the node up and run them elsewhere.

use std::iter::Take;
use std::ops::Range;
use std::time::Duration;

use muster_proto::v1::LeaseGrant;
use muster_proto::v1::job_spec::Kind as JobKind;
use muster_proto::v1::lease_grant::Peer;
use muster_slurm::shape::may_move;

use crate::state::State;

/// The first format with leases. Under an older format, the next leader might be a release that
/// renews none.
const FIRST_FORMAT: u32 = 2;
/// Together with the node itself, the sample has 15 nodes.
const MOST_WITNESSES: usize = 14;
/// How many nodes are tried for each position in the sample.
const CANDIDATES: usize = 16;
/// Keeps all renewals together to 200 a second, unless the timeout is too short for that.
const RENEWAL_SPACING: Duration = Duration::from_millis(5);

/// The length of a lease, or 0 for no limit.
pub fn timeout_s(state: &State) -> u32 {
    if state.format() >= FIRST_FORMAT { state.config().node_timeout_s } else { 0 }
}

/// The least time between two grants to one node.
pub fn renewal_interval(state: &State) -> Duration {
    let timeout = Duration::from_secs(timeout_s(state).into());
    (RENEWAL_SPACING * state.config().nodes.len() as u32).min(timeout / 10)
}

/// `is_alive` says which nodes can be expected to answer.
pub fn grant(
    state: &State,
    node: &str,
    uptime_ms: u64,
    is_alive: impl Fn(&str) -> bool,
) -> LeaseGrant {
    let witnesses = witnesses(state, node, |other| is_alive(other) && !is_old(state, other));
    // A node with no witness cannot tell that it is cut off. That is safe only if no other node can
    // take its jobs.
    let mut names = state.config().nodes.iter().map(|other| &*other.name);
    let has_others = names.any(|other| other != node && !is_old(state, other));
    let jobs =
        state.jobs_on(node).filter(|job| job.spec.kind() == JobKind::Batch || job.spec.no_kill);
    LeaseGrant {
        uptime_ms,
        timeout_s: timeout_s(state),
        // Together with the node itself, this is a majority of the sample.
        witnesses_needed: witnesses.len().div_ceil(2).max(has_others.into()) as u32,
        witnesses,
        requeue: jobs.map(|job| (job.id().0, may_move(&job.spec))).collect(),
    }
}

/// Whether the node runs an agent of the last release, which cannot act as a witness and is
/// drained.
fn is_old(state: &State, node: &str) -> bool {
    let software = state.node(node).and_then(|known| known.software.as_ref());
    software.is_some_and(|software| software.format < FIRST_FORMAT)
}

/// Picks one node from each of several equal ranges of the other nodes, so that a rack that is cut
/// off holds only its share of the sample.
fn witnesses(state: &State, node: &str, is_alive: impl Fn(&str) -> bool) -> Vec<Peer> {
    let nodes = &state.config().nodes;
    let Some(own) = state.layout().find_node(node) else { return Vec::new() };
    let peer = |offset: usize| {
        let name = &nodes[(own.0 + 1 + offset) % nodes.len()].name;
        let address = state.address_of(name).filter(|_| is_alive(name))?;
        Some(Peer { host: state.host_of_node(name).to_owned(), address })
    };
    sample_ranges(nodes.len()).filter_map(|mut offsets| offsets.find_map(peer)).collect()
}

/// The nodes whose samples of witnesses may include this node.
pub fn witnessed_by<'a>(state: &'a State, node: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    let nodes = &state.config().nodes;
    let own = state.address_of(node).and(state.layout().find_node(node));
    own.into_iter().flat_map(move |own| {
        let behind =
            move |offset: usize| &*nodes[(own.0 + nodes.len() - 1 - offset) % nodes.len()].name;
        sample_ranges(nodes.len()).flatten().map(behind)
    })
}

/// For each position in a node's sample, the offsets of its candidates from that node.
fn sample_ranges(nodes: usize) -> impl Iterator<Item = Take<Range<usize>>> {
    let others = nodes - 1;
    let count = others.min(MOST_WITNESSES);
    (0..count).map(move |position| {
        (position * others / count..(position + 1) * others / count).take(CANDIDATES)
    })
}
