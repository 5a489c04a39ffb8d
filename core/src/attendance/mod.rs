//! What one leader knows of the nodes and keeps out of the log: who is in session, and who is silent.
//!
//! It starts empty, so a new leader gives every node a full timeout. It counts only the time that the
//! leader was awake to listen, so neither a pause nor a wrong clock can make a node look dead.

mod keepers;
mod session;

pub use keepers::Keepers;
pub use session::{Directive, site};

use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::v1::{Config, Vitals};

use crate::state::State;
use crate::units::Unit;
use crate::view::{Heard, Presence};
use session::Session;

/// How often [`Attendance::tick`] is to be called.
pub const TICK: Duration = Duration::from_millis(500);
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
}

#[derive(Default)]
struct Attendee {
    heard: Duration,
    /// When it stops counting as responding, unless it is heard again.
    responding_until: Duration,
    session: Option<Session>,
    vitals: Option<Vitals>,
}

impl Attendance {
    pub fn presence(&self) -> &Presence {
        &self.presence
    }

    /// Whether a job may be put on the node, as far as its agent is concerned.
    pub fn is_ready(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|attendee| {
            self.clock <= attendee.responding_until
                && attendee.session.as_ref().is_some_and(|session| !session.has_strays())
        })
    }

    /// Begins to expect the configured nodes.
    pub fn expect(&mut self, state: &State) {
        for node in &state.config().nodes {
            let fresh = || Attendee {
                heard: self.clock,
                responding_until: self.clock + GRACE,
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
        let session =
            self.nodes.entry(node.to_owned()).or_default().session.insert(Session::new(running));
        let orders = session.reconcile_all(state, node);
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
            attendee.vitals = vitals.or(attendee.vitals);
            self.publish(node);
        }
    }

    /// The orders that follow from a change to one unit, or with `None` to any on the node.
    pub fn reconcile(&mut self, state: &State, node: &str, unit: Option<Unit>) -> Vec<Directive> {
        match (self.session(node), unit) {
            (Some(session), Some(unit)) => session.reconcile(state, node, unit),
            (Some(session), None) => session.reconcile_all(state, node),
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
            let is_overdue =
                timeout(state.config()).is_some_and(|timeout| silence > Some(timeout + TICK));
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
