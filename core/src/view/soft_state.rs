//! What the leader knows that is not in the log: which nodes respond, and when jobs should start.

use std::collections::BTreeSet;
use std::sync::Arc;

use imbl::OrdMap;
use muster_proto::v1::Vitals;
use muster_slurm::syntax::hostlist;
use muster_slurm::units::{JobId, Time};

use crate::decide::NodeKnowledge;
use crate::index::NodePosition;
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

    /// The nodes that the backfill plan keeps for waiting jobs, and those that expedited jobs keep.
    pub fn planned_nodes(&self, state: &State) -> BTreeSet<NodePosition> {
        let waits = |id: &JobId| state.job(*id).is_some_and(|job| job.is_pending());
        let booked = self.forecasts.iter().filter(|(id, _)| waits(id));
        let lists = BTreeSet::from_iter(booked.map(|(_, forecast)| &forecast.nodes));
        let names = lists.into_iter().flat_map(|list| hostlist::expand(list).unwrap_or_default());
        let names = names.chain(state.expedited().kept_nodes().map(String::from));
        names.filter_map(|name| state.layout().find_node(&name)).collect()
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

impl NodeKnowledge for SoftState {
    fn responds(&self, node: &str) -> bool {
        self.responds(node)
    }

    fn planned_nodes(&self, state: &State) -> BTreeSet<NodePosition> {
        self.planned_nodes(state)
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
