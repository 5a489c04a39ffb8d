//! The index's rows for statements: the head and the books of each entry that closed a period, the
//! attempts that were imported into closed time, and those that were credited.

use std::collections::BTreeMap;
use std::io;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use imbl::OrdMap;
use muster_core::facts::{Facts, Job};
use muster_core::view::TimeWindow;
use muster_core::view::statement::{BillingHistory, Books, Credits};
use muster_proto::v1::event::Kind;
use muster_proto::v1::{Batch, Head, StoredBooks};
use muster_raft::Position;
use muster_slurm::units::{Attempt, JobId};
use muster_slurm::usage::Period;
use prost::Message;

use super::history::{HistoryIndex, scan_rows};
use super::store::StoreRow;
use super::{codec, key};
use crate::error::RequestError;

/// An attempt's serial number, its job and its number.
type BackdatedRow = (u64, u64, u32);
/// How many credits came before an attempt's, its job and its number.
type CreditRow = (u64, u64, u32);

/// The rows that have yet to be written, encoded and by their keys. A row never changes.
#[derive(Clone, Default)]
pub struct PeriodRows(pub(super) OrdMap<Vec<u8>, Arc<[u8]>>);

impl PeriodRows {
    /// Notes an entry that has been applied to `facts`. `closed_before` is how many periods were
    /// closed before it, and `ended` has the attempts that it ended.
    pub fn note(&mut self, facts: &Facts, position: Position, closed_before: usize, ended: &[Job]) {
        let closed = facts.closed_periods();
        for number in closed_before..closed.count() {
            let head = Head {
                cluster: facts.config().cluster_name.clone(),
                epoch: facts.epoch(),
                index: position.index,
                hash: hex::encode(position.hash),
                time_ms: facts.now().0,
                ..Head::default()
            };
            self.add(key::CLOSING_HEAD, number as u64, head.encode_to_vec());
            let books = StoredBooks::from(Books::new(facts, head));
            self.add(key::CLOSING_BOOKS, number as u64, books.encode_to_vec());
        }
        for job in ended.iter().filter(|job| job.is_imported()) {
            if let Some((run, end)) = job.run().zip(job.end())
                && closed.cover(run.started, end.at)
            {
                let row: BackdatedRow = (end.serial, job.id().0, job.attempt.number);
                self.add(key::BACKDATED, end.serial, codec::encode(&row));
            }
        }
    }

    /// Notes the credits of a batch that has been applied to `facts`.
    pub fn note_credits(&mut self, facts: &Facts, batch: &Batch) {
        let events = batch.transactions.iter().flat_map(|transaction| &transaction.events);
        let attempts = events.filter_map(|event| match &event.kind {
            Some(Kind::JobCredited(credited)) => credited.attempt.map(Attempt::from),
            _ => None,
        });
        for (attempt, before) in attempts.rev().zip((0..facts.credits()).rev()) {
            let row: CreditRow = (before, attempt.job.0, attempt.number);
            self.0.insert(key::credit(attempt), codec::encode(&row).into());
        }
    }

    fn add(&mut self, kind: u8, number: u64, value: Vec<u8>) {
        self.0.insert(key::numbered(kind, number), value.into());
    }

    pub fn rows(&self) -> impl Iterator<Item = StoreRow> {
        self.0.iter().map(|(key, value)| (key.clone(), value.to_vec()))
    }

    pub fn forget(&mut self, written: &Self) {
        written.0.keys().for_each(|key| drop(self.0.remove(key)));
    }
}

impl HistoryIndex {
    /// The head of the entry that closed the period with this number.
    pub fn closing_head(&self, number: usize) -> io::Result<Head> {
        self.closing_row(key::CLOSING_HEAD, number)
    }

    /// Whether the attempt had been credited by the time of `facts`.
    pub fn is_credited(&self, attempt: Attempt, facts: &Facts) -> io::Result<bool> {
        let key = key::credit(attempt);
        let row = match self.pending_rows.periods.0.get(&key) {
            _ if facts.credits() == 0 => None,
            Some(pending) => Some(pending.to_vec()),
            None => self.store.get(&key)?,
        };
        let row = row.map(|row| codec::decode::<CreditRow>(&row)).transpose()?;
        Ok(row.is_some_and(|(before, ..)| before < facts.credits()))
    }

    fn closing_row<T: Message + Default>(&self, kind: u8, number: usize) -> io::Result<T> {
        let key = key::numbered(kind, number as u64);
        if let Some(pending) = self.pending_rows.periods.0.get(&key) {
            return Ok(T::decode(&pending[..])?);
        }
        let missing = || io::Error::other("a closed period has left the history index");
        Ok(T::decode(&self.store.get(&key)?.ok_or_else(missing)?[..])?)
    }
}

impl BillingHistory for HistoryIndex {
    type Error = RequestError;

    fn books(&self, number: usize) -> Result<Books, RequestError> {
        Ok(self.closing_row::<StoredBooks>(key::CLOSING_BOOKS, number)?.into())
    }

    fn ended(&self, attempt: Attempt) -> Result<Arc<Job>, RequestError> {
        crate::limiter::read_pool::proceed()?;
        Ok(self.attempt(attempt)?)
    }

    fn each_ended(
        &self,
        Period { since, until }: Period,
        mut visit: impl FnMut(&Job),
    ) -> Result<(), RequestError> {
        Ok(self.alive_in(TimeWindow { since, until }, |job| {
            visit(&job);
            ControlFlow::Continue(())
        })?)
    }

    fn backdated(&self, serials: Range<u64>) -> Result<Vec<Attempt>, RequestError> {
        let [first, end] = [serials.start, serials.end].map(|it| key::numbered(key::BACKDATED, it));
        let mut found = BTreeMap::new();
        let mut note = |(serial, job, number): BackdatedRow| {
            if serial >= serials.end {
                return ControlFlow::Break(());
            }
            found.insert(serial, Attempt { job: JobId(job), number });
            ControlFlow::Continue(())
        };
        scan_rows(&*self.store, &first, &mut note)?;
        for (_, pending) in self.pending_rows.periods.0.range(first..end) {
            let _ = note(codec::decode(pending)?);
        }
        Ok(found.into_values().collect())
    }

    fn credits(&self) -> Result<Credits, RequestError> {
        let mut found = Credits::new();
        let mut note = |(before, job, number): CreditRow| {
            found.insert(Attempt { job: JobId(job), number }, before);
            ControlFlow::Continue(())
        };
        scan_rows(&*self.store, &[key::CREDIT], &mut note)?;
        for (_, pending) in
            self.pending_rows.periods.0.range(vec![key::CREDIT]..vec![key::CREDIT + 1])
        {
            let _ = note(codec::decode(pending)?);
        }
        Ok(found)
    }
}
