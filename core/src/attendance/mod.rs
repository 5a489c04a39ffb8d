//! What one leader knows of the nodes and keeps out of the log: who is in session, and who is silent.
//!
//! It starts empty, so a new leader gives every node a full timeout. It counts only the time that the
//! leader was awake to listen, so neither a pause nor a wrong clock can make a node look dead.

mod keepers;
mod launch;
mod lease;
mod outline;
mod session;

use std::collections::BTreeMap;
use std::time::Duration;

pub use keepers::Keepers;
pub use launch::site;
use muster_proto::v1::order::Kind;
use muster_proto::v1::{Config, Vitals};
use muster_slurm::units::Unit;
pub use outline::{outline_job, outline_step};
pub use session::Directive;
use session::Session;

use crate::state::State;
use crate::view::{Heard, Presence};

/// How often [`Attendance::tick`] is to be called.
pub const TICK: Duration = Duration::from_millis(500);
/// For how long an `srun` or `salloc` is taken to be alive while its host's agent is away.
pub const HOST_PATIENCE: Duration = Duration::from_mins(5);
/// How long a node without a session still counts as responding: enough for it to find a new leader.
const GRACE: Duration = Duration::from_secs(2);
const MISSED_HEARTBEATS: u32 = 3;

pub fn heartbeat_interval(config: &Config) -> Duration {
    let longest = Duration::from_secs(5);
    timeout(config).map_or(longest, |timeout| (timeout / 5).min(longest))
}

fn timeout(config: &Config) -> Option<Duration> {
    (config.node_timeout_s > 0).then(|| Duration::from_secs(config.node_timeout_s.into()))
}

#[derive(Default)]
pub struct Attendance {
    clock: Duration,
    nodes: BTreeMap<String, Attendee>,
    presence: Presence,
    launcher: launch::Launcher,
    /// The nodes whose lease needs a witness and names none, with the vitals that it answered.
    unwitnessed: BTreeMap<String, Vitals>,
}

#[derive(Default)]
struct Attendee {
    heard: Duration,
    /// When it stops counting as responding, unless it is heard again.
    responding_until: Duration,
    session: Option<Session>,
    vitals: Option<Vitals>,
    /// Whether it has a health check to finish before it takes jobs.
    is_unchecked: bool,
    /// When it was last granted a lease in this session.
    granted: Option<Duration>,
    /// The timeout of the longest lease that it may hold, which outlasts a lower `SlurmdTimeout`.
    lease_timeout: Duration,
}

impl Attendance {
    pub fn presence(&self) -> &Presence {
        &self.presence
    }

