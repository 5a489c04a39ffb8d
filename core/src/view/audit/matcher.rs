//! Picks events by an `EventsQuery`.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::json::field_names;
use muster_proto::v1::change::Entity;
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Batch, Change, EventsQuery, FieldChange, JobScope, LoggedEvent, Refusal};
use muster_slurm::refusal::{Code, refuse_with};
use muster_slurm::syntax::hostlist;
use muster_slurm::tasks::TaskSet;
use muster_slurm::units::{JobId, Time};

use super::annotate::AnnotatedEvent;
use super::changes::bound;
use crate::decide::{allows, set, tasks_by_array};
use crate::facts::event_traits::EventTraits;
use crate::view::window::TimeWindow;

pub struct EventMatcher {
    pub window: TimeWindow,
    jobs: BTreeSet<JobId>,
    tasks: BTreeMap<JobId, TaskSet>,
    kinds: BTreeSet<String>,
    /// Only the filters that were given.
    named: Vec<NameFilter>,
    with_ended: bool,
}

/// Keeps the events that concern one of these records.
struct NameFilter {
    entity: Entity,
    names: BTreeSet<String>,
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
        let lower = |name: String| name.to_ascii_lowercase();
        let named = [
            (Entity::User, set(query.users, String::from)?),
            (Entity::Node, set(nodes, String::from)?),
            (Entity::Qos, set(query.qos, lower)?),
            (Entity::Account, set(query.accounts, lower)?),
            (Entity::Partition, set(query.partitions, String::from)?),
            (Entity::Reservation, set(query.reservations, String::from)?),
        ];
        let named = named.into_iter().filter(|(_, names)| !names.is_empty());
        Ok(Self {
            window: TimeWindow::new(query.since_ms, query.until_ms),
            jobs: set(query.jobs, JobId)?,
            tasks: tasks_by_array(&query.tasks)?,
            kinds: set(query.kinds, String::from)?,
            named: named.map(|(entity, names)| NameFilter { entity, names }).collect(),
            with_ended: query.with_ended,
        })
    }

    /// The jobs and arrays to which the query is confined, if it names only whole ones.
    pub fn whole_jobs(&self) -> Option<&BTreeSet<JobId>> {
        Some(&self.jobs).filter(|jobs| !jobs.is_empty() && self.tasks.is_empty())
    }

    /// Whether a batch is of interest by the kinds of its events, which is cheap to tell.
    pub fn may_pick(&self, batch: &Batch) -> bool {
        let events = batch.transactions.iter().flat_map(|it| &it.events);
        let mut kinds = events.filter_map(|event| event.kind.as_ref());
        self.kinds.is_empty() || kinds.any(|kind| self.kinds.contains(EventTraits::of(kind).name))
    }

    /// Returns the event for its reader, if it matches. `show` gives the event with all the changes that
    /// the reader may see, and is called only if the event may match.
    ///
    /// An event that matches only by some of its changes lists only those.
    pub fn pick(
        &self,
        event: &AnnotatedEvent,
        show: impl FnOnce(&AnnotatedEvent) -> LoggedEvent,
    ) -> Option<LoggedEvent> {
        let logged = &event.logged;
        let is_candidate = (self.window.since..=self.window.until).contains(&Time(logged.time_ms))
            && allows(&self.kinds, [&logged.kind])
            && self.picks_job(event);
        if !is_candidate {
            return None;
        }
        let open = Vec::from_iter(self.named.iter().filter(|filter| !filter.picks(event)));
        if !open.is_empty() && (logged.job.is_some() || event.replaced.is_none()) {
            return None;
        }
        let mut shown = show(event);
        shown.changes.retain(|change| open.iter().all(|filter| filter.picks_change(change)));
        shown.ended.take_if(|_| !self.with_ended);
        bound(&mut shown);
        (open.is_empty() || !shown.changes.is_empty()).then_some(shown)
    }

    fn picks_job(&self, AnnotatedEvent { logged, job, .. }: &AnnotatedEvent) -> bool {
        if self.jobs.is_empty() && self.tasks.is_empty() {
            return true;
        }
        let Some(tag) = &logged.job else { return false };
        // Of a job that is only named, as in a refusal, the id is all that is known.
        let array = if job.is_some() { tag.array } else { Some(tag.id) };
        let has_task = |wanted: &TaskSet| {
            let own = tag.tasks.as_ref().and_then(|own| TaskSet::from_ranges(&own.ranges));
            own.is_none_or(|own| own.common(wanted).next().is_some())
        };
        [Some(tag.id), tag.array].into_iter().flatten().any(|id| self.jobs.contains(&JobId(id)))
            || array.and_then(|array| self.tasks.get(&JobId(array))).is_some_and(has_task)
    }
}

