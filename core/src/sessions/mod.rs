//! What one leader knows about nodes and clients and keeps out of the log, and the orders that it
//! sends to nodes.
//!
//! A new leader starts with nothing, and so gives every node a full timeout. Only the time that the
//! leader was awake counts, so neither a pause nor a wrong clock can make a node look dead.

mod keep_alives;
mod launch;
mod lease;
mod order;
mod tracker;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

pub use keep_alives::ClientKeepAlives;
pub use launch::site;
use muster_proto::v1::order::Kind;
use muster_proto::v1::{Config, Vitals};
use muster_slurm::units::Unit;
pub use order::NodeOrder;
use tracker::NodeOrderTracker;

use crate::state::State;
use crate::view::{NodePresence, PresenceByNode};

/// How often [`NodeSessions::tick`] is to be called.
pub const TICK: Duration = Duration::from_millis(500);
/// For how long an `srun` or `salloc` is taken to be alive while its host's agent is away.
pub const HOST_PATIENCE: Duration = Duration::from_mins(5);
/// How long a node without a session still counts as responding. This is enough to find a new
/// leader.
const GRACE: Duration = Duration::from_secs(2);
const MISSED_HEARTBEATS: u32 = 3;

pub fn heartbeat_interval(config: &Config) -> Duration {
    let longest = Duration::from_secs(5);
    timeout(config).map_or(longest, |timeout| (timeout / 5).min(longest))
}

fn timeout(config: &Config) -> Option<Duration> {
    (config.node_timeout_s > 0).then(|| Duration::from_secs(config.node_timeout_s.into()))
}

/// The leader's sessions with the nodes' agents. Its inputs are connections, heartbeats, ticks and
/// changes of the state. Its outputs are orders, and the nodes that have fallen silent.
///
/// Call [`expect`](Self::expect) for each configuration. For each node call [`open`](Self::open),
/// then [`hear`](Self::hear) and [`renew`](Self::renew) for each heartbeat and
/// [`reconcile`](Self::reconcile) after each change to its units, then [`close`](Self::close). Call
/// [`tick`](Self::tick) every [`TICK`].
#[derive(Default)]
pub struct NodeSessions {
    clock: Duration,
    nodes: HashMap<String, NodeLiveness>,
    presence: PresenceByNode,
    launcher: launch::LaunchBuilder,
    /// The nodes whose lease needs a witness and names none, each with the heartbeat that the lease
    /// answered.
    unwitnessed: BTreeMap<String, Vitals>,
}

#[derive(Default)]
struct NodeLiveness {
    heard: Duration,
    /// When the node stops counting as responding, unless it is heard again.
    responding_until: Duration,
    session: Option<NodeOrderTracker>,
    vitals: Option<Vitals>,
    /// Whether the node must finish a health check before it takes jobs.
    is_unchecked: bool,
    /// When the node was last granted a lease in this session.
    granted: Option<Duration>,
    /// The timeout of the longest lease that the node may hold. It still applies after
    /// `SlurmdTimeout` is lowered.
    lease_timeout: Duration,
    /// What `NodeSessions::presence` has for the node.
    published: Option<NodePresence>,
}

impl NodeSessions {
    pub fn presence(&self) -> &PresenceByNode {
        &self.presence
    }