    /// Whether a job may be put on the node, as far as its agent is concerned.
    pub fn is_ready(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|attendee| {
            self.clock <= attendee.responding_until
                && !attendee.is_unchecked
                && attendee.session.as_ref().is_some_and(|session| !session.has_strays())
        })
    }

    /// Begins to expect the configured nodes.
    pub fn expect(&mut self, state: &State) {
        for node in &state.config().nodes {
            let fresh = || Attendee {
                heard: self.clock,
                responding_until: self.clock + GRACE,
                lease_timeout: Duration::from_secs(lease::timeout_s(state).into()),
                ..Attendee::default()
            };
            self.nodes.entry(node.name.clone()).or_insert_with(fresh);
            self.publish(&node.name);
        }
    }

    /// Opens a session in place of any other. Returns the orders that repair what differs.
    pub fn open(
        &mut self,
        state: &State,
        node: &str,
        running: impl Iterator<Item = Unit>,
    ) -> Vec<Directive> {
        let attendee = self.nodes.entry(node.to_owned()).or_default();
        (attendee.granted, attendee.is_unchecked) = (None, false);
        self.unwitnessed.remove(node);
        let session = attendee.session.insert(Session::new(running));
        let orders = session.reconcile_all(&mut self.launcher, state, node);
        self.hear(state, node, None);
        orders
    }

    pub fn close(&mut self, node: &str) {
        if let Some(attendee) = self.nodes.get_mut(node) {
            attendee.session = None;
            attendee.responding_until = attendee.responding_until.min(self.clock + GRACE);
            self.publish(node);
        }
    }

    pub fn hear(&mut self, state: &State, node: &str, vitals: Option<Vitals>) {
        if let Some(attendee) = self.nodes.get_mut(node) {
            attendee.heard = self.clock;
            attendee.responding_until =
                self.clock + TICK + heartbeat_interval(state.config()) * MISSED_HEARTBEATS;
            if let Some(vitals) = vitals {
                let hooks = state.config().hooks.as_ref();
                let has_check = hooks.is_some_and(|hooks| !hooks.health_check.is_empty());
                attendee.is_unchecked = vitals.is_unchecked && has_check;
                let longest_s = vitals.lease_timeout_s.max(lease::timeout_s(state));
                attendee.lease_timeout = Duration::from_secs(longest_s.into());
                attendee.vitals = Some(vitals);
            }
            self.publish(node);
        }
    }

    /// Answers vitals that have just been heard with a lease, if one is due. The node must not be sent
    /// it before a quorum has confirmed the lead.
    pub fn renew(&mut self, state: &State, node: &str, vitals: Vitals) -> Option<Directive> {
        let attendee = self.nodes.get_mut(node).filter(|_| vitals.uptime_ms > 0)?;
        // A grant thaws all the node's jobs, so those that are superseded must be dead first.
        attendee.session.as_ref().filter(|session| !session.has_strays())?;
        let timeout_s = lease::timeout_s(state);
        let next = attendee.granted.map(|at| at + lease::renewal_interval(state));
        let is_due = timeout_s > 0 && next.is_none_or(|next| self.clock + TICK > next);
        if !is_due && timeout_s == vitals.lease_timeout_s {
            return None;
        }
        attendee.granted = Some(self.clock);
        let is_alive = |other: &str| {
            self.nodes.get(other).is_some_and(|attendee| attendee.session.is_some())
                || !state.outage(other).is_some_and(|outage| outage.down)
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
    pub fn renew_unwitnessed(&mut self, state: &State, newcomer: &str) -> Vec<(String, Directive)> {
        let again = |node: &str| {
            let (node, vitals) = self.unwitnessed.remove_entry(node)?;
            self.nodes.get_mut(&node)?.granted = None;
            self.renew(state, &node, vitals).map(|lease| (node, lease))
        };
        lease::witnessed_by(state, newcomer).filter_map(again).collect()
    }

    /// The orders that follow from a change to one unit, or with `None` to any on the node.
    pub fn reconcile(&mut self, state: &State, node: &str, unit: Option<Unit>) -> Vec<Directive> {
        let session = self.nodes.get_mut(node).and_then(|attendee| attendee.session.as_mut());
        muster_slurm::cost::charge(muster_slurm::cost::Work::Entry, 1);
        match (session, unit) {
            (Some(session), Some(unit)) => session.reconcile(&mut self.launcher, state, node, unit),
            (Some(session), None) => session.reconcile_all(&mut self.launcher, state, node),
            (None, _) => Vec::new(),
        }
    }

    /// The node has reported a unit's end. Returns the order that lets it forget the unit.
    pub fn forget(&mut self, node: &str, unit: Unit) -> Option<Directive> {
        self.session(node).map(|session| session.forget(unit))
    }

    /// Lets one [`TICK`] pass. Returns the nodes that have been silent too long and are not yet down.
    pub fn tick(&mut self, state: &State) -> Vec<String> {
        self.clock += TICK;
        let mut silent = Vec::new();
        for name in state.config().nodes.iter().map(|node| &node.name) {
            self.publish(name);
            let silence = self.nodes.get(name).map(|attendee| self.clock - attendee.heard);
            let leased = self.nodes.get(name).map(|attendee| attendee.lease_timeout);
            let timeout = timeout(state.config()).map(|it| it.max(leased.unwrap_or_default()));
            let is_overdue = timeout.is_some_and(|timeout| silence > Some(timeout + TICK));
            if is_overdue && !state.outage(name).is_some_and(|outage| outage.down) {
                silent.push(name.clone());
            }
        }
        silent
    }

    fn session(&mut self, node: &str) -> Option<&mut Session> {
        self.nodes.get_mut(node)?.session.as_mut()
    }

    fn publish(&mut self, node: &str) {
        let Some(attendee) = self.nodes.get(node) else { return };
        let responding = self.clock <= attendee.responding_until;
        let heard =
            Heard { attending: attendee.session.is_some(), responding, vitals: attendee.vitals };
        if self.presence.get(node) != Some(&heard) {
            self.presence.insert(node.to_owned(), heard);
        }
    }
}
