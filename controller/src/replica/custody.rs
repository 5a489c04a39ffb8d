//! The index of attachments: whose each is, where its copies lie, and whether it has been erased.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::ControlFlow;

use muster_core::audit::Parts;
use muster_core::state::{Job, PayloadNames};
use muster_proto::v1::event::Kind;
use muster_proto::v1::transaction::Origin;
use muster_proto::v1::{Batch, Transaction};
use muster_raft::Erasure;
use muster_slurm::limits::NAMES_PER_ERASURE;
use muster_slurm::units::{AttachmentName, Time, Uid};
use serde::{Deserialize, Serialize};

use super::history::rows;
use super::{History, Shelf, codec, key};

/// Every field only grows, so that accounts of one attachment can be merged in any order, and twice.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Custody {
    /// `None` for a key, which is never erased.
    pub owner: Option<Uid>,
    /// What it has been handed in as.
    pub parts: Parts,
    /// The indexes of the entries that carry it, from `shredded_below` on.
    pub copies: BTreeSet<u64>,
    /// The last that did so at format 1.
    pub last_of_format_1: Option<u64>,
    /// No entry before this one has it on this controller's disk.
    pub shredded_below: u64,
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
        let shredded_below = self.shredded_below.max(other.shredded_below);
        self.copies.extend(other.copies);
        Self {
            copies: self.copies.split_off(&shredded_below),
            shredded_below,
            parts: self.parts.with(other.parts),
            last_of_format_1: self.last_of_format_1.max(other.last_of_format_1),
            owner: self.owner.max(other.owner),
            used: self.used.max(other.used),
            erased: self.erased.max(other.erased),
        }
    }

    /// An entry whose copy has not been erased.
    pub fn carrier(&self) -> Option<u64> {
        self.copies.last().copied().filter(|last| self.stands(*last))
    }

    pub fn is_erasable(&self) -> bool {
        self.owner.is_some() && self.carrier().is_some()
    }

    pub fn has_copy_of_format_1(&self) -> bool {
        self.last_of_format_1.is_some_and(|copy| self.stands(copy))
    }

    fn stands(&self, copy: u64) -> bool {
        self.erased.is_none_or(|(at, _)| at <= copy)
    }

    /// Its owner may hand in the same bytes again, but that gives nothing back to the jobs that lost them.
    pub fn is_lost_to(&self, job: &Job) -> bool {
        self.erased.zip(job.end()).is_some_and(|((_, endings), end)| end.serial < endings)
    }
}

/// The attachments that were handed in with a batch's requests, each with whose key names it and
/// which part it is.
pub fn handed_in(batch: &Batch) -> Vec<(AttachmentName, Uid, Parts)> {
    let of = |Transaction { origin, events }: &Transaction| {
        let Some(Origin::Request(request)) = origin else { return None };
        let names = events.iter().find_map(|event| match event.kind.as_ref()? {
            Kind::JobSubmitted(job) => job.payload.as_ref(),
            Kind::StepStarted(step) => step.payload.as_ref(),
            _ => None,
        })?;
        let caller = Uid(request.caller.as_ref()?.user.as_ref()?.uid);
        let parts = PayloadNames::try_from(names).ok()?.all().into_iter().zip(Parts::EACH);
        Some(parts.map(move |(name, part)| (name, caller, part)))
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
            if custody.is_erasable() && wanted(name, &custody) {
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

    /// The first erasures that have not been done on this controller's disk, as one. So a controller
    /// that catches up reads a segment once for many.
    pub fn next_erasure(&self) -> io::Result<Option<Erasure>> {
        let filed =
            self.shelf.get(key::SHREDDED)?.map(|bytes| codec::decode(&bytes)).transpose()?;
        let from = self.unfiled.shredded.max(filed).map_or(0, |done: u64| done + 1);
        let (mut names, mut last) = (BTreeMap::new(), None);
        let mut take = |index: u64, erased: &[AttachmentName]| {
            if names.len() >= NAMES_PER_ERASURE {
                return ControlFlow::Break(());
            }
            // The shelf may be ahead of the rows in memory.
            if last < Some(index) {
                names.extend(erased.iter().map(|name| (name.0, index)));
                last = Some(index);
            }
            ControlFlow::Continue(())
        };
        let first = key::numbered(key::ERASURE, from);
        rows(&*self.shelf, &first, |(index, erased): (u64, Vec<_>)| take(index, &erased))?;
        let mut recent = self.unfiled.erasures.range(from..);
        let _ = recent.try_for_each(|(index, erased)| take(*index, erased));
        let mut carriers = BTreeSet::new();
        for (name, before) in &names {
            carriers.extend(self.custody(AttachmentName(*name))?.copies.range(..before));
        }
        Ok(last.map(|_| Erasure { names, carriers }))
    }
}