    /// Whether a job may be put on the node, as far as its agent is concerned.
    pub fn is_ready(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|liveness| {
            self.clock <= liveness.responding_until
                && !liveness.is_unchecked
                && liveness.session.as_ref().is_some_and(|session| !session.has_superseded_units())
        })
    }

    /// Starts the timeout of each configured node that is not yet tracked.
    pub fn expect(&mut self, state: &State) {
        for node in &state.config().nodes {
            let fresh = || NodeLiveness {
                heard: self.clock,
                responding_until: self.clock + GRACE,
                lease_timeout: Duration::from_secs(lease::timeout_s(state).into()),
                ..NodeLiveness::default()
            };
            self.nodes.entry(node.name.clone()).or_insert_with(fresh);
            self.publish(&node.name);
        }
    }

    /// Opens a session in place of any earlier one. Returns the orders that bring the node in line
    /// with the log.
    pub fn open(
        &mut self,
        state: &State,
        node: &str,
        running: impl Iterator<Item = Unit>,
    ) -> Vec<NodeOrder> {
        let liveness = self.nodes.entry(node.to_owned()).or_default();
        liveness.granted = None;
        liveness.is_unchecked = false;
        self.unwitnessed.remove(node);
        let session = liveness.session.insert(NodeOrderTracker::new(running));
        let orders = session.reconcile_all(&mut self.launcher, state, node);
        self.hear(state, node, None);
        orders
    }

    pub fn close(&mut self, node: &str) {
        if let Some(liveness) = self.nodes.get_mut(node) {
            liveness.session = None;
            liveness.responding_until = liveness.responding_until.min(self.clock + GRACE);
            self.publish(node);
        }
    }

    pub fn hear(&mut self, state: &State, node: &str, vitals: Option<Vitals>) {
        if let Some(liveness) = self.nodes.get_mut(node) {
            liveness.heard = self.clock;
            liveness.responding_until =
                self.clock + TICK + heartbeat_interval(state.config()) * MISSED_HEARTBEATS;
            if let Some(vitals) = vitals {
                let hooks = state.config().hooks.as_ref();
                let has_check = hooks.is_some_and(|hooks| !hooks.health_check.is_empty());
                liveness.is_unchecked = vitals.is_unchecked && has_check;
                let longest_s = vitals.lease_timeout_s.max(lease::timeout_s(state));
                liveness.lease_timeout = Duration::from_secs(longest_s.into());
                liveness.vitals = Some(vitals);
            }
            self.publish(node);
        }
    }

    /// Answers a heartbeat with a lease, if one is due. The caller must not send the lease before a
    /// quorum has confirmed the lead.
    pub fn renew(&mut self, state: &State, node: &str, vitals: Vitals) -> Option<NodeOrder> {
        let liveness = self.nodes.get_mut(node).filter(|_| vitals.uptime_ms > 0)?;
        // A grant thaws all the node's jobs, so superseded units must be dead first.
        liveness.session.as_ref().filter(|session| !session.has_superseded_units())?;
        let timeout_s = lease::timeout_s(state);
        let next = liveness.granted.map(|at| at + lease::renewal_interval(state));
        let is_due = timeout_s > 0 && next.is_none_or(|next| self.clock + TICK > next);
        if !is_due && timeout_s == vitals.lease_timeout_s {
            return None;
        }
        liveness.granted = Some(self.clock);
        let is_alive = |other: &str| {
            let attends = self.nodes.get(other).is_some_and(|it| it.session.is_some());
            state.is_on(other) && (attends || !state.outage(other).is_some_and(|it| it.down))
        };
        let grant = lease::grant(state, node, vitals.uptime_ms, is_alive);
        if grant.witnesses.is_empty() && grant.witnesses_needed > 0 {
            self.unwitnessed.insert(node.to_owned(), vitals);
        } else {
            self.unwitnessed.remove(node);
        }
        Some(Kind::Lease(grant).into())
    }

    /// Grants again each lease that had no witness to name, and can now name `newcomer`. Under such
    /// a lease, an outage of the controllers would freeze the node's jobs.
    pub fn renew_unwitnessed(&mut self, state: &State, newcomer: &str) -> Vec<(String, NodeOrder)> {
        let again = |node: &str| {
            let (node, vitals) = self.unwitnessed.remove_entry(node)?;
            self.nodes.get_mut(&node)?.granted = None;
            self.renew(state, &node, vitals).map(|lease| (node, lease))
        };
        lease::witnessed_by(state, newcomer).filter_map(again).collect()
    }

    /// The orders that follow from a change to one unit, or with `None` to any unit on the node.
    pub fn reconcile(&mut self, state: &State, node: &str, unit: Option<Unit>) -> Vec<NodeOrder> {
        let session = self.nodes.get_mut(node).and_then(|liveness| liveness.session.as_mut());
        muster_slurm::cost::charge(muster_slurm::cost::Work::Entry, 1);
        match (session, unit) {
            (Some(session), Some(unit)) => session.reconcile(&mut self.launcher, state, node, unit),
            (Some(session), None) => session.reconcile_all(&mut self.launcher, state, node),
            (None, _) => Vec::new(),
        }
    }

    /// Call this once the node has reported a unit's end. Returns the order that lets the node
    /// forget the unit.
    pub fn forget(&mut self, node: &str, unit: Unit) -> Option<NodeOrder> {
        self.session(node).map(|session| session.forget(unit))
    }

    /// Lets one [`TICK`] pass. Returns the nodes that have been silent too long and are not yet down.
    pub fn tick(&mut self, state: &State) -> Vec<String> {
        self.clock += TICK;
        let mut silent = Vec::new();
        for (name, liveness) in &mut self.nodes {
            liveness.publish(name, self.clock, &mut self.presence);
            if !state.is_on(name) {
                liveness.heard = self.clock;
            }
            let silence = self.clock - liveness.heard;
            let timeout = timeout(state.config()).map(|it| it.max(liveness.lease_timeout));
            let is_overdue = timeout.is_some_and(|timeout| silence > timeout + TICK);
            if is_overdue && !state.outage(name).is_some_and(|outage| outage.down) {
                silent.extend(state.layout().find_node(name));
            }
        }
        silent.sort();
        silent.into_iter().map(|node| state.layout().node(node).name.clone()).collect()
    }

    fn session(&mut self, node: &str) -> Option<&mut NodeOrderTracker> {
        self.nodes.get_mut(node)?.session.as_mut()
    }

    fn publish(&mut self, node: &str) {
        if let Some(liveness) = self.nodes.get_mut(node) {
            liveness.publish(node, self.clock, &mut self.presence);
        }
    }
}

impl NodeLiveness {
    fn publish(&mut self, node: &str, clock: Duration, presence: &mut PresenceByNode) {
        let heard = NodePresence {
            attending: self.session.is_some(),
            responding: clock <= self.responding_until,
            vitals: self.vitals,
        };
        if self.published.replace(heard) != Some(heard) {
            presence.insert(node.into(), heard);
        }
    }
}
