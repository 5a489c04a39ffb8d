//! Finds in the log the command that a user wants undone, and tells what kind of change it was.

use std::time::Duration;

use bytes::Bytes;
use muster_proto::v1::edit::Kind as Edit;
use muster_proto::v1::event::Kind;
use muster_proto::v1::stop::Cause;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Batch, Caller, Refusal, Request, Stop, Transaction, UndoQuery, User};
use muster_slurm::limits::COMMAND_ID_BYTES;
use muster_slurm::units::{Time, Uid};

use super::refuse_undo;
use crate::facts::event_traits::EventTraits;
use crate::policy::access::{Permission, permit};
use crate::state::State;

/// The longest time between two requests of one command. A client gives up sooner.
const PAGE_GAP: Duration = Duration::from_mins(5);
/// After a later undo, a job's age begins anew. Otherwise a job could be held or cancelled for a week,
/// and then claim to have waited all that time.
const AGE_KEPT_FOR: Duration = Duration::from_hours(1);
/// How many of an entry's commands a refusal offers.
const CHOICES: usize = 8;

/// The kinds of command that can be undone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChangeKind {
    Cancellation,
    Hold,
    Drain,
    Deletion,
    Configuration,
}

impl ChangeKind {
    fn of(transaction: &Transaction) -> Option<Self> {
        let events = || events(transaction);
        // A command that picks some tasks of an array first splits them off.
        let all = |is: fn(&Kind) -> bool| {
            events().any(is) && events().all(|it| is(it) || matches!(it, Kind::TasksSplit(_)))
        };
        let any = |is: fn(&Kind) -> bool| events().any(is);
        if all(cancels_a_job) {
            Some(Self::Cancellation)
        } else if all(|it| matches!(it, Kind::JobHeld(_))) {
            Some(Self::Hold)
        } else if any(|it| matches!(it, Kind::Undone(_) | Kind::HostRevoked(_))) {
            None
        } else if any(|it| matches!(it, Kind::Configured(_) | Kind::PartitionUpdated(_))) {
            Some(Self::Configuration)
        } else if any(|it| matches!(it, Kind::NodeChanged(it) if it.outage.is_some())) {
            (!any(|it| matches!(it, Kind::NodesPowered(_)))).then_some(Self::Drain)
        } else {
            all(deletes_records).then_some(Self::Deletion)
        }
    }

    /// Whether such a command may take several requests.
    fn is_paged(self) -> bool {
        matches!(self, Self::Cancellation | Self::Hold)
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Cancellation => "a cancellation",
            Self::Hold => "a hold or release",
            Self::Drain => "a drain",
            Self::Deletion => "a deletion from the accounts",
            Self::Configuration => "a change of the configuration",
        }
    }
}

pub(super) fn events(transaction: &Transaction) -> impl Iterator<Item = &Kind> {
    transaction.events.iter().flat_map(|event| &event.kind)
}

fn cancels_a_job(event: &Kind) -> bool {
    let cancels = |stop: &Option<Stop>| stop.iter().any(|it| it.cause() == Cause::Cancelled);
    matches!(event, Kind::JobEnded(it) if it.outcome.is_none() && cancels(&it.stop))
        || matches!(event, Kind::Stopping(it)
            if it.unit.is_some_and(|unit| unit.step.is_none()) && cancels(&it.stop))
}

/// A batch that also renames a user or resets usage does not count, since neither can be reversed.
fn deletes_records(event: &Kind) -> bool {
    let Kind::DirectoryEdited(batch) = event else { return false };
    let mut deletes = false;
    for edit in batch.edits.iter().flat_map(|edit| &edit.kind) {
        match edit {
            Edit::RemoveAccount(_)
            | Edit::RemovePerson(_)
            | Edit::RemoveAssociation(_)
            | Edit::RemoveQos(_) => deletes = true,
            Edit::Account(_) | Edit::Person(_) | Edit::Association(_) | Edit::Qos(_) => {}
            Edit::RenamePerson(_) | Edit::ResetAssociation(_) | Edit::ResetQos(_) => return false,
        }
    }
    deletes
}

/// Whether the event only submits or runs work, or records a refusal. `--last` passes over those,
/// since a user's jobs make such requests in that user's name all the time.
fn is_routine(event: &Kind) -> bool {
    matches!(event, Kind::Stopping(it) if it.unit.is_some_and(|unit| unit.step.is_some())
        || it.stop.iter().any(|stop| stop.cause() == Cause::Finished))
        || matches!(
            event,
            Kind::OwnerKeyMade(_)
                | Kind::JobSubmitted(_)
                | Kind::StepStarted(_)
                | Kind::RequestRefused(_)
        )
}

/// One request in the log.
#[derive(Clone)]
struct LoggedRequest<'a> {
    index: u64,
    /// The ordinal of its first event.
    ordinal: u32,
    time: Time,
    request: &'a Request,
    transaction: &'a Transaction,
}

impl<'a> LoggedRequest<'a> {
    /// The batch's requests that have events, in order.
    fn all(index: u64, batch: &'a Batch) -> Vec<Self> {
        let mut all = Vec::new();
        let mut ordinal = 0;
        for transaction in batch.transactions.iter().filter(|it| !it.events.is_empty()) {
            if let Some(Origin::Request(request)) = &transaction.origin {
                all.push(Self { index, ordinal, time: Time(batch.time_ms), request, transaction });
            }
            ordinal += transaction.events.len() as u32;
        }
        all
    }

    fn is_by(&self, user: &User) -> bool {
        uid_of(self.request) == Some(Uid(user.uid))
    }

