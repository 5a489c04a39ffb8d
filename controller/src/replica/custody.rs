//! The index of attachments: whose each is, where its copies lie, and whether it has been erased.

use std::collections::BTreeSet;
use std::io;
use std::ops::ControlFlow;

use muster_core::limits::NAMES_PER_ERASURE;
use muster_core::state::{Job, PayloadNames};
use muster_core::units::{AttachmentName, Time, Uid};
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Batch, Transaction};
use muster_raft::Erasure;
use serde::{Deserialize, Serialize};

use super::history::rows;
use super::{History, Shelf, codec, key};

/// Every field only grows, so that accounts of one attachment can be merged in any order, and twice.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Custody {
    /// `None` for a key, which is never erased.
    pub owner: Option<Uid>,
    /// The indexes of the entries that carry it.
    pub copies: BTreeSet<u64>,
    /// When it was last handed in, or a job that had it ended.
    pub used: Time,
    /// The index of its last erasure, and how many attempts had ended by then.
    pub erased: Option<(u64, u64)>,
}

impl Custody {
    pub(super) fn filed(shelf: &dyn Shelf, name: AttachmentName) -> io::Result<Option<Self>> {
        let row =
            shelf.get(&key::custody(name))?.map(|it| codec::decode::<(AttachmentName, _)>(&it));
        Ok(row.transpose()?.map(|(_, custody)| custody))
    }

    pub(super) fn merged(mut self, other: Option<Self>) -> Self {
        let other = other.unwrap_or_default();
        self.copies.extend(other.copies);
        Self {
            owner: self.owner.max(other.owner),
            used: self.used.max(other.used),
            erased: self.erased.max(other.erased),
            ..self
        }
    }

    /// An entry whose copy has not been erased.
    pub fn carrier(&self) -> Option<u64> {
        self.copies.last().copied().filter(|last| self.erased.is_none_or(|(at, _)| at <= *last))
    }

    /// Its owner may hand in the same bytes again, but that gives nothing back to the jobs that lost them.
    pub fn is_lost_to(&self, job: &Job) -> bool {
        self.erased.zip(job.end()).is_some_and(|((_, endings), end)| end.serial < endings)
    }
}

/// The attachments that were handed in with a batch's requests, each with whose key names it.
pub fn handed_in(batch: &Batch) -> Vec<(AttachmentName, Uid)> {
    let of = |Transaction { origin, events }: &Transaction| {
        let Some(Origin::Request(request)) = origin else { return None };
        let names = events.iter().find_map(|event| match event.kind.as_ref()? {
            Kind::JobSubmitted(job) => job.payload.as_ref(),
            Kind::StepStarted(step) => step.payload.as_ref(),
            _ => None,
        })?;
        let caller = Uid(request.caller.as_ref()?.user.as_ref()?.uid);
        Some(PayloadNames::try_from(names).ok()?.all().map(|name| (name, caller)))
    };
    batch.transactions.iter().filter_map(of).flatten().collect()
}

impl History {
    pub fn custody(&self, name: AttachmentName) -> io::Result<Custody> {
        let recent = self.unfiled.custody.get(&name).cloned().unwrap_or_default();
        Ok(recent.merged(Custody::filed(&*self.shelf, name)?))
    }

    /// The attachments that are `wanted` and still kept: all, or more than one erasure takes.
    pub fn kept(
        &self,
        wanted: impl Fn(AttachmentName, &Custody) -> bool,
    ) -> io::Result<BTreeSet<AttachmentName>> {
        let mut found = BTreeSet::new();
        let mut offer = |name, custody: Custody| {
            if custody.owner.is_some() && custody.carrier().is_some() && wanted(name, &custody) {
                found.insert(name);
            }
            if found.len() > NAMES_PER_ERASURE {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        for name in self.unfiled.custody.keys() {
            let _ = offer(*name, self.custody(*name)?);
        }
        rows(&*self.shelf, &[key::CUSTODY], |(name, custody)| {
            match self.unfiled.custody.contains_key(&name) {
                true => ControlFlow::Continue(()),
                false => offer(name, custody),
            }
        })?;
        Ok(found)
    }

    /// The first erasure that has not been done on this controller's disk.
    pub fn next_erasure(&self) -> io::Result<Option<Erasure>> {
        let filed =
            self.shelf.get(key::SHREDDED)?.map(|bytes| codec::decode(&bytes)).transpose()?;
        let from = self.unfiled.shredded.max(filed).map_or(0, |done: u64| done + 1);
        let mut next = None;
        rows(
            &*self.shelf,
            &key::numbered(key::ERASURE, from),
            |row: (u64, Vec<AttachmentName>)| {
                next = Some(row);
                ControlFlow::Break(())
            },
        )?;
        let recent = self.unfiled.erasures.range(from..).next();
        let recent = recent.map(|(index, names)| (*index, names.to_vec()));
        let Some((before, names)) = next.into_iter().chain(recent).min() else { return Ok(None) };
        let mut carriers = BTreeSet::new();
        for name in &names {
            carriers.extend(self.custody(*name)?.copies);
        }
        Ok(Some(Erasure { before, names: names.iter().map(|name| name.0).collect(), carriers }))
    }
}
