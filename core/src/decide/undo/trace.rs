//! Replays the log from before a command to the present, and keeps what an undo needs: what the
//! command replaced, and what has become of it since.

use muster_proto::v1::Batch;
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_slurm::units::Time;

use super::cancellation::trace::CancellationTrace;
use super::change::{ChangeKind, LoggedChange, events};
use super::deletion::DeletionTrace;
use super::hold::HoldTrace;
use super::site::SiteTrace;
use crate::facts::{ApplyError, Facts};

/// What caused an event that is replayed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum EventSource {
    /// The command that is to be undone.
    Command,
    /// An undo of that command.
    Undo,
    /// The leader by itself.
    Leader,
    Other,
}

#[derive(Clone)]
pub(super) enum KindTrace {
    Cancellation(CancellationTrace),
    Hold(HoldTrace),
    Deletion(Box<DeletionTrace>),
    Site(SiteTrace),
}

/// One command and its consequences, as of some entry of the log.
///
/// Make it with the facts at any entry before the command, and pass each later batch to
/// [`follow`](Self::follow). A clone is cheap, and can follow further.
#[derive(Clone)]
pub struct ChangeTrace {
    pub(super) change: LoggedChange,
    pub(super) facts: Facts,
    pub(super) of_kind: KindTrace,
    /// The last entry that undid any of the command.
    pub(super) undone_by: Option<u64>,
    /// When the command's last request was decided. `None` until the replay has reached the first.
    last_page: Option<Time>,
}

impl ChangeTrace {
    pub fn new(change: LoggedChange, facts: Facts) -> Self {
        let of_kind = match change.kind {
            ChangeKind::Cancellation => KindTrace::Cancellation(CancellationTrace::default()),
            ChangeKind::Hold => KindTrace::Hold(HoldTrace::default()),
            ChangeKind::Deletion => KindTrace::Deletion(Box::default()),
            ChangeKind::Drain | ChangeKind::Configuration => KindTrace::Site(SiteTrace::default()),
        };
        Self { change, facts, of_kind, undone_by: None, last_page: None }
    }

    pub fn change(&self) -> &LoggedChange {
        &self.change
    }

    /// Replays the batch of the entry with this index and term, unless it is void.
    pub fn follow(&mut self, index: u64, term: u64, batch: &Batch) -> Result<(), ApplyError> {
        let Some(id) = self.facts.accepts(batch, term) else { return Ok(()) };
        self.facts.advance(Time(batch.time_ms));
        let now = self.facts.now();
        let first = (self.change.index, self.change.ordinal);
        let mut ordinal = 0;
        for transaction in batch.transactions.iter().filter(|it| !it.events.is_empty()) {
            let goes_on = |last| self.change.goes_on_with(transaction, last, now);
            let source = match (events(transaction).next(), &transaction.origin) {
                _ if (index, ordinal) == first || self.last_page.is_some_and(goes_on) => {
                    self.last_page = Some(now);
                    EventSource::Command
                }
                (Some(Kind::Undone(it)), _) if (it.index, it.ordinal) == first => {
                    self.undone_by = Some(index);
                    EventSource::Undo
                }
                (_, None) => EventSource::Leader,
                (_, Some(Origin::Request(_) | Origin::Node(_) | Origin::Caller(_))) => {
                    EventSource::Other
                }
            };
            events(transaction).try_for_each(|event| self.apply(event, source))?;
            ordinal += transaction.events.len() as u32;
        }
        self.facts.seal(id);
        Ok(())
    }

    /// Replaces the replayed facts by the committed ones if they are the same, so that only one copy
    /// is in memory.
    pub fn adopt(&mut self, committed: &Facts) {
        if committed.last_batch() == self.facts.last_batch() {
            self.facts = committed.clone();
        }
    }

    fn apply(&mut self, event: &Kind, source: EventSource) -> Result<(), ApplyError> {
        let facts = &mut self.facts;
        match &mut self.of_kind {
            _ if self.last_page.is_none() => facts.apply(event).map(drop),
            KindTrace::Cancellation(trace) => trace.apply(facts, event, source),
            KindTrace::Hold(trace) => trace.apply(facts, event, source),
            KindTrace::Deletion(trace) => trace.apply(facts, event, source),
            KindTrace::Site(trace) => trace.apply(facts, event, source),
        }
    }
}
