//! What the leader knows that is not in the log: which nodes respond, and when jobs should start.

use std::sync::Arc;

use imbl::OrdMap;
use muster_proto::v1::Vitals;
use muster_slurm::units::{JobId, Time};

use crate::schedule::{Forecasts, Plan};
use crate::state::State;

/// The part of a view's input that is not in the log. A new leader starts with none.
#[derive(Clone, Default)]
pub struct SoftState {
    pub presence: PresenceByNode,
    pub forecasts: Forecasts,
}

impl SoftState {
    /// The soft state for a moment of the past. Heartbeats are not logged, so a node counts as
    /// responding from its first registration, except while it is down for silence.
    pub fn assumed(state: &State) -> Self {
        let heard = |name: &String| {
            let has_registered = state.node(name).is_some_and(|node| node.incarnation.is_some());
            let responding = has_registered && !state.outage(name).is_some_and(|it| it.silent);
            (
                Arc::<str>::from(&**name),
                NodePresence { attending: responding, responding, vitals: None },
            )
        };
        let presence = state.config().nodes.iter().map(|node| heard(&node.name)).collect();
        Self { presence, ..Self::default() }
    }

    pub fn responds(&self, node: &str) -> bool {
        self.presence.get(node).is_some_and(|heard| heard.responding)
    }

    /// A copy with fresh forecasts, which include the job `last` however far back in the queue it
    /// is.
    pub fn replanned(&self, state: &State, now: Time, last: Option<JobId>) -> Self {
        let mut state = state.clone();
        state.advance(now);
        let forecasts = Plan::new(&state, |node| self.responds(node), last).forecasts;
        Self { presence: self.presence.clone(), forecasts }
    }
}

/// What the leader has heard from each node.
pub type PresenceByNode = OrdMap<Arc<str>, NodePresence>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NodePresence {
    pub attending: bool,
    pub responding: bool,
    pub vitals: Option<Vitals>,
}
