//! The outages and reservations that are over. The cluster keeps only the present ones, so these are read
//! from the events that ended them. The log is searched once, and from then on only where it has grown.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};
use std::time::{Duration, Instant};

use muster_audit::read_events;
use muster_client::ClusterConnection;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Answer, EventsQuery, LoggedEvent, NodeChanged, Outage, Reservation};
use muster_slurm::recurrence::occurrence;
use muster_slurm::units::Time;

use crate::request::PageError;

/// A search of the log is given up after this long.
const PATIENCE: Duration = Duration::from_secs(2);

/// What the log has said of outages and reservations from some time on.
#[derive(Clone, Default)]
pub struct ClosureLog {
    since_ms: i64,
    /// The first entry that has not been searched. It is 0 before the first search.
    next_index: u64,
    /// If a search was given up: the time before which nothing is known.
    known_from_ms: Option<i64>,
    ends: Vec<ClosureEnd>,
}

#[derive(Clone)]
struct ClosureEnd {
    index: u64,
    time_ms: i64,
    closure: Closure,
}

#[derive(Clone)]
pub enum Closure {
    Outage { node: String, outage: Outage },
    Reservation(Box<Reservation>),
}

/// The closures that had ended by a page's moment.
pub struct PastClosures<'a> {
    pub spans: Vec<(Range<i64>, &'a Closure)>,
    /// When each node's outage or each reservation was last changed. What it is now dates from then.
    changed_ms: BTreeMap<ClosureName<'a>, i64>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum ClosureName<'a> {
    Node(&'a str),
    Reservation(&'a str),
}

impl ClosureLog {
    /// Covers the time from `since_ms` to that of the answer `cluster`.
    pub async fn extend(
        mut self,
        connection: &ClusterConnection,
        since_ms: i64,
        cluster: &Answer,
    ) -> Result<Self, PageError> {
        if since_ms < self.since_ms {
            self = Self::default();
        }
        self.since_ms = since_ms;
        self.ends.retain(|end| end.time_ms >= since_ms);
        self.known_from_ms.take_if(|known| *known <= since_ms);
        if self.next_index > cluster.index {
            return Ok(self);
        }
        let query = EventsQuery {
            from_index: self.next_index,
            since_ms: Some(since_ms),
            kinds: ["node_changed", "reserved", "unreserved"].map(String::from).into(),
            with_ended: true,
            ..EventsQuery::default()
        };
        let began = Instant::now();
        let take = |events: Vec<LoggedEvent>| {
            if began.elapsed() > PATIENCE {
                self.ends.clear();
                self.known_from_ms = Some(cluster.now_ms);
                return ControlFlow::Break(());
            }
            self.ends.extend(events.into_iter().filter_map(ClosureEnd::of));
            ControlFlow::Continue(())
        };
        read_events(connection, query, cluster.index, take).await?;
        Ok(Self { next_index: cluster.index + 1, ..self })
    }

    pub fn known_from_ms(&self) -> Option<i64> {
        self.known_from_ms
    }

    pub fn through(&self, last_index: u64) -> PastClosures<'_> {
        let mut changed_ms = BTreeMap::new();
        let mut spans = Vec::new();
        for end in self.ends.iter().take_while(|end| end.index <= last_index) {
            let (name, planned) = match &end.closure {
                Closure::Outage { node, outage } => {
                    (ClosureName::Node(node), outage.since_ms..i64::MAX)
                }
                Closure::Reservation(reservation) => {
                    let span = occurrence(reservation, Time(end.time_ms));
                    (ClosureName::Reservation(&reservation.name), span.start.0..span.end.0)
                }
            };
            let made_ms = changed_ms.insert(name, end.time_ms).unwrap_or(i64::MIN);
            let span = planned.start.max(made_ms)..planned.end.min(end.time_ms);
            spans.extend((!span.is_empty()).then_some((span, &end.closure)));
        }
        PastClosures { spans, changed_ms }
    }
}

impl PastClosures<'_> {
    /// Leaves out of a present outage or reservation the time that its earlier versions cover.
    pub fn rest_of(&self, name: ClosureName, span: Range<i64>) -> Range<i64> {
        let changed_ms = self.changed_ms.get(&name).copied().unwrap_or(i64::MIN);
        span.start.max(changed_ms)..span.end
    }
}

impl ClosureEnd {
    fn of(logged: LoggedEvent) -> Option<Self> {
        let closure = match logged.ended?.kind? {
            Kind::NodeChanged(NodeChanged { node, outage }) => {
                Closure::Outage { node, outage: outage? }
            }
            Kind::Reserved(reservation) => Closure::Reservation(reservation.into()),
            _ => return None,
        };
        Some(Self { index: logged.index, time_ms: logged.time_ms, closure })
    }
}