impl NameFilter {
    /// Whether the event matches as a whole.
    fn picks(&self, event: &AnnotatedEvent) -> bool {
        let logged = &event.logged;
        let tag = logged.job.as_ref();
        let kind = logged.event.as_ref().and_then(|it| it.kind.as_ref());
        let (named_user, named_nodes) = match kind {
            Some(Kind::Erased(erased)) => (erased.owner.as_ref(), &[][..]),
            Some(Kind::NodeRegistered(it)) => (None, std::slice::from_ref(&it.node)),
            Some(Kind::NodeChanged(it)) => (None, std::slice::from_ref(&it.node)),
            Some(Kind::NodeRemarked(it)) => (None, std::slice::from_ref(&it.node)),
            Some(Kind::GpuError(it)) => (None, std::slice::from_ref(&it.node)),
            Some(Kind::NodesPowered(it)) => (None, &it.nodes[..]),
            Some(Kind::SuspectsChanged(it)) => (None, &it.nodes[..]),
            Some(Kind::JobShrunk(it)) => (None, &it.nodes[..]),
            Some(Kind::JobExpedited(it)) => (None, &it.kept_nodes[..]),
            Some(Kind::CrontabSet(it)) => (it.owner.as_ref(), &[][..]),
            Some(Kind::HostsInvited(it)) => (None, &it.hosts[..]),
            Some(Kind::HostJoined(it)) => (None, std::slice::from_ref(&it.host)),
            Some(Kind::HostRevoked(it)) => (None, std::slice::from_ref(&it.host)),
            Some(Kind::Reserved(it)) => (None, &it.nodes[..]),
            _ => (None, tag.map_or(&[][..], |tag| &tag.nodes)),
        };
        let of_job = |names: fn(&JobScope) -> &[String]| {
            event.scopes().any(|scope| allows(&self.names, names(&scope)))
        };
        match self.entity {
            Entity::User => {
                let caller = logged.caller.as_ref().and_then(|caller| caller.user.as_ref());
                let users = [caller, tag.and_then(|tag| tag.owner.as_ref()), named_user];
                users.into_iter().flatten().any(|user| {
                    self.names.contains(&user.name) || self.names.contains(&user.uid.to_string())
                })
            }
            Entity::Node => allows(&self.names, named_nodes.iter().chain([&logged.reporter])),
            Entity::Qos => of_job(|job| std::slice::from_ref(&job.qos)),
            Entity::Account => of_job(|job| std::slice::from_ref(&job.account)),
            Entity::Partition => of_job(|job| &job.partitions),
            Entity::Reservation => of_job(|job| std::slice::from_ref(&job.reservation)),
            Entity::Cluster | Entity::Topology | Entity::Association | Entity::Job => false,
        }
    }

    /// Whether the change is of one of the records, or puts one into a list or takes it out.
    fn picks_change(&self, change: &Change) -> bool {
        let (key, lists): (_, &[&str]) = match self.entity {
            Entity::User => (&*change.user, &["Name", "Coordinators", "Users"]),
            Entity::Qos => ("", &["QOS", "DefaultQOS", "Preempt", "AllowQos", "DenyQos"]),
            Entity::Account => (
                &change.account,
                &["Parent", "DefaultAccount", "Accounts", "AllowAccounts", "DenyAccounts"],
            ),
            Entity::Partition => (&change.partition, &["PartitionName"]),
            _ => ("", &[]),
        };
        let is_named = || match self.entity {
            Entity::Node => {
                allows(&self.names, &hostlist::expand(&change.name).unwrap_or_default())
            }
            _ => self.names.contains(&change.name),
        };
        let is_listed = |field: &FieldChange| {
            lists.iter().any(|list| list.eq_ignore_ascii_case(&field.name)) && self.is_moved(field)
        };
        change.entity() == self.entity && is_named()
            || !key.is_empty() && self.names.contains(key)
            || change.fields.iter().any(is_listed)
    }

    fn is_moved(&self, field: &FieldChange) -> bool {
        let [old, new] =
            [field.before(), &field.after].map(|list| BTreeSet::from_iter(list.split(',')));
        let mut moved = old.symmetric_difference(&new);
        moved.any(|name| self.names.contains(name.trim_start_matches(['+', '-'])))
    }
}