    fn change(&self) -> Result<LoggedChange, Refusal> {
        let Self { index, ordinal, time, request, transaction } = *self;
        let kind = ChangeKind::of(transaction).ok_or_else(|| match events(transaction).next() {
            Some(Kind::Undone(undone)) => refuse_undo(format!(
                "#{} is already undone by #{index}, and an undo cannot be undone",
                undone.index
            )),
            _ => refuse_undo(format!(
                "#{index} is not a cancellation, a hold, a drain, a deletion from the accounts \
                 or a change of the configuration"
            )),
        })?;
        let caller = request.caller.clone().unwrap_or_default();
        // A slice would keep the whole entry in memory.
        let command_id = Bytes::copy_from_slice(command_id(request));
        Ok(LoggedChange { index, ordinal, time, kind, caller, command_id })
    }
}

fn uid_of(request: &Request) -> Option<Uid> {
    Some(Uid(request.caller.as_ref()?.user.as_ref()?.uid))
}

fn command_id(request: &Request) -> &[u8] {
    request.id.get(..COMMAND_ID_BYTES).unwrap_or(&request.id)
}

/// A command in the log that is of a kind that can be undone.
#[derive(Clone, Debug)]
pub struct LoggedChange {
    /// The place of the command's first event.
    pub index: u64,
    pub ordinal: u32,
    pub(super) time: Time,
    pub(super) kind: ChangeKind,
    pub(super) caller: Caller,
    command_id: Bytes,
}

impl LoggedChange {
    /// Finds the command that `query` names. `earlier` gives the batches that are not void with their
    /// indexes, from the query's index or else from the end of the log, backwards.
    pub fn find(
        state: &State,
        user: &User,
        query: UndoQuery,
        mut earlier: impl Iterator<Item = (u64, Batch)>,
    ) -> Result<Self, Refusal> {
        let (mut change, batch) = match query.index {
            Some(index) => {
                let batch = earlier.next().filter(|(found, _)| *found == index);
                let (_, batch) = batch.unwrap_or_default();
                let requests = LoggedRequest::all(index, &batch);
                (choose(state, user, index, query.ordinal, requests)?, batch)
            }
            None => {
                let found = earlier.find_map(|(index, batch)| {
                    let mut own = LoggedRequest::all(index, &batch);
                    own.retain(|it| it.is_by(user) && !events(it.transaction).all(is_routine));
                    let change = own.last()?.change();
                    Some(change.map(|change| (change, batch)))
                });
                found.ok_or_else(|| refuse_undo("you have made no recent change"))??
            }
        };
        if change.kind.is_paged() {
            for (index, batch) in [(change.index, batch)].into_iter().chain(earlier) {
                if Time(batch.time_ms) + PAGE_GAP < change.time {
                    break;
                }
                let requests = LoggedRequest::all(index, &batch);
                if let Some(page) = requests.iter().find(|it| change.has_page(it.transaction)) {
                    change = page.change()?;
                }
            }
        }
        Ok(change)
    }

    pub(super) fn keeps_age(&self, state: &State) -> bool {
        state.now() <= self.time + AGE_KEPT_FOR
    }

    pub(super) fn is_by(&self, user: &User) -> bool {
        self.caller.user.as_ref().is_some_and(|caller| caller.uid == user.uid)
    }

    /// Whether a transaction at `now` goes on with this command, whose last page came at `last`.
    pub(super) fn goes_on_with(&self, transaction: &Transaction, last: Time, now: Time) -> bool {
        self.kind.is_paged() && now <= last + PAGE_GAP && self.has_page(transaction)
    }

    fn has_page(&self, transaction: &Transaction) -> bool {
        let Some(Origin::Request(request)) = &transaction.origin else { return false };
        command_id(request) == self.command_id
            && uid_of(request) == self.caller.user.as_ref().map(|user| Uid(user.uid))
            && ChangeKind::of(transaction) == Some(self.kind)
    }
}

/// Picks among the requests of one entry. An ordinary user means their own. Whoever may read every
/// event might mean any, and so has to say which.
fn choose(
    state: &State,
    user: &User,
    index: u64,
    ordinal: Option<u32>,
    mut requests: Vec<LoggedRequest>,
) -> Result<LoggedChange, Refusal> {
    let is_auditing = permit(state, user, Permission::Audit, None).is_ok();
    if let Some(ordinal) = ordinal {
        let holds = |it: &LoggedRequest| {
            (it.ordinal..it.ordinal + it.transaction.events.len() as u32).contains(&ordinal)
        };
        requests.retain(holds);
    }
    let preferences: [&dyn Fn(&LoggedRequest) -> bool; 2] =
        [&|it| !events(it.transaction).all(is_routine), &|it| !is_auditing && it.is_by(user)];
    for is_preferred in preferences {
        if requests.iter().any(is_preferred) {
            requests.retain(is_preferred);
        }
    }
    match &requests[..] {
        [] => Err(refuse_undo(format!("#{index} has no such event of a user's command"))),
        [only] => only.change(),
        several => {
            let choice = |it: &LoggedRequest| {
                let place = format!("'#{index}.{}'", it.ordinal);
                let last = events(it.transaction).last().map(|event| EventTraits::of(event).name);
                let caller = it.request.caller.as_ref().filter(|_| is_auditing || it.is_by(user));
                match caller.zip(last) {
                    Some((caller, kind)) => format!("{place} ({kind} by {})", who(caller)),
                    None => place,
                }
            };
            let choices = Vec::from_iter(several.iter().take(CHOICES).map(choice)).join(", ");
            let count = several.len();
            Err(refuse_undo(format!("#{index} holds {count} commands; name one, as in {choices}")))
        }
    }
}

pub(super) fn who(caller: &Caller) -> String {
    let name = caller.user.as_ref().map_or("", |user| &user.name);
    format!("{name}@{}", caller.host)
}
