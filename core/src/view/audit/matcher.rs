//! Picks events by an `EventsQuery`.

use std::collections::BTreeSet;

use muster_proto::json::field_names;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Batch, EventsQuery, LoggedEvent, Refusal, User};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::syntax::hostlist;
use muster_slurm::units::{JobId, Time};

use crate::decide::{allows, set};
use crate::facts::event_traits::EventTraits;
use crate::view::window::TimeWindow;

pub struct EventMatcher {
    pub window: TimeWindow,
    pub jobs: BTreeSet<JobId>,
    users: BTreeSet<String>,
    nodes: BTreeSet<String>,
    kinds: BTreeSet<String>,
}

impl EventMatcher {
    pub fn new(query: EventsQuery) -> Result<Self, Refusal> {
        let nodes = hostlist::expand(&query.nodes)
            .map_err(|error| refuse_with(Code::InvalidNodeName, error.to_string()))?;
        let known = if query.kinds.is_empty() { Vec::new() } else { field_names("Event") };
        if let Some(unknown) = query.kinds.iter().find(|kind| !known.contains(kind)) {
            let detail =
                format!("no kind of event is {unknown:.64}; they are {}", known.join(", "));
            return Err(refuse_with(Code::Malformed, detail));
        }
        Ok(Self {
            window: TimeWindow::new(query.since_ms, query.until_ms),
            jobs: set(query.jobs, JobId)?,
            users: set(query.users, String::from)?,
            nodes: set(nodes, String::from)?,
            kinds: set(query.kinds, String::from)?,
        })
    }

    /// Whether a batch is of interest by the kinds of its events, which is cheap to tell.
    pub fn may_pick(&self, batch: &Batch) -> bool {
        let events = batch.transactions.iter().flat_map(|it| &it.events);
        let mut kinds = events.filter_map(|event| event.kind.as_ref());
        self.kinds.is_empty() || kinds.any(|kind| self.kinds.contains(EventTraits::of(kind).name))
    }

    pub fn picks(&self, logged: &LoggedEvent) -> bool {
        let tag = logged.job.as_ref();
        let kind = logged.event.as_ref().and_then(|it| it.kind.as_ref());
        let ids = tag.into_iter().flat_map(|tag| [Some(tag.id), tag.array]).flatten();
        let (named_user, named_nodes) = match kind {
            Some(Kind::Erased(erased)) => (erased.owner.as_ref(), &[][..]),
            Some(Kind::NodeRegistered(it)) => (None, std::slice::from_ref(&it.node)),
            Some(Kind::NodeChanged(it)) => (None, std::slice::from_ref(&it.node)),
            Some(Kind::NodeRemarked(it)) => (None, std::slice::from_ref(&it.node)),
            Some(Kind::NodesPowered(it)) => (None, &it.nodes[..]),
            Some(Kind::CrontabSet(it)) => (it.owner.as_ref(), &[][..]),
            Some(Kind::HostsInvited(it)) => (None, &it.hosts[..]),
            Some(Kind::HostJoined(it)) => (None, std::slice::from_ref(&it.host)),
            Some(Kind::HostRevoked(it)) => (None, std::slice::from_ref(&it.host)),
            Some(Kind::Reserved(it)) => (None, &it.nodes[..]),
            _ => (None, tag.map_or(&[][..], |tag| &tag.nodes)),
        };
        let caller = logged.caller.as_ref().and_then(|caller| caller.user.as_ref());
        let users = [caller, tag.and_then(|tag| tag.owner.as_ref()), named_user];
        (self.window.since..=self.window.until).contains(&Time(logged.time_ms))
            && allows(&self.kinds, [&logged.kind])
            && (self.jobs.is_empty() || ids.map(JobId).any(|id| self.jobs.contains(&id)))
            && (self.users.is_empty() || users.into_iter().flatten().any(|it| self.names(it)))
            && allows(&self.nodes, named_nodes.iter().chain([&logged.reporter]))
    }

    fn names(&self, user: &User) -> bool {
        self.users.contains(&user.name) || self.users.contains(&user.uid.to_string())
    }
}
